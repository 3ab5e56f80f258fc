"""Pooling layers, from (N, C, L) to (N, C, L')."""

from typing import Any

from dlcore.nn import sequence_functions as F
from dlcore.nn.module import Module
from dlcore.nn.sequence_functions import Length, signal_window, single
from dlcore.ops.tensor import Tensor


class MaxPool1d(Module):
    """The largest value in each window, or NaN if it holds one. The first of equals takes the gradient."""

    def __init__(
        self,
        kernel_size: Length,
        stride: Length | None = None,
        padding: Length = 0,
        dilation: Length = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding = signal_window("MaxPool1d", kernel_size, stride, padding)
        self.dilation = single("MaxPool1d", "dilation", dilation)
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool1d(input, *window, self.dilation, self.ceil_mode, self.return_indices)


class AvgPool1d(Module):
    """The mean of each window."""

    def __init__(
        self,
        kernel_size: Length,
        stride: Length | None = None,
        padding: Length = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size, self.stride, self.padding = signal_window("AvgPool1d", kernel_size, stride, padding)
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.avg_pool1d(input, *window, self.ceil_mode, self.count_include_pad)


class AdaptiveMaxPool1d(Module):
    """Max pooling to a given length, from any length."""

    def __init__(self, output_size: Length, return_indices: bool = False) -> None:
        self.output_size = single("AdaptiveMaxPool1d", "output_size", output_size)
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool1d(input, self.output_size, self.return_indices)


class AdaptiveAvgPool1d(Module):
    """Average pooling to a given length, from any length."""

    def __init__(self, output_size: Length) -> None:
        self.output_size = single("AdaptiveAvgPool1d", "output_size", output_size)

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool1d(input, self.output_size)
