"""Gradient clipping for hand-written loops. A `Trainer` takes `clip_norm` and `clip_value` instead."""

from collections.abc import Callable, Iterable, Iterator
from math import inf, isfinite
from typing import Any

from dlcore.compiler.jit import Jit
from dlcore.errors import DivergenceError, UsageError
from dlcore.ir import build
from dlcore.ir.formula import sqrt
from dlcore.ir.graph import Value
from dlcore.nn.arguments import check, is_number
from dlcore.ops.core import apply
from dlcore.ops.functions import stack, tensor
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.rules import Result, clipping
from dlcore.ops.tensor import Tensor

type Parameters = Tensor | Iterable[Tensor]
_jit = Jit()


def _grads(owner: str, parameters: Parameters, name: str, limit: float, foreach: None) -> list[Tensor]:
    check(owner, name, limit, is_number(limit) and limit >= 0, "a number of at least 0")
    check(owner, "foreach", foreach, foreach is None, "None, since all gradients are always clipped together")
    is_list = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
    listed: list[Any] = list(parameters) if is_list else [parameters]
    if not listed and isinstance(parameters, Iterator):
        raise UsageError(
            f"{owner} got an iterator that is empty or used up, so it would clip nothing: "
            "call model.parameters() anew each time, or keep the parameters in a list"
        )
    for item in listed:
        check(owner, "parameters", item, isinstance(item, Tensor), "tensors, such as model.parameters()")
    return [parameter.grad for parameter in dict.fromkeys(listed) if parameter.grad is not None]


def _euclidean_norm(*grads: Value) -> Result:
    return Result(build.elementwise(sqrt, clipping.squared_norm(grads)))


def _norm(grads: list[Tensor], order: float) -> Tensor:
    if order == 2:
        return apply(_euclidean_norm, grads)
    if order == inf:
        return stack([grad.abs().max() for grad in grads if grad.numel()]).max()
    return stack([(grad.abs() ** order).sum() for grad in grads]).sum() ** (1 / order)


def _by_norm(norm: Value, limit: Value, *grads: Value) -> Result:
    return Result(norm, extras=clipping.within_norm(grads, norm, limit))


def _by_value(limit: Value, *grads: Value) -> Result:
    return Result(build.copy(limit), extras=clipping.within_value(grads, limit))


def _change(grads: list[Tensor], rule: Callable[..., Result], *settings: Any) -> None:
    """Replaces the gradients in a compiled function, which writes them where they lie."""

    def change() -> None:
        for grad, clipped in zip(grads, apply(rule, (*settings, *grads))[1:], strict=True):
            grad._store(clipped._storage)

    _jit.call(change)


@no_grad()
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: None = None,
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`. Returns the norm that they had."""
    name, order = "clip_grad_norm_", inf if str(norm_type) == "inf" else norm_type
    check(name, "norm_type", norm_type, is_number(order) and order > 0, "above 0")
    grads = _grads(name, parameters, "max_norm", max_norm, foreach)
    if not grads:
        return tensor(0.0)
    norm = _norm(grads, order)
    if error_if_nonfinite and not isfinite(float(norm)):
        raise DivergenceError(f"the norm of the gradients is {float(norm)}, so they cannot be clipped")
    _change(grads, _by_norm, norm, float(max_norm))
    return norm


@no_grad()
def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: None = None) -> None:
    """Limits each element of each gradient to the range from `-clip_value` to `clip_value`."""
    if grads := _grads("clip_grad_value_", parameters, "clip_value", clip_value, foreach):
        _change(grads, _by_value, float(clip_value))
