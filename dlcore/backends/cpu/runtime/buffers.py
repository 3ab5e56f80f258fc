"""A caching allocator for aligned host memory. Page faults on fresh memory cost more than most kernels."""

from collections import defaultdict
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from dlcore.backends.cpu.target import SLACK
from dlcore.errors import DeviceError

ALIGNMENT = 64
_PAGE = 4096
_MAX_FREE_BYTES = 2**29  # Past this many free bytes, a request that none of them fits releases them all.

type Block = tuple[np.ndarray, int]  # bytes, and their address

_free_lists: dict[int, list[Block]] = defaultdict(list)


def new_block(nbytes: int) -> Block:
    try:
        raw = np.empty(nbytes + ALIGNMENT + SLACK, np.uint8)
    except MemoryError:
        raise DeviceError(f"out of memory: {nbytes:,} more bytes are needed. Use a smaller batch") from None
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + nbytes], raw.ctypes.data + skip


class HostBuffer:
    """An aligned buffer. Once nothing refers to it, its block goes on the free list for its size."""

    __slots__ = ("address", "array", "free_list")

    def __init__(self, nbytes: int) -> None:
        self.free_list: Any = None
        free_list = _free_lists[nbytes]
        try:
            self.array, self.address = free_list.pop()
        except IndexError:
            _release_if_wasteful()
            self.array, self.address = new_block(nbytes)
        self.free_list = free_list

    def __del__(self) -> None:
        if self.free_list is not None:
            self.free_list.append((self.array, self.address))


def _release_if_wasteful() -> None:
    if (
        len(_free_lists) > 1024
        or sum(size * len(blocks) for size, blocks in list(_free_lists.items())) > _MAX_FREE_BYTES
    ):
        for blocks in list(_free_lists.values()):
            blocks.clear()
        _free_lists.clear()


class Borrowed:
    """A buffer that wraps a caller's NumPy array, with no copy."""

    __slots__ = ("address", "array")

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        try:  # Several times as fast as `array.ctypes`, which shows in a prediction for one sample.
            self.address = addressof(c_char.from_buffer(array))
        except (TypeError, ValueError):  # It is read-only or empty.
            self.address = array.ctypes.data

    def has_slack(self) -> bool:
        """Returns whether it is aligned, and a vector load past its end stays within its last page."""
        return self.array.flags.aligned and 0 < (self.address + self.array.nbytes) % _PAGE <= _PAGE - SLACK
