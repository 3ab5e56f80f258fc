"""Replaces only those parts of CuPy that need a driver, so that the real `Gpu` class can run on the host.

Arrays and pointers are CuPy's own. Work is queued, and happens only when the stream is synchronised.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np
from cupy.cuda import runtime

from dlcore.backends.cuda import cublas, gpu
from dlcore.backends.cuda.device import Grid
from tests.cuda.harness.cublas import HostCublas
from tests.cuda.harness.device import POISON, HostArray, run_kernel

_CAPACITY = 1 << 30
_PROPERTIES = {"name": b"Host", "major": 9, "minor": 0, "totalGlobalMem": _CAPACITY}


class _Pinned(bytearray):
    """Like CuPy's, it is larger than was asked for. Once dropped, it holds someone else's data."""

    @property
    def ptr(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self))

    def __del__(self) -> None:
        ctypes.memset(self.ptr, POISON, len(self))


class Driver:
    """It is also the one stream."""

    ptr = 0x57

    def __init__(self) -> None:
        self.cublas = HostCublas()
        self._queue: list = []
        self._memories: list[np.ndarray] = []
        self._is_current = False

    def __enter__(self) -> None:
        self._is_current = True

    def __exit__(self, *error) -> None:
        self._is_current = False

    def _enqueue(self, function, *arguments) -> None:
        assert self._is_current
        self._queue.append(partial(function, *arguments))

    def synchronize(self) -> None:
        while self._queue:
            self._queue.pop(0)()

    def record(self) -> SimpleNamespace:
        event = SimpleNamespace(done=False)
        self._enqueue(setattr, event, "done", True)
        return event

    def allocate(self, nbytes: int) -> cupy.cuda.MemoryPointer:
        assert self._is_current, "the pool would file this memory under another stream"
        if nbytes > _CAPACITY:
            raise cupy.cuda.memory.OutOfMemoryError(nbytes, 0, 0)
        memory = np.full(nbytes + 256, POISON, np.uint8)
        self._memories.append(memory)
        address = memory.ctypes.data + -memory.ctypes.data % 256
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, memory, device_id=0), 0)

    def copy(self, target: int, source: int, nbytes: int, direction: int, stream: int) -> None:
        on_device = {runtime.memcpyHostToDevice: target, runtime.memcpyDeviceToHost: source}[direction]
        assert stream == self.ptr and any(
            0 <= on_device - m.ctypes.data <= m.size - nbytes for m in self._memories
        )
        self._enqueue(ctypes.memmove, target, source, nbytes)

    def kernel(self, kernel):
        """Something that is called as a `RawKernel` is, or as an `ElementwiseKernel` of raw arrays is."""

        def raw(grid: tuple, block: tuple, arguments: tuple) -> None:
            self._enqueue(run_kernel, kernel, Grid(*grid, block), list(map(_on_host, arguments)))

        def elementwise(*arguments, size: int) -> None:
            self._enqueue(run_kernel, kernel, size, list(map(_on_host, arguments)))

        return raw if kernel.cooperative else elementwise

    def gemm(self, multiply, device: gpu.Gpu, gemm, a, b, c) -> None:
        self._enqueue(setattr, self.cublas, "arrays", [_on_host(array).hidden for array in (b, a, c)])
        self._enqueue(multiply, device, gemm, a, b, c)


def _on_host(argument):
    if not isinstance(argument, cupy.ndarray):
        return argument
    assert argument.ndim == 1 and argument.flags.c_contiguous
    return HostArray(
        np.frombuffer((ctypes.c_char * argument.nbytes).from_address(argument.data.ptr), argument.dtype)
    )


@contextmanager
def host_driver() -> Iterator[Driver]:
    driver, multiply = Driver(), gpu.Gpu.gemm
    replacements = [
        (runtime, "getDeviceCount", lambda: 1),
        (runtime, "getDeviceProperties", lambda index: _PROPERTIES),
        (runtime, "memGetInfo", lambda: (_CAPACITY, _CAPACITY)),
        (cupy, "get_default_memory_pool", lambda: SimpleNamespace(free_bytes=lambda: 0)),
        (runtime, "memcpyAsync", driver.copy),
        (cupy.cuda, "Device", lambda index: ExitStack()),
        (cupy.cuda, "Stream", lambda non_blocking: driver),
        (cupy.cuda, "alloc_pinned_memory", lambda nbytes: _Pinned(nbytes + 3)),
        (cublas, "load_library", lambda: driver.cublas),
        (gpu, "cupy_kernel", driver.kernel),
        (gpu.Gpu, "gemm", lambda *arguments: driver.gemm(multiply, *arguments)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.enter_context(cupy.cuda.using_allocator(driver.allocate))
        yield driver
