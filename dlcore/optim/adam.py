"""Adam and AdamW."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from dlcore.ir.formula import Expr, expm1, sqrt
from dlcore.nn.arguments import check, is_number, non_negative
from dlcore.optim.bounds import SMALLEST_EPS, Bounds
from dlcore.optim.built_in import BuiltIn, Options, finite_or_zero, log_of_decay
from dlcore.optim.optimizer import Group, Recipe

_DECOUPLED = "decoupled_weight_decay"  # the key by which PyTorch tells AdamW from Adam


def _adam(
    param: Expr,
    grad: Expr,
    step: Expr,
    mean: Expr,
    square: Expr,
    lr: Expr,
    eps: Expr,
    decay: Expr,
    shrink: Expr,
    mean_rate: Expr,
    square_rate: Expr,
    log_beta1: Expr,
    log_beta2: Expr,
) -> list[Expr]:
    grad = grad + decay * finite_or_zero(param)
    # Written with 1 - beta, which float32 holds far more exactly than a beta near 1.
    mean = (mean - mean_rate * mean) + mean_rate * grad
    square = (square - square_rate * square) + square_rate * grad * grad
    # 1 - beta**step would lose most of its digits in float32.
    step_size, square_scale = lr / -expm1(step * log_beta1), 1.0 / -expm1(step * log_beta2)
    change = shrink * finite_or_zero(param) + step_size * mean / (sqrt(square * square_scale) + eps)
    return [param - change, mean, square]


def _bound_update(
    bounds: Bounds,
    grad: float,
    lr: float,
    eps: float,
    decay: float,
    shrink: float,
    mean_rate: float,
    square_rate: float,
    *unused: float,
) -> tuple[float, ...] | None:
    """Bounds the results of `_adam`: see `bounds.BoundRule`."""
    if eps < SMALLEST_EPS or square_rate > 0.99:  # A smaller beta2 loses too many digits.
        return None
    grad += decay * bounds.weight
    mean = max(bounds.first, grad)
    square = (1 - square_rate) * bounds.second + square_rate * grad * grad
    # The new second moment is at least each of its two terms. The 1e-6 covers the rounding of beta1.
    ratio = (1 + 1e-6 - mean_rate) * bounds.ratio / (1 - square_rate) ** 0.5 + mean_rate / square_rate**0.5
    step_size = lr / mean_rate  # that of the first step, which is the largest
    return (1 + shrink) * bounds.weight + step_size * ratio, mean, square, ratio, step_size * mean


class Adam(BuiltIn):
    """Adam. Its `weight_decay` is an L2 term added to the gradient."""

    decouples_decay = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check(type(self).__name__, "amsgrad", amsgrad, not amsgrad, "False")
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, options
        )

    def check_own(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            non_negative(type(self).__name__, name, group[name])
        betas = group["betas"]
        is_pair = isinstance(betas, tuple | list) and len(betas) == 2
        valid = is_pair and all(is_number(beta) and 0 <= beta < 1 for beta in betas)
        check(type(self).__name__, "betas", betas, valid, "two numbers from 0 up to, but not including, 1")
        decoupled = group.get(_DECOUPLED, self.decouples_decay)
        expected = f"{self.decouples_decay} (AdamW decouples weight decay, and Adam does not)"
        check(type(self).__name__, _DECOUPLED, decoupled, bool(decoupled) == self.decouples_decay, expected)

    def own_recipe(self, group: Group, lr: float) -> Recipe:
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        decays = (0.0, lr * decay) if self.decouples_decay else (decay, 0.0)
        numbers = lr, group["eps"], *decays, 1 - beta1, 1 - beta2, log_of_decay(beta1), log_of_decay(beta2)
        return Recipe(_adam, ("exp_avg", "exp_avg_sq"), numbers, growth=_bound_update)


class AdamW(Adam):
    """Adam with decoupled weight decay: each step shrinks a parameter by `lr * weight_decay` of itself."""

    decouples_decay = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def loaded_group(self, saved: Mapping[str, Any]) -> Group:
        """As in PyTorch, the decay stays decoupled even if the state is Adam's."""
        return super().loaded_group({name: value for name, value in saved.items() if name != _DECOUPLED})
