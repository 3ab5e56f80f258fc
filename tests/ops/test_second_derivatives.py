"""Gradients of gradients agree with PyTorch's in float64, eager and compiled."""

import numpy as np
import pytest

import dlcore as dl
from dlcore.errors import GradientError
from tests.pytorch import TOLERANCE, as_tensor, assert_close, cases, normal, positive, torch, twins

IMAGES, LABELS = (3, 4, 6, 5), np.array([2, 0, 1])


def F(lib):
    return lib.nn.functional


def batch_norm(lib, x, weight, bias, training=True):
    mean, variance = x.detach()[0, :, 0, 0].clone(), x.detach()[0, :, 0, 0].abs() + 1
    return F(lib).batch_norm(x, mean, variance, weight, bias, training)


def plain_attention(lib, q, k, v):
    return (q @ k.transpose(-2, -1) / 2).softmax(-1) @ v


# The layers, which run on every device.
LAYERS = {
    "conv2d": (lambda lib, x, w, b: F(lib).conv2d(x, w, b, 2, 1, groups=2), IMAGES, (6, 2, 3, 3), (6,)),
    "batch norm": (batch_norm, IMAGES, (4,), (4,)),
    "layer norm": (lambda lib, x, w, b: F(lib).layer_norm(x, (5,), w, b), (3, 4, 5), (5,), (5,)),
    "max pool": (lambda lib, x: F(lib).max_pool2d(x, 3, 2, 1), IMAGES),
    "average pool": (lambda lib, x: F(lib).avg_pool2d(x, 2), IMAGES),
    "attention": (plain_attention, *[(2, 2, 3, 4)] * 3),
}
OTHERS = {
    "conv1d": (lambda lib, x, w: F(lib).conv1d(x, w, dilation=2), (2, 3, 9), (4, 3, 2)),
    "batch norm in evaluation": (lambda lib, *xs: batch_norm(lib, *xs, False), IMAGES, (4,), (4,)),
    "batch norm of long signals": (
        lambda lib, x: F(lib).batch_norm(x, None, None, training=True),
        (2, 3, 40),
    ),
    "group norm": (lambda lib, x, w, b: F(lib).group_norm(x, 2, w, b), IMAGES, (4,), (4,)),
    "max pool of one cell": (lambda lib, x: F(lib).adaptive_max_pool2d(x, 1), IMAGES),
    "max pool of one channel": (lambda lib, x: F(lib).max_pool1d(x, 2), (2, 1, 6)),
    "adaptive average pool": (lambda lib, x: F(lib).adaptive_avg_pool2d(x, (4, 2)), IMAGES),
    "linear": (lambda lib, x, w, b: F(lib).linear(x, w, b), IMAGES, (2, 5), (2,)),
    "matmul that broadcasts": (lambda lib, a, b: a @ b, (2, 1, 3, 4), (5, 4, 2)),
    "a square of itself": (lambda lib, x: x @ x * x, (3, 3)),
    "cross-entropy": (lambda lib, x, y: F(lib).cross_entropy(x, y, label_smoothing=0.1), (3, 4), LABELS),
    "soft cross-entropy": (lambda lib, x, y: F(lib).cross_entropy(x, y.softmax(1)), (3, 4), (3, 4)),
    "nll": (lambda lib, x, y: F(lib).nll_loss(x.log_softmax(1), y), (3, 4), LABELS),
    "mse": (lambda lib, x, y: F(lib).mse_loss(x, y), (3, 4), (3, 4)),
    "smooth l1": (lambda lib, x, y: F(lib).smooth_l1_loss(x, y), (3, 4), (3, 4)),
    "bce": (lambda lib, x, y: F(lib).binary_cross_entropy(x.sigmoid(), y.sigmoid()), (3, 4), (3, 4)),
    "bce with logits": (
        lambda lib, x, y: F(lib).binary_cross_entropy_with_logits(x, y.sigmoid()),
        (7,),
        (7,),
    ),
    "embedding": (lambda lib, w, i: F(lib).embedding(i, w), (4, 3), LABELS),
    "arithmetic": (lambda lib, x, y: x / y + y**x - y.sqrt() * y.log() + x.exp(), (3, 4), positive(4)),
    "small arguments": (lambda lib, x: x.expm1() + x.abs().log1p() + x**3 + 2**x, (9,)),
    "reductions": (lambda lib, x: x.std(1) + x.amax(1) * x.max(1)[0] + x.mean(), (3, 4)),
    "indexing": (lambda lib, x, i: lib.cat([x[i, 1:], x.flip(0)[:, ::2].T[:, :3]]), (3, 4), LABELS),
    "a write": (lambda lib, x: (x * x).__setitem__(0, x[1]) or (x * 1).mul_(x), (3, 4)),
}
# The zero in their input is where formulas that are built from `abs` and `where` could go wrong.
OTHERS |= {
    name: (lambda lib, x, name=name: getattr(F(lib), name)(x), np.linspace(-3, 3, 13, dtype=np.float32))
    for name in ("gelu", "silu", "softplus", "tanh", "sigmoid")
}
OTHERS |= {
    name: (lambda lib, x, name=name: getattr(F(lib), name)(x), (9,)) for name in ("relu", "leaky_relu", "elu")
}


