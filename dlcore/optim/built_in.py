"""What each built-in optimizer can add to its own rule, group by group: penalties, and a moving average."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypedDict

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir.formula import Expr, expm1, where
from dlcore.nn.arguments import check, is_number, non_negative
from dlcore.ops.tensor import Tensor
from dlcore.optim.bounds import AVERAGE, BoundRule, Bounds
from dlcore.optim.optimizer import Group, Optimizer, Recipe, Update


class Options(TypedDict, total=False):
    """The penalty is `l1 * sum(abs(w)) + l2 * sum(w**2)`. `ema_decay` keeps a moving average of `w`."""

    l1: float
    l2: float
    ema_decay: float


OPTIONS_OFF: Group = {"l1": 0, "l2": 0, "ema_decay": 0}

# PyTorch's settings that dlcore lacks. The first three choose among its kernels, and change no result.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")
_UNSUPPORTED = (*_KERNEL_CHOICES, "amsgrad", "maximize", "differentiable")


def log_of_decay(decay: float) -> float:
    return math.log(decay) if decay else -math.inf


def finite_or_zero(param: Expr) -> Expr:
    """`param` as weight decay sees it. An infinite element, as in a mask, counts as 0: `0 * inf` is NaN."""
    return where(abs(param) < math.inf, param, 0.0)


@cache
def _penalized(update: Update, state_count: int) -> Update:
    """Takes `l1` and `l2` as its first numbers."""

    def with_penalty(param: Expr, grad: Expr, step: Expr, *others: Any) -> Sequence[Expr]:
        state, (l1, l2, *rest) = others[:state_count], others[state_count:]
        pull = where(param > 0, l1, where(param < 0, -l1, 0.0)) + 2 * l2 * param
        return update(param, grad + pull, step, *state, *rest)

    return with_penalty


@cache
def _averaged(update: Update, state_count: int) -> Update:
    """Takes the average as its last state, and `1 - decay` and `log(decay)` as its first numbers."""

    def with_average(param: Expr, grad: Expr, step: Expr, *others: Any) -> Sequence[Expr]:
        state, (average, rate, log_decay, *rest) = others[:state_count], others[state_count:]
        new, *new_state = update(param, grad, step, *state, *rest)
        # As in Adam, the first steps count for more, so that the initial weights have no part in it.
        return [new, *new_state, average + rate / -expm1(step * log_decay) * (new - average)]

    return with_average


def _penalized_growth(
    growth: BoundRule, bounds: Bounds, grad: float, l1: float, l2: float, *rest: float
) -> Any:
    return growth(bounds, grad + l1 + 2 * l2 * bounds.weight, *rest)


def _averaged_growth(growth: BoundRule, bounds: Bounds, grad: float, *numbers: float) -> Any:
    """An average lies between its old value and the new weight, so the weights' bound covers it."""
    return growth(bounds, grad, *numbers[2:])


class BuiltIn(Optimizer):
    """A subclass gives its own rule, which the options wrap in the same kernel."""

    _is_swapped = False

    def __init__(self, params: Iterable[Any], defaults: Group, options: Options) -> None:
        for name in options:
            check(type(self).__name__, "an option", name, name in OPTIONS_OFF, " or ".join(OPTIONS_OFF))
        super().__init__(params, defaults | OPTIONS_OFF | dict(options))

    def check_own(self, group: Group) -> None:
        raise NotImplementedError

    def own_recipe(self, group: Group, lr: float) -> Recipe:
        raise NotImplementedError

    def check_group(self, group: Group) -> None:
        owner, decay = type(self).__name__, group["ema_decay"]
        self.check_own(group)
        for name in _UNSUPPORTED:
            is_off = name in self.defaults or not group.get(name)
            check(owner, name, group.get(name), is_off, "False, since dlcore does not implement it")
        for name in ("l1", "l2"):
            non_negative(owner, name, group[name])
        check(owner, "ema_decay", decay, is_number(decay) and 0 <= decay < 1, "at least 0 and below 1")

    def loaded_group(self, saved: Mapping[str, Any]) -> Group:
        return super().loaded_group({name: v for name, v in saved.items() if name not in _KERNEL_CHOICES})

    def recipe(self, group: Group, lr: float) -> Recipe:
        update, state, numbers, switches, growth = recipe = self.own_recipe(group, lr)
        l1, l2, decay = group["l1"], group["l2"], group["ema_decay"]
        if not (l1 or l2 or decay):
            return recipe
        if l1 or l2:
            update, numbers = _penalized(update, len(state)), (l1, l2, *numbers)
            growth = growth and partial(_penalized_growth, growth)
        if decay:
            update, numbers = _averaged(update, len(state)), (1 - decay, log_of_decay(decay), *numbers)
            state, growth = (*state, AVERAGE), growth and partial(_averaged_growth, growth)
        return Recipe(update, state, numbers, switches, growth)

    def initial_state(self, param: Tensor, name: str) -> np.ndarray:
        return param.numpy() if name == AVERAGE else super().initial_state(param, name)

    def refresh(self, rate_factor: float) -> Hashable:
        if self._is_swapped:
            raise UsageError("the model holds its averaged weights: leave `averaged()` before training")
        return super().refresh(rate_factor)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside this block the parameters hold their moving averages, to evaluate, predict or save."""
        groups = [group for group in self.param_groups if group["ema_decay"]]
        check(
            type(self).__name__, "ema_decay", 0, groups, "above 0 in some group, for there to be an average"
        )
        params = [param for group in groups for param in group["params"]]
        trained = {param: param.numpy() for param in params if AVERAGE in self.state.get(param, ())}
        was_swapped, self._is_swapped = self._is_swapped, True
        try:
            for param in trained:
                param.data.copy_(self.state[param][AVERAGE].numpy())
            yield
        finally:
            self._is_swapped = was_swapped
            for param, weights in trained.items():
                param.data.copy_(weights)
