"""Schedules: functions from a run's progress, 0 to 1, to a factor on each group's learning rate."""

from dataclasses import dataclass
from math import cos, pi

from dlcore.nn.arguments import check, is_number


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
        check(
            "OneCycle",
            "pct_start",
            self.pct_start,
            is_number(self.pct_start) and 0 <= self.pct_start < 1,
            "in [0, 1)",
        )
        for name in ("div_factor", "final_div_factor"):
            value = getattr(self, name)
            check("OneCycle", name, value, is_number(value) and value > 0, "above 0")

    def __call__(self, progress: float) -> float:
        first = 1 / self.div_factor
        if progress < self.pct_start:
            return _half_cosine(first, 1.0, progress / self.pct_start)
        return _half_cosine(
            1.0, first / self.final_div_factor, (progress - self.pct_start) / (1 - self.pct_start)
        )
