"""Convolution layers."""

from functools import partial
from typing import Any, ClassVar

from dlcore.nn import functional as F
from dlcore.nn.layer import Validator, bounded, count, satisfying, spatial_size
from dlcore.nn.linear import WeightedLayer
from dlcore.nn.spatial_functions import Size, padding_per_axis, per_axis
from dlcore.ops.core import Device
from dlcore.ops.rules import expect
from dlcore.ops.rules.convolution import same_padding
from dlcore.ops.tensor import Tensor

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def _convolution_settings(dims: int) -> dict[str, Validator]:
    sizes, padding = partial(per_axis, dims), partial(padding_per_axis, dims)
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


class _Convolution(WeightedLayer):
    _spatial_dims: ClassVar[int]
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: Size
    padding: Size | str
    dilation: Size
    groups: int
    padding_mode: str

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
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

    def _pad_by_mode(self, input: Tensor) -> tuple[Tensor, Size | str]:
        """Pads the input unless the mode is "zeros". Also returns the padding left to the convolution."""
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
            kernel_size = self._required_tensor("weight").shape[2:]
            totals = list(map(same_padding, input.shape[-dims:], kernel_size, strides, dilations))
        else:
            totals = [2 * side for side in padding]
        cells = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        return F.pad(input, cells, self.padding_mode), 0


class Conv1d(_Convolution):
    """Cross-correlates (N, in_channels, L) into (N, out_channels, L'). `Conv2d` has the arguments."""

    _spatial_dims = 1
    _validators = _convolution_settings(1)

    def forward(self, input: Tensor) -> Tensor:
        input, padding = self._pad_by_mode(input)
        weight = self._required_tensor("weight")
        return F.conv1d(input, weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv2d(_Convolution):
    """Cross-correlates (N, in_channels, H, W) into (N, out_channels, H', W'). N may be left out.

    Args:
        kernel_size, stride, dilation: One number for all axes, or one for each.
        padding: Cells on each side, "valid" or "same". "same" works with any stride: H' is
            `ceil(H / stride)`, and spare padding goes at the end.
        groups: Splits the input and output channels into so many independent convolutions.
        bias: Whether to add a learned number to each output channel.
        padding_mode: "zeros", or "reflect", "replicate" or "circular" as in `functional.pad`.
    """

    _spatial_dims = 2
    _validators = _convolution_settings(2)

    def forward(self, input: Tensor) -> Tensor:
        input, padding = self._pad_by_mode(input)
        weight = self._required_tensor("weight")
        return F.conv2d(input, weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv3d(_Convolution):
    """Cross-correlates (N, in_channels, D, H, W) into (N, out_channels, D', H', W'), as `Conv2d` does.

    It keeps a copy of its input for each cell of the kernel's depth.
    """

    _spatial_dims = 3
    _validators = _convolution_settings(3)

    def forward(self, input: Tensor) -> Tensor:
        input, padding = self._pad_by_mode(input)
        weight = self._required_tensor("weight")
        return F.conv3d(input, weight, self.bias, self.stride, padding, self.dilation, self.groups)
