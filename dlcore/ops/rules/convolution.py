"""Convolution over one, two or three spatial axes, all on the two-dimensional primitive."""

from collections.abc import Sequence

from dlcore.ir import build
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Concat, Conv, Pad, Slice
from dlcore.ir.windows import ConvDim, ConvShape
from dlcore.ops.rules import Result, expect, expect_floats

_AXIS_NAMES = {1: "L", 2: "H, W", 3: "D, H, W"}
_KERNEL_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}
_ONE_CELL = ConvDim(1, 1, 1, 1, 0, 1)


def as_batch(x: Value, dims: int) -> Value:
    """Returns the input as (N, C, ...) with `dims` spatial axes. A single sample becomes a batch of one."""
    is_valid = x.ndim - dims in (1, 2) and all(x.shape[-dims - 1 :])
    expect(is_valid, f"an input of shape (N, C, {_AXIS_NAMES[dims]})", f"shape {x.shape}")
    return x if x.ndim == dims + 2 else build.reshape(x, (1, *x.shape))


def expect_window_fits(x: Value, spans: Sequence[int], overhangs: Sequence[int]) -> None:
    """Checks that a window of `spans` cells fits the last axes, which it may overhang by so many cells."""
    least = [span - overhang for span, overhang in zip(spans, overhangs, strict=True)]
    if len(spans) == 1:
        expected = f"an input of length at least {least[0]}"
    else:
        kind = "images" if len(spans) == 2 else "volumes"
        expected = f"{kind} of at least {' x '.join(map(str, spans))} with their padding"
    fits = all(size >= n for size, n in zip(x.shape[-len(spans) :], least, strict=True))
    expect(fits, expected, f"shape {x.shape}")


def depth_to_batch(x: Value) -> Value:
    """Turns (N, C, D, H, W) into (N * D, C, H, W)."""
    samples, channels, depth, *image = x.shape
    return build.reshape(build.permute(x, (0, 2, 1, 3, 4)), (samples * depth, channels, *image))


def same_padding(size: int, kernel_size: int, stride: int, dilation: int) -> int:
    """Returns the cells to add to an axis, both ends together, for an output of `ceil(size / stride)`."""
    return max((size - 1) // stride * stride + (kernel_size - 1) * dilation + 1 - size, 0)


def _conv_dim(size: int, kernel_size: int, stride: int, padding: int | str, dilation: int) -> ConvDim:
    if padding == "same":  # The spare cell of an odd total goes at the end.
        before = same_padding(size, kernel_size, stride, dilation) // 2
        return ConvDim(size, -(-size // stride), kernel_size, stride, before, dilation)
    pad, span = 0 if padding == "valid" else int(padding), (kernel_size - 1) * dilation + 1
    return ConvDim(size, (size + 2 * pad - span) // stride + 1, kernel_size, stride, pad, dilation)


def _conv2d(x: Value, weight: Value, groups: int, rows: ConvDim, columns: ConvDim) -> Value:
    conv = ConvShape(x.shape[0], x.shape[1], weight.shape[0], groups, rows, columns)
    return Conv(conv)(build.reshape(x, conv.input), build.reshape(weight, conv.weight))


def _conv3d(x: Value, weight: Value, groups: int, depth: ConvDim, rows: ConvDim, columns: ConvDim) -> Value:
    """Stacks the slices that each output depth reads as channels, and convolves those as images."""
    samples, channels, _, *image = x.shape
    grouped = build.reshape(x, (samples, groups, channels // groups, *x.shape[2:]))

    def at_depth(shape: Shape, size: int) -> Shape:
        return (*shape[:3], size, *shape[4:])

    origin, ones = (0,) * grouped.ndim, (1,) * grouped.ndim
    if depth.pad or depth.reach > depth.size:
        padded = at_depth(grouped.shape, max(depth.reach, depth.pad + depth.size))
        grouped = Pad(at_depth(origin, depth.pad), ones, padded)(grouped)
    steps, shape = at_depth(ones, depth.stride), at_depth(grouped.shape, depth.out)
    slices = [
        Slice(at_depth(origin, k * depth.dilation), steps, shape)(grouped) for k in range(depth.kernel_size)
    ]
    stacked = Concat(2)(*slices) if len(slices) > 1 else slices[0]
    images = depth_to_batch(
        build.reshape(stacked, (samples, channels * depth.kernel_size, depth.out, *image))
    )
    y = _conv2d(images, build.permute(weight, (0, 2, 1, 3, 4)), groups, rows, columns)
    return build.permute(build.reshape(y, (samples, depth.out, *y.shape[1:])), (0, 2, 1, 3, 4))


def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Shape,
    padding: Shape | str,
    dilation: Shape,
    groups: int,
) -> Result:
    """Cross-correlates over as many spatial axes as `stride` has entries."""
    dims = len(stride)
    batch = as_batch(x, dims)
    expected = f"a weight of shape (out, in / groups, {_KERNEL_NAMES[dims]})"
    expect(weight.ndim == dims + 2 and weight.size, expected, weight.shape)
    filters, channels = weight.shape[0], weight.shape[1] * groups
    expect(filters % groups == 0, f"a number of filters that divides into {groups} groups", filters)
    expected = f"an input of shape (N, {channels}, {_AXIS_NAMES[dims]})"
    expect(batch.shape[1] == channels, expected, f"shape {x.shape}")
    expect_floats(input=x, weight=weight, bias=bias)
    paddings = (padding,) * dims if isinstance(padding, str) else padding
    axes = list(map(_conv_dim, batch.shape[2:], weight.shape[2:], stride, paddings, dilation))
    if padding != "same":
        spans = [(axis.kernel_size - 1) * axis.dilation + 1 for axis in axes]
        expect_window_fits(x, spans, [2 * axis.pad for axis in axes])
    if dims == 3:
        y = _conv3d(batch, weight, groups, *axes)
    else:
        y = _conv2d(batch, weight, groups, *[_ONE_CELL, *axes][-2:])
    y = build.reshape(y, (*x.shape[: -dims - 1], filters, *(axis.out for axis in axes)))
    if bias is not None:  # In the result's own shape, so that it fuses with what follows.
        expect(bias.shape == (filters,), f"a bias of shape ({filters},)", bias.shape)
        y = build.elementwise(lambda y, bias: y + bias, y, build.view(bias, (filters, *[1] * dims)))
    return Result(y)
