"""Upper bounds on a parameter group's values, by which the host proves that an update cannot overflow.

Checking an update's results on the device takes a second pass over the weights and their state. A `Trainer`
skips that pass while the bounds, advanced each step for the worst gradient that can pass, stay finite.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import inf, sqrt
from typing import Any, NamedTuple

import numpy as np

from dlcore.ir import build, formula
from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.graph import Value
from dlcore.ops.core import apply
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.rules import Result, clipping
from dlcore.ops.tensor import Tensor

# A larger element overflows the squared norm of the gradient, which fails the step.
LARGEST_GRADIENT = 2.0**64
# With a smaller `eps`, a second moment that underflows could leave too small a divisor.
SMALLEST_EPS = 1e-15
_LIMIT = 0.99 * float(np.finfo(np.float32).max)
_ROUNDING = 1 + 1e-4  # far more than float32 loses in one update

AVERAGE = "average"  # the entry of a parameter's state that holds its moving average
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg")


class Bounds(NamedTuple):
    """Bounds on the magnitude of every element in a group. Each is at least 1."""

    weight: float  # the parameters, and their moving averages
    first: float  # first moments and momentum buffers
    second: float  # second moments, which are also known not to be negative
    ratio: float  # |first| / (sqrt(second) + SMALLEST_EPS)


# (bounds, bound on the gradient, *the update's numbers and switches) -> the four bounds after the update,
# then bounds on any intermediate results that could be larger. None if these settings allow no bound.
type BoundRule = Callable[..., Sequence[float] | None]


def bounds_after_step(bounds: Bounds, growth: BoundRule | None, *settings: float) -> Bounds | None:
    """Returns the bounds after one more update, or None if it might overflow.

    Bounds never shrink, so they also hold for a parameter that the step skips, and for a step that fails.
    """
    after = growth(bounds, LARGEST_GRADIENT, *settings) if growth else None
    if after is None or not sum(after) + sum(bounds[:2]) < _LIMIT:  # NaN fails too.
        return None
    weight, first, second, ratio = bounds
    return Bounds(
        max(weight, after[0] * _ROUNDING),
        max(first, after[1] * _ROUNDING),
        max(second, after[2] * _ROUNDING),
        max(ratio, after[3] * _ROUNDING),
    )


def measure_bounds(params: Sequence[Tensor], state: Mapping[Tensor, Mapping[str, Any]]) -> Bounds:
    """Returns bounds on the present values, from their norms. It waits for the device."""
    weights, firsts, seconds = list(params), list[Any](), list[Any]()
    for param in params:
        for name, value in state.get(param, {}).items():
            if name != "step":
                (weights if name == AVERAGE else seconds if name in _SECOND_MOMENTS else firsts).append(value)
    weight, first = (1 + sqrt(_total(tensors, are_squares=False)) for tensors in (weights, firsts))
    return Bounds(weight, first, 1 + _total(seconds, are_squares=True), first / SMALLEST_EPS)


def _total(tensors: Sequence[Any], are_squares: bool) -> float:
    """The sum of the squares of all elements. Infinite unless all are float32 tensors."""
    by_device = defaultdict(list)
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.dtype != FLOAT32:
            return inf
        by_device[tensor.device].append(tensor)
    with no_grad():
        return sum(apply(_sum_of_squares, part, (are_squares,)).item() for part in by_device.values())


def _sum_of_squares(*arguments: Any) -> Result:
    """Taking the root of what are squares already turns a negative element into NaN."""
    *values, are_squares = arguments
    roots: list[Value] = (
        [build.elementwise(formula.sqrt, value) for value in values] if are_squares else values
    )
    return Result(clipping.squared_norm(roots))
