"""PyTorch's learning-rate schedulers, for hand-written loops. A `Trainer` takes a `schedule` instead.

Attributes have PyTorch's names, private ones included: they are the keys of `state_dict`, and subclasses
written for PyTorch read them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from itertools import pairwise
from math import inf
from types import FunctionType
from typing import Any

from dlcore.nn.arguments import check, fraction, non_negative, positive, whole
from dlcore.optim.optimizer import Group, Optimizer
from dlcore.optim.schedules import half_cosine


class LRScheduler:
    """Base class: sets each parameter group's `lr` to what `get_lr` returns, at once and on each `step`.

    Args:
        optimizer: The first scheduler on it records each group's rate as `initial_lr`. All its schedulers
            take those as their `base_lrs`.
        last_epoch: -1 to start. To resume, the last finished epoch, after loading the optimizer's state.
    """

    _is_initial = False  # True during the step that the constructor takes.
    _get_lr_called_within_step = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._bind_optimizer(optimizer)
        self.last_epoch = whole(type(self).__name__, "last_epoch", last_epoch, least=-1)
        can_start = last_epoch == -1 or all("initial_lr" in group for group in optimizer.param_groups)
        expected = "-1, since the groups have no 'initial_lr' (to resume, load the optimizer's state first)"
        check(type(self).__name__, "last_epoch", last_epoch, can_start, expected)
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def get_lr(self) -> list[float]:
        """Computes each group's rate for epoch `last_epoch`. A subclass defines it, and `step` calls it."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def get_last_lr(self) -> list[float]:
        """Returns each group's rate as this scheduler last left it."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Moves to the next epoch, or jumps to `epoch` and computes its rates from `base_lrs`."""
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._get_lr_called_within_step = True
        try:
            rates = list(self.get_lr() if epoch is None else self._get_closed_form_lr())
        finally:
            self._get_lr_called_within_step = False
        self._set_rates(rates)

    def state_dict(self) -> dict[str, Any]:
        """Returns every attribute but the optimizer. The current rates are part of the optimizer's state."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores a `state_dict` of this class, or of its namesake in PyTorch."""
        vars(self).update(state_dict)

    def _get_closed_form_lr(self) -> list[float]:
        """The rates at `last_epoch` if nothing else had changed them. Chainable schedulers override it."""
        return self.get_lr()

    def _bind_optimizer(self, optimizer: Optimizer) -> None:
        is_optimizer = isinstance(optimizer, Optimizer)
        check(type(self).__name__, "optimizer", type(optimizer), is_optimizer, "a dlcore optimizer")
        self.optimizer = optimizer
        self._last_lr = self._current_rates()

    def _current_rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        groups = self.optimizer.param_groups
        expected = f"{len(groups)}, one for each parameter group (make a new scheduler after adding a group)"
        check(type(self).__name__, "the number of rates", len(rates), len(rates) == len(groups), expected)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self._last_lr = rates

    def _per_group(self, name: str, value: Any) -> list[Any]:
        """Expands an argument that is one value for all groups, or a list with one for each."""
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        expected = f"one value, or one for each of the {count} parameter groups"
        check(type(self).__name__, name, value, len(values) == count, expected)
        return values


_LRScheduler = LRScheduler  # PyTorch's other name for it, from which many scripts still derive.


