"""Implements `Device` on a real GPU, with CuPy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from dlcore.backends.base import AllocationError
from dlcore.backends.cuda.kernel import Kernel, KernelParameter, make_kernel, page_of
from dlcore.backends.cuda.runtime import cublas, libraries, nccl, uploads
from dlcore.backends.cuda.runtime.cudnn import Cudnn
from dlcore.backends.cuda.runtime.device import Array, Device
from dlcore.backends.cuda.runtime.driver import dotted
from dlcore.backends.cuda.runtime.installation import install_fix
from dlcore.backends.cuda.target import CudnnConvPass, CudnnEngine, Gemm, Grid
from dlcore.errors import DeviceError
from dlcore.ir.dtypes import INT32, UINT8, stored_as

_CUDA_ERRORS = (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
_PROBE = make_kernel("probe", (KernelParameter("out", INT32, "output"),), "", "out[i] = 0;", False)


def _elementwise_declaration(parameter: KernelParameter) -> str:
    return f"{'' if parameter.role == 'scalar' else 'raw '}{stored_as(parameter.dtype)} {parameter.name}"


@cache
def cupy_kernel(kernel: Kernel) -> Any:
    """Returns the `ElementwiseKernel` or `RawKernel`. CuPy compiles it at its first launch."""
    options = libraries.include_options()
    if kernel.cooperative:
        return cupy.RawKernel(
            "".join([kernel.entry, *kernel.parts]), kernel.name, options + kernel.resources.options
        )
    return cupy.ElementwiseKernel(
        ", ".join(_elementwise_declaration(p) for p in kernel.parameters if p.role != "output"),
        ", ".join(_elementwise_declaration(p) for p in kernel.parameters if p.role == "output"),
        kernel.body,
        kernel.name,
        preamble=kernel.preamble,
        no_return=True,
        options=options,
    )


class Gpu(Device):
    """A GPU driven through CuPy, on one stream. CuPy's pool is stream-ordered, so early frees are safe."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._device = cupy.cuda.Device(index)
        self._opted_in: set[Kernel] = set()
        with _explained(index), self._device:
            self._stream = cupy.cuda.Stream(non_blocking=True)
        with self.current():
            self._uploads = uploads.Uploads(self._stream, self.allocate)
            self._workspace = self.allocate(cublas.WORKSPACE_BYTES, UINT8)
            probed = self.allocate(1, INT32)
        # CuPy installs and imports without NVRTC or cuBLAS, and fails in many ways when it first needs them.
        try:
            with self._device, self._stream:
                libraries.load_nvrtc()
                self.launch(_PROBE, 1, [probed])
                self._cublas = cublas.Cublas(
                    libraries.load_cublas(), self._stream.ptr, self._workspace.data.ptr
                )
                libraries.check_major("cuBLAS", self._cublas.version()[0])
        except Exception as error:
            raise DeviceError(f"the CUDA libraries do not work ({error}): {install_fix()}") from error

    @contextmanager
    def current(self) -> Iterator[None]:
        with _explained(self.index), self._device, self._stream:
            yield

    def allocate(self, size: int, dtype: str) -> Array:
        try:
            return cupy.ndarray((size,), stored_as(dtype))
        except cupy.cuda.memory.OutOfMemoryError:
            raise AllocationError.of(
                f"cuda:{self.index}", size * np.dtype(stored_as(dtype)).itemsize, self.bytes_free()
            ) from None

    def bytes_free(self) -> int:
        pool = cupy.get_default_memory_pool()
        free, limit = runtime.memGetInfo()[0] + pool.free_bytes(), pool.get_limit()
        return min(free, limit - pool.used_bytes()) if limit else free

    def release_unused(self) -> None:
        self._uploads.release()
        cupy.get_default_memory_pool().free_all_blocks()

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return [array.data.ptr for array in arrays]

    def carve(self, memory: Array, offset: int, size: int, dtype: str) -> Array:
        return cupy.ndarray((size,), stored_as(dtype), memory.data + offset)

    def write(self, target: Array, source: np.ndarray) -> None:
        if source.nbytes > uploads.BUFFER_BYTES:  # Not worth pinning: unlike a batch, it comes only once.
            self._copy(target.data.ptr, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice)
            self.synchronize()
        elif source.nbytes:
            self._uploads.send(target.data.ptr, source.nbytes, [0], [source], overlap=False)

    def send(self, target: Array, offsets: Sequence[int], pieces: Sequence[np.ndarray]) -> None:
        self._uploads.send(
            target.data.ptr, target.size, offsets, pieces, target.size >= uploads.OVERLAP_BYTES
        )

    def copy(self, target: Array, source: Array) -> None:
        if source.size:
            self._copy(target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDeviceToDevice)

    def scramble(self, target: Array) -> None:
        runtime.memsetAsync(target.data.ptr, 0xFF, target.nbytes, self._stream.ptr)

    def read(self, source: Array) -> np.ndarray:
        result = np.empty(source.size, source.dtype)
        if result.nbytes:
            self._copy(result.ctypes.data, source.data.ptr, result.nbytes, runtime.memcpyDeviceToHost)
            self.synchronize()
        return result

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, direction, self._stream.ptr)

    def launch(self, kernel: Kernel, extent: int | Grid, arguments: Sequence[Any]) -> None:
        if kernel.takes_page:
            named = len(kernel.parameters)
            arguments = [*arguments[:named], page_of([array.data.ptr for array in arguments[named:]])]
        if isinstance(extent, Grid):
            shared_bytes = kernel.resources.shared_bytes
            if shared_bytes and kernel not in self._opted_in:  # Over 48 KiB must be asked for, on each GPU.
                cupy_kernel(kernel).max_dynamic_shared_size_bytes = shared_bytes
                self._opted_in.add(kernel)
            cupy_kernel(kernel)((extent.blocks,), extent.block, tuple(arguments), shared_mem=shared_bytes)
        else:
            cupy_kernel(kernel)(*arguments, size=extent)

    def gemm(self, gemm: Gemm, a: Array, b: Array, c: Array) -> None:
        self._cublas.gemm(gemm, a.data.ptr, b.data.ptr, c.data.ptr)

    @cached_property
    def _cudnn(self) -> Cudnn | None:
        """It is opened at its first use, since most programs need neither its time nor its memory."""
        if (cudnn := libraries.open_cudnn()) is not None:
            cudnn.attach(self._stream.ptr)
        return cudnn

    def cudnn_engine(self, conv_pass: CudnnConvPass) -> CudnnEngine | None:
        return self._cudnn.engine_for(conv_pass) if self._cudnn else None

    def convolve(self, engine: CudnnEngine, x: Array, w: Array, y: Array, workspace: Array) -> None:
        assert self._cudnn is not None
        self._cudnn.convolve(engine, *self.addresses([x, w, y, workspace]))

    @cached_property
    def _nccl(self) -> nccl.Nccl:
        return nccl.Nccl(nccl.load_library(), self._stream.ptr, runtime.deviceGetPCIBusId(self.index))

    def all_reduce(self, array: Array) -> None:
        self._nccl.all_reduce(array.data.ptr, array.size)

    def capture(self, calls: Sequence[Callable[[], None]]) -> Any:
        try:
            self._stream.begin_capture()
            try:
                for call in calls:
                    call()
            finally:
                graph = self._stream.end_capture()  # After an error too, or the stream stays unusable.
            graph.upload(self._stream)
        except Exception as error:
            raise DeviceError(f"it could not be captured ({error.__context__ or error})") from error
        return graph

    def replay(self, graph: Any) -> None:
        try:
            graph.launch(self._stream)
        except runtime.CUDARuntimeError as error:
            raise DeviceError(f"cuda:{self.index} could not launch a graph ({error})") from error

    def synchronize(self) -> None:
        self._stream.synchronize()

    def capability(self) -> tuple[int, int]:
        properties = runtime.getDeviceProperties(self.index)
        return properties["major"], properties["minor"]

    def describe(self) -> dict[str, str]:
        properties = runtime.getDeviceProperties(self.index)
        return {
            "gpu": properties["name"].decode(),
            "compute capability": dotted(self.capability()),
            "memory": f"{properties['totalGlobalMem'] / 2**30:.1f} GiB",
            "cupy": cupy.__version__,
            "nvrtc": dotted(cupy.cuda.nvrtc.getVersion()),
            "cublas": dotted(self._cublas.version()),
            "cudnn": libraries.describe_cudnn(),
        }


@contextmanager
def _explained(index: int) -> Iterator[None]:
    try:
        yield
    except _CUDA_ERRORS as error:
        raise DeviceError(f"cuda:{index} failed ({error})") from error
