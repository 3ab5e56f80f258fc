"""Pooling layers, from (N, C, H, W) to (N, C, H', W')."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from dlcore.nn import functional as F
from dlcore.nn.arguments import pair
from dlcore.nn.layer import Layer, Validator, bounded, count, flag, optional, spatial_size
from dlcore.ops.tensor import Tensor

_output_size = spatial_size(partial(pair, allow_none=True))


def window_settings(sizes: Callable[..., Any]) -> dict[str, Validator]:
    """The settings of a `FixedPool`. `sizes` checks a size along the layer's spatial axes."""
    return {
        "kernel_size": bounded(sizes),
        "stride": optional(bounded(sizes)),
        "padding": spatial_size(partial(sizes, least=0)),
        "ceil_mode": flag,
    }


class FixedPool(Layer):
    """Pooling with a window of a given size, along one axis or two."""

    kernel_size: F.Size
    stride: F.Size | None
    padding: F.Size
    ceil_mode: bool

    def __init__(
        self, kernel_size: F.Size, stride: F.Size | None, padding: F.Size, ceil_mode: bool, **others: Any
    ) -> None:
        stride = kernel_size if stride is None else stride
        self._init_settings(
            kernel_size=kernel_size, stride=stride, padding=padding, ceil_mode=ceil_mode, **others
        )

    def _check_settings(self) -> None:
        F.pool_window(type(self).__name__, self.kernel_size, self.stride, self.padding)


class MaxPool2d(FixedPool):
    """The largest value in each window, or NaN if it holds one. The first of equals takes the gradient."""

    _validators = window_settings(pair) | {"dilation": spatial_size(pair), "return_indices": flag}
    dilation: F.Size
    return_indices: bool

    def __init__(
        self,
        kernel_size: F.Size,
        stride: F.Size | None = None,
        padding: F.Size = 0,
        dilation: F.Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            kernel_size, stride, padding, ceil_mode, dilation=dilation, return_indices=return_indices
        )

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool2d(input, *window, self.dilation, self.ceil_mode, self.return_indices)


class AvgPool2d(FixedPool):
    """The mean of each window."""

    _validators = window_settings(pair) | {"count_include_pad": flag, "divisor_override": optional(count)}
    count_include_pad: bool
    divisor_override: int | None

    def __init__(
        self,
        kernel_size: F.Size,
        stride: F.Size | None = None,
        padding: F.Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
        super().__init__(kernel_size, stride, padding, ceil_mode, **divisor)

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.avg_pool2d(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class AdaptiveMaxPool2d(Layer):
    """Max pooling to a given size, from any size. `None` keeps a side as it is."""

    _validators: ClassVar = {"output_size": _output_size, "return_indices": flag}
    output_size: Any
    return_indices: bool

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        self._init_settings(output_size=output_size, return_indices=return_indices)

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool2d(input, self.output_size, self.return_indices)


class AdaptiveAvgPool2d(Layer):
    """Average pooling to a given size, from any size. `None` keeps a side as it is."""

    _validators: ClassVar = {"output_size": _output_size}
    output_size: Any

    def __init__(self, output_size: Any) -> None:
        self._init_settings(output_size=output_size)

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, self.output_size)
