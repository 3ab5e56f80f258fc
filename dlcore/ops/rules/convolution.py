"""Two-dimensional convolution."""

from dlcore.ir import build
from dlcore.ir.graph import Value
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvDim, ConvShape
from dlcore.ops.rules import Result, expect, expect_floats

type Pair = tuple[int, int]


def as_batch(x: Value) -> Value:
    """Images as (N, C, H, W); one image of (C, H, W) becomes a batch of one."""
    expect(x.ndim in (3, 4) and all(x.shape[-3:]), "an input of shape (N, C, H, W)", f"shape {x.shape}")
    return x if x.ndim == 4 else build.reshape(x, (1, *x.shape))


def same_padding(size: int, kernel_size: int, stride: int, dilation: int) -> int:
    """The cells to add to an axis, both ends together, for an output of `ceil(size / stride)`."""
    return max((size - 1) // stride * stride + (kernel_size - 1) * dilation + 1 - size, 0)


def _slide(size: int, taps: int, stride: int, padding: int | str, dilation: int) -> ConvDim:
    span = (taps - 1) * dilation + 1
    if padding == "same":  # The spare cell of an odd total goes at the end.
        before = same_padding(size, taps, stride, dilation) // 2
        return ConvDim(size, -(-size // stride), taps, stride, before, dilation)
    pad = 0 if padding == "valid" else int(padding)
    return ConvDim(size, (size + 2 * pad - span) // stride + 1, taps, stride, pad, dilation)


def conv2d(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
) -> Result:
    images = as_batch(x)
    expect(
        weight.ndim == 4 and weight.size, "a weight of shape (out, in / groups, height, width)", weight.shape
    )
    filters, channels = weight.shape[0], weight.shape[1] * groups
    expect(filters % groups == 0, f"a number of filters that divides into {groups} groups", filters)
    expected = f"an input of shape (N, {channels}, H, W)"
    expect(images.shape[1] == channels, expected, f"shape {x.shape}")
    expect_floats(input=x, weight=weight, bias=bias)
    paddings = (padding, padding) if isinstance(padding, str) else padding
    rows, columns = map(_slide, images.shape[2:], weight.shape[2:], stride, paddings, dilation)
    span = " x ".join(str((axis.taps - 1) * axis.dilation + 1) for axis in (rows, columns))
    expect(
        rows.out > 0 and columns.out > 0, f"images of at least {span} with their padding", f"shape {x.shape}"
    )
    conv = ConvShape(images.shape[0], channels, filters, groups, rows, columns)
    y = Conv(conv)(images, weight)
    if bias is not None:
        expect(bias.shape == (filters,), f"a bias of shape ({filters},)", bias.shape)
        y = build.elementwise(lambda y, bias: y + bias, y, build.view(bias, (1, filters, 1, 1)))

    def backward(grad: Value) -> list[Value]:
        grad = build.reshape(grad, conv.output)
        bias_grad = build.view(build.reduce("sum", grad, (0, 2, 3)), (filters,))
        weight_grad = ConvWeightGrad(conv)(images, grad)
        return [build.reshape(ConvInputGrad(conv)(grad, weight), x.shape), weight_grad, bias_grad]

    return Result(build.reshape(y, y.shape[-x.ndim :]), backward)
