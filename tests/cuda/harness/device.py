"""The seam on the host. It refuses whatever CuPy, the driver or the hardware would, and more."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dlcore.backends.cuda.cublas import Cublas
from dlcore.backends.cuda.device import Device, Gemm, Grid
from dlcore.backends.cuda.kernel import Kernel
from dlcore.errors import DeviceError
from tests.cuda.harness.cublas import HostCublas
from tests.cuda.harness.launching import HostArray, KernelFault, run_kernel
from tests.cuda.harness.source import VERSIONS

POISON = 0xFF  # NaN as a float, and -1 as an index
_ALIGNMENT = 256


class HostDevice(Device):
    def __init__(self, index: int = 0, largest_allocation: int = 8 << 30) -> None:
        self.index, self._largest_allocation = index, largest_allocation
        self._user: int | None = None
        self._library = HostCublas()
        self._cublas = Cublas(self._library, stream=1, workspace=_ALIGNMENT)

    @contextmanager
    def current(self) -> Iterator[None]:
        assert self._user is None, "the device is already in use"
        self._user = threading.get_ident()
        try:
            yield
        finally:
            self._user = None

    def _check_current(self) -> None:
        assert self._user == threading.get_ident(), "the device is not current"

    def allocate(self, size: int, dtype: str) -> HostArray:
        nbytes = size * np.dtype(dtype).itemsize
        if nbytes > self._largest_allocation:
            raise DeviceError(f"cuda:{self.index} is out of memory")
        memory = HostArray(np.empty(nbytes + _ALIGNMENT, np.uint8))
        return self.carve(memory, -memory.address % _ALIGNMENT, size, dtype)

    def bytes_free(self) -> int:
        return self._largest_allocation

    def carve(self, memory: HostArray, offset: int, size: int, dtype: str) -> HostArray:
        self._check_current()
        stop = offset + size * np.dtype(dtype).itemsize
        assert memory.dtype == np.uint8 and 0 <= offset <= stop <= memory.size
        memory.hidden[offset:stop] = POISON
        return HostArray(memory.hidden[offset:stop].view(dtype))

    def write(self, target: HostArray, source: np.ndarray) -> None:
        self._check_current()
        assert source.flags.c_contiguous and source.shape == (target.size,) and source.dtype == target.dtype
        target.hidden[:] = source

    def read(self, source: HostArray) -> np.ndarray:
        self._check_current()
        return source.hidden.copy()

    def launch(self, kernel: Kernel, extent: int | Grid, arguments: Sequence) -> None:
        self._check_current()
        run_kernel(kernel, extent, arguments)

    def gemm(self, gemm: Gemm, a: HostArray, b: HostArray, c: HostArray) -> None:
        self._check_current()
        self._library.arrays = b.hidden, a.hidden, c.hidden
        try:
            self._cublas.gemm(gemm, a.address, b.address, c.address)
        except DeviceError:
            raise KernelFault(f"cuBLAS would refuse {gemm}") from self._library.problem
        finally:
            self._library.arrays = ()

    def synchronize(self) -> None:
        self._check_current()

    def describe(self) -> dict[str, str]:
        return {"gpu": "none: the host harness", "libraries": VERSIONS}
