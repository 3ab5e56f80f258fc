"""Arithmetic, comparisons and activations: a formula for the value, and one for the gradient."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir import formula as f
from dlcore.ir.dtypes import BOOL, FLOATS, INT64, promote
from dlcore.ir.formula import Expr, where
from dlcore.ir.graph import Value
from dlcore.ops.rules import Result, expect, special
from dlcore.program.routine import Check


def _result_type(computed: str, operands: tuple[Value, ...]) -> str:
    """As in PyTorch, a scalar does not widen an array of its own kind: bytes plus 1 are bytes."""
    of_arrays = promote(BOOL, *(x.dtype for x in operands if x.shape))
    same_kind = BOOL not in (computed, of_arrays) and (computed in FLOATS) == (of_arrays in FLOATS)
    return of_arrays if same_kind else computed


@dataclass(frozen=True, eq=False)
class PointwiseRule:
    """A rule from `value(*operands)` and `gradient(output gradient, output, *operands)`.

    `gradient` gives a term for each operand, or one term if only one operand can be a tensor. `accept`
    refuses operands of the wrong type.
    """

    value: Callable[..., Expr]
    gradient: Callable[..., Any] | None = None
    accept: Callable[..., None] = lambda *operands: None

    def gradient_term(self, position: int, g: Expr, *exprs: Expr) -> Expr:
        assert self.gradient is not None
        terms = self.gradient(g, *exprs)
        return (terms if isinstance(terms, Expr) else terms[position]).to(g.dtype)

    def __call__(self, *operands: Value) -> Result:
        def typed(*exprs: Expr) -> Expr:
            result = self.value(*exprs)
            return result.to(_result_type(result.dtype, operands))

        self.accept(*operands)
        output = build.map1(typed, *operands)
        if self.gradient is None:
            return Result(output)

        def gradient_of(position: int, grad: Value) -> Value:
            part = build.map1(partial(self.gradient_term, position), grad, output, *operands)
            passes_through = part.producer and len(part.producer.primitive.formula.steps) == 1
            return build.sum_to(grad if passes_through else part, operands[position].shape)

        return Result(output, lambda grad: [gradient_of(position, grad) for position in range(len(operands))])


def _only_bools(*operands: Value) -> None:
    for x in operands:
        expect(x.dtype == BOOL, "bool operands for &, | and ~", x.dtype)


def _some_numbers(*operands: Value) -> None:
    expect(any(x.dtype != BOOL for x in operands), "numbers for - (use ~ or != on bools)", BOOL)


def _bool_condition(condition: Value, a: Value, b: Value) -> None:
    expect(condition.dtype == BOOL, "a bool condition", condition.dtype)


def _power_gradient(g: Expr, y: Expr, base: Expr, power: Expr) -> tuple[Expr, Expr]:
    by_base = where(power == 0, 0.0, g * power * base ** (power - 1))
    return by_base, where((base == 0) & (power >= 0), 0.0, g * y * f.log(base))


add = PointwiseRule(operator.add, lambda g, y, a, b: (g, g))
subtract = PointwiseRule(operator.sub, lambda g, y, a, b: (g, -g), _some_numbers)
multiply = PointwiseRule(operator.mul, lambda g, y, a, b: (g * b, g * a))
divide = PointwiseRule(operator.truediv, lambda g, y, a, b: (g / b, -g * y / b))
power = PointwiseRule(operator.pow, _power_gradient)
square = PointwiseRule(lambda x: x * x, lambda g, y, x: 2 * g * x)
cube = PointwiseRule(lambda x: x * x * x, lambda g, y, x: 3 * g * x * x)
fourth_power = PointwiseRule(lambda x: (x * x) * (x * x), lambda g, y, x: 4 * g * x * x * x)
negate = PointwiseRule(operator.neg, lambda g, y, x: -g, _some_numbers)
absolute = PointwiseRule(abs, lambda g, y, x: g * where(x > 0, 1.0, where(x < 0, -1.0, 0.0)))
exp = PointwiseRule(f.exp, lambda g, y, x: g * y)
log = PointwiseRule(f.log, lambda g, y, x: g / x)
expm1 = PointwiseRule(f.expm1, lambda g, y, x: g * f.exp(x))
log1p = PointwiseRule(special.log1p, lambda g, y, x: g / (1 + x))
sqrt = PointwiseRule(f.sqrt, lambda g, y, x: g / (2 * y))
# The root of a variance. Equal values get a gradient of 0, where `sqrt` would give NaN.
deviation = PointwiseRule(f.sqrt, lambda g, y, x: where(y == 0, 0.0, g / (2 * y)))
clamp_min = PointwiseRule(f.at_least, lambda g, y, x, low: (where(x >= low, g, 0.0), where(x < low, g, 0.0)))
clamp_max = PointwiseRule(
    f.at_most, lambda g, y, x, high: (where(x <= high, g, 0.0), where(x > high, g, 0.0))
)
clamp = PointwiseRule(
    lambda x, low, high: f.at_most(f.at_least(x, low), high),
    lambda g, y, x, low, high: where((x >= low) & (x <= high), g, 0.0),
)

less, less_equal = PointwiseRule(operator.lt), PointwiseRule(operator.le)
equal, not_equal = PointwiseRule(operator.eq), PointwiseRule(operator.ne)
logical_and, logical_or, logical_not = (
    PointwiseRule(logic, accept=_only_bools) for logic in (operator.and_, operator.or_, operator.invert)
)

# Gradients use the output, not the input, so that a fused step need not store the input at all.
relu = PointwiseRule(lambda x: f.at_least(x, 0), lambda g, y, x: where(y <= 0, 0.0, g))
sigmoid = PointwiseRule(special.sigmoid, lambda g, y, x: g * y * (1 - y))
tanh = PointwiseRule(f.tanh, lambda g, y, x: g * (1 - y * y))

select = PointwiseRule(
    where, lambda g, y, test, a, b: (g, where(test, g, 0.0), where(test, 0.0, g)), _bool_condition
)


def _sharing_ties(wins: Callable[[Expr, Expr], Expr]) -> PointwiseRule:
    def gradient(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        share = where(a == b, g / 2, g)
        return where(wins(b, a), 0.0, share), where(wins(a, b), 0.0, share)

    return PointwiseRule(lambda a, b: where(wins(a, b) | (a != a), a, b), gradient)


maximum, minimum = _sharing_ties(operator.gt), _sharing_ties(operator.lt)


def _nearest_whole(x: Expr) -> Expr:
    """Halves go to the even neighbour."""
    if x.dtype not in FLOATS:
        return x
    below = f.floor(x)
    is_odd = f.floor(below / 2) != below / 2
    return where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


nearest_whole = PointwiseRule(_nearest_whole, lambda g, y, x: f.constant(0, g.dtype))


def _floor_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """As Python's `divmod`. Flooring `a / b` would be wrong where that rounds up, as `1 / 0.1` does."""
    dtype = promote(a.dtype, b.dtype)
    left = f.rem(a, b) if dtype in FLOATS else a - f.quot(a, b) * b
    too_far = (left != 0) & ((left < 0) != (b < 0))
    whole = f.quot(a, b)
    if dtype in FLOATS:
        whole = (a - left) / b
        whole = where(b == 0, a / b, where(whole - f.floor(whole) > 0.5, f.floor(whole) + 1, f.floor(whole)))
    return where(too_far, whole - 1, whole).to(dtype), where(too_far, left + b, left).to(dtype)


