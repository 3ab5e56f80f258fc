"""Sorts rows, stably. Each element becomes a signed integer key of its own size that orders as it does."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from dlcore.backends.cpu.kernels.building import inlined
from dlcore.backends.cpu.kernels.vectors import pointer_cast, stack_array
from dlcore.backends.cpu.lowering.indexing import SortRows
from dlcore.backends.cpu.lowering.jobs import Span

_RADIX = 256
_as_positions, _new_counts = pointer_cast(types.int32), stack_array(types.int32, 8 * _RADIX)


def argsort(is_short: bool, dtype: str) -> Callable[[Span, SortRows], None]:
    """A unit is one row."""
    nbytes, is_float = np.dtype(dtype).itemsize, np.dtype(dtype).kind == "f"
    integer = np.dtype(f"int{8 * nbytes}").type
    typed, highest = pointer_cast(getattr(types, integer.__name__)), int(np.iinfo(integer).max)
    infinity = int(np.array(np.inf, dtype).view(integer)) if is_float else 0

    @inlined
    def key_of(bits: Any, flip: int) -> Any:
        if is_float:
            magnitude, sign = integer(bits & highest), integer(bits >> 8 * nbytes - 1)
            bits = (
                highest if magnitude > infinity else (magnitude ^ sign) - sign
            )  # A branch would mispredict.
        return integer(bits ^ flip)

    @inlined
    def rank(job: SortRows, row: Any, order: Any, keys: Any, positions: Any) -> None:
        """Counts the keys that come before each. That is quadratic, but it vectorises and never branches."""
        for i in range(job.length):
            keys[i], positions[i] = key_of(row[i], job.flip), 0
        for i in range(job.length):
            key, here = keys[i], np.int32(i)
            for j in range((job.length + 15) // 16 * 16):
                positions[j] += (key < keys[j]) | ((key == keys[j]) & (here < np.int32(j)))
        for i in range(job.length):
            if positions[i] < job.kept:
                order[positions[i]] = i

    @inlined
    def digit(key: Any, byte: int) -> int:
        return ((key ^ ~highest) >> 8 * byte) & (_RADIX - 1)

    @inlined
    def radix_sort(keys: Any, positions: Any, count: int, spare: int) -> Any:
        """Sorts by each byte that the keys do not share, lowest first. Returns where the result lies."""
        counts = _new_counts()
        for i in range(nbytes * _RADIX):
            counts[i] = 0
        for i in range(count):
            for byte in range(nbytes):
                counts[byte * _RADIX + digit(keys[i], byte)] += 1
        for byte in range(nbytes):
            starts, total = counts + byte * _RADIX, 0
            if starts[digit(keys[0], byte)] < count:
                for i in range(_RADIX):
                    starts[i], total = total, total + starts[i]
                for i in range(count):
                    key = keys[i]
                    place = starts[digit(key, byte)]
                    starts[digit(key, byte)] = place + 1
                    keys[spare + place], positions[spare + place] = key, positions[i]
                keys, positions, spare = keys + spare, positions + spare, -spare
        return keys, positions, spare

    @inlined
    def select(job: SortRows, row: Any, order: Any, keys: Any, positions: Any) -> None:
        """Sorts the workspace whenever it fills, and then admits only what beats the last that it keeps."""
        for i in range(job.held):
            keys[i], positions[i] = key_of(row[i], job.flip), i
        count, seen, spare = job.held, job.held, job.held
        while True:
            keys, positions, spare = radix_sort(keys, positions, count, spare)
            if seen == job.length:
                break
            count, last = job.kept, keys[job.kept - 1]
            while count < job.held and seen < job.length:
                key = key_of(row[seen], job.flip)
                if key < last:
                    keys[count], positions[count] = key, seen
                    count += 1
                seen += 1
        for i in range(job.kept):
            order[i] = positions[i]

    sort_row = rank if is_short else select

    def kernel(span: Span, job: SortRows) -> None:
        workspace = job.workspace + span.piece * job.piece_bytes
        positions = _as_positions(workspace + job.piece_bytes // (nbytes + 4) * nbytes)
        for unit in range(span.first, span.last):
            row = typed(job.input) + unit * job.length
            sort_row(job, row, job.order + unit * job.kept, typed(workspace), positions)

    return kernel
