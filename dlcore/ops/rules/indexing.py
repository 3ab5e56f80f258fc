"""Slices, and indexing by arrays of integers."""

from math import prod
from typing import Any

import numpy as np

from dlcore.compiler.op_graph import Check
from dlcore.errors import IndexingError
from dlcore.ir import build
from dlcore.ir.dtypes import BOOL, FLOATS, INT64, UINT8
from dlcore.ir.formula import Expr, at_least, where
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Gather, Pad, ScatterAdd, Slice, reduced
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
    """The message for a bad index, with {} for that."""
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
    """`sizes` elements along each axis, then reshaped to drop and add axes of size 1."""
    whole = sizes == x.shape and all(step > 0 for step in steps)

    def backward(grad: Value) -> list[Value]:
        grad = build.reshape(grad, sizes)
        return [grad if whole else Pad(starts, steps, x.shape)(grad)]

    return Result(build.reshape(x if whole else Slice(starts, steps, sizes)(x), shape), backward)


def take_rows(x: Value, start: Value, shape: Shape) -> Result:
    """Consecutive rows, reshaped to `shape`. As `start` is a number, one program serves every place."""
    rows, width = x.shape[0], prod(x.shape[1:])
    stacked = prod(shape) // width, *x.shape[1:]
    index = build.elementwise(lambda start, place: start + place, start, build.positions(stacked[:1], 0))
    picked = Gather()(build.view(x, (rows, width)), index)

    def backward(grad: Value) -> list[Value]:
        table = ScatterAdd(rows)(build.view(build.reshape(grad, stacked), picked.shape), index)
        return [build.view(table, x.shape)]

    return Result(build.reshape(build.view(picked, stacked), shape), backward)


def put_slice(x: Value, value: Value, starts: Shape, steps: Shape, sizes: Shape, shape: Shape) -> Result:
    """`x` with `value`, of its dtype and of `shape`, where `take_slice` would read."""
    place = Pad(starts, steps, x.shape)
    inside, spread = place(build.full(sizes, True, BOOL)), place(build.reshape(value, sizes))

    def backward(grad: Value) -> list[Value]:
        outside = build.elementwise(lambda inside, g: where(inside, 0.0, g), inside, grad)
        return [outside, build.reshape(Slice(starts, steps, sizes)(grad), shape)]

    return Result(build.elementwise(where, inside, spread, x), backward)


def put_at(x: Value, value: Value, index: Value, axis: int) -> Result:
    """`x` with `value`, which has its dtype and lacks `axis`, at one index along that axis."""
    size, sizes = x.shape[axis], reduced(x.shape, (axis,))
    check = check_on_device(index, axis, size)
    inside = build.elementwise(
        lambda place, i, size: (place == i) | (place - size == i),
        build.positions(x.shape, axis),
        index,
        build.scalar(size, INT64),
    )

    def backward(grad: Value) -> list[Value]:
        outside, part = build.elementwise_multi(
            lambda inside, g: (where(inside, 0.0, g), where(inside, g, 0.0)), inside, grad
        )
        return [outside, build.reshape(build.reduce("sum", part, (axis,)), value.shape)]

    return Result(build.elementwise(where, inside, build.reshape(value, sizes), x), backward, checks=[check])


def take(x: Value, *arguments: Any) -> Result:
    """`x` indexed along `axes` by integer arrays that broadcast together, placed as PyTorch places them."""
    *indices, axes = arguments
    picked = build.broadcast_shape(*(index.shape for index in indices))
    row, checks = build.full(picked, 0, INT64), []
    for axis, index in zip(axes, indices, strict=True):
        checks.append(check_on_device(index, axis, x.shape[axis]))
        row = build.elementwise(_next_digit, row, index, build.scalar(x.shape[axis], INT64))
    row = build.reshape(row, (row.size,))

    others = tuple(axis for axis in range(x.ndim) if axis not in axes)
    rest = tuple(x.shape[axis] for axis in others)
    moved = build.permute(x, axes + others)
    table_shape = (prod(x.shape[axis] for axis in axes), prod(rest))
    # Neighbouring indices leave their result where they stood; scattered ones put it first.
    before = {sum(other < axis for other in others) for axis in axes}
    lead = before.pop() if len(before) == 1 else 0
    count = len(picked)
    order = (*range(count, count + lead), *range(count), *range(count + lead, count + len(rest)))
    # Whole rows move as they lie in memory, so that picking a batch of images does not rearrange them all.
    recast, stacked = build.view if len(axes) == 1 else build.reshape, (row.size, *rest)
    rows = Gather()(recast(moved, table_shape), row)

    def backward(grad: Value) -> list[Value]:
        grad_rows = recast(build.reshape(build.permute(grad, _inverse(order)), stacked), rows.shape)
        table = ScatterAdd(table_shape[0])(grad_rows, row)
        return [build.permute(recast(table, moved.shape), _inverse(axes + others))]

    output = build.permute(build.reshape(recast(rows, stacked), picked + rest), order)
    return Result(output, backward, checks=checks)


def _next_digit(row: Expr, index: Expr, size: Expr) -> Expr:
    return row * size + where(index < 0, index + size, index)


def _inverse(order: Shape) -> Shape:
    return tuple(order.index(axis) for axis in range(len(order)))
