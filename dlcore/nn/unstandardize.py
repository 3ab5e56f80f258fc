"""The last layer of a regression model."""

from typing import Any

import numpy as np

from dlcore.nn.arguments import check
from dlcore.nn.layer import Layer
from dlcore.ops.functions import tensor
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor


class Unstandardize(Layer):
    """`x * std + mean` for each column of (N, C), so that the layers before it work on a scale of about 1.

    With the targets' statistics, the model predicts in the targets' units, also once saved or exported.
    """

    _tensor_names = ("mean", "std")
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any, std: Any) -> None:
        means, deviations = tensor(np.ravel(mean), "float32"), tensor(np.ravel(std), "float32")
        check("Unstandardize", "mean", mean, means.numel() and np.isfinite(means.numpy()).all(), "finite")
        is_positive = np.all((deviations.numpy() > 0) & np.isfinite(deviations.numpy()))
        valid = is_positive and deviations.shape == means.shape
        check("Unstandardize", "std", std, valid, f"a number above 0 for each of {means.numel()} means")
        self.register_buffer("mean", means)
        self.register_buffer("std", deviations)

    def _dlcore_arguments(self) -> dict[str, Any]:
        return {}

    def _check_tensors(self) -> None:
        self._expect_floats("std", self._expect_floats("mean", (None,)))

    def forward(self, input: Tensor) -> Tensor:
        width = self.mean.numel()
        fits = input.shape[1:] == (width,) or (input.ndim == 1 and width == 1)
        expect(fits, f"an input of shape (N, {width})", f"shape {input.shape}")
        return input.reshape(input.shape[0], width) * self.std + self.mean
