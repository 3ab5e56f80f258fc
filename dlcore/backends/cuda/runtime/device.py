"""The interface between the CUDA backend and the hardware: memory, copies, launches and library calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dlcore.backends.cuda.kernel import Kernel
from dlcore.backends.cuda.target import CudnnConvPass, CudnnEngine, Gemm, Grid

# A flat array in device memory.
Array = Any


class Device(ABC):
    """A GPU with one stream. Work runs in queue order, and only `read` and `synchronize` wait for it."""

    index: int

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes this the current device, for one thread at a time. Other methods are called inside it."""

    @abstractmethod
    def allocate(self, size: int, dtype: str) -> Array:
        """Returns an uninitialised array, or raises `AllocationError`. Queued work may outlive it."""

    @abstractmethod
    def bytes_free(self) -> int:
        """Returns how many more bytes `allocate` can give."""

    @abstractmethod
    def release_unused(self) -> None:
        """Frees the memory that the allocator has cached."""

    @abstractmethod
    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        """Returns each array's device pointer."""

    @abstractmethod
    def carve(self, memory: Array, offset: int, size: int, dtype: str) -> Array:
        """Returns a view of `size` elements that starts `offset` bytes into `memory`."""

    @abstractmethod
    def write(self, target: Array, source: np.ndarray) -> None:
        """Queues a host-to-device copy of a flat array. The caller may change `source` at once."""

    @abstractmethod
    def send(self, target: Array, offsets: Sequence[int], pieces: Sequence[np.ndarray]) -> None:
        """Queues one upload of contiguous arrays to byte `offsets` in `target`, whose rest is undefined.

        The copy may run beside earlier work, and takes `bytes_to_send` for that.
        """

    def bytes_to_send(self, nbytes: int) -> int:
        return 2 * nbytes

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """Queues a copy between two arrays of one size and type."""

    @abstractmethod
    def scramble(self, target: Array) -> None:
        """Queues a memset to 0xFF, which makes floats NaN."""

    @abstractmethod
    def read(self, source: Array) -> np.ndarray:
        """Waits for the stream, and returns a copy of the array on the host."""

    @abstractmethod
    def launch(self, kernel: Kernel, extent: int | Grid, arguments: Sequence[Any]) -> None:
        """Queues a kernel over `extent` elements, or on a grid. Scalars are NumPy's, of the exact type."""

    @abstractmethod
    def gemm(self, gemm: Gemm, a: Array, b: Array, c: Array) -> None:
        """Queues a batched GEMM."""

    @abstractmethod
    def cudnn_engine(self, conv_pass: CudnnConvPass) -> CudnnEngine | None:
        """Plans a pass in cuDNN. Returns None if cuDNN is missing or has no engine for it.

        Raises `CudnnError` if cuDNN is installed and does not work.
        """

    @abstractmethod
    def convolve(self, engine: CudnnEngine, x: Array, w: Array, y: Array, workspace: Array) -> None:
        """Queues a pass that `cudnn_engine` planned, which writes one of `x`, `w` and `y`."""

    @abstractmethod
    def all_reduce(self, array: Array) -> None:
        """Queues an in-place sum of floats over all ranks, which must call this in the same order."""

    @abstractmethod
    def capture(self, calls: Sequence[Callable[[], None]]) -> Any:
        """Captures what `calls` queue as a CUDA graph, without running it, or raises `DeviceError`.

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
        """Returns the compute capability. It may be called outside `current`."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Returns the hardware's name and the libraries' versions."""
