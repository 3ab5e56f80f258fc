"""Finds a step's gradients, checks them and clips them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlcore.compiler.op_graph import Check
from dlcore.context import context
from dlcore.errors import DivergenceError
from dlcore.ir import build
from dlcore.ir.dtypes import INT64
from dlcore.ir.formula import is_finite, sqrt
from dlcore.ir.graph import Value
from dlcore.ops import autograd
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.nodes import note_edges
from dlcore.ops.rules import Result, clipping
from dlcore.ops.tensor import Tensor


def with_inner_gradients[T](
    params: Sequence[Tensor], forward: Callable[..., T], *arguments: Any
) -> tuple[T, dict[Tensor, Tensor]]:
    """Calls `forward` as if after `zero_grad`. Also returns what it left in `grad`, which is put back."""
    tracer, before = context.tracer, [param._grad for param in params]
    assert tracer is not None
    try:
        for param in params:
            param._grad = None
        result = forward(*arguments)
        grads = {p: Tensor(p._grad._storage) for p in params if p._grad is not None and p._requires_grad}
    finally:
        for param, grad in zip(params, before, strict=True):
            param._grad = grad
    tracer.parameters = params
    for param, grad in grads.items():
        tracer.gradient_graph += param, tracer.slot_of(grad._storage)
    return result, grads


def note_root(loss: Tensor) -> None:
    """Tells the tracer where a backward pass will start that may not be recorded again."""
    assert context.tracer is not None
    if loss._requires_grad:
        note_edges(context.tracer, [loss._node or loss])


def gradients_of(
    loss: Tensor, retain_graph: bool = False, onto: Mapping[Tensor, Tensor] | None = None
) -> dict[Tensor, Tensor]:
    """The gradient of `loss` at each leaf that it depends on, added to those in `onto`."""
    # A `Function` may call `backward` in its own backward pass, as activation checkpointing does.
    found, inner = with_inner_gradients(
        context.tracer.parameters,
        lambda: autograd.leaf_grads(loss, retain_graph) if loss.requires_grad else {},
    )
    with no_grad():
        for leaf, grad in (*(onto or {}).items(), *inner.items()):
            found[leaf] = autograd.add(grad, found.get(leaf))
    return found


def _finite(value: Value, message: str, watched: Sequence[Value]) -> Check:
    failed = build.elementwise(lambda x: ~is_finite(x), build.view(value, ()))
    return Check(failed, build.scalar(0, INT64), DivergenceError, message, watched=tuple(watched))


def checked_and_clipped(
    loss: Value, clip_value: Value | None, clip_norm: Value | None, *grads: Any
) -> Result:
    """Fails a step whose loss or gradient is not finite. The extras are the clipped gradients."""
    clipped = list(grads)
    squared = clipping.squared_norm(clipped)
    checks = [
        _finite(loss, "the loss is NaN or infinite", [loss]),
        _finite(squared, "a gradient is NaN, infinite or too large to square", grads),
    ]
    if clip_value is not None:
        clipped = clipping.within_value(clipped, clip_value)
        squared = clipping.squared_norm(clipped)
    if clip_norm is not None:
        clipped = clipping.within_norm(clipped, build.elementwise(sqrt, squared), clip_norm)
    return Result(loss, None, extras=clipped, checks=checks)
