"""Splits a batch's loss into terms that can each be averaged over batches, micro-batches and ranks.

A cross-entropy with ignored labels divides by the number of labels that count, so its means over two batches
cannot be averaged by batch size. Each such call in a loss function therefore becomes a term with its own
denominator. Autograd gives its coefficient in the whole loss, and the remainder is a mean over samples.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from dlcore.context import context
from dlcore.ir.formula import where
from dlcore.nn.loss_calls import LossCall
from dlcore.ops import autograd
from dlcore.ops.core import apply
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.nodes import Node
from dlcore.ops.rules import pointwise
from dlcore.ops.tensor import Tensor
from dlcore.train.taints import INPUT, TARGET, comes_from

# Ranks may call different losses, yet must all-reduce vectors of one length. Slot 0 is the remainder's.
SLOTS = 8
# A loss table has a column for each slot, and three rows: the term times its denominator, the denominator,
# and the samples that the term stands for. It is stored flat, and these are the offsets of its rows.
WEIGHTED_SUM, DENOMINATOR, SAMPLES, TABLE_SIZE = range(0, 4 * SLOTS, SLOTS)

_finite_or_zero = pointwise.PointwiseRule(lambda x: where(abs(x) < float("inf"), x, 0.0))


class Term(NamedTuple):
    """One addend of a batch's loss."""

    slot: int
    value: Tensor
    is_sum: bool
    denominator: int  # unless it has `labels`
    labels: Tensor | None = None  # or, with no `ignore_index`, the denominator itself
    class_weight: Tensor | None = None
    ignore_index: int | None = None


class LossSplitter:
    """Splits the results of one loss function. A call in it keeps its slot from batch to batch."""

    def __init__(self, loss_function: Any) -> None:
        self._loss_function = loss_function
        self._slots: dict[Hashable, int] = {}

    def split(
        self, loss: Tensor, calls: Sequence[LossCall], targets: Sequence[Tensor], samples: int
    ) -> list[Term]:
        """Returns terms that add up to `loss`, the loss of `samples` samples, which made these `calls`."""
        calls = [call for call in calls if call.reduction != "none"]
        # Only a count that comes from the data grows with the batch.
        calls = [c for c in calls if c.reduction != "quotient" or comes_from(c.target, INPUT | TARGET)]
        for call in calls:
            if call.result._storage is loss._storage:
                slots = self._slots_of([call], targets) if _has_own_denominator(call) else []
                return [_term(slots[0], loss, call) if any(slots) else Term(0, loss, call.is_sum, samples)]
        # A loss written from tensor operations can say that it sums only through this attribute.
        is_sum = not calls and getattr(self._loss_function, "reduction", "mean") == "sum"
        is_sum = is_sum or _has_addend(loss._node, {call.result._node for call in calls if call.is_sum})
        groups: dict[Hashable, list[LossCall]] = {}
        for call in calls:
            if not call.is_sum and call.result._node and (is_sum or _has_own_denominator(call)):
                groups.setdefault(_denominator_key(call), []).append(call)
        slots = self._slots_of([group[0] for group in groups.values()], targets)
        by_slot = {slot: group for slot, group in zip(slots, groups.values(), strict=True) if slot}
        nodes = {call.result._node for group in by_slot.values() for call in group}
        coefficients, learned, has_remainder = _coefficients(loss, nodes, len(calls))
        terms, remainder = [], loss
        for slot, group in by_slot.items():
            parts = [coefficients[c.result._node] * c.result for c in group if c.result._node in coefficients]
            parts += [part for call in group for part in learned.get(call.result._node, ())]
            if parts:
                terms.append(_term(slot, sum(parts[1:], parts[0]), group[0]))
                remainder = remainder - terms[-1].value
        return [Term(0, remainder if has_remainder else remainder.detach(), is_sum, samples), *terms]

    def _slots_of(self, calls: Sequence[LossCall], targets: Sequence[Tensor]) -> list[int]:
        """Each call's slot, which is the remainder's once all others are taken.

        A call on one of the data's `targets` is known by that, and any other by its call site. Ranks may meet
        the calls in different orders, so they go by the order within the batch.
        """
        slots, seen = [], Counter[Hashable]()
        for call in calls:
            place = next(
                (i for i, x in enumerate(targets) if x._storage is call.target_source), call.call_site
            )
            site = (
                (place, call.kind, call.ignore_index, call.class_weight is None)
                if context.shard is None
                else None
            )
            seen[site] += 1
            if (site, seen[site]) not in self._slots and len(self._slots) < SLOTS - 1:
                self._slots[site, seen[site]] = len(self._slots) + 1
            slots.append(self._slots.get((site, seen[site]), 0))
        return slots


