"""Normalises each sample by its own statistics. Layer norm is group norm of rows, with one group."""

from math import prod

from dlcore.ir import build
from dlcore.ir.formula import sqrt
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Slice, reduced
from dlcore.ops.rules import Result, expect, expect_floats


class _Groups:
    """The groups of channels in a value of shape (N, C, ...)."""

    def __init__(self, x: Value, count: int) -> None:
        self.cells = tuple(range(2, x.ndim))
        self.split, self.channels = (x.shape[0], count, x.shape[1] // count), reduced(x.shape, self.cells)
        self.size = build.scalar(prod(x.shape[1:]) // count, x.dtype)

    def _spread(self, each: Value) -> Value:
        """From one value for each sample's group, to a shape that broadcasts over its elements."""
        each = build.view(each, (*self.split[:2], 1))
        if self.split[1] == 1:
            return build.view(each, reduced(self.channels, (1,)))
        return build.view(build.expand(each, self.split), self.channels)

    def first(self, x: Value) -> Value:
        ones = (1,) * len(self.cells)
        return self._spread(Slice((0,) * x.ndim, (1, self.split[2], *ones), (*self.split[:2], *ones))(x))

    def mean(self, x: Value) -> Value:
        """`x` may be summed over its cells already."""
        sums = build.reduce("sum", x, self.cells)
        # A view would keep the sum from fusing with its terms.
        sums = build.reduce(
            "sum", *((sums, (1,)) if self.split[1] == 1 else (build.view(sums, self.split), (2,)))
        )
        return self._spread(build.elementwise(lambda total, n: total / n, sums, self.size))


def _normalized(x: Value, weight: Value | None, bias: Value | None, eps: Value, count: int) -> Result:
    """`weight` and `bias` have shape (C,)."""
    if not x.size:
        zeros = build.full(x.shape[1:2], 0, x.dtype)
        return Result(x, lambda grad: [grad, zeros, zeros])
    groups, others = _Groups(x, count), (0, *range(2, x.ndim))
    gain, shift = (
        build.full((), default, x.dtype) if given is None else build.view(given, reduced(x.shape, others))
        for given, default in ((weight, 1), (bias, 0))
    )
    # Distances from one element of the group keep their digits, however far from 0 the group lies.
    first = groups.first(x)
    offset = groups.mean(build.elementwise(lambda x, first: x - first, x, first))

    def centred() -> Value:
        """Made anew for each use, so that it fuses with that use and is never stored."""
        return build.elementwise(lambda x, first, offset: x - first - offset, x, first, offset)

    variance = groups.mean(build.elementwise(lambda c: c * c, centred()))
    scale = build.elementwise(lambda variance, eps: 1 / sqrt(variance + eps), variance, eps)
    y = build.elementwise(
        lambda c, scale, gain, shift: c * scale * gain + shift, centred(), scale, gain, shift
    )

    def backward(grad: Value) -> list[Value]:
        def sums_over(axes: Shape) -> tuple[Value, ...]:
            terms = (lambda g, c, scale: (g * (c * scale), g)), grad, centred(), scale
            return build.elementwise_multi(
                *terms, sum_axes=axes if any(x.shape[axis] > 1 for axis in axes) else ()
            )

        shared, totals = sums_over(groups.cells)
        level, tilt = (
            groups.mean(build.elementwise(lambda s, w: s * w, sums, gain)) for sums in (totals, shared)
        )
        x_grad = build.elementwise(
            lambda g, c, scale, gain, level, tilt: (g * gain - level - c * scale * tilt) * scale,
            *(grad, centred(), scale, gain, level, tilt),
        )
        by_channel = (shared, totals) if groups.cells else sums_over((0,))
        return [x_grad, *(build.view(build.reduce("sum", sums, (0,)), x.shape[1:2]) for sums in by_channel)]

    return Result(y, backward)


def _expect_affine(x: Value, weight: Value | None, bias: Value | None, shape: Shape) -> None:
    expect_floats(input=x, weight=weight, bias=bias)
    for name, given in (("weight", weight), ("bias", bias)):
        if given is not None:
            expected = f"a {name} of shape {shape} for an input of shape {x.shape}"
            expect(given.shape == shape, expected, f"shape {given.shape}")


def group_norm(x: Value, weight: Value | None, bias: Value | None, eps: Value, count: int) -> Result:
    fits = x.ndim >= 2 and x.shape[1] % count == 0
    expect(
        fits, f"an input of shape (N, C, ...) whose channels divide into {count} groups", f"shape {x.shape}"
    )
    expect(0 not in x.shape[1:], "an input whose samples are not empty", f"shape {x.shape}")
    _expect_affine(x, weight, bias, x.shape[1:2])
    return _normalized(x, weight, bias, eps, count)


def layer_norm(x: Value, weight: Value | None, bias: Value | None, eps: Value, shape: Shape) -> Result:
    expect(x.shape[-len(shape) :] == shape, f"an input whose shape ends in {shape}", f"shape {x.shape}")
    _expect_affine(x, weight, bias, shape)
    # The order within a row does not matter, so whole images stay as they lie in memory.
    recast = build.view if x.ndim - len(shape) <= 1 else build.reshape
    sample, size = (1,) * (x.ndim - len(shape)) + shape, prod(shape)
    rows = recast(x, (prod(x.shape[: -len(shape)]), size))
    gain, shift = (given and recast(build.reshape(given, sample), (size,)) for given in (weight, bias))
    y, by_rows, *_ = _normalized(rows, gain, shift, eps, 1)

    def backward(grad: Value) -> list[Value | None]:
        assert by_rows is not None
        x_grad, *others = by_rows(recast(grad, rows.shape))
        assert x_grad is not None
        return [recast(x_grad, x.shape), *(g and build.reshape(recast(g, sample), shape) for g in others)]

    return Result(recast(y, x.shape), backward)
