"""What a backend provides. Nothing above this package knows which one it is using."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlcore.backends.host_memory import host_bytes_free
from dlcore.backends.memory import peak_live_bytes
from dlcore.ir.graph import Program, Spec
from dlcore.ir.layout import Shape

# Flat memory on a device. Only the backend that made one looks inside it.
Buffer = Any

# (a buffer for each input, a Python number for each number) -> a new buffer for each output.
# It may be called from any thread, and may return before the device has finished.
Executable = Callable[[Sequence[Buffer], Sequence[float]], list[Buffer]]


class Backend(ABC):
    name: str
    has_float64 = False
    precisions: tuple[str, ...] = ("float32",)  # those of `Program.precision` that make a difference
    # Whether reading a result waits for queued work, so that it is worth putting off.
    is_asynchronous = False

    @abstractmethod
    def upload(self, array: np.ndarray) -> Buffer:
        """A copy of a C-contiguous array's bytes."""

    def borrow(self, array: np.ndarray) -> Buffer:
        """Like `upload`, but free to share memory: nothing changes either side while the buffer is in use."""
        return self.upload(array)

    @abstractmethod
    def download(self, buffer: Buffer, spec: Spec) -> np.ndarray:
        """A flat copy of the buffer, in memory order."""

    @abstractmethod
    def bind(self, program: Program) -> Executable:
        """Chooses kernels and plans memory for a program in normal form."""

    def bytes_needed(self, program: Program, executable: Any) -> int:
        """What a run of a bound program takes beyond its inputs. By default, each value while it is live."""
        return peak_live_bytes(program)

    def bytes_free(self) -> int:
        """What a run can take, counting working memory that the backend holds and would use again."""
        return host_bytes_free()

    def lower(self, program: Program, inference: bool) -> Program:
        """Replaces operations with the backend's own, before pointwise operations are fused.

        In `inference`, whatever depends only on weights is computed once, so preparing them is free.
        """
        return program

    def fuses_sum(self, shape: Shape, axes: Shape) -> bool:
        """Whether a floating `Map` over `shape` can sum its results over `axes` itself."""
        return False

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all queued work."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The hardware and library versions, for `dlcore doctor` and the benchmark."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Backend":
        return self
