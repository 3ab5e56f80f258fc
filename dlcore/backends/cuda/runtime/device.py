"""The seam between the CUDA backend and the hardware: memory, copies, launches and matrix products."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dlcore.backends.cuda.kernel import Kernel
from dlcore.backends.cuda.target import Gemm, Grid
from dlcore.backends.cuda.target import Matrix as Matrix

# A flat array in device memory.
Array = Any


class Device(ABC):
    """Work runs in the order it was queued. Only `read` and `synchronize` wait for it."""

    index: int

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """The other methods are called inside this, by one thread at a time. Failures are `DeviceError`s."""

    @abstractmethod
    def allocate(self, size: int, dtype: str) -> Array:
        """An array of garbage, or a `AllocationError`. It may be dropped while queued work still uses it."""

    @abstractmethod
    def bytes_free(self) -> int:
        """How much more `allocate` can give."""

    @abstractmethod
    def release_unused(self) -> None:
        """Gives back the memory that is held only to be used again."""

    @abstractmethod
    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        """Where the arrays start."""

    @abstractmethod
    def carve(self, memory: Array, offset: int, size: int, dtype: str) -> Array:
        """An array of garbage that starts `offset` bytes into `memory`."""

    @abstractmethod
    def write(self, target: Array, source: np.ndarray) -> None:
        """Queues a copy of a flat array like `target`. The caller may change `source` at once."""

    @abstractmethod
    def send(self, target: Array, offsets: Sequence[int], pieces: Sequence[np.ndarray]) -> None:
        """Like `write`, for contiguous arrays at these offsets in `target`'s bytes. The rest is garbage.

        The copy may run beside earlier work, and takes `bytes_to_send` for that.
        """

    def bytes_to_send(self, nbytes: int) -> int:
        return 2 * nbytes

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """Queues a copy between two arrays of one size and type."""

    @abstractmethod
    def scramble(self, target: Array) -> None:
        """Queues setting every bit, which makes floats NaN."""

    @abstractmethod
    def read(self, source: Array) -> np.ndarray:
        """A copy of the array on the host."""

    @abstractmethod
    def launch(self, kernel: Kernel, extent: int | Grid, arguments: Sequence[Any]) -> None:
        """Queues a kernel over `extent` elements, or on a grid. Scalars are NumPy's, of the exact type."""

    @abstractmethod
    def gemm(self, gemm: Gemm, a: Array, b: Array, c: Array) -> None:
        """Queues matrix products."""

    @abstractmethod
    def all_reduce(self, array: Array) -> None:
        """Queues replacing floats with their sum over all ranks. Each rank asks for these in one order."""

    @abstractmethod
    def capture(self, calls: Sequence[Callable[[], None]]) -> Any:
        """A graph of the launches and products that `calls` would queue, or a `DeviceError`. None is run.

        Each kernel must have been launched before. The graph keeps no array alive.
        """

    @abstractmethod
    def replay(self, graph: Any) -> None:
        """Queues a graph, with the very addresses and scalars that it captured."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all queued work."""

    @abstractmethod
    def capability(self) -> tuple[int, int]:
        """The compute capability. It may be asked for outside `current`."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The hardware and library versions."""
