"""Gathers rows by index, and scatters them back."""

from collections.abc import Callable
from typing import Any

from numba import types

from dlcore.backends.cpu.kernels.building import inlined
from dlcore.backends.cpu.kernels.vectors import load, pointer_cast, prefetch, stack_array, store_part
from dlcore.backends.cpu.lowering.indexing import GatherRows, ScatterRows
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.backends.cpu.target import LANES

_INDICES_AT_ONCE, _ROWS_AHEAD = 2048, 6
_new_positions = stack_array(types.int64, _INDICES_AT_ONCE)
_UPDATES = {
    "set": inlined(lambda old, new: new),
    "add": inlined(lambda old, new: old + new),
    "multiply": inlined(lambda old, new: old * new),
}


def gather(dtype: str, is_one_wide: bool) -> Callable[[Span, GatherRows], None]:
    """A unit is one index."""
    typed = pointer_cast(getattr(types, dtype))

    def kernel(span: Span, job: GatherRows) -> None:
        table, width = typed(job.table), 1 if is_one_wide else job.width
        for unit in range(span.first, span.last):
            row, result = job.indices[unit], typed(job.result) + unit * width
            if not 0 <= row < job.rows:
                for i in range(width):
                    result[i] = 0
            elif is_one_wide:
                result[0] = table[row]
            else:
                for start in range(0, width, LANES):
                    store_part(result + start, load(table + (row * width + start)), width - start)

    return kernel


def scatter(kind: str, dtype: str, is_one_wide: bool) -> Callable[[Span, ScatterRows], None]:
    """A unit is one row of the result. Each piece reads a table's indices and applies its own, in order."""
    typed, update = pointer_cast(getattr(types, dtype)), _UPDATES[kind]

    @inlined
    def update_elements(job: ScatterRows, table: Any, source: Any, index: Any, low: int, high: int) -> None:
        for position in range(job.updates):
            row = index[position]
            if (low <= row) & (row < high):
                table[row] = update(table[row], source[position])

    @inlined
    def update_rows(job: ScatterRows, table: Any, source: Any, index: Any, low: int, high: int) -> None:
        own, width = _new_positions(), job.width
        for first in range(0, job.updates, _INDICES_AT_ONCE):
            count = 0
            for position in range(first, min(first + _INDICES_AT_ONCE, job.updates)):
                own[count] = position  # With no branch, which could not be predicted.
                count += (low <= index[position]) & (index[position] < high)
            for k in range(count):
                new, row = source + own[k] * width, table + index[own[k]] * width
                later = source + own[min(k + _ROWS_AHEAD, count - 1)] * width
                for start in range(0, width, LANES):
                    prefetch(later + start)
                    store_part(row + start, update(load(row + start), load(new + start)), width - start)

    update_table = update_elements if is_one_wide else update_rows

    def kernel(span: Span, job: ScatterRows) -> None:
        tables, result, rows, width = typed(job.tables), typed(job.result), job.rows, job.width
        for batch in range(span.first // rows, (span.last - 1) // rows + 1):
            low, high = max(span.first - batch * rows, 0), min(span.last - batch * rows, rows)
            old, table = tables + batch * rows * width, result + batch * rows * width
            if job.starts_at_zero:
                for i in range(low * width, high * width):
                    table[i] = 0
            else:
                for i in range(low * width, high * width):
                    table[i] = old[i]
            source = typed(job.source) + batch * job.updates * width
            update_table(job, table, source, job.indices + batch * job.updates, low, high)

    return kernel
