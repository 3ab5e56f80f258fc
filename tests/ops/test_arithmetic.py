"""Pointwise operations, reductions and products, against PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

import dlcore as dl
from tests.pytorch import assert_identical, cases, compare, normal, positive

pytestmark = pytest.mark.usefixtures("device")

M, IMAGES = (3, 5), (2, 3, 4, 5)
INTS = np.array([[3, -1, 0, 7, 7], [250, 2, -8, 1, 0], [5, 5, 9, -2, 4]])
BYTES, FLAGS = INTS.astype(np.uint8), INTS > 2

POINTWISE = {
    "add": (lambda lib, a, b: a + b, M, M),
    "subtract": (lambda lib, a, b: a - b, M, M),
    "multiply": (lambda lib, a, b: a * b, M, M),
    "divide": (lambda lib, a, b: a / b, M, positive(*M)),
    "power": (lambda lib, a, b: a**b, positive(*M), M),
    "numbers": (lambda lib, x: (x + 2, 2 - x, x * 0.5, 3 / x, x / 4, x**1.5, 2**x), positive(*M)),
    "numpy numbers": (lambda lib, x: x * np.float64(0.5) + np.int64(2), M),
    "whole powers of negatives": (lambda lib, x: (x**2, x**3.0, x**4, x**5, x**0, x.square()), M),
    "negate and abs": (lambda lib, x: (-x, abs(x)), M),
    "exp": (lambda lib, x: x.exp(), M),
    "log and sqrt": (lambda lib, x: (lib.log(x), x.sqrt()), positive(*M)),
    "activations": (lambda lib, x: (x.relu(), x.sigmoid(), x.tanh()), M),
    "expm1 and log1p": (
        lambda lib, x: (x.expm1(), x.log1p(), (x * 1e-6).log1p(), (x * -1e-3).log1p()),
        positive(*M),
    ),
    "remainder": (lambda lib, a, b: (a % b, a % -0.75, 5 % b.detach(), a.detach() // b.detach()), M, M),
    "integer division": (
        lambda lib, a: (a // 3, a % 3, a // -4, a % -4, (a * 2**53 + 1) // -1, 7 // (a * a + 1)),
        INTS,
    ),
    "saturated activations": (lambda lib, x: ((x * 100).sigmoid() + x, (x * 100).tanh() + x), positive(*M)),
    "clamp": (lambda lib, x: (x.clamp(-0.5, 0.5), x.clamp(min=0), x.clamp(max=0.1)), M),
    "maximum and minimum": (lambda lib, a, b: (lib.maximum(a, b), lib.min(a, b)), M, M),
    "by name": (lambda lib, a, b: a.add(b).mul(b).sub(a).div(2).mm(b.T), M, M),
    "masked_fill": (lambda lib, x, mask: (x.masked_fill(mask, 0.5), x.isnan()), M, FLAGS),
    "where": (lambda lib, c, a, b: (lib.where(c, a, b), lib.where(c, a, 0.0)), FLAGS, M, M),
    "comparisons": (lambda lib, a, b: (a < b, a <= b, a > b, a >= b, a == a, a != b), M, M),
    "logic": (lambda lib, a, b: (a & b, a | b, ~a), FLAGS, FLAGS[::-1]),
    "one tensor twice": (lambda lib, x: x * x + x, M),
    "scalars": (lambda lib, a, b: a * b, (), ()),
    "empty": (lambda lib, a, b: a * b, (0, 5), (5,)),
    "channels": (lambda lib, x, scale: x * scale, IMAGES, (3, 1, 1)),
    "integers": (lambda lib, a: (a + a, a * 3, a - 1, -a, a**3, a / 2, a > 2), INTS),
    "bytes wrap round": (lambda lib, a: (a + 10, a.clamp(max=100), a / 255), BYTES),
    "int32 stays int32": (lambda lib, a: (a + 1, lib.where(a > 0, a, 0)), INTS.astype(np.int32)),
    "mixed types": (lambda lib, x, n, flag: (x * n, x * flag, flag + n), M, INTS, FLAGS),
    "casts": (lambda lib, x: ((x * 3).long(), (x * 3).type(lib.int32), x.relu().bool()), M),
}

REDUCTIONS = {
    "sum": (lambda lib, x: (x.sum(), x.sum(0), x.sum(-1, keepdim=True)), M),
    "mean": (lambda lib, x: (x.mean(), x.mean(0), x.mean((2, 3)), x.mean((0, 2, 3), True)), IMAGES),
    "var and std": (lambda lib, x: (x.var(), x.std(0), x.var(1, correction=0, keepdim=True)), M),
    "unbiased": (lambda lib, x: (x.var(False), x.var(1, unbiased=False), x.std(0, True, True)), M),
    "max and min": (lambda lib, x: (x.max(), x.min(), x.amax((1, 3)), x.amin(0)), IMAGES),
    "max along": (lambda lib, x: (*x.max(1), *x.min(-1, keepdim=True)), IMAGES),
    "argmax": (lambda lib, x: (x.argmax(), x.argmax(1), x.argmin(2, keepdim=True)), IMAGES),
    "softmax": (lambda lib, x: (x.softmax(1), x.softmax(-1), x.log_softmax(0), x.log_softmax(1)), IMAGES),
    "integers": (lambda lib, a: (a.sum(), a.sum(1), a.max(), *a.max(1), a.argmin(0)), INTS),
    "bytes do not overflow": (lambda lib, a: (a.sum(), a.max()), BYTES),
    "flags": (lambda lib, a: (a.sum(), a.any(), a.all(0), a.any(1)), FLAGS),
    "scalar": (lambda lib, x: (x.sum(), x.mean(), x.max(), x.argmax(), x.sum(0)), ()),
    "empty": (lambda lib, x: (x.sum(), x.sum(0), x.sum(1), *x.max(1), x.softmax(1)), (0, 5)),
    "long sum": (lambda lib, x: (x.sum(), x.sum(0)), positive(50_000, 2)),
}

ON_A_KINK = {
    "relu and abs at 0": lambda lib, x: (x.relu(), x.abs()),
    "std of equal values": lambda lib, x: x[:, :2].std(1),
    "equal maxima share": lambda lib, x: (x.amax(1), x[0].max(), lib.maximum(x, x * 0 + 7)),
    "the first maximum along a dimension wins": lambda lib, x: (*x.max(1), x.argmax(1)),
}

PRODUCTS = [
    ((3, 4), (4, 5)),
    ((4,), (4,)),
    ((3, 4), (4,)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 5)),
    ((2, 3, 2, 4), (2, 3, 4, 5)),
    ((2, 3, 2, 4), (4,)),
    ((2, 1, 2, 3, 4), (3, 1, 4, 2)),
    ((0, 4), (4, 5)),
    ((3, 0), (0, 5)),
]


@pytest.mark.parametrize(**cases(POINTWISE))
def test_pointwise(case):
    compare(*case)


@pytest.mark.parametrize(**cases(REDUCTIONS))
def test_reductions(case):
    compare(*case)


@pytest.mark.parametrize(**cases(ON_A_KINK))
def test_tie_rules(case):
    compare(case, INTS.astype(np.float32), smooth=False)


CLAMPS = {
    "numbers": lambda x, low, high: (x.clamp(0, 7), x.clamp(min=0), x.clamp(max=7), x.clamp(7, 7)),
    "tensors": lambda x, low, high: (x.clamp(low, high), x.clamp(min=low), x.clamp(max=high)),
    "equal or crossed tensors": lambda x, low, high: (x.clamp(high, high * 1), x.clamp(high, low)),
}


# A GPU machine may have a PyTorch with another rule, so the next test covers each device without it.
@pytest.mark.parametrize("device", ["numpy", "cpu"], indirect=True)
@pytest.mark.parametrize(**cases(CLAMPS))
def test_clamp_at_its_bounds_is_pytorchs(case):
    bounds = (np.full(INTS.shape, bound, np.float32) for bound in (0, 7))
    compare(lambda lib, *inputs: case(*inputs), INTS.astype(np.float32), *bounds, smooth=False)


def test_clamp_passes_no_gradient_at_a_number_and_half_at_a_tensor():
    x, low, high = (dl.tensor(v, requires_grad=True) for v in ([-1.0, 0, 3, 7, 8], [0.0] * 5, [7.0] * 5))
    x.clamp(0, 7).sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 0, 0]
    x.grad = None
    x.clamp(low, high).sum().backward()
    assert x.grad.tolist() == [0, 0.5, 1, 0.5, 0]
    assert (low.grad.tolist(), high.grad.tolist()) == ([1, 0.5, 0, 0, 0], [0, 0, 0, 0.5, 1])


@pytest.mark.parametrize("shapes", PRODUCTS, ids=str)
def test_matmul(shapes):
    compare(lambda lib, a, b: a @ b, *shapes)


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=5, min_side=0, max_side=3))
def test_broadcasting(shapes):
    compare(lambda lib, a, b: a * b, *shapes.input_shapes, floor=1.0)


@given(array_shapes(min_dims=1, max_dims=5, max_side=4), st.booleans(), st.data())
def test_reductions_over_any_dimensions(shape, keepdim, data):
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    compare(lambda lib, x: (x.sum(dims, keepdim), x.log_softmax(dims[0])), shape, floor=1.0)


STRIDED = {
    "transposed": lambda a: a.transpose(1, 0, 3, 2),
    "flipped": lambda a: a[::-1, :, ::-1],
    "sliced": lambda a: a[:, 1:, ::2],
    "broadcast": lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
    "big-endian": lambda a: a.astype(">f4"),
}


@pytest.mark.parametrize(**cases(STRIDED))
def test_strided_arrays_act_like_contiguous_copies(case):
    array = case(normal(*IMAGES))
    x = dl.tensor(np.array(array, np.float32, order="C"))
    assert_identical(dl.tensor(array).numpy(), array)
    assert_identical((x * array).numpy(), (x * x).numpy())
    assert_identical((array * x).numpy(), (x * x).numpy())
    assert_identical(dl.nn.Flatten().predict(array), array.reshape(len(array), -1))


def test_bools_have_no_minus():
    flags = dl.tensor(FLAGS)
    for wrong in (lambda: -flags, lambda: flags - flags):
        with pytest.raises(ValueError, match="use ~"):
            wrong()


def test_nan_is_not_hidden():
    x = dl.tensor([np.nan, -1, 2])
    assert_identical(x.relu().numpy(), np.array([np.nan, 0, 2]))
    assert_identical(x.clamp(0, 1).numpy(), np.array([np.nan, 0, 1]))
    assert np.isnan([x.max().item(), x.min().item(), x.sum().item(), dl.maximum(x[1], x[0]).item()]).all()
    assert x.argmax().item() == 0


def test_floor_division_is_pythons():
    a, b = np.meshgrid(*[np.float32([1, -1, 0.1, -0.1, 0, 7.5, 1e10, np.inf, np.nan])] * 2)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose([dl.tensor(a) // b, dl.tensor(a) % b], np.divmod(a, b), rtol=2e-7)
    assert (dl.tensor(BYTES) // 2).dtype == np.uint8
    with pytest.raises(dl.Error, match="divisors other than 0"):
        dl.tensor(INTS) % dl.tensor(INTS)
