"""Special functions, composed from the operations that every backend has. All keep NaN."""

from functools import cache
from math import erfc, exp, sqrt

import numpy as np

from dlcore.ir import formula as f
from dlcore.ir.dtypes import FLOAT32, FLOAT64
from dlcore.ir.formula import Expr, where

# For each type: the degree that reaches its precision, and where the normal tail underflows.
_TAIL_FITS = {FLOAT32: (8, 14.0), FLOAT64: (22, 37.0)}
_TAIL_BEND = 4.0


def clamped(x: Expr, limit: float) -> Expr:
    return f.at_most(f.at_least(x, -limit), limit)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + f.exp(-(x * 1.0)))


def log1p(x: Expr) -> Expr:
    """Near 0, adds back what rounding `1 + x` loses. There `1 - x` is close enough to `1 / (1 + x)`."""
    rounded = x + 1.0
    return f.log(rounded) + where(abs(x) < 0.5, (x - (rounded - 1)) * (2 - rounded), 0.0)


def softplus(x: Expr) -> Expr:
    return f.at_least(x, 0.0) + log1p(f.exp(-abs(x)))


@cache
def _tail_coefficients(dtype: str) -> list[float]:
    """Of the polynomial that `normal_cdf` uses, from the highest power down."""

    def ratio(t: float) -> float:
        x = _TAIL_BEND * (1 - t) / (1 + t)
        return erfc(x / sqrt(2)) / 2 * exp(x * x / 2) * (_TAIL_BEND + x)

    degree, reach = _TAIL_FITS[dtype]
    domain = [(_TAIL_BEND - reach) / (_TAIL_BEND + reach), 1]
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(ratio), degree, domain)
    return fitted.convert(kind=np.polynomial.Polynomial).coef.astype(dtype)[::-1].tolist()


def bell(x: Expr) -> Expr:
    return f.exp(x * x * -0.5)


def normal_cdf(x: Expr) -> Expr:
    """Accurate far into the lower tail, which is the bell curve times a slowly changing ratio."""
    inverse = 1 / (abs(x) + _TAIL_BEND)
    t = inverse * (2 * _TAIL_BEND) - 1
    first, *others = _tail_coefficients(t.dtype)
    ratio = f.constant(first, t.dtype)
    for coefficient in others:
        ratio = ratio * t + coefficient
    tail = ratio * inverse * bell(x)
    return where(x < 0, tail, 1 - tail)
