"""Layers that multiply by a weight: dense and convolutional."""

from collections.abc import Callable
from math import prod, sqrt
from typing import Any, ClassVar

from dlcore.nn import functional as F
from dlcore.nn import init
from dlcore.nn.arguments import conv_padding, pair
from dlcore.nn.layer import Layer, Validator, bounded, count, satisfying, spatial_size
from dlcore.nn.parameter import Parameter
from dlcore.nn.sequence_functions import conv1d, single
from dlcore.ops.core import Device
from dlcore.ops.functions import zeros
from dlcore.ops.rules import expect
from dlcore.ops.rules.convolution import same_padding
from dlcore.ops.tensor import Tensor

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _Weighted(Layer):
    _tensor_names = ("weight", "bias")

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

    _validators: ClassVar = {"in_features": count, "out_features": count}
    in_features: int
    out_features: int

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Device = None, dtype: Any = None
    ) -> None:
        self._init_settings(in_features=in_features, out_features=out_features)
        super().__init__((self.out_features, self.in_features), bias, device, dtype)

    def _check_tensors(self) -> None:
        outputs, _ = self._expect_floats("weight", (None, None))
        self._expect_floats("bias", (outputs,), required=False)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self._required_tensor("weight"), self.bias)


def _convolution_settings(sizes: Callable[..., Any]) -> dict[str, Validator]:
    """`sizes` checks a size, and gives it for each spatial axis."""

    def padding(owner: str, name: str, value: Any) -> Any:
        return conv_padding(owner, value) if isinstance(value, str) else sizes(owner, name, value, 0)

    return {
        "in_channels": count,
        "out_channels": count,
        "kernel_size": bounded(sizes),
        "stride": bounded(sizes),
        "padding": spatial_size(padding),
        "dilation": spatial_size(sizes),
        "groups": count,
        "padding_mode": satisfying(_PADDING_MODES.__contains__, f"one of {', '.join(_PADDING_MODES)}"),
    }


class _Convolution(_Weighted):
    _spatial_dims: ClassVar[int]
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: F.Size
    padding: F.Size | str
    dilation: F.Size
    groups: int
    padding_mode: str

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
        self._init_settings(
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            padding_mode=padding_mode,
        )
        divides = in_channels % groups == 0 and out_channels % groups == 0
        self._expect_setting(
            "groups", groups, divides, f"a divisor of both {in_channels} and {out_channels} channels"
        )
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        super().__init__(shape, bias, device, dtype)

    def _check_tensors(self) -> None:
        filters, *_ = self._expect_floats("weight", (None,) * (2 + self._spatial_dims))
        self._expect_setting(
            "groups", self.groups, filters % self.groups == 0, f"a divisor of {filters} filters"
        )
        self._expect_floats("bias", (filters,), required=False)

    def _pad_by_mode(self, input: Tensor) -> tuple[Tensor, F.Size | str]:
        """The input, padded unless the mode is "zeros", and the padding that is left to the convolution."""
        if self.padding_mode == "zeros" or self.padding == "valid":
            return input, self.padding
        dims, owner = self._spatial_dims, type(self).__name__
        expected = f"an input of {dims + 1} or {dims + 2} dimensions"
        expect(input.ndim in (dims + 1, dims + 2), expected, f"shape {input.shape}")
        padding, strides, dilations = (
            self._validators[name](owner, name, getattr(self, name))
            for name in ("padding", "stride", "dilation")
        )
        if padding == "same":
            totals = list(
                map(
                    same_padding,
                    input.shape[-dims:],
                    self._required_tensor("weight").shape[2:],
                    strides,
                    dilations,
                )
            )
        else:
            totals = [2 * side for side in padding]
        cells = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        return F.pad(input, cells, self.padding_mode), 0


class Conv1d(_Convolution):
    """Cross-correlation, from (N, in_channels, L) to (N, out_channels, L'). It pads as `Conv2d` does."""

    _spatial_dims = 1
    _validators = _convolution_settings(lambda *arguments: (single(*arguments),))

    def forward(self, input: Tensor) -> Tensor:
        input, padding = self._pad_by_mode(input)
        return conv1d(
            input,
            self._required_tensor("weight"),
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
        )


class Conv2d(_Convolution):
    """Cross-correlation, from (N, in_channels, H, W) to (N, out_channels, H', W').

    `padding="same"` works with any stride: H' is `ceil(H / stride)`, and spare padding goes at the end.
    `padding_mode` is "zeros", or "reflect", "replicate" or "circular" as in `functional.pad`.
    """

    _spatial_dims = 2
    _validators = _convolution_settings(pair)

    def forward(self, input: Tensor) -> Tensor:
        input, padding = self._pad_by_mode(input)
        return F.conv2d(
            input,
            self._required_tensor("weight"),
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
        )
