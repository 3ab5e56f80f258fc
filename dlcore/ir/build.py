"""Builds IR operations on `Value`s, for the rules in `dlcore.ops` and the backends' rewrites."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir import layout
from dlcore.ir.dtypes import FLOATS, INT64
from dlcore.ir.formula import Formula
from dlcore.ir.formula import constant as constant_expr
from dlcore.ir.graph import Op, Spec, Value, View, check_size
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Elementwise, Permute, Reduce, Reshape


def constant(array: np.ndarray) -> Value:
    return Value(Spec(array.shape, array.dtype.name), constant=array)


def view(x: Value, shape: Shape) -> Value:
    """Returns the same memory under another shape."""
    return x if x.shape == shape else x.root if x.root.shape == shape else View(shape)(x.root)


def reshape(x: Value, shape: Shape) -> Value:
    """Reshapes in logical order. It moves data only when channels-last memory requires it."""
    from_rows, to_rows = layout.is_row_major(x.shape), layout.is_row_major(shape)
    if (from_rows and to_rows) or (x.ndim == len(shape) and x.shape[:2] == shape[:2]):
        return view(x, shape)
    return Reshape(shape)(x if from_rows or to_rows else Reshape((x.size,))(x))


def permute(x: Value, order: Shape) -> Value:
    return x if order == tuple(range(x.ndim)) else Permute(order)(x)


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        wide = set(sizes) - {1}
        if len(wide) > 1:
            listed = " and ".join(str(shape) for shape in shapes if shape)
            raise UsageError(f"expected shapes that broadcast together, got {listed}")
        result.append(wide.pop() if wide else 1)
    return tuple(result)


def elementwise_multi(
    function: Callable[..., Any], *inputs: Value, shape: Shape | None = None, sum_axes: Shape = ()
) -> tuple[Value, ...]:
    """Applies a pointwise formula with several results, broadcasting as NumPy does."""
    shape = broadcast_shape(*(x.shape for x in inputs)) if shape is None else shape
    formula = Formula.trace(function, [x.dtype for x in inputs])
    ranked = [reshape(x, (1,) * (len(shape) - x.ndim) + x.shape) if x.shape else x for x in inputs]
    formula, used = without_spare_inputs(formula, ranked)
    return Op(Elementwise(formula, shape, sum_axes), used).outputs


def without_spare_inputs(formula: Formula, inputs: Sequence[Value]) -> tuple[Formula, list[Value]]:
    """Returns the formula and its inputs, with duplicate and unused inputs removed."""
    used = list(dict.fromkeys(inputs[position] for position in formula.used_inputs))
    if len(used) == len(inputs):
        return formula, used

    def on_used(*exprs: Any) -> Any:
        return formula(*map(dict(zip(used, exprs, strict=True)).get, inputs))

    return Formula.trace(on_used, [x.dtype for x in used]), used


def scalar(number: float, dtype: str) -> Value:
    """Returns a 0-d constant operand. A literal in the formula would compile a kernel for each value."""
    return constant(np.array(number, dtype))


def elementwise(function: Callable[..., Any], *inputs: Value, shape: Shape | None = None) -> Value:
    """Applies a pointwise formula with one result."""
    (result,) = elementwise_multi(function, *inputs, shape=shape)
    return result


def copy(x: Value) -> Value:
    return elementwise(lambda x: x, x)


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else elementwise(lambda x: x.to(dtype), x)


def full(shape: Shape, number: float, dtype: str) -> Value:
    return elementwise(lambda: constant_expr(number, dtype), shape=shape)


def expand(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else elementwise(lambda x: x, x, shape=shape)


def positions(shape: Shape, axis: int) -> Value:
    """Returns each element's index along `axis` (an iota), ready to broadcast to `shape`."""
    check_size(shape)
    sizes = [size if place == axis else 1 for place, size in enumerate(shape)]
    return constant(np.arange(shape[axis], dtype=np.int64).reshape(sizes))


def reduce(kind: Literal["sum", "max"], x: Value, axes: Shape) -> Value:
    """Reduces over any axes, and keeps them with size 1. Integers and bools give int64."""
    x = x if x.dtype in FLOATS else cast(x, INT64)
    for run in layout.adjacent_runs(x.shape, axes):
        x = Reduce(kind, run)(x)
    return x


def total(x: Value, kind: Literal["sum", "max"] = "sum") -> Value:
    """Reduces to a scalar."""
    return view(reduce(kind, x, tuple(range(x.ndim))), ())


def sum_to(x: Value, shape: Shape) -> Value:
    """Undoes broadcasting: sums `x` down to `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return reshape(reduce("sum", x, tuple(axis for axis in range(x.ndim) if padded[axis] == 1)), shape)
