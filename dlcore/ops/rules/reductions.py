"""Sums, means, maxima and softmax."""

from math import prod

from dlcore.ir import build
from dlcore.ir.dtypes import FLOATS, INT64
from dlcore.ir.formula import where
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Reduce, Softmax
from dlcore.ops.rules import Result, axis_of, expect, expect_floats

type Dims = int | Shape | None


def axes_of(x: Value, dims: Dims) -> Shape:
    if dims is None or (isinstance(dims, tuple) and not dims):
        return tuple(range(x.ndim))
    axes = tuple(axis_of(dim, x.ndim) for dim in (dims if isinstance(dims, tuple) else (dims,)))
    expect(len(set(axes)) == len(axes), "each dimension at most once", dims)
    return axes if x.shape else ()


def _without(x: Value, axes: Shape, keepdim: bool) -> Value:
    return x if keepdim else build.reshape(x, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


def _expect_elements(x: Value, axes: Shape) -> None:
    expect(
        all(x.shape[axis] for axis in axes), "at least one element to take the maximum of", f"shape {x.shape}"
    )


def total(x: Value, dims: Dims, keepdim: bool) -> Result:
    axes = axes_of(x, dims)
    sums = build.reduce("sum", x, axes)
    return Result(
        _without(sums, axes, keepdim), lambda grad: [build.expand(build.reshape(grad, sums.shape), x.shape)]
    )


def mean(x: Value, dims: Dims, keepdim: bool) -> Result:
    expect_floats(input=x)
    axes = axes_of(x, dims)
    count = build.scalar(prod(x.shape[axis] for axis in axes), x.dtype)
    means = build.elementwise(lambda total, n: total / n, build.reduce("sum", x, axes), count)
    return Result(
        _without(means, axes, keepdim),
        lambda grad: [
            build.elementwise(lambda g, n: g / n, build.reshape(grad, means.shape), count, shape=x.shape)
        ],
    )


def _ranked(x: Value, smallest: bool) -> Value:
    """Returns values whose maximum is the wanted extreme. Applying this twice gives the values back."""
    if x.dtype in FLOATS:
        return build.elementwise(lambda x: -x, x) if smallest else x
    x = build.cast(x, INT64)
    return build.elementwise(lambda x: -1 - x, x) if smallest else x  # The lowest int64 has no negative.


def _extreme(x: Value, axes: Shape, smallest: bool) -> Value:
    _expect_elements(x, axes)
    return build.cast(_ranked(build.reduce("max", _ranked(x, smallest), axes), smallest), x.dtype)


def _place_of_extreme(x: Value, axis: int, smallest: bool) -> Value:
    _expect_elements(x, (axis,))
    return Reduce("argmax", (axis,))(_ranked(x, smallest))


def extreme(x: Value, dims: Dims, keepdim: bool, smallest: bool, nans_tie: bool = False) -> Result:
    """Finds the maximum or minimum. Equal extremes share the gradient.

    If there are NaNs, the gradient is NaN, as in `amax`, or with `nans_tie` they share it, as in `max`.
    """
    axes = axes_of(x, dims)
    best = _extreme(x, axes, smallest)

    def backward(grad: Value) -> list[Value]:
        ties = build.elementwise(
            lambda x, best: ((x == best) | ((x != x) & nans_tie)).to(grad.dtype), x, best
        )
        count = build.reduce("sum", ties, axes)
        return [
            build.elementwise(lambda g, tie, n: g * tie / n, build.reshape(grad, best.shape), ties, count)
        ]

    return Result(_without(best, axes, keepdim), backward)


def extreme_along(x: Value, dim: int, keepdim: bool, smallest: bool) -> Result:
    """Finds the extreme along one dimension, and its index. The first of equals takes the gradient."""
    expect(x.shape, "a tensor with at least one dimension", "a scalar")
    axis = axis_of(dim, x.ndim)
    place = _place_of_extreme(x, axis, smallest)

    def backward(grad: Value) -> list[Value]:
        operands = build.reshape(grad, place.shape), place, build.positions(x.shape, axis)
        return [build.elementwise(lambda g, place, here: where(here == place, g, 0.0), *operands)]

    best = _extreme(x, (axis,), smallest)
    return Result(_without(best, (axis,), keepdim), backward, [_without(place, (axis,), keepdim)])


def index_of_extreme(x: Value, dim: int | None, keepdim: bool, smallest: bool) -> Result:
    if dim is None or not x.shape:
        place = _place_of_extreme(build.reshape(x, (x.size,)), 0, smallest)
        return Result(build.view(place, (1,) * x.ndim if keepdim else ()))
    axis = axis_of(dim, x.ndim)
    return Result(_without(_place_of_extreme(x, axis, smallest), (axis,), keepdim))


def softmax(x: Value, dim: int, log: bool) -> Result:
    expect_floats(input=x)
    expect(x.shape, "an input with at least one dimension", "a scalar")
    return Result(Softmax(axis_of(dim, x.ndim), log)(x))
