"""exp, expm1, log and tanh as formulas over arithmetic, so that they vectorise."""

from collections.abc import Sequence
from math import factorial, inf, log, nan

from dlcore.ir.dtypes import FLOAT32, INT32
from dlcore.ir.formula import Expr, Formula, at_least, at_most, constant, where

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# log(2) in two parts, the first so short that whole multiples of it are exact.
_LOG2_HIGH = 0.693359375
_LOG2_LOW = log(2) - _LOG2_HIGH
# Adding this rounds a small float to a whole number, which then lies in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3


def _reinterpret(x: Expr) -> Expr:
    return Expr("reinterpret", INT32 if x.dtype == FLOAT32 else FLOAT32, (x,))


def _shift(x: Expr, left: int) -> Expr:
    return Expr("shl" if left > 0 else "shr", INT32, (x, constant(abs(left), INT32)))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """From the constant term up."""
    total = constant(coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _power_of_two(exponent: Expr) -> Expr:
    return _reinterpret(_shift(exponent + _EXPONENT_BIAS, _MANTISSA_BITS))


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """(n, e) with exp(x) = 2**n * (1 + e)."""
    rounded = x * (1 / log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    rest = x - n * _LOG2_HIGH - n * _LOG2_LOW
    series = _polynomial(rest, [1 / factorial(k) for k in range(2, 8)])
    return _reinterpret(rounded) - _ROUNDER_BITS, rest + rest * rest * series


def _scaled(x: Expr, exponent: Expr) -> Expr:
    """In two steps, so that the result can underflow and overflow although neither factor does."""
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


def _log(x: Expr) -> Expr:
    """With x = 2**n * m and m within a factor of sqrt(2) of 1: log(m) = 2 * atanh((m - 1) / (m + 1))."""
    bits = _reinterpret(x)
    exponent = _shift(bits - _SQRT_HALF_BITS, -_MANTISSA_BITS)
    mantissa = _reinterpret(bits - _shift(exponent, _MANTISSA_BITS))
    ratio, n = (mantissa - 1) / (mantissa + 1), exponent.to(FLOAT32)
    result = n * _LOG2_HIGH + (
        n * _LOG2_LOW + ratio * _polynomial(ratio * ratio, [2 / k for k in (1, 3, 5, 7, 9)])
    )
    return where(x > 0, where(x < inf, result, x), where(x == 0, -inf, nan))


FORMULAS = {f.__name__.removeprefix("_"): Formula.trace(f, [FLOAT32]) for f in (_exp, _expm1, _tanh, _log)}
