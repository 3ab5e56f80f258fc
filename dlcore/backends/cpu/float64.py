"""Runs programs that have a float64 value. No CPU kernel takes one, so the NumPy reference computes them."""

from collections.abc import Sequence

import numpy as np

from dlcore.backends.base import Backend, Buffer, Executable
from dlcore.backends.numpy import NumpyBackend
from dlcore.ir.graph import Program


class ReferenceOnCpu(NumpyBackend):
    """The reference backend, on the CPU backend's buffers. It reads and writes their memory in place."""

    def __init__(self, cpu: Backend) -> None:
        self._cpu, self.name = cpu, cpu.name

    def upload(self, array: np.ndarray) -> Buffer:
        return self._cpu.upload(array)

    def bind(self, program: Program) -> Executable:
        run, cpu = super().bind(program), self._cpu

        def on_buffers(inputs: Sequence[Buffer], scalars: Sequence[float]) -> list[Buffer]:
            arrays = [cpu.host_array(b, x.spec) for b, x in zip(inputs, program.inputs, strict=True)]
            return list(map(cpu.upload, run(arrays, scalars)))

        return on_buffers