def derivatives(lib, function, leaves, *inputs, order=2):
    """The gradients of each order, each of a sum that is not linear in those before."""
    values, found = [function(lib, *inputs)], []
    for level in range(order):
        weights = [as_tensor(lib, normal(*y.shape, seed=level)).to(y.dtype) for y in values]
        total = sum(((y + 0.3 * y * y) * weight).sum() for y, weight in zip(values, weights, strict=True))
        values = lib.autograd.grad(total, leaves, create_graph=level + 1 < order, materialize_grads=True)
        found += values
    return found


def check(case, dtype, wrap=lambda function: function, order=2):
    function, *inputs = case
    arrays = [normal(*x, seed=place) if isinstance(x, tuple) else x for place, x in enumerate(inputs)]

    def run(lib, tensors):
        leaves = [
            x.requires_grad_() for x, array in zip(tensors, arrays, strict=True) if array.dtype.kind == "f"
        ]
        return derivatives(lib, function, leaves, *tensors, order=order)

    expected = run(torch, [as_tensor(torch, array) for array in arrays])
    found = wrap(run)(dl, [dl.tensor(array, dtype if array.dtype.kind == "f" else None) for array in arrays])
    for place, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        assert_close(
            got, wanted, f"derivative {place}", 1e-9 if dtype == np.float64 else TOLERANCE, floor=1.0
        )


@pytest.mark.parametrize("wrap", [lambda function: function, dl.compile], ids=["eager", "compiled"])
class TestAgainstPyTorch:
    @pytest.mark.parametrize(**cases(LAYERS | OTHERS))
    def test_in_float64(self, monkeypatch, case, wrap):
        monkeypatch.setenv("DLCORE_DEVICE", "numpy")
        check(case, np.float64, wrap)

    @pytest.mark.parametrize(**cases(LAYERS))
    def test_on_each_device(self, device, case, wrap):
        check(case, np.float32, wrap)


def normalized(axes):
    """PyTorch's own norms have no third derivative, so there it is written out."""

    def function(lib, x):
        if lib is torch:
            return (x - x.mean(axes, keepdim=True)) / (x.var(axes, False, keepdim=True) + 1e-5).sqrt()
        return F(lib).layer_norm(x, (5,)) if axes == 3 else F(lib).batch_norm(x, None, None, training=True)

    return function, IMAGES


@pytest.mark.parametrize(**cases(LAYERS | {"batch norm": normalized((0, 2, 3)), "layer norm": normalized(3)}))
def test_third_derivatives(monkeypatch, case):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    check(case, np.float64, order=3)


def test_an_lstm(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    ours, theirs = twins(lambda lib: lib.nn.LSTM(2, 3, batch_first=True, bidirectional=True))
    results = []
    for lib, model in ((dl, ours.double()), (torch, theirs)):
        x = as_tensor(lib, normal(2, 4, 2)).double().requires_grad_()

        def summed(lib, x, model=model):
            output, (h, c) = model(x)
            return output.sum(1)[:, :3] + h[0] * c[1]

        results.append(derivatives(lib, summed, [x, *model.parameters()], x))
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted, tolerance=1e-9)


def test_dropout_keeps_its_mask():
    x = dl.ones(50, device="numpy").requires_grad_()
    y = dl.nn.functional.dropout(x, 0.5)
    (grad,) = dl.autograd.grad((y * y).sum(), x, create_graph=True)
    (curvature,) = dl.autograd.grad(grad.sum(), x)
    assert_close(curvature, 2 * y.detach() ** 2)


def test_a_pointwise_function_that_detaches_is_refused():
    x = dl.ones(3, device="numpy").requires_grad_()
    y = dl.nn.Pointwise(lambda x: x * x * x.detach())(x)
    with pytest.raises(GradientError, match="no second derivative"):
        dl.autograd.grad(y.sum(), x, create_graph=True)
