"""The kernels for common depthwise layers. Sums of small integers are exact in any order."""

import numpy as np
import pytest

from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvShape
from tests.backends.oracle import reference, run
from tests.backends.test_convolution import slide

pytestmark = pytest.mark.cuda


def check_passes(conv, rng, precision="float32"):
    x, weight, grad = (
        rng.integers(-2, 3, shape).astype(np.float32) for shape in (conv.input, conv.weight, conv.output)
    )
    for case in (Conv(conv), x, weight), (ConvInputGrad(conv), grad, weight), (ConvWeightGrad(conv), x, grad):
        np.testing.assert_array_equal(run("cuda", *case, precision=precision), reference(*case))


@pytest.mark.parametrize(
    ("taps", "stride", "precision"),
    [(5, 2, "float32"), (3, 1, "bfloat16"), (3, 2, "float32"), (7, 1, "float32")],
)
def test_any_shape(recorder, taps, stride, precision):
    rng = np.random.default_rng([taps, stride])
    for batch in (9, 1, 2, 3, 1, 2):  # The first splits its weights' gradient.
        channels, height, width, pad = rng.integers((1, 9, taps, 0), (12, 16, 20, taps)).tolist()
        rows = slide(height, *rng.integers((1, 1, 0, 1), (5, 3, 3, 3)).tolist())
        conv = ConvShape(batch, *[4 * channels] * 3, rows, slide(width, taps, stride, pad))
        check_passes(conv, rng, precision)
    assert len({kernel.name for kernel in recorder.kernels if "depthwise_runs" in kernel.name}) == 3


def test_other_layers_take_the_general_kernels(recorder):
    check_passes(
        ConvShape(9, 12, 12, 12, slide(9, 3, pad=1), slide(13, 5, 2, 2, 2)), np.random.default_rng(0)
    )
    assert not any("depthwise_runs" in kernel.name for kernel in recorder.kernels)