class LambdaLR(LRScheduler):
    """Sets each rate to `initial_lr * lr_lambda(epoch)`. `lr_lambda` is a function, or one for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._bind_optimizer(optimizer)
        self.lr_lambdas = self._per_group("lr_lambda", lr_lambda)
        check("LambdaLR", "lr_lambda", lr_lambda, all(map(callable, self.lr_lambdas)), "a function")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * f(self.last_epoch) for base, f in zip(self.base_lrs, self.lr_lambdas, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """Functions are left out. Of a callable object, the attributes are kept."""
        attributes = [
            None if isinstance(f, FunctionType) else copy(getattr(f, "__dict__", None))
            for f in self.lr_lambdas
        ]
        return super().state_dict() | {"lr_lambdas": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved = self._per_group("the saved lr_lambdas", state_dict.get("lr_lambdas"))
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})
        for function, attributes in zip(self.lr_lambdas, saved, strict=True):
            if attributes:
                vars(function).update(attributes)


class StepLR(LRScheduler):
    """Multiplies each current rate by `gamma` every `step_size` epochs."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = whole("StepLR", "step_size", step_size)
        self.gamma = non_negative("StepLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        is_due = self.last_epoch != 0 and self.last_epoch % self.step_size == 0
        return [rate * self.gamma**is_due for rate in self._current_rates()]

    def _get_closed_form_lr(self) -> list[float]:
        decays = self.last_epoch // self.step_size
        return [base * self.gamma**decays for base in self.base_lrs]


class MultiStepLR(LRScheduler):
    """Multiplies each current rate by `gamma` at each epoch in `milestones`, as often as it is listed."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones = Counter(milestones)
        self.gamma = non_negative("MultiStepLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """`milestones` may be any mapping or, as in a checkpoint of format 1, a list."""
        super().load_state_dict(state_dict)
        self.milestones = Counter(self.milestones)

    def get_lr(self) -> list[float]:
        decays = self.milestones.get(self.last_epoch, 0)
        return [rate * self.gamma**decays for rate in self._current_rates()]

    def _get_closed_form_lr(self) -> list[float]:
        decays = sum(count for epoch, count in self.milestones.items() if epoch <= self.last_epoch)
        return [base * self.gamma**decays for base in self.base_lrs]


class ExponentialLR(LRScheduler):
    """Multiplies each current rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = non_negative("ExponentialLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        factor = 1 if self._is_initial else self.gamma
        return [rate * factor for rate in self._current_rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma**self.last_epoch for base in self.base_lrs]


class CosineAnnealingLR(LRScheduler):
    """Lowers each rate to `eta_min` along half a cosine of `T_max` epochs, after which it rises again.

    A step scales the current rate's height above `eta_min`, so a change made by anything else lasts.
    """

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max = positive("CosineAnnealingLR", "T_max", T_max)
        self.eta_min = non_negative("CosineAnnealingLR", "eta_min", eta_min)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        rates, floor = self._current_rates(), self.eta_min
        if self._is_initial:
            return rates
        if self._step_count == 1 and self.last_epoch > 0:  # The caller has set `last_epoch`, and not stepped.
            return self._get_closed_form_lr()
        previous = self.last_epoch - 1
        before, now = (half_cosine(1.0, 0.0, epoch / self.T_max) for epoch in (previous, self.last_epoch))
        if previous % (2 * self.T_max) == self.T_max:  # At the bottom of the curve there is nothing to scale.
            return [rate + (base - floor) * now for rate, base in zip(rates, self.base_lrs, strict=False)]
        return [floor + (rate - floor) * (now / before) for rate in rates]

    def _get_closed_form_lr(self) -> list[float]:
        return [half_cosine(base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


_ANNEALING: dict[str, Callable[[float, float, float], float]] = {
    "cos": half_cosine,
    "linear": lambda start, end, progress: start + (end - start) * progress,
}


class OneCycleLR(LRScheduler):
    """Raises each rate to `max_lr` and then lowers it to almost 0, while momentum does the opposite.

    Call `step` after every batch. `max_lr` and the two momenta may be lists, with a value for each group.

    Args:
        total_steps: The length of the cycle. Or give `epochs` and `steps_per_epoch`.
        pct_start: The share of the cycle in which the rate rises.
        anneal_strategy: "cos" or "linear".
        cycle_momentum: Whether `momentum`, or Adam's first beta, goes from `max_momentum` to `base_momentum`
            and back.
        div_factor: The first rate is `max_lr / div_factor`.
        final_div_factor: The last rate is the first divided by this.
        three_phase: Whether the rate falls back to the first one as fast as it rose, before the final fall.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | list[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | list[float] = 0.85,
        max_momentum: float | list[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._bind_optimizer(optimizer)
        owner = "OneCycleLR"
        steps = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        self.total_steps = whole(owner, "total_steps, or epochs times steps_per_epoch,", steps)
        check(owner, "anneal_strategy", anneal_strategy, anneal_strategy in _ANNEALING, '"cos" or "linear"')
        self._anneal_func_type, self.cycle_momentum = anneal_strategy, cycle_momentum
        self._schedule_phases = _phases(steps, fraction(owner, "pct_start", pct_start), three_phase)

        peaks = [non_negative(owner, "max_lr", peak) for peak in self._per_group("max_lr", max_lr)]
        firsts = [peak / positive(owner, "div_factor", div_factor) for peak in peaks]
        lasts = [first / positive(owner, "final_div_factor", final_div_factor) for first in firsts]
        levels = {"initial_lr": firsts, "max_lr": peaks, "min_lr": lasts}
        if cycle_momentum:
            self.use_beta1 = "betas" in optimizer.defaults
            has_momentum = self.use_beta1 or "momentum" in optimizer.defaults
            check(owner, "cycle_momentum", True, has_momentum, "False for an optimizer without momentum")
            for name, value in (("max_momentum", max_momentum), ("base_momentum", base_momentum)):
                levels[name] = self._per_group(name, value)
        if last_epoch == -1:
            for index, group in enumerate(optimizer.param_groups):
                group.update({name: values[index] for name, values in levels.items()})
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Also sets each group's momentum."""
        step, most, groups = self.last_epoch, self.total_steps, self.optimizer.param_groups
        check("OneCycleLR", "the number of steps", step, step <= most, f"at most {most}")
        lacking = [index for index, group in enumerate(groups) if "max_lr" not in group]
        expected = "none: the optimizer's groups and loaded state must come from this cycle"
        check("OneCycleLR", "the parameter groups without 'max_lr'", lacking, not lacking, expected)
        ends = [phase["end_step"] for phase in self._schedule_phases]
        index = next((index for index, end in enumerate(ends) if step <= end), len(ends) - 1)
        phase, start, end = self._schedule_phases[index], [0, *ends][index], ends[index]
        progress = (step - start) / (end - start) if end != start else 1.0

        def annealed(group: Group, name: str) -> float:
            first, last = group[phase[f"start_{name}"]], group[phase[f"end_{name}"]]
            return _ANNEALING[self._anneal_func_type](first, last, progress)

        for group in groups if self.cycle_momentum else ():
            momentum = annealed(group, "momentum")
            group |= {"betas": (momentum, *group["betas"][1:])} if self.use_beta1 else {"momentum": momentum}
        return [annealed(group, "lr") for group in groups]


def _phases(steps: int, pct_start: float, three_phase: bool) -> list[dict[str, Any]]:
    """Each phase of a cycle: its last step, and the group's keys that hold its first and last values."""
    peak = pct_start * steps - 1
    turns = [(0.0, "initial_lr", "max_momentum"), (peak, "max_lr", "base_momentum")]
    if three_phase:
        turns.append((2 * peak, "initial_lr", "max_momentum"))
    turns.append((steps - 1, "min_lr", "max_momentum"))
    return [
        {
            "end_step": end,
            "start_lr": lr,
            "end_lr": next_lr,
            "start_momentum": beta,
            "end_momentum": next_beta,
        }
        for (_, lr, beta), (end, next_lr, next_beta) in pairwise(turns)
    ]


class ReduceLROnPlateau(LRScheduler):
    """Multiplies each current rate by `factor` when the score given to `step` has stopped improving.

    Args:
        mode: "min" if lower scores are better, or "max".
        patience: How many epochs in a row may fail to improve on the best score without a cut.
        threshold: The least gain that counts: a share of the best score, or an amount if `threshold_mode` is
            "abs".
        cooldown: How many epochs after a cut are not counted.
        min_lr: The floor for all groups, or a list with one for each.
        eps: A cut that is no larger than this is skipped.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | list[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._bind_optimizer(optimizer)
        owner = "ReduceLROnPlateau"
        check(owner, "mode", mode, mode in ("min", "max"), '"min" or "max"')
        check(owner, "threshold_mode", threshold_mode, threshold_mode in ("rel", "abs"), '"rel" or "abs"')
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor = fraction(owner, "factor", factor)
        self.patience, self.cooldown, self.eps = patience, cooldown, eps
        self.min_lrs = self._per_group("min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else min_lr
        self.best = self.mode_worse = inf if mode == "min" else -inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        """Takes this epoch's score, a number or a tensor with one element."""
        score, rates = float(metrics), self._current_rates()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        is_best = self._is_better(score, self.best)
        self.best = score if is_best else self.best
        self.num_bad_epochs = 0 if is_best or self.in_cooldown else self.num_bad_epochs + 1
        self.cooldown_counter -= self.in_cooldown
        if self.num_bad_epochs > self.patience:
            rates = self._reduced(rates)
            self.num_bad_epochs, self.cooldown_counter = 0, self.cooldown
        self._set_rates(rates)

    def _is_better(self, score: float, best: float) -> bool:
        sign = 1 if self.mode == "max" else -1
        margin = sign * self.threshold
        return sign * score > sign * (best * (1 + margin) if self.threshold_mode == "rel" else best + margin)

    def _reduced(self, rates: list[float]) -> list[float]:
        if len(self.min_lrs) != len(rates):  # A group was added.
            floors = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            self.min_lrs = self._per_group("min_lr", floors)
        cuts = [max(rate * self.factor, floor) for rate, floor in zip(rates, self.min_lrs, strict=True)]
        return [cut if rate - cut > self.eps else rate for rate, cut in zip(rates, cuts, strict=True)]
