"""Schedules: a factor on each group's learning rate, for each step of a `fit`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from math import cos, inf, pi
from typing import NamedTuple

from dlcore.nn.arguments import check, fraction, is_number, non_negative, whole
from dlcore.optim.monitor import Best

type Factors = Callable[[int], float]  # from a step's number in the run, from 0


class FitProgress(NamedTuple):
    """Where a run stands when an epoch begins. Nothing else decides a rate, so a resume needs no state."""

    epochs: int
    steps_per_epoch: int
    history: Sequence[Mapping[str, float]]  # this run's epochs so far
    skipped: int = 0  # steps at the start that were another schedule's

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch - self.skipped


class Staged:
    """A schedule that needs more than the progress."""

    def factors(self, stage: FitProgress) -> Factors:
        raise NotImplementedError


# A plain function takes the progress, from 0 to 1.
type Schedule = Staged | Callable[[float], float]


def check_schedule(owner: str, name: str, schedule: object) -> None:
    valid = isinstance(schedule, Staged | None) or (callable(schedule) and not isinstance(schedule, type))
    check(owner, name, schedule, valid, "a function, or a schedule such as OneCycle()")


def rate_factors(schedule: Schedule | None, stage: FitProgress) -> Factors:
    """The factors for the epoch that begins at `stage`."""
    if schedule is None or isinstance(schedule, Staged):
        return (schedule or Constant()).factors(stage)
    return lambda step: non_negative("Trainer", "the schedule's factor", schedule(step / stage.steps))


def half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + cos(pi * progress)) / 2


@dataclass(frozen=True)
class Constant(Staged):
    factor: float = 1.0

    def __post_init__(self) -> None:
        non_negative("Constant", "factor", self.factor)

    def factors(self, stage: FitProgress) -> Factors:
        return lambda step: self.factor


@dataclass(frozen=True, kw_only=True)
class Step(Staged):
    """Multiplies the rate by `factor` after every so many `epochs`, or `steps`."""

    epochs: int | None = None
    steps: int | None = None
    factor: float = 0.1

    def __post_init__(self) -> None:
        _check_length("Step", self.epochs, self.steps)
        fraction("Step", "factor", self.factor)

    def factors(self, stage: FitProgress) -> Factors:
        length = self.steps or (self.epochs or 0) * stage.steps_per_epoch
        return lambda step: self.factor ** (step // length)


def _check_length(owner: str, epochs: int | None, steps: int | None) -> None:
    check(
        owner, "epochs or steps", (epochs, steps), (epochs is None) != (steps is None), "given, but not both"
    )
    whole(owner, *(("steps", steps) if epochs is None else ("epochs", epochs)))


@dataclass(frozen=True)
class Cosine(Staged):
    """Falls from 1 towards `final` along half a cosine, step by step, as `CosineAnnealingLR` does."""

    final: float = 0.0

    def __post_init__(self) -> None:
        fraction("Cosine", "final", self.final)

    def factors(self, stage: FitProgress) -> Factors:
        return lambda step: half_cosine(1.0, self.final, step / stage.steps)


@dataclass(frozen=True)
class Warmup(Staged):
    """Rises in a line over the first `epochs` or `steps`. `then` has the rest of the run, as its whole."""

    then: Schedule | None = None
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        check_schedule("Warmup", "then", self.then)
        _check_length("Warmup", self.epochs, self.steps)

    def factors(self, stage: FitProgress) -> Factors:
        length = self.steps or (self.epochs or 0) * stage.steps_per_epoch
        later = rate_factors(self.then, stage._replace(skipped=stage.skipped + length))
        return lambda step: (step + 1) / length if step < length else later(step - length)


@dataclass(frozen=True)
class OneCycle(Staged):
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
        """In a run of so many `steps`, each of the two phases reaches its end value on its own last step."""
        first, peak = 1 / self.div_factor, self.pct_start - 1 / steps
        if progress < peak:
            return half_cosine(first, 1.0, progress / peak)
        return half_cosine(1.0, first / self.final_div_factor, (progress - peak) / (1 - self.pct_start))

    def factors(self, stage: FitProgress) -> Factors:
        steps = stage.steps
        return lambda step: self(step / steps, steps)


@dataclass(frozen=True, kw_only=True)
class Plateau(Staged):
    """Multiplies the rate by `factor` after more than `patience` epochs in a row that beat no earlier one.

    It follows `monitor`: by default `val_loss`, or `loss` where there is no validation.
    """

    factor: float = 0.1
    patience: int = 10
    monitor: str | None = None
    min_delta: float = 0.0
    mode: str | None = None
    least: float = 0.0

    def __post_init__(self) -> None:
        for name in ("factor", "least"):
            fraction("Plateau", name, getattr(self, name))
        whole("Plateau", "patience", self.patience, least=0)
        Best("Plateau", self.monitor or "loss", self.mode, self.min_delta)

    def factors(self, stage: FitProgress) -> Factors:
        usual = "val_loss" if any("val_loss" in row for row in stage.history) else "loss"
        best, waited, factor = Best("Plateau", self.monitor or usual, self.mode, self.min_delta), 0, 1.0
        for row in stage.history:
            waited = 0 if best.note(row) else waited + 1
            if waited > self.patience:
                waited, factor = 0, max(factor * self.factor, self.least)
        return lambda step: factor
