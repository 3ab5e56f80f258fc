"""PyTorch's schedulers, for hand-written loops. A `Trainer` takes a `schedule` instead."""

from collections.abc import Callable, Iterable, Mapping
from math import inf
from typing import Any

from dlcore.nn.arguments import check, fraction, non_negative, whole
from dlcore.optim.optimizer import Optimizer
from dlcore.optim.schedules import OneCycle, half_cosine


class LRScheduler:
    """Sets each group's rate to what `get_lr` gives, at first and on each `step`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.last_epoch = optimizer, 0
        self.base_lrs = self.get_last_lr()
        self._apply()

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        self.last_epoch += 1
        self._apply()

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "optimizer" and not callable(x)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)


class LambdaLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        check("LambdaLR", "lr_lambda", lr_lambda, callable(lr_lambda), "one function")
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return [rate * self.lr_lambda(self.last_epoch) for rate in self.base_lrs]


class StepLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = whole("StepLR", "step_size", step_size), gamma
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return [rate * self.gamma**is_due for rate in self.get_last_lr()]


class ExponentialLR(StepLR):
    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return [rate * self.gamma ** self.milestones.count(self.last_epoch) for rate in self.get_last_lr()]


class CosineAnnealingLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = whole("CosineAnnealingLR", "T_max", T_max), eta_min
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return [half_cosine(rate, self.eta_min, self.last_epoch / self.T_max) for rate in self.base_lrs]


class OneCycleLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        *,
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        self.total_steps = whole("OneCycleLR", "total_steps, or epochs times steps_per_epoch,", steps)
        self.max_lr = non_negative("OneCycleLR", "max_lr", max_lr)
        self.cycle = OneCycle(pct_start, div_factor, final_div_factor)
        self.momenta = (max_momentum, base_momentum, max_momentum) if cycle_momentum else None
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        steps = self.total_steps
        check(
            "OneCycleLR", "the number of steps", self.last_epoch, self.last_epoch <= steps, f"at most {steps}"
        )
        return [self.max_lr * self.cycle(self.last_epoch / steps, steps)] * len(self.base_lrs)

    def _apply(self) -> None:
        super()._apply()
        if self.momenta is not None:
            momentum = self.cycle.through(self.momenta, self.last_epoch / self.total_steps, self.total_steps)
            for group in self.optimizer.param_groups:
                group |= (
                    {"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum}
                )


class ReduceLROnPlateau(LRScheduler):
    """A score is better only if it beats the best by the share `threshold` of that."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        *,
        min_lr: float = 0.0,
    ) -> None:
        check("ReduceLROnPlateau", "mode", mode, mode in ("min", "max"), '"min" or "max"')
        self.factor, self.patience = fraction("ReduceLROnPlateau", "factor", factor), patience
        self.sign, self.threshold, self.min_lr = 1 if mode == "min" else -1, threshold, min_lr
        self.best, self.num_bad_epochs = self.sign * inf, 0
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        factor = self.factor if self.num_bad_epochs > self.patience else 1
        return [max(rate * factor, min(rate, self.min_lr)) for rate in self.get_last_lr()]

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        score, sign = float(metrics), self.sign
        is_better = sign * score < sign * self.best * (1 - sign * self.threshold)
        self.best, self.num_bad_epochs = (score, 0) if is_better else (self.best, self.num_bad_epochs + 1)
        super().step()
        self.num_bad_epochs %= self.patience + 1
