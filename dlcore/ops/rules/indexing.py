"""Rules that read and write slices, and index by arrays of integers."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from dlcore.compiler.op_graph import Check
from dlcore.errors import IndexingError
from dlcore.ir import build
from dlcore.ir.dtypes import BOOL, FLOATS, INT64, UINT8
from dlcore.ir.formula import Expr, at_least, where
from dlcore.ir.graph import Value
from dlcore.ir.indexing import Scatter
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Gather, Pad, Slice, reduced
from dlcore.ops.rules import Result, expect

_NO_INDEX = -(2**63)


def range_check(indices: Value, is_bad: Value, error: Any, message: str) -> Check:
    """Fails where `is_bad` holds anywhere, and reports the largest such index."""
    if not indices.size:
        return Check(build.full((), False, BOOL), build.scalar(0, INT64), error, message)
    bad = build.elementwise(
        lambda i, bad: where(bad, at_least(i.to(INT64), _NO_INDEX + 1), _NO_INDEX), indices, is_bad
    )
    worst = build.total(bad, "max")
    return Check(build.elementwise(lambda worst: worst != _NO_INDEX, worst), worst, error, message)


def _expect_integers(dtype: str) -> None:
    expect(dtype not in FLOATS, "integer or bool indices", dtype)
    is_ambiguous = dtype == UINT8  # PyTorch reads it as a mask, and NumPy as integers.
    expect(not is_ambiguous, "an index made with .long(), or a mask made with .bool()", UINT8)


def out_of_range(axis: int, size: int) -> str:
    """Returns the message for a bad index, with {} in place of the index."""
    return f"index {{}} is out of range for dimension {axis} of size {size}"


def check_on_host(index: np.ndarray, axis: int, size: int) -> None:
    _expect_integers(index.dtype.name)
    if (bad := index[(index < -size) | (index >= size)]).size:
        raise IndexingError(out_of_range(axis, size).format(bad.max()))


def check_on_device(index: Value, axis: int, size: int, from_end: bool = True) -> Check:
    """Checks the indices into an axis. Negative ones pass if they may count `from_end`."""
    _expect_integers(index.dtype)
    low, high = build.scalar(-size if from_end else 0, INT64), build.scalar(size, INT64)
    is_bad = build.elementwise(lambda i, low, high: (i < low) | (i >= high), index, low, high)
    return range_check(index, is_bad, IndexingError, out_of_range(axis, size))


def around(shape: Shape, axis: int) -> Shape:
    """Merges the axes on each side of one, into the shape (outer, along, inner)."""
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


def gather_along(x: Value, axis: int, index: Value) -> Value:
    """Picks elements along an axis. `index` is int64, and has the sizes of `x` in the other axes."""
    _, _, inner = lines = around(index.shape, axis)
    places = build.elementwise(
        lambda i, line, column, size, inner: (line * size + i) * inner + column,
        *(build.reshape(index, lines), build.positions(lines, 0), build.positions(lines, 2)),
        *(build.scalar(x.shape[axis], INT64), build.scalar(inner, INT64)),
    )
    picked = Gather()(build.reshape(x, (x.size, 1)), build.reshape(places, (index.size,)))
    return build.reshape(picked, index.shape)


def take_slice(x: Value, starts: Shape, steps: Shape, sizes: Shape, shape: Shape) -> Result:
    """Reads `sizes` elements along each axis, then reshapes to drop and add axes of size 1."""
    whole = sizes == x.shape and all(step > 0 for step in steps)
    return Result(build.reshape(x if whole else Slice(starts, steps, sizes)(x), shape))


def take_rows(x: Value, start: Value, shape: Shape) -> Result:
    """Reads consecutive rows, reshaped to `shape`.

    `start` is a run-time scalar, so one program serves all.
    """
    rows, width = x.shape[0], prod(x.shape[1:])
    stacked = prod(shape) // width, *x.shape[1:]
    index = build.elementwise(lambda start, place: start + place, start, build.positions(stacked[:1], 0))
    picked = Gather()(build.view(x, (rows, width)), index)
    return Result(build.reshape(build.view(picked, stacked), shape))


def put_slice(x: Value, value: Value, starts: Shape, steps: Shape, sizes: Shape, shape: Shape) -> Result:
    """Returns `x` with `value`, of its dtype and of `shape`, where `take_slice` would read."""
    place = Pad(starts, steps, x.shape)
    inside, spread = place(build.full(sizes, True, BOOL)), place(build.reshape(value, sizes))

    def backward(grad: Value) -> list[Value]:  # The derived one would mask the part before slicing it.
        outside = build.elementwise(lambda inside, g: where(inside, 0.0, g), inside, grad)
        return [outside, build.reshape(Slice(starts, steps, sizes)(grad), shape)]

    return Result(build.elementwise(where, inside, spread, x), backward)


def put_at(x: Value, value: Value, index: Value, axis: int) -> Result:
    """Returns `x` with `value`, which has its dtype and lacks `axis`, at one index along that axis."""
    size, sizes = x.shape[axis], reduced(x.shape, (axis,))
    check = check_on_device(index, axis, size)
    inside = build.elementwise(
        lambda place, i, size: (place == i) | (place - size == i),
        build.positions(x.shape, axis),
        index,
        build.scalar(size, INT64),
    )
    return Result(build.elementwise(where, inside, build.reshape(value, sizes), x), checks=[check])


class _Table:
    """Sees a tensor as a table with a row for each combination of indices along `axes`."""

    def __init__(self, x: Value, indices: Sequence[Value], axes: Shape) -> None:
        picked = build.broadcast_shape(*(index.shape for index in indices))
        row, self.checks = build.full(picked, 0, INT64), []
        for axis, index in zip(axes, indices, strict=True):
            self.checks.append(check_on_device(index, axis, x.shape[axis]))
            row = build.elementwise(_next_digit, row, index, build.scalar(x.shape[axis], INT64))
        self.index = build.reshape(row, (row.size,))
        others = tuple(axis for axis in range(x.ndim) if axis not in axes)
        rest = tuple(x.shape[axis] for axis in others)
        self._moved, self._shape = axes + others, tuple(x.shape[axis] for axis in axes) + rest
        self._stacked, self._picked = (row.size, *rest), picked + rest
        self._order = _result_order(axes, len(picked), x.ndim)
        # Whole rows move as they lie in memory, so that picking some images does not rearrange them all.
        self._recast = build.view if len(axes) == 1 else build.reshape
        self.size = prod(x.shape[axis] for axis in axes), prod(rest)

    def from_tensor(self, x: Value) -> Value:
        return self._recast(build.permute(x, self._moved), self.size)

    def to_tensor(self, table: Value) -> Value:
        return build.permute(self._recast(table, self._shape), _inverse(self._moved))

    def rows_to_part(self, rows: Value) -> Value:
        return build.permute(build.reshape(self._recast(rows, self._stacked), self._picked), self._order)

    def part_to_rows(self, part: Value) -> Value:
        stacked = build.reshape(build.permute(part, _inverse(self._order)), self._stacked)
        return self._recast(stacked, (self.index.size, self.size[1]))

    def with_rows(self, table: Value, rows: Value) -> Value:
        operands = (build.reshape(x, (1, *x.shape)) for x in (table, rows, self.index))
        return build.reshape(Scatter("set")(*operands), table.shape)


def _result_order(axes: Shape, index_rank: int, rank: int) -> Shape:
    """Neighbouring indices leave their result's axes where they stood. Scattered ones put them first."""
    lead = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    rest = range(index_rank, index_rank + rank - len(axes))
    return (*rest[:lead], *range(index_rank), *rest[lead:])


