"""Device memory on the host: limited in size, poisoned when new, and looked up by address as a GPU does."""

import weakref
from bisect import bisect_right
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tests.cuda.harness.launching import HostArray, KernelFault

POISON = 0xFF  # NaN as a float, and -1 as an index
ALIGNMENT = 256


class Frozen(NamedTuple):
    """All that a graph or a queued launch knows of an array. It keeps nothing alive."""

    address: int
    size: int
    dtype: np.dtype


class Memory:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._live: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def allocate(self, nbytes: int) -> np.ndarray | None:
        if nbytes > self.free:
            return None
        owner = np.full(nbytes + ALIGNMENT, POISON, np.uint8)
        self._live[owner.ctypes.data] = owner
        self.used += nbytes
        weakref.finalize(owner, self._release, nbytes)
        return owner[-owner.ctypes.data % ALIGNMENT :][:nbytes]

    def _release(self, nbytes: int) -> None:
        self.used -= nbytes

    def thaw(self, arguments) -> list:
        """The arrays that now lie where the frozen ones did."""
        owners = sorted(self._live.items(), key=itemgetter(0))
        return [_find(owners, given) if isinstance(given, Frozen) else given for given in arguments]


def _find(owners: list[tuple[int, np.ndarray]], frozen: Frozen) -> HostArray:
    nbytes = frozen.size * frozen.dtype.itemsize
    place = bisect_right(owners, frozen.address, key=itemgetter(0))
    for start, owner in owners[place - 1 : place]:
        if 0 <= (offset := frozen.address - start) <= owner.size - nbytes:
            return HostArray(owner[offset : offset + nbytes].view(frozen.dtype))
    raise KernelFault(f"memory that has been freed is used: {frozen}")
