"""Splits a batch's loss into terms that can each be averaged over batches, micro-batches and ranks.

A cross-entropy with ignored labels divides by the number of labels that count, so its means over two batches
cannot be averaged by batch size. Each such call in a loss function therefore becomes a term with its own
denominator. Autograd gives its coefficient in the whole loss, and the remainder is a mean over samples.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from dlcore.ir.formula import where
from dlcore.nn.loss_functions import LossCall
from dlcore.ops import autograd
from dlcore.ops.autograd import Node
from dlcore.ops.core import apply
from dlcore.ops.rules import pointwise
from dlcore.ops.share import SHARE
from dlcore.ops.tensor import Tensor
from dlcore.program.tape import recording

# Ranks may call different losses, yet must all-reduce vectors of one length. Slot 0 is the remainder's.
SLOTS = 8

_finite_or_zero = pointwise.PointwiseRule(lambda x: where(abs(x) < float("inf"), x, 0.0))


class Term(NamedTuple):
    """One addend of a batch's loss."""

    slot: int
    value: Tensor
    is_sum: bool
    denominator: int  # unless it has `labels`
    labels: Tensor | None = None
    class_weight: Tensor | None = None
    ignore_index: int = 0


def split_loss(loss_function: Any, loss: Tensor, calls: Sequence[LossCall], samples: int) -> list[Term]:
    """Terms that add up to `loss`, a batch's loss over `samples` samples, which made these `calls`."""
    calls = [call for call in calls if call.reduction != "none"]
    for call in calls:
        if call.result._storage is loss._storage:
            is_special = _has_own_denominator(call)
            return [_term(1, loss, call) if is_special else Term(0, loss, call.reduction == "sum", samples)]
    # A loss written from tensor operations can say that it sums only through this attribute.
    is_sum = not calls and getattr(loss_function, "reduction", "mean") == "sum"
    is_sum = is_sum or _adds_any(loss._node, {c.result._node for c in calls if c.reduction == "sum"})
    groups: dict[Any, list[LossCall]] = {}
    for call in calls:
        if call.reduction == "mean" and call.result._node and (is_sum or _has_own_denominator(call)):
            groups.setdefault(_denominator_key(call), []).append(call)
    kept = list(groups.values())[: SLOTS - 1]
    coefficients, has_remainder = _coefficients(loss, {call.result._node for group in kept for call in group})
    terms, remainder = [], loss
    for slot, group in enumerate(kept, 1):
        if parts := [
            coefficients[c.result._node] * c.result for c in group if c.result._node in coefficients
        ]:
            terms.append(_term(slot, sum(parts[1:], parts[0]), group[0]))
            remainder = remainder - terms[-1].value
    return [Term(0, remainder if has_remainder else remainder.detach(), is_sum, samples), *terms]


def _has_own_denominator(call: LossCall) -> bool:
    """Whether the call's denominator may be out of proportion to the number of samples.

    It may with class labels, and once `forward` or the loss has read a value, as indexing by a mask does.
    Ranks must decide alike, so they assume that one of them has.
    """
    may_vary = SHARE.get() is not None or (recording.tape is not None and not recording.tape.repeatable)
    return call.has_labels or (call.reduction == "mean" and may_vary)


def _denominator_key(call: LossCall) -> Any:
    if not call.has_labels:
        return id(call)
    return call.target._storage, None if call.weight is None else call.weight._storage, call.ignore_index


def _term(slot: int, value: Tensor, call: LossCall) -> Term:
    if call.has_labels:
        return Term(slot, value, call.reduction == "sum", 0, call.target, call.weight, call.ignore_index)
    return Term(slot, value, False, call.input.numel())


def _adds_any(root: Node | None, nodes: Collection[Node | None]) -> bool:
    """Whether one of `nodes` reaches `root` through additions alone. Divided, a sum is a mean."""
    pending = [root] if root and nodes else []
    while pending:
        node = pending.pop()
        if node in nodes:
            return True
        if node.routine is not None:
            given = node.routine.program.inputs[-1]
            passed_on = (
                p for p, g in zip(node.parents, node.routine.outputs, strict=True) if g.root is given
            )
            pending += [parent for parent in passed_on if isinstance(parent, Node)]
    return False


def _coefficients(loss: Tensor, targets: Collection[Any]) -> tuple[dict[Any, Tensor], bool]:
    """The derivative of `loss` by each of the nodes `targets`, and whether other gradients reach it too."""
    if not targets or loss._node is None:
        return {}, True
    oldest, ancestors, pending = min(node.stamp for node in targets), set(), [loss._node]
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node.stamp > oldest and node not in ancestors and node not in targets:
            ancestors.add(node)
            pending += node.parents
    between: dict[Node, None] = {}  # oldest first
    for node in sorted(ancestors, key=lambda node: node.stamp):
        if any(parent in targets or parent in between for parent in node.parents):
            between[node] = None
    grads = {loss._node: apply(pointwise.ones_like, (loss,))._storage}
    for node in reversed(between):
        for parent, grad in zip(node.parents, node.backward(grads.pop(node), retain=True), strict=True):
            grads[parent] = autograd.add(grads[parent], grad) if parent in grads else grad
    if recording.tape is not None:
        recording.tape.owner = None
    found = {node: apply(_finite_or_zero, (Tensor(grads[node]),)) for node in targets if node in grads}
    return found, len(grads) > len(found)
