"""Arithmetic, comparisons and activations: a formula for the value, and one for the gradient."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from dlcore.compiler.op_graph import Check
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir import formula as f
from dlcore.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOATS,
    INT64,
    INTEGERS,
    NARROW_FLOATS,
    TENSOR_DTYPES,
    category,
    compute_dtype,
    promote,
)
from dlcore.ir.formula import Expr, where
from dlcore.ir.graph import Value
from dlcore.ops.rules import PythonScalar, Result, expect, special


def _common_type(operands: tuple[Value, ...]) -> str:
    """PyTorch's type promotion, in which uint8 plus 1 is uint8.

    Tensors with dimensions come first, then those without, then Python numbers. A later group decides only
    if it is of a higher category: bool, integer or float.
    """
    priorities = [2 if isinstance(x, PythonScalar) else int(not x.shape) for x in operands]
    groups = [[x.dtype for x, own in zip(operands, priorities, strict=True) if own == p] for p in range(3)]
    return max((promote(BOOL, *dtypes) for dtypes in groups), key=category)


def _is_identity(result: Value, operand: Value) -> bool:
    """Whether an `Elementwise` only copies `operand`: its one step reads that input, and is no constant."""
    op = result.producer
    return op is not None and op.inputs == (operand,) and len(op.primitive.formula.steps) == 1


@dataclass(frozen=True, eq=False)
class PointwiseRule:
    """A rule from `value(*operands)` and `gradient(output gradient, output, *operands)`.

    `gradient` gives a term for each operand, or one term if only one operand can be a tensor. `accept`
    refuses operands of the wrong type. If the operands' common dtype is one of `bounded`, a Python number
    outside its range is refused; otherwise it wraps round or overflows.
    """

    value: Callable[..., Expr]
    gradient: Callable[..., Any] | None = None
    accept: Callable[..., None] = lambda *operands: None
    bounded: tuple[str, ...] = INTEGERS

    def gradient_term(self, position: int, g: Expr, *exprs: Expr) -> Expr:
        assert self.gradient is not None
        terms = self.gradient(g, *exprs)
        return (terms if isinstance(terms, Expr) else terms[position]).to(g.dtype)

    def __call__(self, *operands: Value) -> Result:
        expect(None not in operands, "tensors or numbers as operands", None)
        self.accept(*operands)
        dtype = _common_type(operands)

        def typed(*exprs: Expr) -> Expr:
            result = self.value(*(x.to(compute_dtype(x.dtype)) for x in exprs))
            if category(result.dtype) > category(dtype):  # As in uint8 / 256, all is computed in floats.
                return result
            exprs = tuple(x if promote(x.dtype, dtype) == dtype else x.to(dtype) for x in exprs)
            if dtype not in NARROW_FLOATS:
                return self.value(*exprs)
            result = self.value(*(x if x.dtype == BOOL else x.to(dtype).to(FLOAT32) for x in exprs))
            return result.to(dtype) if result.dtype in FLOATS else result

        output = build.elementwise(typed, *operands)

        def gradient_of(position: int, grad: Value) -> Value:
            part = build.elementwise(partial(self.gradient_term, position), grad, output, *operands)
            return build.sum_to(grad if _is_identity(part, grad) else part, operands[position].shape)

        def backward(grad: Value) -> list[Value]:
            return [gradient_of(position, grad) for position in range(len(operands))]

        scalar_dtype = dtype if dtype in self.bounded else None
        return Result(output, backward if self.gradient else None, scalar_dtype=scalar_dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class _CheckedForIntegers(PointwiseRule):
    """A binary rule that refuses the integers for which `is_undefined` holds, as they have no NaN."""

    is_undefined: Callable[[Expr, Expr], Expr]
    message: str

    def __call__(self, *operands: Value) -> Result:
        result = super().__call__(*operands)
        dtype = result.output.dtype
        if dtype in FLOATS:
            return result
        flags = build.elementwise(lambda a, b: self.is_undefined(a.to(dtype), b.to(dtype)), *operands)
        failed = build.elementwise(lambda count: count > 0, build.total(flags))
        return result._replace(checks=[Check(failed, build.scalar(0, INT64), UsageError, self.message)])


def _only_bools(*operands: Value) -> None:
    for x in operands:
        expect(x.dtype == BOOL, "bool operands for &, | and ~", x.dtype)


def _some_numbers(*operands: Value) -> None:
    expect(any(x.dtype != BOOL for x in operands), "numbers for - (use ~ or != on bools)", BOOL)


def _bool_condition(condition: Value, a: Value, b: Value) -> None:
    expect(condition.dtype == BOOL, "a bool condition", condition.dtype)


def _power(base: Expr, power: Expr) -> Expr:
    """Integers are raised by squaring. A power outside 0 to 63 counts by its parity, as bases of ±1 need."""
    dtype = promote(base.dtype, power.dtype)
    if dtype in FLOATS:
        return base**power
    power = power.to(INT64)
    left = where((power < 0) | (power > 63), 2 + abs(power - 2 * f.quot(power, f.constant(2, INT64))), power)
    result = f.constant(1, dtype)
    for bit in (32, 16, 8, 4, 2, 1):
        result = result * result * where(left >= bit, base, f.constant(1, dtype))
        left = where(left >= bit, left - bit, left)
    return where((power < 0) & _is_beyond_one(base), f.constant(0, dtype), result)


def _is_beyond_one(x: Expr) -> Expr:
    return (x.to(INT64) > 1) | (x.to(INT64) < -1)


def _square(x: Expr) -> Expr:
    return x.to(INT64) if x.dtype == BOOL else x * x


def _clamp_min(x: Expr, low: Expr) -> Expr:
    return where((x < low) | (low != low), low, x)


def _clamp_max(x: Expr, high: Expr) -> Expr:
    return where((x > high) | (high != high), high, x)


def _clamp(x: Expr, low: Expr, high: Expr) -> Expr:
    return _clamp_max(_clamp_min(x, low), high)


def _clamp_gradient_sharing_ties(g: Expr, y: Expr, x: Expr, low: Expr, high: Expr) -> tuple[Expr, ...]:
    at_low, at_high = (x == low) & (low < high), (x == high) & (low < high)
    return (
        where((x < low) | (x > high), 0.0, where(at_low | at_high, g / 2, g)),
        where((x < low) & (low <= high), g, where(at_low, g / 2, 0.0)),
        where(((x > high) & (low <= high)) | (high < low), g, where(at_high, g / 2, 0.0)),
    )


def _power_gradient(g: Expr, y: Expr, base: Expr, power: Expr) -> tuple[Expr, Expr]:
    by_base = where(power == 0, 0.0, g * power * base ** (power - 1))
    return by_base, where((base == 0) & (power >= 0), 0.0, g * y * f.log(base))


# Wrapping round commutes with these, so uint8 + -1 is right. Division is done in floats.
add = PointwiseRule(operator.add, lambda g, y, a, b: (g, g), bounded=())
subtract = PointwiseRule(operator.sub, lambda g, y, a, b: (g, -g), _some_numbers, bounded=())
multiply = PointwiseRule(operator.mul, lambda g, y, a, b: (g * b, g * a), bounded=())
divide = PointwiseRule(operator.truediv, lambda g, y, a, b: (g / b, -g * y / b), bounded=())
power = _CheckedForIntegers(
    _power,
    _power_gradient,
    is_undefined=lambda base, power: (power.to(INT64) > 63) & _is_beyond_one(base),
    message="expected integer powers of at most 63, since higher ones overflow: use .float()",
)
square = PointwiseRule(_square, lambda g, y, x: 2 * g * x)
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
std = PointwiseRule(f.sqrt, lambda g, y, x: where(y == 0, 0.0, g / (2 * y)))
# The bounds of a clamp and the branches of a `where` are stored as they are, so they must fit any dtype.
_range_checked_rule = partial(PointwiseRule, bounded=TENSOR_DTYPES)
# As in PyTorch, `x` gets no gradient at a bound that is a number, and half of it at one that is a tensor.
clamp_min = _range_checked_rule(
    _clamp_min, lambda g, y, x, low: (where(x > low, g, 0.0), where(x <= low, g, 0.0))
)
clamp_max = _range_checked_rule(
    _clamp_max, lambda g, y, x, high: (where(x < high, g, 0.0), where(x >= high, g, 0.0))
)
clamp = _range_checked_rule(
    _clamp,
    lambda g, y, x, low, high: (
        where((x > low) & (x < high), g, 0.0),
        where((x <= low) & (low < high), g, 0.0),
        where((x >= high) | (high <= low), g, 0.0),
    ),
)
clamp_by_tensors = PointwiseRule(_clamp, _clamp_gradient_sharing_ties)

less, less_equal = PointwiseRule(operator.lt), PointwiseRule(operator.le)
equal, not_equal = PointwiseRule(operator.eq), PointwiseRule(operator.ne)
logical_and, logical_or, logical_not = (
    PointwiseRule(logic, accept=_only_bools) for logic in (operator.and_, operator.or_, operator.invert)
)

# Gradients use the output, not the input, so that a fused step need not store the input at all.
relu = PointwiseRule(lambda x: f.at_least(x, 0), lambda g, y, x: where(y <= 0, 0.0, g))
sigmoid = PointwiseRule(special.sigmoid, lambda g, y, x: g * y * (1 - y))
tanh = PointwiseRule(f.tanh, lambda g, y, x: g * (1 - y * y))

select = _range_checked_rule(
    where, lambda g, y, test, a, b: (g, where(test, g, 0.0), where(test, 0.0, g)), _bool_condition
)


def _sharing_ties(wins: Callable[[Expr, Expr], Expr]) -> PointwiseRule:
    def gradient(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        share = where(a == b, g / 2, g)
        return where(wins(b, a), 0.0, share), where(wins(a, b), 0.0, share)

    return PointwiseRule(lambda a, b: where(wins(a, b) | (a != a), a, b), gradient)


maximum, minimum = _sharing_ties(operator.gt), _sharing_ties(operator.lt)


def _round_half_even(x: Expr) -> Expr:
    """Halves go to the even neighbour."""
    if x.dtype not in FLOATS:
        return x
    below = f.floor(x)
    is_odd = f.floor(below / 2) != below / 2
    above = -f.floor(-x)  # Unlike `below + 1`, it keeps the sign of a zero.
    return where((x - below > 0.5) | ((x - below == 0.5) & is_odd), above, below)


round_half_even = PointwiseRule(_round_half_even, lambda g, y, x: f.constant(0, g.dtype))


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


_division = partial(
    _CheckedForIntegers,
    is_undefined=lambda a, b: b == 0,
    message="expected integer divisors other than 0, got 0",
)
floor_divide = _division(lambda a, b: _floor_divmod(a, b)[0])
remainder = _division(
    lambda a, b: _floor_divmod(a, b)[1], lambda g, y, a, b: (g, -g * _floor_divmod(a, b)[0])
)


def cast(x: Value, dtype: str) -> Result:
    return Result(build.cast(x, dtype), lambda grad: [grad])


def zeros_like(x: Value) -> Result:
    return Result(build.full(x.shape, 0, x.dtype))


def ones_like(x: Value) -> Result:
    return Result(build.full(x.shape, 1, x.dtype))


def fill(x: Value, source: Value) -> Result:
    """`source`, broadcast to the shape and dtype of `x`."""
    expect(source is not None, "a tensor or a number to fill with", None)
    fits = build.broadcast_shape(x.shape, source.shape) == x.shape
    expect(fits, f"a value that broadcasts to shape {x.shape}", f"shape {source.shape}")
    filled = build.elementwise(lambda source: source.to(x.dtype), source, shape=x.shape)
    return Result(filled, lambda grad: [build.full(x.shape, 0, x.dtype), build.sum_to(grad, source.shape)])