def depends_on_data() -> bool:
    """Whether this step has read a value, so that its shapes and branches may depend on the data."""
    return context.tracer is not None and context.tracer.has_read_values


def _has_own_denominator(call: LossCall) -> bool:
    """Whether the call's denominator may be out of proportion to the number of samples.

    That is so with class labels, which may be ignored or weighted, and after indexing by a mask. Among
    several ranks it is always assumed, so that all of them choose the same slots.
    """
    if call.has_labels or call.reduction == "quotient":
        return True
    return not call.is_sum and (context.shard is not None or depends_on_data())


def _denominator_key(call: LossCall) -> Hashable:
    if not call.has_labels:
        return id(call)
    return (
        call.target._storage,
        None if call.class_weight is None else call.class_weight._storage,
        call.ignore_index,
    )


def _term(slot: int, value: Tensor, call: LossCall) -> Term:
    if call.has_labels:
        return Term(slot, value, call.is_sum, 0, call.target, call.class_weight, call.ignore_index)
    if call.reduction == "quotient":
        return Term(slot, value, False, 0, call.target)
    return Term(slot, value, False, call.input.numel())


def _has_addend(root: Node | None, nodes: Collection[Node | None]) -> bool:
    """Whether one of `nodes` reaches `root` through additions alone. `sum_loss / n`, a mean, does not."""
    pending = [root] if root and nodes else []
    while pending:
        node = pending.pop()
        if node in nodes:
            return True
        if not callable(node.rule):
            given = node.rule.backward.program.inputs[-1]
            passed_on = (
                p for p, g in zip(node.parents, node.rule.backward.outputs, strict=True) if g.root is given
            )
            pending += [parent for parent in passed_on if isinstance(parent, Node)]
    return False


def _coefficients(
    loss: Tensor, targets: Collection[Any], call_count: int
) -> tuple[dict[Any, Tensor], dict[Any, list[Tensor]], bool]:
    """Differentiates `loss` by each of the nodes `targets`, as far as those and no further.

    Returns the derivatives; for each target, zeros that carry the gradients of its learned coefficients,
    which must be weighted as the target is; and whether any gradient reaches `loss` from elsewhere.
    """
    if not targets or loss._node is None:
        return {}, {}, True
    oldest, ancestors, pending = min(node.version for node in targets), set(), [loss._node]
    while pending:
        node = pending.pop()
        if not isinstance(node, Node) or node.version < oldest or node in ancestors or node in targets:
            continue
        # Scalars, or a stack of them. A mean that is broadcast back over the samples is no term.
        if callable(node.rule) or node.rule.backward.program.inputs[-1].size <= call_count:
            ancestors.add(node)
            pending += node.parents
    reaches = {node: {node} for node in targets}  # the targets behind a node
    for node in sorted(ancestors, key=lambda node: node.version):
        if behind := {target for parent in node.parents for target in reaches.get(parent, ())}:
            reaches[node] = behind
    if loss._node not in reaches:
        return {}, {}, True
    grads, learned = {loss._node: apply(pointwise.ones_like, (loss,))}, defaultdict(list)
    for node in [node for node in reversed(reaches) if node not in targets]:
        with no_grad():
            parts = autograd.node_backward(node, grads.pop(node)) if node in grads else ()
        for parent, grad in zip(node.parents, parts, strict=False):
            if grad is None:
                continue
            grads[parent] = autograd.add(grads.get(parent), grad)
            # A product saves its operands, and a sum does not.
            if parent not in reaches and node.saved and len(reaches[node]) == 1:
                factor = Tensor(grad._storage, parent) if isinstance(parent, Node) else parent
                learned[next(iter(reaches[node]))].append(((factor - factor.detach()) * grad).sum())
    if context.tracer is not None:
        context.tracer.owner = None
    found = {node: apply(_finite_or_zero, (grads[node],)) for node in targets if node in grads}
    return found, learned, len(grads) > len(found)
