"""The three passes of convolution."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvDim, ConvShape
from tests.backends.oracle import check_sums, floats, run, sample


def slide(size, kernel_size, stride=1, pad=0, dilation=1, end_pad=None):
    padded = size + pad + (pad if end_pad is None else end_pad)
    return ConvDim(
        size, (padded - (kernel_size - 1) * dilation - 1) // stride + 1, kernel_size, stride, pad, dilation
    )


CASES = {
    "first layer": ConvShape(3, 1, 32, 1, slide(12, 3, pad=1), slide(12, 3, pad=1)),
    "3x3": ConvShape(4, 32, 64, 1, slide(14, 3, pad=1), slide(14, 3, pad=1)),
    "3x3 of odd sizes": ConvShape(3, 19, 21, 1, slide(7, 3, pad=1), slide(9, 3)),
    "3x3 of a small image": ConvShape(3, 16, 24, 1, slide(2, 3, pad=1), slide(4, 3)),
    "3x3 with wide padding": ConvShape(2, 24, 16, 1, slide(5, 3, pad=3), slide(6, 3, pad=2, end_pad=0)),
    "3x3 of many tiles": ConvShape(12, 16, 16, 1, slide(24, 3, pad=1), slide(16, 3, pad=1)),
    "5x5": ConvShape(2, 6, 16, 1, slide(14, 5), slide(14, 5)),
    "1x1": ConvShape(2, 17, 9, 1, slide(5, 1), slide(6, 1)),
    "1x1 strided": ConvShape(2, 16, 32, 1, slide(8, 1, 2), slide(7, 1, 2)),
    "7x7 strided": ConvShape(2, 3, 8, 1, slide(17, 7, 2, 3), slide(16, 7, 2, 3)),
    "each axis its own": ConvShape(2, 3, 5, 1, slide(11, 2, 3, 1, 2), slide(13, 4, 2, 2, 3)),
    "grouped": ConvShape(2, 6, 15, 3, slide(6, 3, pad=1), slide(5, 2)),
    "depthwise": ConvShape(2, 20, 40, 20, slide(6, 3, 2, 1), slide(6, 3, pad=1)),
    "depthwise, one filter each": ConvShape(9, 12, 12, 12, slide(9, 3, pad=1), slide(7, 5, 2, 2)),
    "1x1 grouped": ConvShape(2, 16, 6, 2, slide(3, 1), slide(4, 1)),
    "depthwise, many rows": ConvShape(40, 32, 32, 32, slide(50, 3, pad=1), slide(3, 3)),
    "spare padding at the end": ConvShape(2, 2, 3, 1, slide(4, 2, end_pad=1), slide(4, 3, 2, end_pad=1)),
    "padding wider than the filter": ConvShape(1, 2, 2, 1, slide(2, 1, pad=3), slide(3, 2, pad=4)),
    "filter as large as the image": ConvShape(5, 4, 3, 1, slide(4, 4), slide(3, 3)),
    "empty batch": ConvShape(0, 2, 3, 1, slide(4, 3), slide(4, 3)),
}


def check_passes(device, conv):
    x, weight, grad = sample(conv.input), sample(conv.weight, seed=1), sample(conv.output, seed=2)
    check_sums(device, Conv(conv), x, weight)
    check_sums(device, ConvInputGrad(conv), grad, weight)
    check_sums(device, ConvWeightGrad(conv), x, grad)


@pytest.mark.parametrize("name", CASES)
def test_convolution(device, name):
    check_passes(device, CASES[name])


@st.composite
def slides(draw):
    kernel_size, stride, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    pad, end_pad = draw(st.integers(0, 3)), draw(st.integers(0, 3))
    smallest = max(1, (kernel_size - 1) * dilation + 1 - pad - end_pad)
    return slide(draw(st.integers(smallest, smallest + 7)), kernel_size, stride, pad, dilation, end_pad)


@given(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19), st.integers(1, 3), slides(), slides())
def test_any_convolution(device, batch, inputs, outputs, groups, rows, columns):
    check_passes(device, ConvShape(batch, inputs * groups, outputs * groups, groups, rows, columns))


def test_the_filter_is_not_flipped(device):
    conv = ConvShape(1, 1, 1, 1, slide(1, 1), slide(4, 2, end_pad=1))
    (y,) = run(device, Conv(conv), floats([[[[1, 2, 3, 4]]]]), floats([[[[1, 10]]]]))
    assert y.ravel().tolist() == [21, 32, 43, 4]


def test_a_nan_stays_in_its_own_image(device):
    conv = CASES["3x3 of odd sizes"]
    x = sample(conv.input)
    x[1, 0, 0, 0] = np.nan
    (y,) = run(device, Conv(conv), x, sample(conv.weight))
    assert np.isnan(y[1, :, 0, 0]).all() and np.isfinite(y[[0, 2]]).all()
