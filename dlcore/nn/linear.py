"""Layers that multiply by a weight: dense and convolutional."""

from math import prod, sqrt
from typing import Any

from dlcore.nn import functional as F
from dlcore.nn import init
from dlcore.nn.arguments import check, conv_padding, pair, whole
from dlcore.nn.module import Module
from dlcore.nn.parameter import Parameter
from dlcore.ops.core import Device
from dlcore.ops.functions import zeros
from dlcore.ops.tensor import Tensor


class _Weighted(Module):
    def __init__(self, shape: tuple[int, ...], bias: bool, device: Device, dtype: Any) -> None:
        self.weight = Parameter(zeros(shape, device=device, dtype=dtype))
        self.bias = Parameter(zeros(shape[0], device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(inputs to each output), as in PyTorch."""
        bound = 1 / sqrt(prod(self.weight.shape[1:]))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)


class Linear(_Weighted):
    """`x @ weight.T + bias`, from (..., in_features) to (..., out_features)."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Device = None, dtype: Any = None
    ) -> None:
        self.in_features = whole("Linear", "in_features", in_features)
        self.out_features = whole("Linear", "out_features", out_features)
        super().__init__((self.out_features, self.in_features), bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Conv2d(_Weighted):
    """Cross-correlation, from (N, in_channels, H, W) to (N, out_channels, H', W').

    `padding="same"` works with any stride: H' is `ceil(H / stride)`, and spare padding goes at the end.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: F.Size,
        stride: F.Size = 1,
        padding: F.Size | str = 0,
        dilation: F.Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: Any = None,
    ) -> None:
        self.in_channels = whole("Conv2d", "in_channels", in_channels)
        self.out_channels = whole("Conv2d", "out_channels", out_channels)
        self.kernel_size = pair("Conv2d", "kernel_size", kernel_size)
        self.stride = pair("Conv2d", "stride", stride)
        self.padding = conv_padding("Conv2d", padding)
        self.dilation = pair("Conv2d", "dilation", dilation)
        self.groups = whole("Conv2d", "groups", groups)
        divides = in_channels % groups == 0 and out_channels % groups == 0
        check(
            "Conv2d",
            "groups",
            groups,
            divides,
            f"a divisor of both {in_channels} and {out_channels} channels",
        )
        check("Conv2d", "padding_mode", padding_mode, padding_mode == "zeros", '"zeros"')
        self.padding_mode = padding_mode
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        super().__init__(shape, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
