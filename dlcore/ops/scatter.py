"""Gathers and scatters along one dimension. Indices are checked on the device."""

from typing import Any

import numpy as np

from dlcore.compiler.op_graph import Check
from dlcore.ir import build
from dlcore.ir.dtypes import FLOATS, INT32, INT64
from dlcore.ir.formula import where
from dlcore.ir.graph import Value
from dlcore.ir.indexing import Scatter, ScatterKind
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Gather, Pad, Slice
from dlcore.ops.core import TensorBase, apply
from dlcore.ops.rules import PythonScalar, Result, axis_of, expect
from dlcore.ops.rules.indexing import around, check_on_device, gather_along, take


def gather(input: TensorBase, dim: int, index: TensorBase, *, sparse_grad: bool = False) -> Any:
    """Picks elements along `dim`. For a matrix and `dim=1`, `result[i, j] = input[i, index[i, j]]`.

    `index` has as many dimensions as `input`, and is no larger in the others. The result has its shape.
    """
    expect(not sparse_grad, "sparse_grad to be False, since gradients are dense", sparse_grad)
    return apply(_gather, (input, index), (dim,))


def take_along_dim(input: TensorBase, indices: TensorBase, dim: int | None = None) -> Any:
    """Gathers with `indices` and `input` broadcast together. Negative indices count from the end.

    Without `dim`, both are flattened first.
    """
    return apply(_take_along_dim, (input, indices), (dim,))


def index_select(input: TensorBase, dim: int, index: TensorBase) -> Any:
    """Picks the slices along `dim` that the vector `index` names."""
    return apply(_index_select, (input, index), (dim,))


