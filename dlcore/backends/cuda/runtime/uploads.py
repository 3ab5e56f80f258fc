"""Copies to a GPU that make neither the host nor the GPU wait: two pinned buffers, filled in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from dlcore.backends.memory import round_up
from dlcore.ir.dtypes import UINT8

# Enough for the numbers and indices of thousands of steps, so that only streamed batches ever fill it.
BUFFER_BYTES = 8 << 20
# From this size, a copy takes long enough to be worth running beside the previous step.
OVERLAP_BYTES = 256 << 10
_ALIGNMENT = 256


class _Buffer:
    """Pinned memory, and a twin on the device. Each byte is written once between two waits for `emptied`."""

    def __init__(self, nbytes: int) -> None:
        # Not from CuPy's pool, which would round it up to a power of two and keep it for ever.
        pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocPortable), 0)
        self.host, self.address = np.frombuffer(pinned, UINT8, nbytes), pinned.ptr
        self.landing: Any = None
        self.emptied = cupy.cuda.Event(disable_timing=True)
        self.used = 0


class Uploads:
    def __init__(self, stream: Any, allocate: Callable[[int, str], Any]) -> None:
        self._stream, self._allocate = stream, allocate
        self._side = cupy.cuda.Stream(non_blocking=True)
        self._landed = cupy.cuda.Event(disable_timing=True)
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
            # The step before may still be reading the target, so the slow copy ends in the twin.
            landing = self._landing(buffer) + start
            runtime.memcpyAsync(landing, source, nbytes, direction, self._side.ptr)
            self._stream.wait_event(self._side.record(self._landed))
            source, direction = landing, runtime.memcpyDeviceToDevice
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

    def _landing(self, buffer: _Buffer) -> int:
        if buffer.landing is None:
            buffer.landing = self._allocate(buffer.host.size, UINT8)
            # Queued work may still use what the pool has just handed out, and the side stream would not wait.
            self._side.wait_event(self._stream.record(self._landed))
        return buffer.landing.data.ptr

    def release(self) -> None:
        """Gives the twins back. The main stream has been told to wait for all that the side stream does."""
        self._filling.landing = self._other.landing = None