def taken_shape(shape: Shape, indices: Sequence[Shape], axes: Shape) -> Shape:
    """Returns the shape that `take` gives, from those of its operands."""
    picked = build.broadcast_shape(*indices)
    sizes = (*picked, *(size for axis, size in enumerate(shape) if axis not in axes))
    return tuple(sizes[axis] for axis in _result_order(axes, len(picked), len(shape)))


def take(x: Value, *arguments: Any) -> Result:
    """Indexes `x` along ascending `axes` by integer arrays that broadcast together, as PyTorch does."""
    *indices, axes = arguments
    table = _Table(x, indices, axes)
    return Result(table.rows_to_part(Gather()(table.from_tensor(x), table.index)), checks=table.checks)


def put(x: Value, value: Value, *arguments: Any) -> Result:
    """Returns `x` with `value` where `take` would read. Of equal indices, only the last has any effect."""
    *indices, axes = arguments
    table = _Table(x, indices, axes)
    rows = table.part_to_rows(value)

    def backward(grad: Value) -> list[Value]:
        grads, ordinals = table.from_tensor(grad), build.positions((table.index.size, 1), 0)
        last = Gather()(table.with_rows(build.full((table.size[0], 1), 0, INT64), ordinals), table.index)
        written = build.elementwise(
            lambda g, ordinal, last: where(ordinal == last, g, 0.0),
            Gather()(grads, table.index),
            ordinals,
            last,
        )
        kept = table.with_rows(grads, build.full(rows.shape, 0, grad.dtype))
        return [table.to_tensor(kept), table.rows_to_part(written)]

    return Result(table.to_tensor(table.with_rows(table.from_tensor(x), rows)), backward, checks=table.checks)


def _next_digit(row: Expr, index: Expr, size: Expr) -> Expr:
    return row * size + where(index < 0, index + size, index)


def _inverse(order: Shape) -> Shape:
    return tuple(order.index(axis) for axis in range(len(order)))
