"""Copies from host to device asynchronously, through two pinned buffers that are filled in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from dlcore.backends.memory import round_up
from dlcore.ir.dtypes import UINT8

# Enough for the scalars and indices of thousands of steps, so that only streamed batches ever fill it.
BUFFER_BYTES = 8 << 20
# From this size, a copy takes long enough to be worth running beside the previous step.
OVERLAP_BYTES = 256 << 10
_ALIGNMENT = 256


class _Buffer:
    """Pinned memory and its copy on the device. Each byte is written once between waits for `emptied`."""

    def __init__(self, nbytes: int) -> None:
        # Not from CuPy's pool, which would round it up to a power of two and keep it for ever.
        pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocPortable), 0)
        self.host, self.address = np.frombuffer(pinned, UINT8, nbytes), pinned.ptr
        self.device_copy: Any = None
        self.emptied = cupy.cuda.Event(disable_timing=True)
        self.used = 0


class Uploads:
    """Queues double-buffered uploads. Large ones run on a side stream, beside the previous step."""

    def __init__(self, stream: Any, allocate: Callable[[int, str], Any]) -> None:
        self._stream, self._allocate = stream, allocate
        self._side = cupy.cuda.Stream(non_blocking=True)
        self._copied = cupy.cuda.Event(disable_timing=True)
        self._filling, self._other = _Buffer(BUFFER_BYTES), _Buffer(BUFFER_BYTES)

    def send(
        self, target: int, nbytes: int, offsets: Sequence[int], pieces: Sequence[np.ndarray], overlap: bool
    ) -> None:
        buffer = self._room(nbytes)
        start = buffer.used
        for offset, piece in zip(offsets, pieces, strict=True):
            buffer.host[start + offset : start + offset + piece.nbytes] = piece.reshape(-1).view(UINT8)
        buffer.used += round_up(nbytes, _ALIGNMENT)
        source, direction = buffer.address + start, runtime.memcpyHostToDevice
        if overlap:
            # The previous step may still read the target, so the upload goes to the buffer's device copy.
            device_copy = self._device_copy(buffer) + start
            runtime.memcpyAsync(device_copy, source, nbytes, direction, self._side.ptr)
            self._stream.wait_event(self._side.record(self._copied))
            source, direction = device_copy, runtime.memcpyDeviceToDevice
        runtime.memcpyAsync(target, source, nbytes, direction, self._stream.ptr)
        self._stream.record(buffer.emptied)

    def _room(self, nbytes: int) -> _Buffer:
        if self._filling.used + nbytes > self._filling.host.size:
            self._other.emptied.synchronize()  # Only a host that is two buffers ahead has to wait here.
            if self._other.host.size < nbytes:
                self._other = _Buffer(nbytes)
            self._other.used = 0
            self._filling, self._other = self._other, self._filling
        return self._filling

    def _device_copy(self, buffer: _Buffer) -> int:
        if buffer.device_copy is None:
            buffer.device_copy = self._allocate(buffer.host.size, UINT8)
            # Queued work may still use what the pool has just handed out, and the side stream would not wait.
            self._side.wait_event(self._stream.record(self._copied))
        return buffer.device_copy.data.ptr

    def release(self) -> None:
        """Frees the device copies. The main stream already waits for all that the side stream does."""
        self._filling.device_copy = self._other.device_copy = None
