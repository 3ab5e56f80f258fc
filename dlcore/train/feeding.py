"""Keeps the arrays of a `fit` on a GPU, so that a step sends only the indices of its batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlcore.backends.rows import Rows, Table
from dlcore.data.batches import Arrays, Indices, Source, SubsetSource
from dlcore.nn.runner import Placement, host_arrays

# Rows this short, labels above all, are cheaper to send with the indices than to gather by another launch.
_SHORT_ROW_BYTES = 32


class _Resident(Source):
    """Arrays as they were at the last `load`. Those that the device has no room for are cut on the host."""

    def __init__(self, source: Arrays, placement: Placement, new_epoch: Callable[[], None]) -> None:
        self.input_count, self.target_is_tuple = source.input_count, source.target_is_tuple
        self._backend, self._new_epoch = placement[0], new_epoch
        self._tables = [Table(x, lambda rows: host_arrays(placement, [rows])[0]) for x in source.arrays]
        self._long = [table for table in self._tables if table.row_bytes > _SHORT_ROW_BYTES]
        self._parts: list[Table | np.ndarray] = []

    def load(self) -> bool:
        """Whether any of it is on the device now."""
        self._backend.keep(self._long)
        is_kept = any(table.buffer is not None for table in self._long)
        if is_kept or self._parts:  # Short rows are copied too, so that no label changes without its sample.
            self._parts = [t if t in self._long else t.convert(t.array).copy() for t in self._tables]
        return is_kept

    def unload(self) -> None:
        for table in self._long:
            table.buffer = None

    def __len__(self) -> int:
        return len(self._tables[0].array)

    def batch(self, indices: Indices) -> list[Any]:
        rows = np.arange(*indices.indices(len(self))) if isinstance(indices, slice) else indices
        rows = np.ascontiguousarray(rows, np.int64)
        return [Rows(part, rows) if isinstance(part, Table) else part.take(rows, 0) for part in self._parts]

    def seeded(self, seed: int, epoch: int) -> Source:
        self._new_epoch()
        return self


@contextmanager
def kept_on_device(
    placement: Placement, training: Source, held_out: Source | None, may_change: bool
) -> Iterator[tuple[Source, Source | None]]:
    """The two sources, with their arrays on the model's device if that helps and they fit.

    Arrays that `may_change`, because a user's callback runs, are copied again before each epoch.
    """
    residents: dict[Arrays, _Resident | None] = {}
    epochs_begun = 0

    def new_epoch() -> None:
        nonlocal epochs_begun
        epochs_begun += 1
        if may_change and epochs_begun > 1:
            for resident in filter(None, residents.values()):
                resident.load()

    def kept(source: Source) -> Source:
        if isinstance(source, SubsetSource):
            return SubsetSource(kept(source.source), source.indices)
        if not isinstance(source, Arrays):
            return source
        if source not in residents:
            resident = _Resident(source, placement, new_epoch)
            residents[source] = resident if resident.load() else None
        return residents[source] or source

    if not placement[0].is_asynchronous:
        yield training, held_out
        return
    try:
        on_device = kept(training)
        # Only a training source that is kept learns when an epoch begins.
        can_follow = not may_change or any(residents.values())
        yield on_device, kept(held_out) if held_out is not None and can_follow else held_out
    finally:
        for resident in filter(None, residents.values()):
            resident.unload()
