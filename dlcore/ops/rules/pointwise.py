"""Arithmetic, comparisons and activations: a formula for the value, and one for the gradient."""

import operator
from collections.abc import Callable
from typing import Any

from dlcore.ir import build
from dlcore.ir import formula as f
from dlcore.ir.dtypes import BOOL, FLOATS, promote
from dlcore.ir.formula import Expr, where
from dlcore.ir.graph import Value
from dlcore.ops.rules import Result, expect

Rule = Callable[..., Result]


def _result_type(computed: str, operands: tuple[Value, ...]) -> str:
    """As in PyTorch, a scalar does not widen an array of its own kind: bytes plus 1 are bytes."""
    of_arrays = promote(BOOL, *(x.dtype for x in operands if x.shape))
    same_kind = BOOL not in (computed, of_arrays) and (computed in FLOATS) == (of_arrays in FLOATS)
    return of_arrays if same_kind else computed


def pointwise(value: Callable[..., Expr], gradient: Callable[..., Any] | None = None) -> Rule:
    """A rule from `value(*operands)` and `gradient(output gradient, output, *operands)`."""

    def rule(*operands: Value) -> Result:
        def typed(*exprs: Expr) -> Expr:
            result = value(*exprs)
            return result.to(_result_type(result.dtype, operands))

        output = build.map1(typed, *operands)
        if gradient is None:
            return Result(output)

        def gradient_of(position: int, grad: Value) -> Value:
            def term(*exprs: Expr) -> Expr:
                terms = gradient(*exprs)
                return (terms if isinstance(terms, Expr) else terms[position]).to(grad.dtype)

            part = build.map1(term, grad, output, *operands)
            passes_through = part.producer and len(part.producer.primitive.formula.steps) == 1
            return build.sum_to(grad if passes_through else part, operands[position].shape)

        return Result(output, lambda grad: [gradient_of(position, grad) for position in range(len(operands))])

    return rule


def _logic(value: Callable[..., Expr]) -> Rule:
    def rule(*operands: Value) -> Result:
        for x in operands:
            expect(x.dtype == BOOL, "bool operands for &, | and ~", x.dtype)
        return Result(build.map1(value, *operands))

    return rule


def _signed(rule: Rule) -> Rule:
    def checked(*operands: Value) -> Result:
        expect(any(x.dtype != BOOL for x in operands), "numbers for - (use ~ or != on bools)", BOOL)
        return rule(*operands)

    return checked


def _power_gradient(g: Expr, y: Expr, base: Expr, power: Expr) -> tuple[Expr, Expr]:
    by_base = where(power == 0, 0.0, g * power * base ** (power - 1))
    return by_base, where((base == 0) & (power >= 0), 0.0, g * y * f.log(base))


add = pointwise(operator.add, lambda g, y, a, b: (g, g))
subtract = _signed(pointwise(operator.sub, lambda g, y, a, b: (g, -g)))
multiply = pointwise(operator.mul, lambda g, y, a, b: (g * b, g * a))
divide = pointwise(operator.truediv, lambda g, y, a, b: (g / b, -g * y / b))
power = pointwise(operator.pow, _power_gradient)
square = pointwise(lambda x: x * x, lambda g, y, x: 2 * g * x)
cube = pointwise(lambda x: x * x * x, lambda g, y, x: 3 * g * x * x)
fourth_power = pointwise(lambda x: (x * x) * (x * x), lambda g, y, x: 4 * g * x * x * x)
negate = _signed(pointwise(operator.neg, lambda g, y, x: -g))
absolute = pointwise(abs, lambda g, y, x: g * where(x > 0, 1.0, where(x < 0, -1.0, 0.0)))
exp = pointwise(f.exp, lambda g, y, x: g * y)
log = pointwise(f.log, lambda g, y, x: g / x)
sqrt = pointwise(f.sqrt, lambda g, y, x: g / (2 * y))
# The root of a variance. Equal values get a gradient of 0, where `sqrt` would give NaN.
deviation = pointwise(f.sqrt, lambda g, y, x: where(y == 0, 0.0, g / (2 * y)))
clamp_min = pointwise(f.at_least, lambda g, y, x, low: (where(x >= low, g, 0.0), where(x < low, g, 0.0)))
clamp_max = pointwise(f.at_most, lambda g, y, x, high: (where(x <= high, g, 0.0), where(x > high, g, 0.0)))

less, less_equal = pointwise(operator.lt), pointwise(operator.le)
equal, not_equal = pointwise(operator.eq), pointwise(operator.ne)
logical_and, logical_or, logical_not = _logic(operator.and_), _logic(operator.or_), _logic(operator.invert)

# Gradients use the output, not the input, so that a fused step need not store the input at all.
relu = pointwise(lambda x: f.at_least(x, 0), lambda g, y, x: where(y <= 0, 0.0, g))
sigmoid = pointwise(lambda x: 1.0 / (1.0 + f.exp(-(x * 1.0))), lambda g, y, x: g * y * (1 - y))
tanh = pointwise(f.tanh, lambda g, y, x: g * (1 - y * y))

_select = pointwise(
    where, lambda g, y, condition, a, b: (g, where(condition, g, 0.0), where(condition, 0.0, g))
)


def _sharing_ties(wins: Callable[[Expr, Expr], Expr]) -> Rule:
    def gradient(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        share = where(a == b, g / 2, g)
        return where(wins(b, a), 0.0, share), where(wins(a, b), 0.0, share)

    return pointwise(lambda a, b: where(wins(a, b) | (a != a), a, b), gradient)


maximum, minimum = _sharing_ties(operator.gt), _sharing_ties(operator.lt)


def select(condition: Value, a: Value, b: Value) -> Result:
    expect(condition.dtype == BOOL, "a bool condition", condition.dtype)
    return _select(condition, a, b)


def cast(x: Value, dtype: str) -> Result:
    return Result(build.cast(x, dtype), lambda grad: [grad])


def detach(x: Value) -> Result:
    return Result(x)


def ones_like(x: Value) -> Result:
    return Result(build.full(x.shape, 1, x.dtype))


def fill(x: Value, source: Value) -> Result:
    """`source`, broadcast to the shape and dtype of `x`."""
    fits = build.broadcast_shape(x.shape, source.shape) == x.shape
    expect(fits, f"a value that broadcasts to shape {x.shape}", f"shape {source.shape}")
    filled = build.map1(lambda source: source.to(x.dtype), source, shape=x.shape)
    return Result(filled, lambda grad: [build.full(x.shape, 0, x.dtype), build.sum_to(grad, source.shape)])
