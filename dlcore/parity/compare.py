"""The error of one result against the reference."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dlcore.backends.numpy.arrays import Array
from dlcore.ir.casts import PRODUCTS
from dlcore.ir.graph import Op, Value
from dlcore.parity.reference import evaluate
from dlcore.parity.slack import NO_SLACK, SMALLEST_NORMAL, has_kinks, slack_of
from dlcore.parity.tolerances import EXACT, ROUNDED_FACTORS, tolerance_of

# Slack is slow to work out and can only lower an error, so an error this far inside its tolerance stands.
_PLAINLY_RIGHT = 0.1


def norm(array: Array) -> float:
    return float(np.linalg.norm(array.ravel("K")))


class Difference(NamedTuple):
    """A result minus its reference, scaled so that its norm is the error."""

    residual: Array
    tolerance: float
    kinks: int = 0  # the number of elements that a flipped kink moved
    kink_error: float = 0.0  # the norm of their residuals


def difference(
    actual: Array,
    expected: Array,
    tolerance: float,
    slack: Array = NO_SLACK,
    rounding_slack: Array | None = None,
) -> Difference:
    """Relative to the reference's norm, with each element discounted where its slack is the greater.

    For an exact operation, the error is the root of the number of elements that differ. A NaN or an
    infinity that the reference lacks, or the reverse, makes the error NaN or infinite.

    `rounding_slack` is the part of `slack` that needs no comparison to flip. It leaves the error as it is:
    an element beyond it, but within `slack`, is counted among the kinks.
    """
    gap = np.subtract(actual, expected, dtype=np.float64)
    if not np.isfinite(gap).all():
        same = (actual == expected.astype(actual.dtype)) | (np.isnan(actual) & np.isnan(expected))
        gap, expected = np.where(same, 0.0, gap), np.where(same & ~np.isfinite(actual), 0.0, expected)
    flipped = np.False_ if rounding_slack is None else (rounding_slack < abs(gap)) & (abs(gap) <= slack)
    if tolerance == EXACT:
        is_excused = (slack > 0) & (abs(gap) <= slack)
        differs = (actual != expected if actual.dtype.kind != "f" else gap != 0) & ~is_excused
        return Difference(np.where(differs, np.copysign(1.0, gap), 0.0), tolerance, int(flipped.sum()))
    count = max(gap.size, 1)
    whole = norm(expected) + SMALLEST_NORMAL / tolerance * count**0.5
    if not slack.any():
        return Difference(gap / whole, tolerance)
    # The part of the tolerance that falls to each element anyway.
    share = tolerance * np.sqrt(expected**2 + whole**2 / count)
    flipped = flipped & (share < abs(gap))
    residual = gap * (share / np.maximum(share, slack)) / whole
    return Difference(residual, tolerance, int(flipped.sum()), norm(residual[flipped]))


class Judge:
    """Judges the results of the last of `ops`, which are computed from the values in `given`.

    With `is_tf32`, a product may have rounded its factors.
    """

    def __init__(self, ops: Sequence[Op], given: Mapping[Value, Array], is_tf32: bool = False) -> None:
        self.ops, self.expected = ops, evaluate(ops, given)
        self._rounds_factors = is_tf32 and isinstance(ops[-1].primitive, PRODUCTS)

    @cached_property
    def _slack(self) -> dict[Value, Array]:
        return slack_of(self.ops, self.expected)

    @cached_property
    def _rounding_slack(self) -> dict[Value, Array]:
        return slack_of(self.ops, self.expected, kinks=False) if has_kinks(self.ops) else self._slack

    def difference(self, result: Value, actual: Array) -> Difference:
        tolerance = tolerance_of(self.ops[-1].primitive, result)
        # The slack for terms that cancel grows with the error of each term, as the tolerance does.
        scale = max(1.0, ROUNDED_FACTORS / tolerance) if self._rounds_factors and tolerance else 1.0
        tolerance *= scale
        plain = difference(actual, self.expected[result], tolerance)
        if norm(plain.residual) <= _PLAINLY_RIGHT * tolerance:
            return plain
        slacks = self._slack[result] * scale, self._rounding_slack[result] * scale
        return difference(actual, self.expected[result], tolerance, *slacks)
