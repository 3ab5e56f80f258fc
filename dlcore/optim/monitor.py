"""Follows the best value of one entry of a history."""

import math
from collections.abc import Mapping

from dlcore.nn.arguments import check, non_negative

_HIGHER_IS_BETTER = ("accuracy", "f1", "r2")


class Best:
    """A value that is not finite is never the best."""

    def __init__(self, owner: str, monitor: str, mode: str | None, min_delta: float = 0.0) -> None:
        check(owner, "monitor", monitor, isinstance(monitor, str), "a key of the history")
        check(owner, "mode", mode, mode in (None, "min", "max"), '"min" or "max"')
        self.monitor, self.mode = monitor, mode or ("max" if monitor.endswith(_HIGHER_IS_BETTER) else "min")
        self.min_delta = non_negative(owner, "min_delta", min_delta)
        self.best: float | None = None
        self._owner = owner

    def note(self, metrics: Mapping[str, float]) -> bool:
        """Whether this epoch is the new best."""
        expected = f"one of {', '.join(metrics)} (those that start with val_ need validation data)"
        check(self._owner, "monitor", self.monitor, self.monitor in metrics, expected)
        value, sign = float(metrics[self.monitor]), 1 if self.mode == "max" else -1
        is_best = math.isfinite(value) and (self.best is None or sign * (value - self.best) > self.min_delta)
        if is_best:
            self.best = value
        return is_best
