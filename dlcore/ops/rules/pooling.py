"""Max and average pooling, with fixed or adaptive windows."""

from dlcore.ir import build
from dlcore.ir.dtypes import INT64
from dlcore.ir.graph import MAX_ELEMENTS, Op, Value, check_size
from dlcore.ir.primitives import AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad
from dlcore.ir.windows import Windows
from dlcore.ops.rules import Result, expect, expect_floats
from dlcore.ops.rules.convolution import Pair, as_batch

type Sizes = tuple[int | None, int | None]

# Adaptive windows are tabulated on the host, so enlarging is bounded: to so many cells, or by this factor.
_ALWAYS_ALLOWED_CELLS, _MOST_GROWTH = 2**20, 16


def _fixed(
    size: int, kernel: int, stride: int, pad: int, dilation: int, ceil_mode: bool, count_padding: bool = True
) -> Windows:
    span = (kernel - 1) * dilation + 1
    expect(span <= MAX_ELEMENTS, f"a pooling window of at most {MAX_ELEMENTS:,} cells a side", f"{span:,}")
    out = (size + 2 * pad - span + (stride - 1 if ceil_mode else 0)) // stride + 1
    if (out - 1) * stride >= size + pad:  # It would hold nothing but padding.
        out -= 1
    expect(out > 0, f"images at least {span - 2 * pad} wide and high", f"a side of {size}")
    starts = range(-pad, out * stride - pad, stride)
    cells = [range(max(start, start % dilation), min(start + span, size), dilation) for start in starts]
    expect(
        all(cells), "every pooling window to reach the image", f"a side of {size} with dilation {dilation}"
    )
    divisors = [min(span, size + pad - start) for start in starts] if count_padding else map(len, cells)
    return Windows(
        size, tuple(c[0] for c in cells), tuple(c[-1] + 1 for c in cells), dilation, tuple(divisors)
    )


def _adaptive(x: Value, sizes: Sizes) -> tuple[Windows, Windows]:
    batch, channels, height, width = as_batch(x).shape
    rows, columns = sizes[0] or height, sizes[1] or width
    most = max(_ALWAYS_ALLOWED_CELLS, _MOST_GROWTH * height * width)
    expected = f"an output_size of at most {most:,} cells for an input of {height * width:,}"
    expect(rows * columns <= most, expected, f"{rows * columns:,}")
    check_size((batch, channels, rows, columns))
    return _adaptive_axis(height, rows), _adaptive_axis(width, columns)


def _adaptive_axis(size: int, out: int) -> Windows:
    starts = tuple(index * size // out for index in range(out))
    stops = tuple(-(-(index + 1) * size // out) for index in range(out))
    return Windows(size, starts, stops, 1, tuple(b - a for a, b in zip(starts, stops, strict=True)))


def _max(x: Value, rows: Windows, columns: Windows, with_indices: bool) -> Result:
    expect_floats(input=x)
    y, indices = Op(MaxPool(rows, columns), [as_batch(x)]).outputs
    shape = y.shape[-x.ndim :]
    return Result(
        build.reshape(y, shape),
        lambda grad: [
            build.reshape(MaxPoolGrad(rows, columns)(build.reshape(grad, y.shape), indices), x.shape)
        ],
        [build.reshape(build.cast(indices, INT64), shape)] if with_indices else [],
    )


def _average(x: Value, rows: Windows, columns: Windows) -> Result:
    expect_floats(input=x)
    y = AvgPool(rows, columns)(as_batch(x))
    return Result(
        build.reshape(y, y.shape[-x.ndim :]),
        lambda grad: [build.reshape(AvgPoolGrad(rows, columns)(build.reshape(grad, y.shape)), x.shape)],
    )


def max_pool2d(
    x: Value, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool, with_indices: bool
) -> Result:
    rows, columns = map(_fixed, as_batch(x).shape[2:], kernel, stride, padding, dilation, [ceil_mode] * 2)
    return _max(x, rows, columns, with_indices)


def avg_pool2d(
    x: Value,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Result:
    rows, columns = (
        _fixed(size, kernel[axis], stride[axis], padding[axis], 1, ceil_mode, count_padding)
        for axis, size in enumerate(as_batch(x).shape[2:])
    )
    if divisor is not None:
        rows = Windows(rows.size, rows.starts, rows.stops, 1, (divisor,) * rows.out)
        columns = Windows(columns.size, columns.starts, columns.stops, 1, (1,) * columns.out)
    return _average(x, rows, columns)


def adaptive_max_pool2d(x: Value, sizes: Sizes, with_indices: bool) -> Result:
    return _max(x, *_adaptive(x, sizes), with_indices)


def adaptive_avg_pool2d(x: Value, sizes: Sizes) -> Result:
    return _average(x, *_adaptive(x, sizes))
