"""Winograd's minimal filtering F(m, r): `m` outputs of an `r`-tap filter from `m + r - 1` products.

Along one axis, with `*` element by element:

    outputs         = A' (G filter * B' inputs)
    filter gradient = G' (A output gradient * B' inputs)

The matrices are Toom and Cook's: they evaluate polynomials at 0, at pairs of points +p and -p, and, for
an even number of products, at infinity. The rows for a pair differ only in the signs of their odd terms,
so each pair shares its work.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from math import prod
from typing import NamedTuple

from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.formula import Expr, Formula

# For each number of products, the positive points. Of the short fractions, these lose the fewest digits.
POINTS = {
    4: (Fraction(1),),
    5: (Fraction(3, 4), Fraction(3)),
    6: (Fraction(5, 8), Fraction(3, 2)),
    7: (Fraction(5, 8), Fraction(5, 4), Fraction(7, 2)),
    8: (Fraction(1, 2), Fraction(1), Fraction(2)),
}

type Row = Sequence[Fraction]


class Coefficients(NamedTuple):
    at_zero: Row
    at_positive: Sequence[Row]
    at_infinity: Sequence[Row]  # one row, or none


class Transforms(NamedTuple):
    """Holds the formulas from one square tile to another, both listed row by row."""

    inputs: Formula
    filters: Formula
    outputs: Formula
    output_grads: Formula
    filter_grads: Formula


def _dot(row: Row, values: Sequence[Expr]) -> Expr:
    # Terms with a factor of 1 go first, so that the others become fused multiply-adds.
    terms = sorted(((c, x) for c, x in zip(row, values, strict=True) if c), key=lambda term: term[0] != 1)
    first, *others = (x if c == 1 else -x if c == -1 else x * float(c) for c, x in terms)
    return sum(others, first)


def _times(matrix: Coefficients, values: Sequence[Expr]) -> list[Expr]:
    results = [_dot(matrix.at_zero, values)]
    for row in matrix.at_positive:
        even, odd = _dot(row[::2], values[::2]), _dot(row[1::2], values[1::2])
        results += [even + odd, even - odd]
    return results + [_dot(row, values) for row in matrix.at_infinity]


def _transposed_times(matrix: Coefficients, values: Sequence[Expr]) -> list[Expr]:
    finite = 1 + 2 * len(matrix.at_positive)
    pairs = [(a + b, a - b) for a, b in zip(values[1:finite:2], values[2:finite:2], strict=True)]
    columns = zip(matrix.at_zero, *matrix.at_positive, *matrix.at_infinity, strict=True)
    return [
        _dot(column, [values[0], *(pair[j % 2] for pair in pairs), *values[finite:]])
        for j, column in enumerate(columns)
    ]


def _on_both_axes(
    apply: Callable[[Coefficients, Sequence[Expr]], list[Expr]], matrix: Coefficients, side: int
) -> Formula:
    def transform(*tile: Expr) -> list[Expr]:
        columns = [apply(matrix, tile[column::side]) for column in range(side)]
        return [value for row in zip(*columns, strict=True) for value in apply(matrix, row)]

    return Formula.trace(transform, [FLOAT32] * side**2)


def _with_roots(roots: Sequence[Fraction], length: int) -> list[Fraction]:
    """Returns the coefficients of the monic polynomial with these roots, from the constant term up."""
    coefficients = [Fraction(1)] + [Fraction(0)] * (length - 1)
    for root in roots:
        coefficients = [
            low - root * same for low, same in zip([Fraction(0), *coefficients], coefficients, strict=False)
        ]
    return coefficients


@cache
def transforms(outputs: int, kernel_size: int) -> Transforms:
    size = outputs + kernel_size - 1
    positive = POINTS[size]
    points = [Fraction(0), *positive, *(-p for p in positive)]
    infinities = size - len(points)

    def others(point: Fraction) -> list[Fraction]:
        return [other for other in points if other != point]

    def powers(length: int, divided: bool) -> Coefficients:
        zero, *rows = (
            [
                point**j / (prod(point - other for other in others(point)) if divided else 1)
                for j in range(length)
            ]
            for point in points[: 1 + len(positive)]
        )
        return Coefficients(zero, rows, [[Fraction(j == length - 1) for j in range(length)]] * infinities)

    a, g = powers(outputs, divided=False), powers(kernel_size, divided=True)
    b = Coefficients(
        _with_roots(others(points[0]), size),
        [_with_roots(others(p), size) for p in positive],
        [_with_roots(points, size)] * infinities,
    )
    return Transforms(
        _on_both_axes(_times, b, size),
        _on_both_axes(_times, g, kernel_size),
        _on_both_axes(_transposed_times, a, size),
        _on_both_axes(_times, a, outputs),
        _on_both_axes(_transposed_times, g, size),
    )
