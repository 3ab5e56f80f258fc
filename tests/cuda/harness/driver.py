"""Replaces only those parts of CuPy that need a driver, so that the real `Gpu` class can run on the host.

Arrays and pointers are CuPy's own. The main stream works as late as it may: only when the host waits for it.
Any other stream works as early or as late as it may, as the test chooses.
"""

import ctypes
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np
from cupy.cuda import runtime

from dlcore.backends.cuda.runtime import gpu, libraries, nccl
from dlcore.backends.cuda.target import Grid
from tests.cuda.harness.cublas import HostCublas
from tests.cuda.harness.cudnn import HostCudnn
from tests.cuda.harness.launching import HostArray, run_kernel
from tests.cuda.harness.memory import ALIGNMENT, POISON
from tests.cuda.harness.nccl import HostNccl

_CAPACITY = 1 << 30
_CAPTURE_UNSUPPORTED, _CAPTURE_INVALIDATED = 900, 901


class _PinnedMemory:
    """Once dropped, it holds someone else's data."""

    def __init__(self, driver: "Driver", size: int, flags: int) -> None:
        driver.note("allocate")
        self._memory = np.full(size, POISON, np.uint8)
        driver.pinned.append(self._memory)
        self.size, self.ptr = size, self._memory.ctypes.data

    def __del__(self) -> None:
        self._memory[:] = POISON


class _Block:
    """As in CuPy's pool, the next allocation of its size gets it as soon as it is dropped."""

    def __init__(self, memory: np.ndarray, free: list[np.ndarray]) -> None:
        self.memory, self._free = memory, free

    def __del__(self) -> None:
        self._free.append(self.memory)


class _Event:
    def __init__(self, driver: "Driver", disable_timing: bool) -> None:
        self._driver = driver
        self.reach = lambda: None  # does the work before its latest record
        self.is_done = lambda: True

    def synchronize(self) -> None:
        if not self.is_done():
            self._driver.note("wait")
        self.reach()


class _Graph:
    def __init__(self, driver: "Driver", nodes: list) -> None:
        self._driver, self._nodes = driver, nodes

    def upload(self, stream: "_Stream") -> None:
        assert stream is self._driver.main

    def launch(self, stream: "_Stream") -> None:
        self._driver.note("graph")
        for node in self._nodes:
            stream.enqueue(node)


class _Stream:
    def __init__(self, driver: "Driver", non_blocking: bool) -> None:
        self._driver, self.ptr = driver, 0x57 + len(driver.streams)
        self._is_eager = bool(driver.streams) and driver.is_side_stream_eager
        driver.streams[self.ptr] = self
        self._queue: deque = deque()
        self._queued = self._done = 0
        self.captured: list | None = None
        self.is_current = self.is_spoiled = False

    def __enter__(self) -> None:
        self.is_current = True

    def __exit__(self, *error) -> None:
        self.is_current = False

    def enqueue(self, function, *arguments) -> None:
        assert self._driver.main.is_current
        if self.captured is not None:
            self.captured.append(partial(function, *arguments))
            return
        self._queue.append(partial(function, *arguments))
        self._queued += 1
        if self._is_eager:
            self._work_until(self._queued)

    def _work_until(self, count: int) -> None:
        while self._done < count:
            self._done += 1
            self._queue.popleft()()

    def synchronize(self) -> None:
        self._driver.note("wait")
        self._work_until(self._queued)

    def record(self, event: _Event) -> _Event:
        count = self._queued
        event.reach, event.is_done = partial(self._work_until, count), lambda: self._done >= count
        return event

    def wait_event(self, event: _Event) -> None:
        self.enqueue(event.reach)

    def begin_capture(self) -> None:
        assert self.captured is None
        self.captured, self.is_spoiled = [], False

    def end_capture(self) -> _Graph:
        nodes, self.captured = self.captured, None
        if self.is_spoiled:
            raise runtime.CUDARuntimeError(_CAPTURE_INVALIDATED)
        return _Graph(self._driver, nodes)


