"""The CUDA backend: turns a program into launches, and queues them on a device."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dlcore.backends.base import Backend, Buffer, Executable
from dlcore.backends.cuda import lowering
from dlcore.backends.cuda.device import Device
from dlcore.backends.cuda.executable import Arena, BoundProgram, upload
from dlcore.backends.cuda.rules import plan_program
from dlcore.errors import DeviceError
from dlcore.ir.graph import Program, Spec
from dlcore.ir.layout import Shape, adjacent_runs


class CudaBackend(Backend):
    """A buffer is a flat device array of its own type, in memory order."""

    is_asynchronous = True
    precisions = lowering.PRECISIONS

    def __init__(self, device: Device) -> None:
        self.name = "cuda" if device.index == 0 else f"cuda:{device.index}"
        self.device = device
        self._arena = Arena(device)
        self._lock = threading.RLock()
        self._process = os.getpid()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Keeps other threads' work out of the queue, since programs share the arena."""
        # Before the lock, which another thread may have held at the fork.
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and CUDA does not survive a fork: "
                'start workers with multiprocessing\'s "spawn" method, or give them the device "cpu"'
            )
        with self._lock, self.device.current():
            yield

    def upload(self, array: np.ndarray) -> Buffer:
        with self._exclusive():
            return upload(self.device, array)

    def download(self, buffer: Buffer, spec: Spec) -> np.ndarray:
        with self._exclusive():
            return self.device.read(buffer)

    def lower(self, program: Program, inference: bool) -> Program:
        return lowering.lower(program, inference)

    def bind(self, program: Program) -> Executable:
        return BoundProgram(program, plan_program(program), self.device, self._arena, self._exclusive)

    def bytes_needed(self, program: Program, executable: BoundProgram) -> int:
        return executable.bytes_needed

    def bytes_free(self) -> int:
        with self._exclusive():
            return self.device.bytes_free() + self._arena.nbytes

    def fuses_sum(self, shape: Shape, axes: Shape) -> bool:
        return len(adjacent_runs(shape, axes)) == 1

    def synchronize(self) -> None:
        with self._exclusive():
            self.device.synchronize()

    def describe(self) -> dict[str, str]:
        with self._exclusive():
            return self.device.describe()
