"""Finds the class scores and the labels of a batch, from the losses that were called on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dlcore.nn.loss_calls import LossCall
from dlcore.ops.tensor import Tensor
from dlcore.train.metrics import ScoreFormat
from dlcore.train.taints import TARGET, comes_from


class ScoresAndLabels(NamedTuple):
    scores: Tensor
    labels: Tensor
    score_format: ScoreFormat


def scores_and_labels(output: Any, target: Any, calls: Sequence[LossCall]) -> ScoresAndLabels | None:
    """Returns what a classifier's metrics compare, or None if that cannot be known.

    `calls` are those of the loss function. Of several, one on the data's own target wins, then one on the
    model's own output.
    """

    def closeness(call: LossCall) -> tuple[bool, bool]:
        on_target = isinstance(target, Tensor) and call.target_source is target._storage
        return on_target, isinstance(output, Tensor) and call.input._storage is output._storage

    # Pseudo-labels say nothing about accuracy.
    calls = [call for call in calls if call.reduction != "quotient" and comes_from(call.target, TARGET)]
    if classifying := [call for call in calls if call.kind is not None]:
        first, *others = sorted(classifying, key=closeness, reverse=True)
        rivals = (call for call in others if closeness(call) == closeness(first))
        compared = {(c.input._storage, c.target._storage, c.kind, c.ignore_index) for c in (first, *rivals)}
        found = ScoresAndLabels(first.input, first.target, ScoreFormat(first.kind, first.ignore_index))
        return found if len(compared) == 1 else None
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        return None
    is_regression = any(call.target.numel() == target.numel() for call in calls)
    may_have_classes_last = output.ndim > 2 and target.shape == output.shape[:-1]
    return None if is_regression or may_have_classes_last else ScoresAndLabels(output, target, ScoreFormat())
