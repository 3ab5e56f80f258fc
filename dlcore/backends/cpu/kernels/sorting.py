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


def argsort(method: str, dtype: str) -> Callable[[Span, SortRows], None]:
    """A unit is one row. `method` names one of the functions inside."""
    nbytes, is_float = np.dtype(dtype).itemsize, np.dtype(dtype).kind == "f"
    integer = np.dtype(f"int{8 * nbytes}").type
    typed, highest = pointer_cast(getattr(types, integer.__name__)), int(np.iinfo(integer).max)
    infinity = int(np.array(np.inf, dtype).view(integer)) if is_float else 0

    @inlined
    def key_of(bits: Any, flip: int) -> Any:
        if is_float:
            magnitude = bits & highest
            return integer(
                (highest if magnitude > infinity else -magnitude if bits < 0 else magnitude) ^ flip
            )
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
    def select(job: SortRows, row: Any, order: Any, keys: Any, positions: Any) -> None:
        """Keeps the first `kept` so far in order. Most elements are only compared with the last of them."""
        last = job.kept - 1
        for i in range(job.length):
            key = key_of(row[i], job.flip)
            if i <= last or key < keys[last]:
                place = min(i, last)
                while place and key < keys[place - 1]:
                    keys[place], order[place] = keys[place - 1], order[place - 1]
                    place -= 1
                keys[place], order[place] = key, i

    @inlined
    def digit(key: Any, byte: int) -> int:
        return ((key ^ ~highest) >> 8 * byte) & (_RADIX - 1)

    @inlined
    def radix(job: SortRows, row: Any, order: Any, keys: Any, positions: Any) -> None:
        """Sorts by each byte in turn, lowest first. It skips a byte that all keys share."""
        counts, new_keys, new_positions = _new_counts(), keys + job.length, positions + job.length
        for i in range(nbytes * _RADIX):
            counts[i] = 0
        for i in range(job.length):
            key = key_of(row[i], job.flip)
            keys[i], positions[i] = key, i
            for byte in range(nbytes):
                counts[byte * _RADIX + digit(key, byte)] += 1
        for byte in range(nbytes):
            starts, total = counts + byte * _RADIX, 0
            if starts[digit(keys[0], byte)] < job.length:
                for i in range(_RADIX):
                    starts[i], total = total, total + starts[i]
                for i in range(job.length):
                    key = keys[i]
                    place = starts[digit(key, byte)]
                    starts[digit(key, byte)] = place + 1
                    new_keys[place], new_positions[place] = key, positions[i]
                keys, new_keys, positions, new_positions = new_keys, keys, new_positions, positions
        for i in range(job.kept):
            order[i] = positions[i]

    sort_row = {"rank": rank, "select": select, "radix": radix}[method]

    def kernel(span: Span, job: SortRows) -> None:
        workspace = job.workspace + span.piece * job.piece_bytes
        positions = _as_positions(workspace + job.piece_bytes // (nbytes + 4) * nbytes)
        for unit in range(span.first, span.last):
            row = typed(job.input) + unit * job.length
            sort_row(job, row, job.order + unit * job.kept, typed(workspace), positions)

    return kernel
