"""Pooling layers over one, two or three spatial axes. The batch axis may be left out of their inputs."""

from functools import partial
from typing import Any, ClassVar

from dlcore.nn import functional as F
from dlcore.nn.layer import Layer, Validator, bounded, count, flag, optional, spatial_size
from dlcore.nn.spatial_functions import Size, per_axis, pool_window
from dlcore.ops.tensor import Tensor


def _sizes(dims: int, least: int = 1, allow_none: bool = False) -> Validator:
    """Checks a size for each axis. A one-dimensional layer holds a plain number."""
    parse = partial(per_axis, dims, least=least, allow_none=allow_none and dims > 1)
    return parse if dims > 1 else lambda *arguments: parse(*arguments)[0]


def _window_settings(dims: int) -> dict[str, Validator]:
    return {
        "kernel_size": bounded(_sizes(dims)),
        "stride": optional(bounded(_sizes(dims))),
        "padding": spatial_size(_sizes(dims, least=0)),
        "ceil_mode": flag,
    }


def _max_settings(dims: int) -> dict[str, Validator]:
    return _window_settings(dims) | {"dilation": spatial_size(_sizes(dims)), "return_indices": flag}


def _average_settings(dims: int) -> dict[str, Validator]:
    divisor = {"divisor_override": optional(count)} if dims > 1 else {}
    return _window_settings(dims) | {"count_include_pad": flag} | divisor


def _adaptive_settings(dims: int, **others: Validator) -> dict[str, Validator]:
    return {"output_size": spatial_size(_sizes(dims, allow_none=True)), **others}


class _FixedPool(Layer):
    _spatial_dims: ClassVar[int]
    kernel_size: Size
    stride: Size | None
    padding: Size
    ceil_mode: bool

    def __init__(
        self, kernel_size: Size, stride: Size | None, padding: Size, ceil_mode: bool, **others: Any
    ) -> None:
        stride = kernel_size if stride is None else stride
        self._init_settings(
            kernel_size=kernel_size, stride=stride, padding=padding, ceil_mode=ceil_mode, **others
        )

    def _check_settings(self) -> None:
        pool_window(type(self).__name__, self._spatial_dims, self.kernel_size, self.stride, self.padding)


class _MaxPoolNd(_FixedPool):
    dilation: Size
    return_indices: bool

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            kernel_size, stride, padding, ceil_mode, dilation=dilation, return_indices=return_indices
        )


class MaxPool1d(_MaxPoolNd):
    """Takes the maximum of each window of (N, C, L). `MaxPool2d` has the arguments."""

    _spatial_dims = 1
    _validators = _max_settings(1)

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool1d(input, *window, self.dilation, self.ceil_mode, self.return_indices)


class MaxPool2d(_MaxPoolNd):
    """Takes the maximum of each window of (N, C, H, W).

    A window that holds a NaN gives NaN. The first of equal maxima takes the gradient.

    Args:
        kernel_size, stride, padding, dilation: One number for all axes, or one for each. The stride is
            the kernel size by default, and the padding is at most half of it.
        return_indices: Whether to also return each maximum's index in the flattened spatial axes.
        ceil_mode: Whether the last window may overhang the input.
    """

    _spatial_dims = 2
    _validators = _max_settings(2)

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool2d(input, *window, self.dilation, self.ceil_mode, self.return_indices)


class MaxPool3d(_MaxPoolNd):
    """Takes the maximum of each window of (N, C, D, H, W). `MaxPool2d` has the arguments."""

    _spatial_dims = 3
    _validators = _max_settings(3)

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool3d(input, *window, self.dilation, self.ceil_mode, self.return_indices)


class AvgPool1d(_FixedPool):
    """Averages each window of (N, C, L). `AvgPool2d` has the arguments."""

    _spatial_dims = 1
    _validators = _average_settings(1)
    count_include_pad: bool

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad=count_include_pad)

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.avg_pool1d(input, *window, self.ceil_mode, self.count_include_pad)


class _AvgPoolNd(_FixedPool):
    count_include_pad: bool
    divisor_override: int | None

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
        super().__init__(kernel_size, stride, padding, ceil_mode, **divisor)


class AvgPool2d(_AvgPoolNd):
    """Averages each window of (N, C, H, W).

    Args:
        kernel_size, stride, padding, ceil_mode: As in `MaxPool2d`.
        count_include_pad: Whether the zeros of the padding count towards the divisor.
        divisor_override: What to divide each sum by, in place of its number of cells.
    """

    _spatial_dims = 2
    _validators = _average_settings(2)

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.avg_pool2d(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class AvgPool3d(_AvgPoolNd):
    """Averages each window of (N, C, D, H, W). `AvgPool2d` has the arguments."""

    _spatial_dims = 3
    _validators = _average_settings(3)

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.avg_pool3d(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class _AdaptiveMaxPool(Layer):
    output_size: Any
    return_indices: bool

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        self._init_settings(output_size=output_size, return_indices=return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max-pools (N, C, L) of any size to `output_size`."""

    _validators = _adaptive_settings(1, return_indices=flag)

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool1d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max-pools (N, C, H, W) of any size to `output_size`, in which None keeps an axis as it is."""

    _validators = _adaptive_settings(2, return_indices=flag)

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool2d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Max-pools (N, C, D, H, W) of any size to `output_size`, in which None keeps an axis as it is."""

    _validators = _adaptive_settings(3, return_indices=flag)

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool3d(input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(Layer):
    output_size: Any

    def __init__(self, output_size: Any) -> None:
        self._init_settings(output_size=output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average-pools (N, C, L) of any size to `output_size`."""

    _validators = _adaptive_settings(1)

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average-pools (N, C, H, W) of any size to `output_size`, in which None keeps an axis as it is."""

    _validators = _adaptive_settings(2)

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Average-pools (N, C, D, H, W) of any size to `output_size`, in which None keeps an axis as it is."""

    _validators = _adaptive_settings(3)

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool3d(input, self.output_size)
