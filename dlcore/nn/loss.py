"""Losses: modules that take (output, target).

Where each output has a target of its own, the shapes must match, apart from a last dimension of 1: nothing
broadcasts. A mean over nothing, such as a batch whose labels are all ignored, is 0.
"""

from typing import Any

import numpy as np

from dlcore.nn import functional as F
from dlcore.nn.arguments import fraction, integer, non_negative, positive, reduction_of
from dlcore.nn.loss_functions import USUALLY_IGNORED
from dlcore.nn.module import Module
from dlcore.ops.functions import tensor
from dlcore.ops.tensor import Tensor


class _Loss(Module):
    def __init__(self, size_average: None = None, reduce: None = None, reduction: str = "mean") -> None:
        self.reduction = reduction_of(type(self).__name__, reduction, size_average, reduce)

    def _dlcore_from_array(self, array: np.ndarray) -> np.ndarray:
        return array  # The operation puts it beside the output, and labels that are bytes stay labels.


class _WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(
        self, weight: Any = None, size_average: None = None, reduce: None = None, reduction: str = "mean"
    ) -> None:
        self._register_weights("weight", weight)
        super().__init__(size_average, reduce, reduction)

    def _register_weights(self, name: str, given: Any) -> None:
        self.register_buffer(name, given if isinstance(given, Tensor | None) else tensor(given, "float32"))


class CrossEntropyLoss(_WeightedLoss):
    """Takes logits (N, C, ...), and integer labels (N, ...) or probabilities (N, C, ...)."""

    def __init__(
        self,
        weight: Any = None,
        size_average: None = None,
        ignore_index: int = USUALLY_IGNORED,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = integer("CrossEntropyLoss", "ignore_index", ignore_index)
        self.label_smoothing = fraction("CrossEntropyLoss", "label_smoothing", label_smoothing)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            input, target, self.weight, None, self.ignore_index, None, self.reduction, self.label_smoothing
        )


class NLLLoss(_WeightedLoss):
    """Takes log-probabilities (N, C, ...), as from `LogSoftmax`, and integer labels (N, ...)."""

    def __init__(
        self,
        weight: Any = None,
        size_average: None = None,
        ignore_index: int = USUALLY_IGNORED,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = integer("NLLLoss", "ignore_index", ignore_index)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.nll_loss(input, target, self.weight, None, self.ignore_index, None, self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """Takes logits and targets from 0 to 1, for two classes or for several labels a sample.

    `weight` scales each term, and `pos_weight` the part of it that a positive target causes.
    """

    pos_weight: Tensor | None

    def __init__(
        self,
        weight: Any = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        pos_weight: Any = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self._register_weights("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class BCELoss(_WeightedLoss):
    """Takes probabilities, as from `Sigmoid`, and targets from 0 to 1."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class PerceptronLoss(_Loss):
    """The loss whose gradient is Rosenblatt's rule, so that `SGD` changes the weights on mistakes alone.

    A score with a target of 0 or 1 answers 1 if it is above 0, and `w += lr * (target - answer) * x`.
    Scores (N, C) with integer labels (N,) answer with the highest: a mistake adds `lr * x` to the right
    class's weights and takes it from the answer's. A wrong score of 0 costs nothing, so watch the accuracy.
    """

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.perceptron_loss(input, target, self.reduction)


class MSELoss(_Loss):
    """The mean squared error, with no factor of 1/2."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The mean absolute error."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(input, target, reduction=self.reduction)


class HuberLoss(_Loss):
    """Half the squared error up to `delta`, and a straight line from there on."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = positive("HuberLoss", "delta", delta)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.huber_loss(input, target, self.reduction, self.delta)


class SmoothL1Loss(_Loss):
    """`HuberLoss(delta=beta)` divided by `beta`, so that its lines have a slope of 1."""

    def __init__(
        self, size_average: None = None, reduce: None = None, reduction: str = "mean", beta: float = 1.0
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.beta = non_negative("SmoothL1Loss", "beta", beta)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)