class Driver:
    """`calls` counts what the host asks for, by kind."""

    def __init__(self, is_side_stream_eager: bool) -> None:
        self.is_side_stream_eager = is_side_stream_eager
        self.cublas = HostCublas()
        self.cudnn: HostCudnn | None = None
        self.properties = {"name": b"Host", "major": 9, "minor": 0, "totalGlobalMem": _CAPACITY}
        self.calls: Counter[str] = Counter()
        self.streams: dict[int, _Stream] = {}
        self.pinned: list[np.ndarray] = []
        self._memories: list[np.ndarray] = []
        self._free: dict[int, list[np.ndarray]] = {}

    @property
    def main(self) -> _Stream:
        return next(iter(self.streams.values()))

    def note(self, kind: str) -> None:
        self.calls[kind] += 1
        if self.main.captured is not None and kind != "launch":
            self.main.is_spoiled = True
            raise runtime.CUDARuntimeError(_CAPTURE_UNSUPPORTED)

    def allocate(self, nbytes: int) -> cupy.cuda.MemoryPointer:
        assert self.main.is_current, "the pool would file this memory under another stream"
        self.note("allocate")
        if nbytes > _CAPACITY:
            raise cupy.cuda.memory.OutOfMemoryError(nbytes, 0, 0)
        free = self._free.setdefault(nbytes, [])
        if not free:
            free.append(np.full(nbytes + ALIGNMENT, POISON, np.uint8))
            self._memories.append(free[0])
        block = _Block(free.pop(), free)
        address = block.memory.ctypes.data + -block.memory.ctypes.data % ALIGNMENT
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, block, device_id=0), 0)

    def copy(self, target: int, source: int, nbytes: int, direction: int, stream: int) -> None:
        kind, is_on_device = {
            runtime.memcpyHostToDevice: ("upload", [True, False]),
            runtime.memcpyDeviceToHost: ("download", [False, True]),
            runtime.memcpyDeviceToDevice: ("copy", [True, True]),
        }[direction]
        assert [_lies_in(self._memories, address, nbytes) for address in (target, source)] == is_on_device
        self.note(kind)
        if kind == "upload" and not _lies_in(self.pinned, source, nbytes):
            self.note("pageable upload")
        self.streams[stream].enqueue(ctypes.memmove, target, source, nbytes)

    def fill(self, target: int, byte: int, nbytes: int, stream: int) -> None:
        assert _lies_in(self._memories, target, nbytes)
        self.streams[stream].enqueue(ctypes.memset, target, byte, nbytes)

    def kernel(self, kernel):
        """Something that is called as a `RawKernel` is, or as an `ElementwiseKernel` of raw arrays is."""

        def launch(extent: int | Grid, arguments: tuple) -> None:
            self.note("launch")
            if kernel.takes_page:
                *arguments, page = arguments
                arguments += [self._from(address) for address in page["addresses"][0].tolist() if address]
            self.main.enqueue(run_kernel, kernel, extent, list(map(_on_host, arguments)))

        if kernel.cooperative:
            return lambda grid, block, arguments, shared_mem: launch(Grid(*grid, block), arguments)
        return lambda *arguments, size: launch(size, arguments)

    def _from(self, address: int) -> HostArray:
        """A page has no sizes, so each array reaches to the end of its allocation."""
        (memory,) = (memory for memory in self._memories if _lies_in([memory], address, 1))
        return HostArray(memory[address - memory.ctypes.data :])

    def install_cudnn(self) -> HostCudnn:
        def enqueue(stream: int, convolve) -> None:
            self.note("launch")
            self.streams[stream].enqueue(convolve)

        self.cudnn = HostCudnn(enqueue)
        return self.cudnn

    def gemm(self, multiply, device: gpu.Gpu, gemm, *arrays) -> None:
        self.note("launch")
        a, b, c = map(_on_host, arrays)
        pointers = [SimpleNamespace(data=SimpleNamespace(ptr=array.address)) for array in (a, b, c)]
        self.main.enqueue(setattr, self.cublas, "arrays", [b.hidden, a.hidden, c.hidden])
        self.main.enqueue(multiply, device, gemm, *pointers)


def _lies_in(memories: list[np.ndarray], address: int, nbytes: int) -> bool:
    return any(0 <= address - memory.ctypes.data <= memory.size - nbytes for memory in memories)


def _on_host(argument):
    """Like a launch on a GPU, the result does not keep the memory from being reused."""
    if not isinstance(argument, cupy.ndarray):
        return argument
    assert argument.ndim == 1 and argument.flags.c_contiguous
    return HostArray(
        np.frombuffer((ctypes.c_char * argument.nbytes).from_address(argument.data.ptr), argument.dtype)
    )


@contextmanager
def host_driver(is_side_stream_eager: bool = False) -> Iterator[Driver]:
    driver, multiply = Driver(is_side_stream_eager), gpu.Gpu.gemm
    pool = SimpleNamespace(
        free_bytes=lambda: 0, get_limit=lambda: 0, free_all_blocks=lambda: driver.main.synchronize()
    )
    replacements = [
        (runtime, "getDeviceProperties", lambda index: driver.properties),
        (runtime, "deviceGetPCIBusId", lambda index: f"0000:{index:02}:00.0"),
        (
            nccl,
            "load_library",
            lambda: HostNccl(lambda stream, all_reduce: driver.streams[stream].enqueue(all_reduce)),
        ),
        (runtime, "memGetInfo", lambda: (_CAPACITY, _CAPACITY)),
        (cupy, "get_default_memory_pool", lambda: pool),
        (runtime, "memcpyAsync", driver.copy),
        (runtime, "memsetAsync", driver.fill),
        (cupy.cuda, "Device", lambda index: ExitStack()),
        (cupy.cuda, "Stream", partial(_Stream, driver)),
        (cupy.cuda, "Event", partial(_Event, driver)),
        (cupy.cuda, "PinnedMemory", partial(_PinnedMemory, driver)),
        (libraries, "load_cublas", lambda: driver.cublas),
        (libraries, "load_cudnn", lambda: driver.cudnn),
        (gpu, "cupy_kernel", driver.kernel),
        (gpu.Gpu, "gemm", lambda *arguments: driver.gemm(multiply, *arguments)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.enter_context(cupy.cuda.using_allocator(driver.allocate))
        yield driver
