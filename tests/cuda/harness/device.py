"""The seam on the host. It refuses whatever CuPy, the driver or the hardware would, and more."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dlcore.backends.base import AllocationError
from dlcore.backends.cuda.kernel import Kernel
from dlcore.backends.cuda.runtime.cublas import Cublas
from dlcore.backends.cuda.runtime.cudnn import Cudnn
from dlcore.backends.cuda.runtime.device import Device
from dlcore.backends.cuda.runtime.nccl import Nccl
from dlcore.backends.cuda.target import CudnnConvPass, CudnnEngine, Gemm, Grid
from dlcore.errors import DeviceError
from dlcore.ir.dtypes import stored_as
from tests.cuda.harness.cublas import HostCublas
from tests.cuda.harness.cudnn import HostCudnn
from tests.cuda.harness.launching import HostArray, KernelFault, run_kernel
from tests.cuda.harness.memory import ALIGNMENT, POISON, Frozen, Memory
from tests.cuda.harness.nccl import HostNccl
from tests.cuda.harness.source import VERSIONS


class Node(NamedTuple):
    """A launch or a product in a graph."""

    run: Callable[[list], None]
    arguments: list[Frozen | np.generic]


class HostDevice(Device):
    """Unless it is given a stand-in for cuDNN, it has none, and dlcore's own kernels do all the work."""

    def __init__(self, index: int = 0, capacity: int = 8 << 30, cudnn: HostCudnn | None = None) -> None:
        self._cudnn_library = cudnn
        self.index, self.memory = index, Memory(capacity)
        self._user: int | None = None
        self._library = HostCublas()
        self._cublas = Cublas(self._library, stream=1, workspace=ALIGNMENT)
        self._launched: set[Kernel] = set()
        self._captured: list[Node] | None = None

    @contextmanager
    def current(self) -> Iterator[None]:
        assert self._user is None, "the device is already in use"
        self._user = threading.get_ident()
        try:
            yield
        finally:
            self._user = None

    def _check_current(self, can_capture: bool = False) -> None:
        assert self._user == threading.get_ident(), "the device is not current"
        if self._captured is not None and not can_capture:
            raise DeviceError("it could not be captured (only launches and products can be)")

    def allocate(self, size: int, dtype: str) -> HostArray:
        self._check_current()
        dtype = stored_as(dtype)
        nbytes = size * np.dtype(dtype).itemsize
        if (memory := self.memory.allocate(nbytes)) is None:
            raise AllocationError.of(f"cuda:{self.index}", nbytes, self.memory.free)
        return HostArray(memory.view(dtype))

    def bytes_free(self) -> int:
        return self.memory.free

    def release_unused(self) -> None:
        self._check_current()

    def addresses(self, arrays: Sequence[HostArray]) -> list[int]:
        return [array.address for array in arrays]

    def carve(self, memory: HostArray, offset: int, size: int, dtype: str) -> HostArray:
        self._check_current()
        dtype = stored_as(dtype)
        whole, stop = memory.hidden.view(np.uint8), offset + size * np.dtype(dtype).itemsize
        assert 0 <= offset <= stop <= whole.size
        whole[offset:stop] = POISON
        return HostArray(whole[offset:stop].view(dtype))

    def write(self, target: HostArray, source: np.ndarray) -> None:
        self._check_current()
        assert source.flags.c_contiguous and source.shape == (target.size,) and source.dtype == target.dtype
        target.hidden[:] = source

    def send(self, target: HostArray, offsets: Sequence[int], pieces: Sequence[np.ndarray]) -> None:
        assert target.dtype == np.uint8
        self.scramble(target)
        for offset, piece in zip(offsets, pieces, strict=True):
            assert piece.flags.c_contiguous and offset + piece.nbytes <= target.size
            target.hidden[offset : offset + piece.nbytes] = piece.reshape(-1).view(np.uint8)

    def copy(self, target: HostArray, source: HostArray) -> None:
        assert not np.may_share_memory(target.hidden, source.hidden)
        self.write(target, source.hidden)

    def scramble(self, target: HostArray) -> None:
        self._check_current()
        target.hidden.view(np.uint8)[:] = POISON

    def read(self, source: HostArray) -> np.ndarray:
        self._check_current()
        return source.hidden.copy()

    def launch(self, kernel: Kernel, extent: int | Grid, arguments: Sequence) -> None:
        if self._captured is not None and kernel not in self._launched:
            raise DeviceError(f"it could not be captured ({kernel.name} would be compiled meanwhile)")
        self._launched.add(kernel)
        self._queue(lambda arguments: run_kernel(kernel, extent, arguments), arguments)

    def gemm(self, gemm: Gemm, a: HostArray, b: HostArray, c: HostArray) -> None:
        self._queue(lambda arrays: self._multiply(gemm, *arrays), [a, b, c])

    @cached_property
    def _cudnn(self) -> Cudnn:
        cudnn = Cudnn(self._cudnn_library)
        cudnn.attach(stream=1)
        return cudnn

    def cudnn_engine(self, conv_pass: CudnnConvPass) -> CudnnEngine | None:
        self._check_current()
        return self._cudnn_library and self._cudnn.engine_for(conv_pass)

    def convolve(self, engine: CudnnEngine, *arrays: HostArray) -> None:
        def run(arrays: list[HostArray]) -> None:
            self._cudnn_library.sizes = {array.address: array.hidden.nbytes for array in arrays}
            self._cudnn.convolve(engine, *self.addresses(arrays))

        self._queue(run, arrays)

    @cached_property
    def _nccl(self) -> Nccl:
        return Nccl(HostNccl(lambda stream, all_reduce: all_reduce()), stream=1, bus_id=str(os.getpid()))

    def all_reduce(self, array: HostArray) -> None:
        self._check_current()
        assert array.dtype == np.float32
        self._nccl.all_reduce(array.address, array.size)

    def _queue(self, run: Callable[[list], None], arguments: Sequence) -> None:
        self._check_current(can_capture=True)
        if self._captured is None:
            run(list(arguments))
        else:
            frozen = [
                Frozen(x.address, x.size, x.dtype) if isinstance(x, HostArray) else x for x in arguments
            ]
            self._captured.append(Node(run, frozen))

    def _multiply(self, gemm: Gemm, a: HostArray, b: HostArray, c: HostArray) -> None:
        self._library.arrays = b.hidden, a.hidden, c.hidden
        try:
            self._cublas.gemm(gemm, a.address, b.address, c.address)
        except DeviceError:
            raise KernelFault(f"cuBLAS would refuse {gemm}") from self._library.problem
        finally:
            self._library.arrays = ()

    def capture(self, calls: Sequence[Callable[[], None]]) -> list[Node]:
        self._check_current()
        graph = self._captured = []
        try:
            for call in calls:
                call()
        finally:
            self._captured = None
        return graph

    def replay(self, graph: list[Node]) -> None:
        self._check_current()
        distinct = list({x: None for node in graph for x in node.arguments if isinstance(x, Frozen)})
        arrays = dict(zip(distinct, self.memory.thaw(distinct), strict=True))
        for node in graph:
            node.run([arrays[x] if isinstance(x, Frozen) else x for x in node.arguments])

    def synchronize(self) -> None:
        self._check_current()

    def capability(self) -> tuple[int, int]:
        return 9, 0

    def describe(self) -> dict[str, str]:
        return {"gpu": "none: the host harness", "libraries": VERSIONS}
