"""What happens to gradients between the backward pass and the update: a check, and clipping."""

from collections.abc import Sequence
from typing import Any

from dlcore.errors import DivergenceError
from dlcore.ir import build
from dlcore.ir.dtypes import INT64
from dlcore.ir.formula import at_least, at_most, is_finite, sqrt
from dlcore.ir.graph import Value
from dlcore.ops.rules import Result
from dlcore.program.routine import Check

_SUMMED_AT_ONCE = 16


def _finite(value: Value, message: str, watched: Sequence[Value]) -> Check:
    failed = build.map1(lambda x: ~is_finite(x), build.view(value, ()))
    return Check(failed, build.scalar(0, INT64), DivergenceError, message, watched=tuple(watched))


def _squared_norm(grads: list[Value]) -> Value:
    terms = [build.total(build.map1(lambda g: g * g, grad)) for grad in grads]
    while len(terms) > 1:
        groups = [terms[first : first + _SUMMED_AT_ONCE] for first in range(0, len(terms), _SUMMED_AT_ONCE)]
        terms = [build.map1(lambda first, *others: sum(others, first), *group) for group in groups]
    return terms[0]


def checked_and_clipped(
    loss: Value, clip_value: Value | None, clip_norm: Value | None, *grads: Any
) -> Result:
    """Fails a step whose loss or gradient is not finite. The extras are the clipped gradients."""
    clipped = list(grads)
    squared = _squared_norm(clipped)
    checks = [
        _finite(loss, "the loss is NaN or infinite", [loss]),
        _finite(squared, "a gradient is NaN, infinite or too large to square", grads),
    ]
    if clip_value is not None:
        clipped = [build.map1(lambda g, c: at_most(at_least(g, -c), c), grad, clip_value) for grad in clipped]
        squared = _squared_norm(clipped)
    if clip_norm is not None:
        factor = build.map1(
            lambda squared, limit: at_most(limit / (sqrt(squared) + 1e-6), 1.0), squared, clip_norm
        )
        clipped = [build.map1(lambda g, factor: g * factor.to(g.dtype), grad, factor) for grad in clipped]
    return Result(loss, extras=clipped, checks=checks)
