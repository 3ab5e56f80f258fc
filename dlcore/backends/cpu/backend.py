"""The CPU backend: allocates buffers, and turns a program into an executable."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dlcore.backends.base import Backend, Buffer, Executable, is_registered
from dlcore.backends.cpu import target
from dlcore.backends.cpu.lowering import (
    copies,  # noqa: F401
    indexing,  # noqa: F401
    pointwise,  # noqa: F401
    pooling,  # noqa: F401
    reductions,  # noqa: F401
    resampling,  # noqa: F401
)
from dlcore.backends.cpu.lowering.jobs import Job, jobs_for
from dlcore.backends.cpu.lowering.rewrites import lower, repeat_cheap_ops
from dlcore.backends.cpu.runtime import library
from dlcore.backends.cpu.runtime.buffers import Borrowed, HostBuffer
from dlcore.backends.cpu.runtime.collectives import DistributedExecutable
from dlcore.backends.cpu.runtime.executable import CpuExecutable
from dlcore.backends.cpu.runtime.pool import ThreadPool
from dlcore.backends.cpu.runtime.schedule import Stage, schedule
from dlcore.backends.threads import get_num_threads
from dlcore.ir import layout
from dlcore.ir.dtypes import FLOAT64
from dlcore.ir.graph import Primitive, Program, Spec, Value, View
from dlcore.ir.primitives import AllReduce

_MAX_FUSED_SUMS = 2**14  # Each piece keeps its own copy of them.
_SUMMED_ROWS = range(4, 2**12)  # Shorter ones would leave the lanes empty, and longer ones drift in float32.


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self) -> None:
        self.pool = ThreadPool()

    def upload(self, array: np.ndarray) -> Buffer:
        memory = HostBuffer(array.nbytes)
        memory.array[:] = array.reshape(-1).view(np.uint8)
        return memory

    def borrow(self, array: np.ndarray) -> Buffer:
        borrowed = Borrowed(array)
        return borrowed if borrowed.has_slack() else self.upload(array)

    def download(self, buffer: Buffer, spec: Spec) -> np.ndarray:
        return buffer.array.view(spec.dtype).flatten()

    def host_array(self, buffer: Buffer, spec: Spec) -> np.ndarray:
        return buffer.array.view(spec.dtype).reshape(-1)

    def backend_for(self, program: Program) -> Backend:
        values = (value for op in program.ops for value in (*op.inputs, *op.outputs))
        return self._reference if any(value.dtype == FLOAT64 for value in values) else self

    @cached_property
    def _reference(self) -> Backend:
        from dlcore.backends.cpu.float64 import ReferenceOnCpu

        return ReferenceOnCpu(self)

    def implements(self, primitive: Primitive) -> bool:
        return is_registered(jobs_for, primitive)

    def lower(self, program: Program, inference: bool) -> Program:
        return lower(program, inference)

    def fuses_sum(self, shape: layout.Shape, axes: layout.Shape) -> bool:
        outer, length, inner = layout.split_around(shape, axes)
        return (
            0 not in shape
            and inner <= _MAX_FUSED_SUMS
            and (outer == 1 or inner > 1 or length in _SUMMED_ROWS)
        )

    def bind(self, program: Program) -> Executable:
        if (other := self.backend_for(program)) is not self:
            return other.bind(program)
        program = repeat_cheap_ops(program)
        in_place = {new: target for target, new in program.writes.items()}

        def placed(values: Sequence[Value]) -> list[Value]:
            return [
                View(value.shape)(in_place[value.root]) if value.root in in_place else value
                for value in values
            ]

        jobs: list[Job] = []
        stages: list[Stage] = []
        all_reduces: dict[int, Value] = {}
        for op in program.ops:
            if not isinstance(op.primitive, View) and any(value.size for value in op.outputs):
                jobs += [
                    job
                    for job in jobs_for(op.primitive, *placed(op.inputs), *placed(op.outputs))
                    if job.units
                ]
                if isinstance(op.primitive, AllReduce):
                    stages, jobs = stages + schedule(jobs), []
                    all_reduces[len(stages)] = op.outputs[0]
        stages += schedule(jobs)
        if all_reduces:
            return DistributedExecutable(program, stages, self.pool, all_reduces)
        return CpuExecutable(program, stages, self.pool)

    def bytes_needed(self, program: Program, executable: CpuExecutable) -> int:
        scratch = get_num_threads() * executable.scratch_bytes
        return executable.arena_bytes + scratch + sum(executable.output_bytes)

    def bytes_held(self, executable: CpuExecutable) -> int:
        return executable.table_bytes

    def bytes_free(self) -> int:
        return super().bytes_free() + self.pool.nbytes

    def describe(self) -> dict[str, str]:
        from importlib.metadata import version  # Slow to import.

        return {
            "processor": f"{target.NAME}, {target.REGISTERS} vector registers of {target.LANES} floats",
            "threads": str(get_num_threads()),
            "numba": version("numba"),
            "kernel cache": str(library.cache_folder()),
        }
