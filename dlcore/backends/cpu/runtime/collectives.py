"""Implements all-reduce on the CPU: the driver pauses between stages, and MPI sums a buffer in place."""

import ctypes

import numpy as np

from dlcore import ranks
from dlcore.backends.cpu.lowering.copies import transfer
from dlcore.backends.cpu.lowering.jobs import Job, jobs_for
from dlcore.backends.cpu.runtime.executable import CpuExecutable
from dlcore.backends.cpu.runtime.pool import ThreadPool
from dlcore.backends.cpu.runtime.schedule import Stage
from dlcore.backends.cpu.tables import FrameHeader, StageRow
from dlcore.ir.graph import Program, Value
from dlcore.ir.primitives import AllReduce, Region, Transfer

_STAGES, _STAGE_COUNT = map(FrameHeader._fields.index, ("stages", "stage_count"))
_STAGE_BYTES = 8 * len(StageRow._fields)


@jobs_for.register
def _all_reduce(op: AllReduce, x: Value, total: Value) -> list[Job]:
    """Copies this rank's values to the output, which MPI then sums in place."""
    return [transfer(x, total, Transfer((x.size,), Region(0, (1,)), Region(0, (1,))))]


class DistributedExecutable(CpuExecutable):
    """A program that pauses for an all-reduce between some of its stages."""

    def __init__(
        self, program: Program, stages: list[Stage], pool: ThreadPool, all_reduces: dict[int, Value]
    ) -> None:
        """`all_reduces` maps a number of stages to the value that is summed after that many."""
        super().__init__(program, stages, pool, list(all_reduces.values()))
        self._stops = [(stop, ctypes.c_float * value.size) for stop, value in all_reduces.items()]

    def _run(self) -> None:
        start = 0
        for (stop, floats), (base, offset, _) in zip(self._stops, self.reduced, strict=True):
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