def scatter(
    input: Any, dim: int, index: TensorBase, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Any:
    """Returns `input` with `src` written along `dim`: for `dim=1`, `result[i, index[i, j]] = src[i, j]`.

    Args:
        index: Has as many dimensions as `input`. Where it repeats a place, the last value stays.
        src: A tensor of the input's dtype, at least as large as `index` in each dimension, or a number.
        value: Another name for a number as `src`.
        reduce: "add" or "multiply" combines the values with those of `input`, in order.
    """
    expect((src is None) != (value is None), "one of src and value", "neither" if src is None else "both")
    expect(reduce in (None, "add", "multiply"), 'reduce to be "add", "multiply" or None', repr(reduce))
    src = value if src is None else src
    if isinstance(src, int | float | np.generic):
        src = input._cast_value(src)
    return apply(_scatter, (input, index, src), (dim, reduce or "set"))


def scatter_(
    input: Any, dim: int, index: TensorBase, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Any:
    """Does `scatter` in place."""
    return input._write(scatter(input, dim, index, src, value=value, reduce=reduce))


def scatter_add(input: Any, dim: int, index: TensorBase, src: TensorBase) -> Any:
    """Returns `input` with `src` added where `scatter` would write it. Repeated places add up in order."""
    return scatter(input, dim, index, src, reduce="add")


def scatter_add_(input: Any, dim: int, index: TensorBase, src: TensorBase) -> Any:
    """Does `scatter_add` in place."""
    return input._write(scatter_add(input, dim, index, src))


def index_add(input: Any, dim: int, index: TensorBase, source: TensorBase, *, alpha: float = 1) -> Any:
    """Returns `input` with slice `i` of `alpha * source` added to slice `index[i]`, along `dim`.

    `index` is a vector. `source` has its length in `dim`, and the sizes of `input` elsewhere.
    """
    factor = None if alpha == 1 else input._cast_value(alpha)
    return apply(_index_add, (input, index, source, factor), (dim,))


def index_add_(input: Any, dim: int, index: TensorBase, source: TensorBase, *, alpha: float = 1) -> Any:
    """Does `index_add` in place."""
    return input._write(index_add(input, dim, index, source, alpha=alpha))


# Rules


def _at_least_1d(x: Value) -> Value:
    return build.reshape(x, x.shape or (1,))


def _checked(index: Value, x: Value, axis: int, from_end: bool = False) -> tuple[Value, Check]:
    """Returns the index as int64, and the check of its range."""
    is_tensor = index is not None and not isinstance(index, PythonScalar)
    expect(is_tensor, "a tensor as the index", "None" if index is None else "a number")
    expect(index.dtype in (INT32, INT64) or not index.size, "an index of int64 or int32", index.dtype)
    index = build.cast(_at_least_1d(index), INT64)
    return index, check_on_device(index, axis, (x.shape or (1,))[axis], from_end)


def _expect_within(index: Value, x: Value, name: str, axis: int | None = None) -> None:
    got = f"shapes {index.shape} and {x.shape}"
    expect(index.ndim == x.ndim, f"an index with as many dimensions as {name}", got)
    fits = all(a == axis or size <= x.shape[a] for a, size in enumerate(index.shape))
    expect(fits, f"an index no larger than {name}" + f" outside dimension {axis}" * (axis is not None), got)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _corner(x: Value, shape: Shape) -> Value:
    """Cuts `x` down to `shape`, or pads it with zeros up to that."""
    kind = Slice if all(size <= own for size, own in zip(shape, x.shape, strict=True)) else Pad
    return x if x.shape == shape else kind((0,) * x.ndim, (1,) * x.ndim, shape)(x)


def _gather(x: Value, index: Value, dim: int) -> Result:
    axis = axis_of(dim, x.ndim)
    places, check = _checked(index, x, axis)
    if not index.size:  # PyTorch then takes any shape.
        return Result(build.reshape(_corner(build.reshape(x, (x.size,)), (0,)), index.shape))
    x = _at_least_1d(x)
    _expect_within(places, x, "the input", axis)
    picked = gather_along(_corner(x, _resized(places.shape, axis, x.shape[axis])), axis, places)
    return Result(build.reshape(picked, index.shape), checks=[check])


def _take_along_dim(x: Value, index: Value, dim: int | None) -> Result:
    expect(index is not None, "a tensor as the indices", None)
    if dim is None:
        x, index, dim = build.reshape(x, (x.size,)), build.reshape(index, (index.size,)), 0
    got = f"shapes {index.shape} and {x.shape}"
    expect(index.ndim == x.ndim > 0, "indices with as many dimensions as the input, and at least one", got)
    axis = axis_of(dim, x.ndim)
    index, check = _checked(index, x, axis, from_end=True)
    size = build.scalar(x.shape[axis], INT64)
    index = build.elementwise(lambda i, size: where(i < 0, i + size, i), index, size)
    others = build.broadcast_shape(_resized(x.shape, axis, 1), _resized(index.shape, axis, 1))
    x, index = (build.expand(part, _resized(others, axis, part.shape[axis])) for part in (x, index))
    return Result(gather_along(x, axis, index), checks=[check])


def _checked_vector(index: Value, x: Value, axis: int) -> tuple[Value, Check]:
    vector, check = _checked(index, x, axis)
    expect(vector.ndim == 1, "an index with at most one dimension", f"shape {index.shape}")
    return vector, check


def _index_select(x: Value, index: Value, dim: int) -> Result:
    axis = axis_of(dim, x.ndim)
    index, check = _checked_vector(index, x, axis)
    expect(x.shape or index.size == 1, "one index for a scalar tensor", index.size)
    if axis == 0 and x.shape:
        return Result(take(x, index, (0,)).output, checks=[check])
    outer, size, inner = around(x.shape or (1,), axis)
    operands = build.positions((outer, 1), 0), build.scalar(size, INT64), index
    rows = build.elementwise(lambda line, size, i: line * size + i, *operands)
    picked = Gather()(build.reshape(x, (outer * size, inner)), build.reshape(rows, (rows.size,)))
    return Result(build.reshape(picked, x.shape and _resized(x.shape, axis, index.size)), checks=[check])


def _scattered(kind: ScatterKind, x: Value, tables: Shape, source: Value, index: Value) -> Value:
    """Applies `Scatter` to `x`, which it sees under the shape `tables`."""
    dtype = x.dtype if kind == "set" or x.dtype in FLOATS else INT64
    source = build.reshape(build.cast(source, dtype), (*index.shape, tables[2]))
    result = Scatter(kind)(build.reshape(build.cast(x, dtype), tables), source, index)
    return build.cast(build.reshape(result, x.shape), x.dtype)


def _scatter(x: Value, index: Value, source: Value, dim: int, kind: ScatterKind) -> Result:
    axis, target = axis_of(dim, x.ndim), _at_least_1d(x)
    index, check = _checked(index, x, axis)
    if isinstance(source, PythonScalar):
        source = build.expand(build.cast(source, x.dtype), index.shape)
    expect(source.dtype == x.dtype, f"a src of the input's dtype, {x.dtype}", source.dtype)
    if not index.size:  # PyTorch then takes any shape.
        return Result(build.copy(x))
    _expect_within(index, target, "the input", axis)
    _expect_within(index, _at_least_1d(source), "src")
    # An index that is smaller than the input is padded with -1, which does nothing.
    shape = _resized(target.shape, axis, index.shape[axis])
    source = _corner(_corner(_at_least_1d(source), index.shape), shape)
    index = _corner(build.elementwise(lambda i: i + 1, index), shape)
    outer, count, inner = lines = around(shape, axis)
    places = build.elementwise(
        lambda i, column, inner: (i - 1) * inner + column,
        *(build.reshape(index, lines), build.positions(lines, 2), build.scalar(inner, INT64)),
    )
    tables = outer, target.shape[axis] * inner, 1
    result = _scattered(kind, x, tables, source, build.reshape(places, (outer, count * inner)))
    return Result(result, checks=[check])


def _index_add(x: Value, index: Value, source: Value, alpha: Value | None, dim: int) -> Result:
    axis, shape = axis_of(dim, x.ndim), x.shape or (1,)
    index, check = _checked_vector(index, x, axis)
    expect(source is not None and source.dtype == x.dtype, f"a source of {x.dtype}", source and source.dtype)
    expected = _resized(shape, axis, index.size) if x.shape else ()
    expect(source.shape == expected, f"a source of shape {expected}", source.shape)
    expect(x.shape or index.size == 1, "one index for a scalar tensor", index.size)
    if alpha is not None:
        source = build.elementwise(lambda source, alpha: source * alpha, source, alpha)
    tables = around(shape, axis)
    index = build.expand(index, (tables[0], index.size))
    return Result(_scattered("add", x, tables, source, index), checks=[check])
