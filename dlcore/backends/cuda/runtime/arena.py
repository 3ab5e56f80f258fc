"""Manages the one block of scratch memory that all of a device's programs share."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from dlcore.backends.cuda.lowering.plan import Slot
from dlcore.backends.cuda.runtime.device import Array, Device
from dlcore.backends.memory import round_up
from dlcore.ir.dtypes import UINT8

ALIGNMENT = 256  # As cudaMalloc gives: cuBLAS chooses its kernels by alignment.
_GROWTH_BYTES = 1 << 20
MAX_GRAPHS = 64


class ArenaLayout:
    """The byte offset in the arena of each of a program's scratch arrays."""

    def __init__(self, offsets: dict[Slot, int], nbytes: int) -> None:
        self.offsets, self.nbytes = dict(offsets), nbytes

    def copy(self) -> "ArenaLayout":
        return ArenaLayout(self.offsets, self.nbytes)

    def append(self, slot: Slot) -> int:
        """Gives a slot memory that no other uses, and returns its offset."""
        offset = self.offsets[slot] = self.nbytes
        self.nbytes += round_up(slot.nbytes, ALIGNMENT)
        return offset

    def span(self, start: int) -> Slot:
        """Returns a new slot that aliases the bytes from `start` to the end."""
        slot = Slot(self.nbytes - start, UINT8)
        self.offsets[slot] = start
        return slot


class Arena:
    """A device's scratch memory, shared because programs run in turn, and the graphs that point into it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memory: Array | None = None
        self._carved: WeakKeyDictionary[ArenaLayout, dict[Slot, Array]] = WeakKeyDictionary()
        self.graphs: WeakKeyDictionary[Hashable, Any] = WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        return 0 if self._memory is None else self._memory.size

    def arrays(self, layout: ArenaLayout) -> dict[Slot, Array]:
        """Returns the layout's arrays. They stay the same until a larger layout makes the arena grow."""
        if layout not in self._carved:
            if layout.offsets and (self._memory is None or self._memory.size < layout.nbytes):
                self.release()  # First, so that the old and the new arena need not fit together.
                self._memory = self._device.allocate(round_up(layout.nbytes, _GROWTH_BYTES), UINT8)
            self._carved[layout] = {
                slot: self._device.carve(self._memory, offset, slot.size, slot.dtype)
                for slot, offset in layout.offsets.items()
            }
        return self._carved[layout]

    def release(self) -> None:
        self.graphs.clear()
        self._carved.clear()
        self._memory = None
        self._device.release_unused()

    def keep_graph(self, owner: Hashable, graph: Any) -> None:
        self.graphs.pop(owner, None)
        if len(self.graphs) >= MAX_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        self.graphs[owner] = graph
