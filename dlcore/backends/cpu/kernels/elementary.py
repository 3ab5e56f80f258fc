"""exp, expm1, log, pow, tanh and cos as formulas over arithmetic, so that they vectorise."""

from collections.abc import Sequence
from math import factorial, inf, log, nan, pi

from dlcore.ir.dtypes import FLOAT32, INT32
from dlcore.ir.formula import Expr, Formula, at_least, at_most, constant, floor, where

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# log(2) in two parts, the first so short that whole multiples of it are exact.
_LOG2_HIGH = 0.693359375
_LOG2_LOW = log(2) - _LOG2_HIGH
# Adding this rounds a small float to a whole number, which then lies in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# pi / 2 likewise, in three parts.
_QUARTER_TURN = 201 / 2**7, 2029 / 2**22, pi / 2 - 201 / 2**7 - 2029 / 2**22
_SQRT_HALF_BITS = 0x3F3504F3


def _reinterpret(x: Expr) -> Expr:
    return Expr("reinterpret", INT32 if x.dtype == FLOAT32 else FLOAT32, (x,))


def _shift(x: Expr, left: int) -> Expr:
    return Expr("shl" if left > 0 else "shr", INT32, (x, constant(abs(left), INT32)))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluates a polynomial whose coefficients start with the constant term."""
    total = constant(coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _power_of_two(exponent: Expr) -> Expr:
    return _reinterpret(_shift(exponent + _EXPONENT_BIAS, _MANTISSA_BITS))


def _split_exp(x: Expr, low: Expr | None = None) -> tuple[Expr, Expr]:
    """Returns (n, e) with exp(x + low) = 2**n * (1 + e)."""
    rounded = (x if low is None else x + low) * (1 / log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    rest = x - n * _LOG2_HIGH
    rest = (rest if low is None else rest + low) - n * _LOG2_LOW
    series = _polynomial(rest, [1 / factorial(k) for k in range(2, 8)])
    return _reinterpret(rounded) - _ROUNDER_BITS, rest + rest * rest * series


def _scaled(x: Expr, exponent: Expr) -> Expr:
    """Multiplies by 2**n in two steps, so that only the result can underflow or overflow."""
    half = _shift(exponent, -1)
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _exp(x: Expr) -> Expr:
    exponent, excess = _split_exp(at_most(at_least(x, -104.0), 89.0))
    return _scaled(excess + 1, exponent)


def _expm1(x: Expr) -> Expr:
    exponent, excess = _split_exp(at_most(at_least(x, -20.0), 89.0))
    return where(exponent == 0, excess, _scaled(excess + 1, exponent) - 1)


def _tanh(x: Expr) -> Expr:
    exponent, excess = _split_exp(2 * at_most(at_least(x, -10.0), 10.0))
    scale = _power_of_two(exponent)
    grown = scale * excess + (scale - 1)
    return grown / (grown + 2)


def _cos(x: Expr) -> Expr:
    """Computes the cosine from the nearest quarter turn. It is accurate to a thousand turns."""
    rounded = x * (2 / pi) + _ROUNDER
    quarters, rest = _reinterpret(rounded), x
    for part in _QUARTER_TURN:
        rest = rest - (rounded - _ROUNDER) * part
    even, odd = (
        _polynomial(rest * rest, [(-1) ** k / factorial(2 * k + shift) for k in range(6)]) for shift in (0, 1)
    )
    size = where(_shift(quarters, 31) < 0, rest * odd, even)
    return where(_shift(quarters + 1, 30) < 0, -size, size)


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    """Returns (n, m) with x = 2**n * m, and m within a factor of sqrt(2) of 1."""
    bits = _reinterpret(x)
    exponent = _shift(bits - _SQRT_HALF_BITS, -_MANTISSA_BITS)
    return exponent.to(FLOAT32), _reinterpret(bits - _shift(exponent, _MANTISSA_BITS))


def _log(x: Expr) -> Expr:
    """Computes the logarithm, with log(m) = 2 * atanh((m - 1) / (m + 1))."""
    n, mantissa = _split_log(x)
    ratio = (mantissa - 1) / (mantissa + 1)
    result = n * _LOG2_HIGH + (
        n * _LOG2_LOW + ratio * _polynomial(ratio * ratio, [2 / k for k in (1, 3, 5, 7, 9)])
    )
    return where(x > 0, where(x < inf, result, x), where(x == 0, -inf, nan))


def _leading(x: Expr) -> Expr:
    """Returns the first 12 bits of a float. The product of two such is exact."""
    return _reinterpret(_shift(_shift(_reinterpret(x), -12), 12))


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """Returns a logarithm as its leading bits and the rest, since `pow` magnifies any error."""
    n, mantissa = _split_log(x)
    inverse, excess = 1 / (mantissa + 1), mantissa - 1
    ratio = excess * inverse
    lead, excess_lead = _leading(ratio), _leading(excess)
    ratio_rest = (excess - 2 * lead - lead * excess_lead - lead * (excess - excess_lead)) * inverse
    ratio = lead + ratio_rest
    series = ratio * (ratio * ratio) * _polynomial(ratio * ratio, [2 / k for k in (3, 5, 7, 9, 11)])
    small = 2 * ratio_rest + series + n * _LOG2_LOW
    high = _leading(n * _LOG2_HIGH + 2 * lead + small)
    return high, n * _LOG2_HIGH - high + 2 * lead + small


def _pow(x: Expr, y: Expr) -> Expr:
    size, y_lead = abs(x), _leading(y)
    high, low = _long_log(size)
    exponent, excess = _split_exp(y_lead * high, (y - y_lead) * high + y * low)
    # Out of range, or with an operand that is 0 or not finite, the result is 0, infinity or NaN.
    rough = y * where(size > 0, where(size < inf, high, size), size - inf)
    beyond = where(rough > 0, inf, where(rough < 0, 0.0, nan))
    result = where(size == 1, 1.0, where(abs(rough) < 104, _scaled(excess + 1, exponent), beyond))
    is_whole, is_even = floor(y) == y, floor(y * 0.5) == y * 0.5
    signed = where((_reinterpret(x) < 0) & is_whole & ~is_even, -result, result)
    return where(y == 0, 1.0, where((x < 0) & (x > -inf) & ~is_whole, nan, signed))


FORMULAS = {
    f.__name__.removeprefix("_"): Formula.trace(f, [FLOAT32]) for f in (_exp, _expm1, _tanh, _cos, _log)
}
FORMULAS["pow"] = Formula.trace(_pow, [FLOAT32, FLOAT32])
