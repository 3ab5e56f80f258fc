"""Pooling layers, from (N, C, L) to (N, C, L')."""

from typing import Any, ClassVar

from dlcore.nn import sequence_functions as F
from dlcore.nn.layer import Layer, flag, spatial_size
from dlcore.nn.pooling import FixedPool, window_settings
from dlcore.nn.sequence_functions import Length, single
from dlcore.ops.tensor import Tensor


class MaxPool1d(FixedPool):
    """The largest value in each window, or NaN if it holds one. The first of equals takes the gradient."""

    _validators = window_settings(single) | {"dilation": spatial_size(single), "return_indices": flag}
    dilation: Length
    return_indices: bool

    def __init__(
        self,
        kernel_size: Length,
        stride: Length | None = None,
        padding: Length = 0,
        dilation: Length = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            kernel_size, stride, padding, ceil_mode, dilation=dilation, return_indices=return_indices
        )

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool1d(input, *window, self.dilation, bool(self.ceil_mode), self.return_indices)


class AvgPool1d(FixedPool):
    """The mean of each window."""

    _validators = window_settings(single) | {"count_include_pad": flag}
    count_include_pad: bool

    def __init__(
        self,
        kernel_size: Length,
        stride: Length | None = None,
        padding: Length = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad=count_include_pad)

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.avg_pool1d(input, *window, bool(self.ceil_mode), self.count_include_pad)


class AdaptiveMaxPool1d(Layer):
    """Max pooling to a given length, from any length."""

    _validators: ClassVar = {"output_size": spatial_size(single), "return_indices": flag}
    output_size: Length
    return_indices: bool

    def __init__(self, output_size: Length, return_indices: bool = False) -> None:
        self._init_settings(output_size=output_size, return_indices=return_indices)

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool1d(input, self.output_size, self.return_indices)


class AdaptiveAvgPool1d(Layer):
    """Average pooling to a given length, from any length."""

    _validators: ClassVar = {"output_size": spatial_size(single)}
    output_size: Length

    def __init__(self, output_size: Length) -> None:
        self._init_settings(output_size=output_size)

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool1d(input, self.output_size)
