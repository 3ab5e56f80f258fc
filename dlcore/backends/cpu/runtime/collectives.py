"""Sums over ranks: the driver stops between two stages, and MPI works in the program's own memory."""

import ctypes

import numpy as np

from dlcore import ranks
from dlcore.backends.cpu.lowering.copies import transfer
from dlcore.backends.cpu.lowering.jobs import Job, jobs_for
from dlcore.backends.cpu.runtime.executable import CpuExecutable
from dlcore.backends.cpu.runtime.pool import Pool
from dlcore.backends.cpu.runtime.schedule import Stage
from dlcore.backends.cpu.runtime.tables import Run, StageRow
from dlcore.ir.graph import Program, Value
from dlcore.ir.primitives import AllReduce, Region, Transfer

_STAGES, _STAGE_COUNT = map(Run._fields.index, ("stages", "stage_count"))
_STAGE_BYTES = 8 * len(StageRow._fields)


@jobs_for.register
def _all_reduce(op: AllReduce, x: Value, total: Value) -> list[Job]:
    """This rank's term, which the sum then replaces."""
    return [transfer(x, total, Transfer((x.size,), Region(0, (1,)), Region(0, (1,))))]


class ExchangingExecutable(CpuExecutable):
    def __init__(
        self, program: Program, stages: list[Stage], pool: Pool, exchanges: dict[int, Value]
    ) -> None:
        """`exchanges` has each sum, under the number of stages that come before it."""
        super().__init__(program, stages, pool, list(exchanges.values()))
        self._stops = [(stop, ctypes.c_float * value.size) for stop, value in exchanges.items()]

    def _run(self) -> None:
        start = 0
        for (stop, floats), (base, offset, _) in zip(self._stops, self.exchanged, strict=True):
            self._run_stages(start, stop)
            ranks.all_reduce(np.asarray(floats.from_address(self._frame[base] + offset)))
            start = stop
        self._run_stages(start, len(self.stages))

    def _run_stages(self, start: int, stop: int) -> None:
        self._frame[_STAGES], self._frame[_STAGE_COUNT] = (
            self.stage_table + start * _STAGE_BYTES,
            stop - start,
        )
        super()._run()
