"""Pooling layers, from (N, C, H, W) to (N, C, H', W')."""

from typing import Any

from dlcore.nn import functional as F
from dlcore.nn.arguments import pair, whole
from dlcore.nn.module import Module
from dlcore.ops.tensor import Tensor


class _FixedPool(Module):
    def __init__(self, kernel_size: F.Size, stride: F.Size | None, padding: F.Size, ceil_mode: bool) -> None:
        self.kernel_size, self.stride, self.padding = F.pool_window(
            type(self).__name__, kernel_size, stride, padding
        )
        self.ceil_mode = ceil_mode


class MaxPool2d(_FixedPool):
    """The largest value in each window, or NaN if it holds one. The first of equals takes the gradient."""

    def __init__(
        self,
        kernel_size: F.Size,
        stride: F.Size | None = None,
        padding: F.Size = 0,
        dilation: F.Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = pair("MaxPool2d", "dilation", dilation)
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool2d(input, *window, self.dilation, self.ceil_mode, self.return_indices)


class AvgPool2d(_FixedPool):
    """The mean of each window."""

    def __init__(
        self,
        kernel_size: F.Size,
        stride: F.Size | None = None,
        padding: F.Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad
        if divisor_override is not None:
            whole("AvgPool2d", "divisor_override", divisor_override)
        self.divisor_override = divisor_override

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.avg_pool2d(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class AdaptiveMaxPool2d(Module):
    """Max pooling to a given size, from any size. `None` keeps a side as it is."""

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        self.output_size = pair("AdaptiveMaxPool2d", "output_size", output_size, allow_none=True)
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool2d(input, self.output_size, self.return_indices)


class AdaptiveAvgPool2d(Module):
    """Average pooling to a given size, from any size. `None` keeps a side as it is."""

    def __init__(self, output_size: Any) -> None:
        self.output_size = pair("AdaptiveAvgPool2d", "output_size", output_size, allow_none=True)

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, self.output_size)
