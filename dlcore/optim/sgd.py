"""Stochastic gradient descent."""

from collections.abc import Iterable
from typing import Any, Unpack

from dlcore.ir.formula import Expr, where
from dlcore.nn.arguments import check, fraction, non_negative
from dlcore.optim.bounds import Bounds
from dlcore.optim.built_in import BuiltIn, Options, finite_or_zero
from dlcore.optim.optimizer import Group, Recipe


def _plain(param: Expr, grad: Expr, step: Expr, lr: Expr, decay: Expr, *unused: Expr) -> list[Expr]:
    return [param - lr * (grad + decay * finite_or_zero(param))]


def _with_momentum(
    param: Expr,
    grad: Expr,
    step: Expr,
    velocity: Expr,
    lr: Expr,
    decay: Expr,
    momentum: Expr,
    gain: Expr,
    nesterov: bool,
) -> list[Expr]:
    grad = grad + decay * finite_or_zero(param)
    velocity = momentum * velocity + where(step == 1, 1.0, gain) * grad
    return [param - lr * (grad + momentum * velocity if nesterov else velocity), velocity]


def _bound_update(
    bounds: Bounds, grad: float, lr: float, decay: float, momentum: float, *unused: float
) -> tuple[float, ...]:
    """Bounds the results of both formulas, with or without Nesterov momentum: see `bounds.BoundRule`."""
    grad += decay * bounds.weight
    velocity = momentum * bounds.first + grad
    change = (1 + momentum) * velocity
    return bounds.weight + lr * change, velocity, bounds.second, bounds.ratio, change


class SGD(BuiltIn):
    """Gradient descent, with momentum, Nesterov momentum and L2 weight decay as in PyTorch."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov}, options)

    def check_own(self, group: Group) -> None:
        for name in ("lr", "momentum", "weight_decay"):
            non_negative("SGD", name, group[name])
        fraction("SGD", "dampening", group["dampening"])
        usable = not group["nesterov"] or (group["momentum"] > 0 and group["dampening"] == 0)
        check("SGD", "nesterov", True, usable, "False unless there is momentum and no dampening")

    def own_recipe(self, group: Group, lr: float) -> Recipe:
        numbers = lr, group["weight_decay"], group["momentum"], 1 - group["dampening"]
        if not group["momentum"]:
            return Recipe(_plain, (), numbers, growth=_bound_update)
        return Recipe(
            _with_momentum, ("momentum_buffer",), numbers, (bool(group["nesterov"]),), _bound_update
        )
