"""Schedules: functions from a run's progress, 0 to 1, to a factor on each group's learning rate."""

from collections.abc import Callable
from dataclasses import dataclass
from math import cos, inf, pi

from dlcore.nn.arguments import check, is_number, non_negative

Schedule = Callable[[float], float]


def _half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + cos(pi * progress)) / 2


@dataclass(frozen=True)
class OneCycle:
    """Rises from `1 / div_factor` to 1 over the first `pct_start` of the run, then falls to almost 0.

    The optimizer's rate is the peak. These are the rates of PyTorch's `OneCycleLR`; momentum stays fixed.
    """

    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4

    def __post_init__(self) -> None:
        in_range = is_number(self.pct_start) and 0 <= self.pct_start < 1
        check("OneCycle", "pct_start", self.pct_start, in_range, "at least 0 and below 1")
        for name in ("div_factor", "final_div_factor"):
            value = getattr(self, name)
            check("OneCycle", name, value, is_number(value) and value > 0, "above 0")

    def __call__(self, progress: float, steps: float = inf) -> float:
        """In a run of so many `steps`, each phase reaches its end value on its own last step."""
        first, peak = 1 / self.div_factor, self.pct_start - 1 / steps
        if progress < peak:
            return _half_cosine(first, 1.0, progress / peak)
        return _half_cosine(1.0, first / self.final_div_factor, (progress - peak) / (1 - self.pct_start))


def rate_factor(schedule: Schedule | None, step: int, steps: int) -> float:
    """The factor for step number `step`, from 0, in a run of `steps`."""
    if schedule is None:
        return 1.0
    factor = schedule(step / steps, steps) if isinstance(schedule, OneCycle) else schedule(step / steps)
    return non_negative("Trainer", "the schedule's factor", factor)
