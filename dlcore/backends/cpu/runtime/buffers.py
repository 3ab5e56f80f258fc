"""Aligned memory, recycled: fresh pages cost more to touch than most kernels cost to run."""

from collections import defaultdict
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from dlcore.backends.cpu.target import SLACK
from dlcore.errors import DeviceError

ALIGNMENT = 64
_PAGE = 4096
_IDLE_LIMIT = 2**29  # Past this many idle bytes, a request that none of them fits releases them all.

type Block = tuple[np.ndarray, int]  # bytes, and their address

_idle: dict[int, list[Block]] = defaultdict(list)


def new_block(nbytes: int) -> Block:
    try:
        raw = np.empty(nbytes + ALIGNMENT + SLACK, np.uint8)
    except MemoryError:
        raise DeviceError(f"out of memory: {nbytes:,} more bytes are needed. Use a smaller batch") from None
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + nbytes], raw.ctypes.data + skip


class Memory:
    """A buffer. When nothing refers to it any more, its block waits for the next one of the same size."""

    __slots__ = ("address", "array", "home")

    def __init__(self, nbytes: int) -> None:
        self.home: Any = None
        home = _idle[nbytes]
        try:
            self.array, self.address = home.pop()
        except IndexError:
            _release_if_wasteful()
            self.array, self.address = new_block(nbytes)
        self.home = home

    def __del__(self) -> None:
        if self.home is not None:
            self.home.append((self.array, self.address))


def _release_if_wasteful() -> None:
    if len(_idle) > 1024 or sum(size * len(blocks) for size, blocks in list(_idle.items())) > _IDLE_LIMIT:
        for blocks in list(_idle.values()):
            blocks.clear()
        _idle.clear()


class Borrowed:
    """Someone else's array as a buffer."""

    __slots__ = ("address", "array")

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        try:  # Several times as fast as `array.ctypes`, which shows in a prediction for one sample.
            self.address = addressof(c_char.from_buffer(array))
        except (TypeError, ValueError):  # It is read-only or empty.
            self.address = array.ctypes.data

    def has_slack(self) -> bool:
        """Whether it is aligned, and the page that it ends in goes on far enough."""
        return self.array.flags.aligned and 0 < (self.address + self.array.nbytes) % _PAGE <= _PAGE - SLACK
