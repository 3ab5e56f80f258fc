"""RMSprop."""

from collections.abc import Iterable
from typing import Any, Unpack

from dlcore.ir.formula import Expr, at_least, sqrt
from dlcore.nn.arguments import fraction, non_negative
from dlcore.optim.bounds import SMALLEST_EPS, Bounds
from dlcore.optim.built_in import BuiltIn, Options, finite_or_zero
from dlcore.optim.optimizer import Group, Recipe


def _rmsprop(param: Expr, grad: Expr, step: Expr, square: Expr, *others: Any) -> list[Expr]:
    *optional_state, lr, eps, decay, rate, momentum, is_centered, has_momentum = others
    grad = grad + decay * finite_or_zero(param)
    variance = square = (square - rate * square) + rate * grad * grad
    state = [square]
    if is_centered:
        mean = optional_state[0] + rate * (grad - optional_state[0])
        variance = at_least(square - mean * mean, 0.0)  # Rounding can take it below 0.
        state.append(mean)
    change = grad / (sqrt(variance) + eps)
    if has_momentum:
        change = momentum * optional_state[-1] + change
        state.append(change)
    return [param - lr * change, *state]


def _bound_update(bounds: Bounds, grad: float, *settings: float) -> tuple[float, ...] | None:
    """Bounds the results of `_rmsprop`: see `bounds.BoundRule`."""
    lr, eps, decay, rate, momentum, is_centered, _ = settings
    if eps < SMALLEST_EPS:
        return None
    grad += decay * bounds.weight
    square = (1 - rate) * bounds.second + rate * grad * grad
    # Unless it is centered, the variance is at least `rate * grad**2`.
    change = momentum * bounds.first + (grad / eps if is_centered or rate < SMALLEST_EPS else rate**-0.5)
    mean = grad if is_centered else 0.0
    return bounds.weight + lr * change, max(change, mean), square, bounds.ratio, grad


class RMSprop(BuiltIn):
    """Divides each gradient by the root of its moving mean square or, if `centered`, of its variance."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"momentum": momentum, "centered": centered}, options)

    def check_own(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay", "momentum"):
            non_negative("RMSprop", name, group[name])
        fraction("RMSprop", "alpha", group["alpha"])

    def own_recipe(self, group: Group, lr: float) -> Recipe:
        is_centered, has_momentum = bool(group["centered"]), bool(group["momentum"])
        state = ("square_avg", *["grad_avg"] * is_centered, *["momentum_buffer"] * has_momentum)
        numbers = lr, group["eps"], group["weight_decay"], 1 - group["alpha"], group["momentum"]
        return Recipe(_rmsprop, state, numbers, (is_centered, has_momentum), _bound_update)