class _Division(PointwiseRule):
    """Refuses to divide integers by 0, since they have no infinity or NaN to answer with."""

    def __call__(self, *operands: Value) -> Result:
        result = super().__call__(*operands)
        if result.output.dtype in FLOATS:
            return result
        failed = build.map1(lambda zeros: zeros > 0, build.total(build.map1(lambda b: b == 0, operands[1])))
        message = "expected integer divisors other than 0, got {}"
        return result._replace(checks=[Check(failed, build.scalar(0, INT64), UsageError, message)])


floor_divide = _Division(lambda a, b: _floor_divmod(a, b)[0])
remainder = _Division(
    lambda a, b: _floor_divmod(a, b)[1], lambda g, y, a, b: (g, -g * _floor_divmod(a, b)[0])
)


def cast(x: Value, dtype: str) -> Result:
    return Result(build.cast(x, dtype), lambda grad: [grad])


def detach(x: Value) -> Result:
    return Result(x)


def zeros_like(x: Value) -> Result:
    return Result(build.full(x.shape, 0, x.dtype))


def ones_like(x: Value) -> Result:
    return Result(build.full(x.shape, 1, x.dtype))


def fill(x: Value, source: Value) -> Result:
    """`source`, broadcast to the shape and dtype of `x`."""
    fits = build.broadcast_shape(x.shape, source.shape) == x.shape
    expect(fits, f"a value that broadcasts to shape {x.shape}", f"shape {source.shape}")
    filled = build.map1(lambda source: source.to(x.dtype), source, shape=x.shape)
    return Result(filled, lambda grad: [build.full(x.shape, 0, x.dtype), build.sum_to(grad, source.shape)])
