"""What happens to gradients between the backward pass and the update: a check, and clipping."""

from collections.abc import Sequence
from typing import Any

from dlcore.errors import DivergenceError
from dlcore.ir import build
from dlcore.ir.dtypes import INT64
from dlcore.ir.formula import is_finite, sqrt
from dlcore.ir.graph import Value
from dlcore.ops.rules import Result, clipping
from dlcore.program.routine import Check


def _finite(value: Value, message: str, watched: Sequence[Value]) -> Check:
    failed = build.map1(lambda x: ~is_finite(x), build.view(value, ()))
    return Check(failed, build.scalar(0, INT64), DivergenceError, message, watched=tuple(watched))


def checked_and_clipped(
    loss: Value, clip_value: Value | None, clip_norm: Value | None, *grads: Any
) -> Result:
    """Fails a step whose loss or gradient is not finite. The extras are the clipped gradients."""
    clipped = list(grads)
    squared = clipping.squared_norm(clipped)
    checks = [
        _finite(loss, "the loss is NaN or infinite", [loss]),
        _finite(squared, "a gradient is NaN, infinite or too large to square", grads),
    ]
    if clip_value is not None:
        clipped = clipping.within_value(clipped, clip_value)
        squared = clipping.squared_norm(clipped)
    if clip_norm is not None:
        clipped = clipping.within_norm(clipped, build.map1(sqrt, squared), clip_norm)
    return Result(loss, extras=clipped, checks=checks)
