"""Max and average pooling over one, two or three spatial axes, with fixed or adaptive windows.

All run on the two-dimensional primitives. A volume is pooled image by image, and then along its depth.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from dlcore.ir import build
from dlcore.ir.dtypes import INT64
from dlcore.ir.graph import MAX_ELEMENTS, Op, Value, check_size
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import AvgPool, Gather, MaxPool
from dlcore.ir.windows import Windows
from dlcore.ops.rules import Result, expect, expect_floats
from dlcore.ops.rules.convolution import as_batch, depth_to_batch, expect_window_fits

# Adaptive windows are tabulated on the host, so enlarging is bounded: to so many cells, or by this factor.
_ALWAYS_ALLOWED_CELLS, _MOST_GROWTH = 2**20, 16
_ONE_CELL = Windows(1, (0,), (1,), 1, (1,))


class Sliding(NamedTuple):
    """Describes windows of a fixed size, with one entry for each spatial axis."""

    kernel_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool
    count_include_pad: bool = True

    def windows(self, x: Value) -> list[Windows]:
        sizes = as_batch(x, len(self.stride)).shape[2:]
        spans = [(size - 1) * step + 1 for size, step in zip(self.kernel_size, self.dilation, strict=True)]
        expected = f"a pooling window of at most {MAX_ELEMENTS:,} cells a side"
        expect(max(spans) <= MAX_ELEMENTS, expected, f"{max(spans):,}")
        pairs = zip(self.padding, self.stride, strict=True)
        overhangs = [2 * pad + (stride - 1 if self.ceil_mode else 0) for pad, stride in pairs]
        expect_window_fits(x, spans, overhangs)
        return list(map(self._along, sizes, spans, overhangs, self.stride, self.padding, self.dilation))

    def _along(self, size: int, span: int, overhang: int, stride: int, pad: int, dilation: int) -> Windows:
        out = (size + overhang - span) // stride + 1
        if (out - 1) * stride >= size + pad:  # It would hold nothing but padding.
            out -= 1
        starts = range(-pad, out * stride - pad, stride)
        cells = [range(max(start, start % dilation), min(start + span, size), dilation) for start in starts]
        got = f"a side of {size} with dilation {dilation}"
        expect(all(cells), "every pooling window to reach the image", got)
        padded = (min(span, size + pad - start) for start in starts)
        divisors = tuple(padded if self.count_include_pad else map(len, cells))
        return Windows(size, tuple(c[0] for c in cells), tuple(c[-1] + 1 for c in cells), dilation, divisors)


class Adaptive(NamedTuple):
    """Describes the windows that give an output of a chosen size. None keeps an axis as it is."""

    output_size: tuple[int | None, ...]

    def windows(self, x: Value) -> list[Windows]:
        samples, channels, *sizes = as_batch(x, len(self.output_size)).shape
        outs = [out or size for out, size in zip(self.output_size, sizes, strict=True)]
        most = max(_ALWAYS_ALLOWED_CELLS, _MOST_GROWTH * prod(sizes))
        expected = f"an output_size of at most {most:,} cells for an input of {prod(sizes):,}"
        expect(prod(outs) <= most, expected, f"{prod(outs):,}")
        check_size((samples, channels, *outs))
        return list(map(self._along, sizes, outs))

    @staticmethod
    def _along(size: int, out: int) -> Windows:
        starts = tuple(index * size // out for index in range(out))
        stops = tuple(-(-(index + 1) * size // out) for index in range(out))
        return Windows(size, starts, stops, 1, tuple(b - a for a, b in zip(starts, stops, strict=True)))


def _pool(kind: type[MaxPool | AvgPool], x: Value, axes: Sequence[Windows]) -> list[Value]:
    """Returns the pooled values and, for maxima, their indices in the flattened spatial axes."""
    expect_floats(input=x)
    batch = as_batch(x, len(axes))
    if len(axes) == 3:
        results = _pool_volumes(kind, batch, *axes)
    else:
        rows, columns = [_ONE_CELL, *axes][-2:]
        images = build.reshape(batch, (*batch.shape[:2], rows.size, columns.size))
        y, *indices = Op(kind(rows, columns), [images]).outputs
        results = [y, *(build.cast(index, INT64) for index in indices)]
    return [build.reshape(y, (*x.shape[: -len(axes)], *(axis.out for axis in axes))) for y in results]


def _pool_volumes(
    kind: type[MaxPool | AvgPool], x: Value, depth: Windows, rows: Windows, columns: Windows
) -> list[Value]:
    """Pools the depth last, so that ties go to the first cell in row-major order, as in PyTorch."""
    samples, image = x.shape[0], (rows.out, columns.out, x.shape[1])

    def as_lines(images: Value) -> Value:
        """Makes each cell of the pooled images a channel, which moves nothing in channels-last memory."""
        cells = build.reshape(build.permute(images, (0, 2, 3, 1)), (samples, depth.size, prod(image)))
        return build.permute(cells, (0, 2, 1))

    lines, *in_image = map(as_lines, _pool(kind, depth_to_batch(x), [rows, columns]))
    results = _pool(kind, lines, [depth])
    if in_image:
        depths = results[1]
        line = build.reshape(build.positions((samples * prod(image),), 0), (*lines.shape[:2], 1))
        places = _linear_index(line, depth.size, depths)
        cells = Gather()(build.reshape(in_image[0], (lines.size, 1)), build.reshape(places, (places.size,)))
        results[1] = _linear_index(depths, rows.size * columns.size, build.reshape(cells, depths.shape))
    return [build.permute(build.reshape(y, (samples, *image, depth.out)), (0, 3, 4, 1, 2)) for y in results]


def _linear_index(row: Value, width: int, column: Value) -> Value:
    return build.elementwise(lambda row, n, column: row * n + column, row, build.scalar(width, INT64), column)


def max_pool(x: Value, geometry: Sliding | Adaptive, with_indices: bool) -> Result:
    y, indices = _pool(MaxPool, x, geometry.windows(x))
    return Result(y, extras=[indices] if with_indices else [])


def avg_pool(x: Value, geometry: Sliding | Adaptive, divisor: int | None = None) -> Result:
    axes = geometry.windows(x)
    if divisor is not None:  # An average divides by the product of its axes' divisors.
        factors = [divisor] + [1] * (len(axes) - 1)
        axes = [replace(axis, divisors=(n,) * axis.out) for axis, n in zip(axes, factors, strict=True)]
    return Result(_pool(AvgPool, x, axes)[0])
