"""Layers that multiply by a weight: dense and convolutional."""

from collections.abc import Callable
from math import prod, sqrt
from typing import Any, ClassVar

from dlcore.nn import functional as F
from dlcore.nn import init
from dlcore.nn.arguments import check, conv_padding, pair, whole
from dlcore.nn.module import Module
from dlcore.nn.parameter import Parameter
from dlcore.nn.sequence_functions import conv1d, single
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


class _Convolution(_Weighted):
    _sizes: ClassVar[Callable[..., Any]]  # checks a size, and gives it for each axis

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
        owner, sizes = type(self).__name__, type(self)._sizes
        self.in_channels = whole(owner, "in_channels", in_channels)
        self.out_channels = whole(owner, "out_channels", out_channels)
        self.kernel_size = sizes(owner, "kernel_size", kernel_size)
        self.stride = sizes(owner, "stride", stride)
        is_named = isinstance(padding, str)
        self.padding = conv_padding(owner, padding) if is_named else sizes(owner, "padding", padding, 0)
        self.dilation = sizes(owner, "dilation", dilation)
        self.groups = whole(owner, "groups", groups)
        divides = in_channels % groups == 0 and out_channels % groups == 0
        check(
            owner, "groups", groups, divides, f"a divisor of both {in_channels} and {out_channels} channels"
        )
        check(owner, "padding_mode", padding_mode, padding_mode == "zeros", '"zeros"')
        self.padding_mode = padding_mode
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        super().__init__(shape, bias, device, dtype)


class Conv1d(_Convolution):
    """Cross-correlation, from (N, in_channels, L) to (N, out_channels, L'). It pads as `Conv2d` does."""

    _sizes = staticmethod(lambda *arguments: (single(*arguments),))

    def forward(self, input: Tensor) -> Tensor:
        return conv1d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv2d(_Convolution):
    """Cross-correlation, from (N, in_channels, H, W) to (N, out_channels, H', W').

    `padding="same"` works with any stride: H' is `ceil(H / stride)`, and spare padding goes at the end.
    """

    _sizes = staticmethod(pair)

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
