"""Reference convolution: for each tap of the filter, one matrix product with a shifted image."""

from collections.abc import Iterator

import numpy as np

from dlcore.backends.numpy.arrays import Array, Arrays, compute
from dlcore.ir import primitives as p
from dlcore.ir.windows import ConvDim, ConvShape

type Pixels = tuple[slice, slice, slice, slice]


def _overlaps(axis: ConvDim) -> Iterator[tuple[int, slice, slice]]:
    """Yields each kernel tap, the outputs at which it lands inside the image, and the cells that it reads."""
    for tap in range(axis.kernel_size):
        shift = tap * axis.dilation - axis.pad
        first, stop = max(0, -(shift // axis.stride)), min(axis.out, -((shift - axis.size) // axis.stride))
        if first < stop:
            cells = slice(first * axis.stride + shift, (stop - 1) * axis.stride + shift + 1, axis.stride)
            yield tap, slice(first, stop), cells


def _taps(conv: ConvShape) -> Iterator[tuple[int, int, Pixels, Pixels]]:
    every = slice(None)
    for i, out_rows, in_rows in _overlaps(conv.rows):
        for j, out_columns, in_columns in _overlaps(conv.columns):
            yield i, j, (every, every, out_rows, out_columns), (every, every, in_rows, in_columns)


def _by_group(images: Array, groups: int) -> Array:
    """Turns (N, C, H, W) into (group, N, H, W, channel in the group)."""
    n, c, h, w = images.shape
    return images.reshape(n, groups, c // groups, h, w).transpose(1, 0, 3, 4, 2)


def _zeros(shape: tuple[int, int, int, int], like: Array) -> Array:
    n, c, h, w = shape
    return np.zeros((n, h, w, c), like.dtype).transpose(0, 3, 1, 2)


def _rows(pixels: Array) -> Array:
    groups, n, h, w, channels = pixels.shape
    return pixels.reshape(groups, n * h * w, channels)


def _filters(weight: Array, groups: int) -> Array:
    """Turns (O, I, H, W) into (group, output in the group, I, H, W)."""
    return weight.reshape(groups, -1, *weight.shape[1:])


def _add_product(target: Array, pixels: Array, matrices: Array) -> None:
    target += (_rows(pixels) @ np.ascontiguousarray(matrices)).reshape(target.shape)


@compute.register
def _conv(op: p.Conv, x: Array, weight: Array) -> Arrays:
    groups, y = op.conv.groups, _zeros(op.conv.output, x)
    for i, j, outputs, cells in _taps(op.conv):
        tap = _filters(weight, groups)[..., i, j]
        _add_product(_by_group(y, groups)[outputs], _by_group(x, groups)[cells], tap.mT)
    return [y]


@compute.register
def _conv_input_grad(op: p.ConvInputGrad, grad: Array, weight: Array) -> Arrays:
    groups, x_grad = op.conv.groups, _zeros(op.conv.input, grad)
    for i, j, outputs, cells in _taps(op.conv):
        tap = _filters(weight, groups)[..., i, j]
        _add_product(_by_group(x_grad, groups)[cells], _by_group(grad, groups)[outputs], tap)
    return [x_grad]


@compute.register
def _conv_weight_grad(op: p.ConvWeightGrad, x: Array, grad: Array) -> Arrays:
    groups, weight_grad = op.conv.groups, np.zeros(op.conv.weight, x.dtype)
    for i, j, outputs, cells in _taps(op.conv):
        tap = _rows(_by_group(grad, groups)[outputs]).mT @ _rows(_by_group(x, groups)[cells])
        _filters(weight_grad, groups)[..., i, j] = tap
    return [weight_grad]
