"""Losses: modules that take (output, target)."""

from typing import Any

import numpy as np

from dlcore.nn import functional as F
from dlcore.nn.arguments import check, fraction, reduction_of
from dlcore.nn.module import Module
from dlcore.ops.functions import tensor
from dlcore.ops.tensor import Tensor


class _Loss(Module):
    def _from_array(self, array: np.ndarray) -> np.ndarray:
        return array  # The operation puts it beside the output, and labels that are bytes stay labels.


class CrossEntropyLoss(_Loss):
    """Takes logits (N, C, ...), and integer labels (N, ...) or probabilities (N, C, ...).

    The mean over a batch whose labels are all ignored is 0.
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Any = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        name = "CrossEntropyLoss"
        self.register_buffer(
            "weight", weight if isinstance(weight, Tensor | None) else tensor(weight, "float32")
        )
        check(name, "ignore_index", ignore_index, isinstance(ignore_index, int | np.integer), "an integer")
        self.ignore_index = int(ignore_index)
        self.reduction = reduction_of(name, reduction, size_average, reduce)
        self.label_smoothing = fraction(name, "label_smoothing", label_smoothing)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            input, target, self.weight, None, self.ignore_index, None, self.reduction, self.label_smoothing
        )


class MSELoss(_Loss):
    """The mean squared error. Shapes must match, apart from a last dimension of 1: nothing broadcasts."""

    def __init__(self, size_average: None = None, reduce: None = None, reduction: str = "mean") -> None:
        self.reduction = reduction_of("MSELoss", reduction, size_average, reduce)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(input, target, reduction=self.reduction)
