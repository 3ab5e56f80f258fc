"""Lets a trainer observe the built-in losses that a model and its loss function call."""

import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any, Literal, NamedTuple

from dlcore.compiler.storage import Storage
from dlcore.context import context
from dlcore.ops.functions import as_tensor
from dlcore.ops.nodes import Node
from dlcore.ops.rules import reductions
from dlcore.ops.tensor import Tensor

# What a classification loss takes its input for. Logits and probabilities are yes-or-no decisions.
type ScoreKind = Literal["classes", "logits", "probabilities"]


class LossCall(NamedTuple):
    """One call of a built-in loss, or a masked mean written as a quotient, with its tensors as they were."""

    kind: ScoreKind | None  # None for a regression loss
    input: Tensor
    target: Tensor
    class_weight: Tensor | None
    ignore_index: int
    reduction: str  # or "quotient", and then `target` is the count that a sum was divided by
    result: Tensor
    target_source: Storage  # that of the tensor which the target is, or is a reshaped view of
    call_site: Hashable  # the same from batch to batch

    @property
    def is_sum(self) -> bool:
        return self.reduction == "sum"

    @property
    def has_labels(self) -> bool:
        """Whether the target holds class indices."""
        return self.kind == "classes" and self.target.dtype.kind != "f"


@contextmanager
def observing_losses(is_training: bool) -> Iterator[list[LossCall]]:
    """Lists the losses that this thread calls meanwhile, so that a trainer can weight and score them.

    Outside training each result starts an autograd graph, which shows how the results are combined.
    """
    calls: list[LossCall] = []
    tracer = context.tracer
    assert tracer is not None
    tracer.on_quotient = _observed_quotient
    try:
        with context.using(loss_calls=(calls, is_training)):
            yield calls
    finally:
        tracer.on_quotient = None


def observed(
    result: Tensor, kind: ScoreKind | None, operands: tuple[Any, ...], ignore_index: int, reduction: str
) -> Tensor:
    """Reports a loss to the observer, if any, and returns it. `operands` begin (input, target, weight)."""
    if (observer := context.loss_calls) is None:
        return result
    calls, is_training = observer
    if not is_training and reduction != "none" and result._node is None:
        result = Tensor(result._storage, Node(lambda node, grad: [], []))
        context.grad_enabled = True  # The evaluation's `no_grad` block puts it back.
    input, target = map(_snapshot, operands[:2])
    weight = operands[2] if kind == "classes" and len(operands) > 2 else None
    weight = None if weight is None else _snapshot(weight)
    whole = operands[1]._holder()._held if isinstance(operands[1], Tensor) else target._storage
    source = whole if whole.spec.size == target.numel() else target._storage
    calls.append(
        LossCall(
            kind, input, target, weight, ignore_index, reduction, _snapshot(result), source, _call_site()
        )
    )
    return result


def _observed_quotient(quotient: Tensor, divisor: Tensor) -> Tensor:
    """Reports `total / mask.sum()`. The count may have been cast, clamped or padded with a number."""
    tracer, count = context.tracer, divisor._storage
    assert tracer is not None
    while (producer := tracer.producer_of(count)) is not None:
        op_graph, inputs = producer
        if getattr(op_graph, "rule", None) is reductions.total:
            break
        if [x.spec.size for x in inputs] != [1]:
            return quotient
        count = inputs[0]
    if divisor.requires_grad or quotient.dtype.kind != "f":
        return quotient
    return observed(quotient, None, (quotient, Tensor(count)), 0, "quotient")


def _snapshot(x: Any) -> Tensor:
    """A tensor that later in-place operations on `x` leave alone."""
    x = as_tensor(x)
    return Tensor(x._storage, x._node)


def _call_site() -> Hashable:
    """The source position of each of the user's frames between the trainer and this call."""
    positions, frame = [], inspect.currentframe()
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith("dlcore.train."):
        if not module.startswith("dlcore."):
            positions.append(_position(frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(positions)


@lru_cache(maxsize=256)
def _position(code: CodeType, offset: int) -> Hashable:
    """The offset itself would not do: it changes as the interpreter specialises a call."""
    return code.co_filename, next(islice(code.co_positions(), offset // 2, None))
