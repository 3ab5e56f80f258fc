"""The part of `functional` that convolves and pools, over one, two or three spatial axes."""

from typing import Any

from dlcore.nn.arguments import check, conv_padding, pair, whole
from dlcore.ops.core import apply
from dlcore.ops.rules import pooling
from dlcore.ops.rules.convolution import convolution
from dlcore.ops.tensor import Tensor

type Size = int | tuple[int, ...] | list[int]
type Window = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]  # kernel size, stride, padding


def per_axis(dims: int, owner: str, name: str, value: Any, least: int = 1, allow_none: bool = False) -> Any:
    """Returns a tuple of `dims` whole numbers, given one for all axes or one for each."""
    if dims == 2:
        return pair(owner, name, value, least, allow_none)
    sides = tuple(value) if isinstance(value, tuple | list) else (value,)
    expected = f"a whole number of at least {least}" + (", or three of them" if dims == 3 else "")
    check(owner, name, value, len(sides) in (1, dims), expected)
    numbers = tuple(None if n is None and allow_none else whole(owner, name, n, least) for n in sides)
    return numbers * (dims // len(sides))


def padding_per_axis(dims: int, owner: str, name: str, value: Any) -> Any:
    """Returns a convolution's padding: "same", "valid", or a number of cells for each axis."""
    return conv_padding(owner, value) if isinstance(value, str) else per_axis(dims, owner, name, value, 0)


def pool_window(owner: str, dims: int, kernel_size: Size, stride: Size | None, padding: Size) -> Window:
    """Returns the three settings for each axis. The stride is the kernel size unless it is given."""
    kernel = per_axis(dims, owner, "kernel_size", kernel_size)
    cells = per_axis(dims, owner, "padding", padding, 0)
    if any(cells):
        fits = all(2 * pad <= size for pad, size in zip(cells, kernel, strict=True))
        check(owner, "padding", padding, fits, "at most half the kernel size")
    is_default = stride is None or (type(stride) in (tuple, list) and not stride)
    return kernel, kernel if is_default else per_axis(dims, owner, "stride", stride), cells


def _convolve(
    owner: str, dims: int, operands: tuple[Any, ...], stride: Size, padding: Any, dilation: Size, groups: int
) -> Tensor:
    settings = (
        per_axis(dims, owner, "stride", stride),
        padding_per_axis(dims, owner, "padding", padding),
        per_axis(dims, owner, "dilation", dilation),
        whole(owner, "groups", groups),
    )
    return apply(convolution, operands, settings)


def _max_window(
    dims: int, kernel_size: Size, stride: Size | None, padding: Size, dilation: Size, ceil_mode: bool
) -> pooling.Sliding:
    owner = f"max_pool{dims}d"
    window = pool_window(owner, dims, kernel_size, stride, padding)
    return pooling.Sliding(*window, per_axis(dims, owner, "dilation", dilation), ceil_mode)


def _max_pool(input: Tensor, geometry: pooling.Sliding | pooling.Adaptive, return_indices: bool) -> Any:
    result = apply(pooling.max_pool, (input,), (geometry, return_indices))
    return tuple(result) if return_indices else result


def _avg_pool(
    input: Tensor, window: Window, ceil_mode: bool, count_include_pad: bool, divisor: Any
) -> Tensor:
    dims = len(window[0])
    divisor = None if divisor is None else whole(f"avg_pool{dims}d", "divisor_override", divisor)
    geometry = pooling.Sliding(*window, (1,) * dims, ceil_mode, count_include_pad)
    return apply(pooling.avg_pool, (input,), (geometry, divisor))


def _adaptive(owner: str, dims: int, output_size: Any) -> pooling.Adaptive:
    return pooling.Adaptive(per_axis(dims, owner, "output_size", output_size, allow_none=dims > 1))


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates (N, C, L) with a weight of (out, C / groups, ...). See `nn.Conv2d`."""
    return _convolve("conv1d", 1, (input, weight, bias), stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates (N, C, H, W) with a weight of (out, C / groups, ...). See `nn.Conv2d`."""
    return _convolve("conv2d", 2, (input, weight, bias), stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates (N, C, D, H, W) with a weight of (out, C / groups, ...). See `nn.Conv2d`."""
    return _convolve("conv3d", 3, (input, weight, bias), stride, padding, dilation, groups)


def max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Takes the maximum of each window of (N, C, L). See `nn.MaxPool2d`."""
    geometry = _max_window(1, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, geometry, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Takes the maximum of each window of (N, C, H, W). See `nn.MaxPool2d`."""
    geometry = _max_window(2, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, geometry, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Takes the maximum of each window of (N, C, D, H, W). See `nn.MaxPool2d`."""
    geometry = _max_window(3, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, geometry, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Averages each window of (N, C, L). See `nn.AvgPool2d`."""
    window = pool_window("avg_pool1d", 1, kernel_size, stride, padding)
    return _avg_pool(input, window, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Averages each window of (N, C, H, W). See `nn.AvgPool2d`."""
    window = pool_window("avg_pool2d", 2, kernel_size, stride, padding)
    return _avg_pool(input, window, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Averages each window of (N, C, D, H, W). See `nn.AvgPool2d`."""
    window = pool_window("avg_pool3d", 3, kernel_size, stride, padding)
    return _avg_pool(input, window, ceil_mode, count_include_pad, divisor_override)


def adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """Max-pools (N, C, L) to `output_size`."""
    return _max_pool(input, _adaptive("adaptive_max_pool1d", 1, output_size), return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """Max-pools (N, C, H, W) to `output_size`."""
    return _max_pool(input, _adaptive("adaptive_max_pool2d", 2, output_size), return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """Max-pools (N, C, D, H, W) to `output_size`."""
    return _max_pool(input, _adaptive("adaptive_max_pool3d", 3, output_size), return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    """Average-pools (N, C, L) to `output_size`."""
    return apply(pooling.avg_pool, (input,), (_adaptive("adaptive_avg_pool1d", 1, output_size),))


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """Average-pools (N, C, H, W) to `output_size`."""
    return apply(pooling.avg_pool, (input,), (_adaptive("adaptive_avg_pool2d", 2, output_size),))


def adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor:
    """Average-pools (N, C, D, H, W) to `output_size`."""
    return apply(pooling.avg_pool, (input,), (_adaptive("adaptive_avg_pool3d", 3, output_size),))
