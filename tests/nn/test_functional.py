"""`nn.functional` against PyTorch, on fixed cases and on drawn shapes."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.pytorch import cases, compare, normal, positive

pytestmark = pytest.mark.usefixtures("device")

IMAGES, LOGITS = (2, 4, 7, 6), (6, 4)
LABELS, SOME_IGNORED = np.array([0, 3, 1, 1, 2, 0]), np.array([0, -100, 1, 3, -100, 2])
SOFT = positive(*LOGITS) / positive(*LOGITS).sum(1, keepdims=True)


def compare_functional(name, *inputs, floor=0.0, **options):
    compare(lambda lib, *x: getattr(lib.nn.functional, name)(*x, **options), *inputs, floor=floor)


FIXED = {
    "linear": ("linear", [(5, 4), (3, 4), (3,)], {}),
    "linear of a vector": ("linear", [(4,), (3, 4)], {}),
    "linear of images": ("linear", [IMAGES, (3, 6), (3,)], {}),
    "linear of nothing": ("linear", [(0, 4), (3, 4), (3,)], {}),
    "conv": ("conv2d", [IMAGES, (5, 4, 3, 3), (5,)], {"padding": 1}),
    "conv 1x1": ("conv2d", [IMAGES, (5, 4, 1, 1)], {"padding": "valid"}),
    "conv same": ("conv2d", [IMAGES, (5, 4, 3, 5)], {"padding": "same", "dilation": (2, 1)}),
    "conv strided": ("conv2d", [IMAGES, (5, 4, 3, 2)], {"stride": (2, 3), "padding": (0, 2)}),
    "conv grouped": ("conv2d", [IMAGES, (6, 2, 3, 3), (6,)], {"groups": 2}),
    "conv depthwise": ("conv2d", [IMAGES, (4, 1, 3, 3)], {"groups": 4, "padding": 1}),
    "conv of one image": ("conv2d", [IMAGES[1:], (5, 4, 3, 3), (5,)], {}),
    "conv of nothing": ("conv2d", [(0, 4, 7, 6), (5, 4, 3, 3), (5,)], {}),
    "max pool": ("max_pool2d", [IMAGES], {"kernel_size": 2}),
    "max pool indices": ("max_pool2d", [IMAGES], {"kernel_size": 3, "stride": 2, "return_indices": True}),
    "max pool of one image": ("max_pool2d", [IMAGES[1:]], {"kernel_size": 2}),
    "max pool of nothing": ("max_pool2d", [(0, 4, 7, 6)], {"kernel_size": 2}),
    "avg pool": ("avg_pool2d", [IMAGES], {"kernel_size": (3, 2), "divisor_override": 5}),
    "avg pool of one image": ("avg_pool2d", [IMAGES[1:]], {"kernel_size": 2}),
    "global avg pool": ("adaptive_avg_pool2d", [IMAGES], {"output_size": 1}),
    "adaptive pool of one side": ("adaptive_max_pool2d", [IMAGES], {"output_size": (None, 4)}),
    "relu": ("relu", [IMAGES], {}),
    "sigmoid": ("sigmoid", [IMAGES], {}),
    "tanh": ("tanh", [IMAGES], {}),
    "softmax": ("softmax", [(3, 700)], {"dim": 1}),
    "log softmax": ("log_softmax", [IMAGES], {"dim": -2}),
    "dropout in evaluation": ("dropout", [IMAGES], {"training": False}),
    "cross entropy of bytes": ("cross_entropy", [LOGITS, LABELS.astype(np.uint8)], {}),
    "cross entropy of one sample": ("cross_entropy", [(4,), np.array(2)], {}),
    "cross entropy ignoring a class": ("cross_entropy", [LOGITS, LABELS], {"ignore_index": 1}),
}


@pytest.mark.parametrize(**cases(FIXED))
def test_fixed_cases(case):
    name, inputs, options = case
    compare_functional(name, *inputs, **options)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(1, 3), st.integers(1, 3), pairs(1, 9), pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 2))
def test_conv2d(channels, groups, size, kernel, stride, padding, dilation):
    sides = zip(size, kernel, padding, dilation, strict=True)
    size = [max(n, (taps - 1) * gap + 1 - 2 * pad) for n, taps, pad, gap in sides]
    shapes = (2, channels[0] * groups, *size), (channels[1] * groups, channels[0], *kernel)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    compare_functional("conv2d", *shapes, **options)


@given(pairs(4, 9), pairs(1, 4), pairs(1, 3), pairs(0, 2), st.booleans(), st.booleans())
def test_pooling(size, kernel, stride, padding, ceil_mode, variant):
    padding = tuple(min(pad, side // 2) for pad, side in zip(padding, kernel, strict=True))
    dilation = 1 + variant
    assume(all(n > (side - 1) * dilation for n, side in zip(size, kernel, strict=True)))
    window = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    compare_functional("max_pool2d", (2, 3, *size), dilation=dilation, return_indices=True, **window)
    compare_functional("avg_pool2d", (2, 3, *size), count_include_pad=variant, **window)


@given(pairs(1, 9), pairs(1, 7))
def test_adaptive_pooling(size, output_size):
    compare_functional("adaptive_avg_pool2d", (2, 3, *size), output_size=output_size)
    compare_functional("adaptive_max_pool2d", (2, 3, *size), output_size=output_size, return_indices=True)


@given(st.integers(4, 9), st.integers(1, 19), st.lists(st.integers(1, 4), max_size=3), st.booleans())
def test_batch_norm(samples, channels, rest, training):
    def normalized(lib, x, weight, bias):
        mean, variance = (lib.tensor(a, dtype=x.dtype) for a in (normal(channels), positive(channels)))
        y = lib.nn.functional.batch_norm(x, mean, variance, weight, bias, training, 0.25, 1e-3)
        return y, mean, variance

    compare(normalized, (samples, channels, *rest), (channels,), (channels,))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("target", [SOME_IGNORED, SOFT], ids=["labels", "soft"])
def test_cross_entropy(target, smoothing, is_weighted, reduction):
    def loss(lib, logits, target):
        weight = lib.tensor(positive(4), dtype=logits.dtype) if is_weighted else None
        options = {"reduction": reduction, "label_smoothing": smoothing}
        return lib.nn.functional.cross_entropy(logits, target, weight, **options)

    compare(loss, LOGITS, target)


@given(st.integers(1, 5), st.integers(2, 12), st.lists(st.integers(1, 3), max_size=3))
def test_cross_entropy_at_every_position(samples, classes, rest):
    labels = np.random.default_rng(0).integers(classes, size=(samples, *rest))

    def loss(lib, logits, labels):
        weight = lib.tensor(positive(classes), dtype=logits.dtype)
        return lib.nn.functional.cross_entropy(logits, labels, weight, reduction="none")

    compare(loss, (samples, classes, *rest), labels)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [LOGITS, IMAGES], ids=str)
def test_mse_loss(shape, reduction):
    compare_functional("mse_loss", shape, shape, reduction=reduction)
