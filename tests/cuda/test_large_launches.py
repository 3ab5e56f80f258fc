"""The kernels of large launches, at sizes that the host can run."""

import numpy as np
import pytest
import torch

import dlcore as dl
from bench.workloads import conv_norm_relu, residual
from dlcore.backends import get_backend
from dlcore.backends.cuda.lowering import sweeps
from dlcore.compiler.passes.autocast import autocast
from dlcore.compiler.passes.fuse import fuse
from dlcore.ir import build
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.formula import at_least, where
from dlcore.ir.graph import Op, Program
from dlcore.ir.primitives import (
    AvgPoolGrad,
    Concat,
    Conv,
    ConvWeightGrad,
    MaxPool,
    MaxPoolGrad,
    Moments,
    Permute,
    Reshape,
    Slice,
)
from dlcore.ir.windows import ConvDim, ConvShape
from tests.backends.oracle import (
    assert_close,
    check_exact,
    download,
    floats,
    reference,
    run,
    sample,
    upload,
    value_like,
)
from tests.backends.test_pooling import adaptive, fixed
from tests.cuda.test_precision import as_bfloat16
from tests.cuda.test_training import train
from tests.pytorch import assert_identical

pytestmark = pytest.mark.cuda

PIXELS = (0, 2, 3)
every_dtype = pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=["float32", "bfloat16"])


@pytest.fixture(autouse=True)
def all_images_are_large(monkeypatch):
    monkeypatch.setattr(sweeps, "LARGE_ELEMENTS", 200)


def images(shape, seed=0):
    return as_bfloat16(sample(shape, seed=seed))


def per_channel(shape, seed=0):
    return sample((1, shape[1], 1, 1), seed=seed)


def run_fused(function, *arrays, dtype=FLOAT32):
    """For bfloat16, images reach `function` through a convolution that copies them."""
    backend, inputs, filters = get_backend("cuda"), list(map(value_like, arrays)), {}

    def stored(x):
        if dtype == FLOAT32 or x.shape[0] == 1:
            return x
        batch, channels, *sides = x.shape
        array = np.ones((channels, 1, 1, 1), np.float32)
        ones = value_like(array)
        filters[ones] = array
        return Conv(ConvShape(batch, *[channels] * 3, *(ConvDim(n, n, 1, 1, 0, 1) for n in sides)))(x, ones)

    outputs = list(function(*map(stored, inputs)))
    program = Program(
        [*inputs, *filters], [], outputs, precision="float32" if dtype == FLOAT32 else "bfloat16"
    )
    bound = backend.bind(fuse(backend.lower(autocast(program), inference=False), backend))
    results = bound([upload("cuda", array) for array in (*arrays, *filters.values())], [])
    return [download("cuda", buffer, value) for buffer, value in zip(results, outputs, strict=True)]


def check_fused(function, *arrays, dtype=FLOAT32):
    found = run_fused(function, *arrays, dtype=dtype)
    for actual, expected in zip(found, reference(function, *arrays), strict=True):
        assert_close(actual, expected)


def sums(formula, *inputs, axes=PIXELS):
    if inputs[0].dtype == FLOAT32:
        return build.elementwise_multi(formula, *inputs, sum_axes=axes)
    # The float64 reference is not fused, and so takes its sums apart.
    return [build.reduce("sum", term, axes) for term in build.elementwise_multi(formula, *inputs)]


def launched(recorder, text):
    return any(text in "".join([kernel.preamble, kernel.body, *kernel.parts]) for kernel in recorder.kernels)


@every_dtype
@pytest.mark.parametrize(
    "shape", [(4, 24, 5, 7), (2, 80, 3, 3), (3, 8, 3, 3), (2, 12, 4, 4), (3, 5, 6, 4)], ids=str
)
def test_formulas_and_sums_by_channel(recorder, shape, dtype):
    def function(x, g, mean, by_sample):
        return [
            build.elementwise(lambda x, g, mean, s: (x - mean) * s + g, x, g, mean, by_sample),
            *sums(lambda x, g, mean: (g, g * (x - mean)), x, g, mean),
            *build.elementwise_multi(lambda x, g: (x + g, x < g), x, g),
        ]

    by_row = sample((1, 1, shape[2], 1))
    check_fused(function, images(shape), images(shape, 1), per_channel(shape), by_row, dtype=dtype)
    assert launched(recorder, "element_of")


@pytest.mark.parametrize("shape", [(40, 16, 14, 14), (3, 72, 5, 5)], ids=str)
@pytest.mark.parametrize("mean", [0, 100])
def test_moments_of_bfloat16(recorder, shape, mean):
    check_fused(lambda x: Op(Moments(), [x]).outputs, as_bfloat16(sample(shape) + mean), dtype=BFLOAT16)
    assert launched(recorder, "LANES = 8;\nconstexpr int GROUP =")


@every_dtype
@pytest.mark.parametrize("axes", [PIXELS, (2, 3)], ids=str)
def test_a_sum_stores_its_operand_for_later_readers(recorder, axes, dtype):
    def function(a, b, y, x):
        g = build.elementwise(lambda a, b, y: where(y <= 0, 0.0, a + b), a, b, y)
        (total,) = sums(lambda g, x: g * x, g, x, axes=axes)
        maxima, _ = Op(MaxPool(*[fixed(12, 2, 2)] * 2), [g]).outputs
        return total, maxima

    # Whole numbers, so that bfloat16 holds their sums.
    check_fused(function, *(np.round(4 * sample((9, 16, 12, 12), seed=k)) for k in range(4)), dtype=dtype)
    assert launched(recorder, "store(&out1[0]")


POOLS = {
    "2x2": (fixed(6, 2, 2), fixed(8, 2, 2)),
    "3x3": (fixed(8, 3, 2, 1), fixed(20, 3, 2, 1)),
    "unlike axes": (fixed(6, 3, 2), fixed(4, 2, 2, 1)),
    "odd": (fixed(7, 3, 2, 1), fixed(6, 2, 2)),
    "dilated": (fixed(9, 2, 2, 1, step=3), adaptive(11, 2)),
}


@every_dtype
@pytest.mark.parametrize("name", POOLS)
def test_max_pooling_with_a_formula_on_its_wide_side(recorder, name, dtype):
    rows, columns = POOLS[name]

    def function(x, grad, mean):
        y = build.elementwise(lambda x: at_least(x, 0), x)
        maxima, indices = Op(MaxPool(rows, columns), [y]).outputs
        g = build.elementwise(
            lambda g, y: where(y <= 0, 0.0, g), MaxPoolGrad(rows, columns)(grad, indices), y
        )
        (total,) = sums(lambda g, x, mean: g * (x - mean), g, x, mean)
        return maxima, total, build.elementwise(lambda g, x, mean: g - x * mean, g, x, mean)

    shape, grad = (3, 16, rows.size, columns.size), np.round(4 * sample((3, 16, rows.out, columns.out)))
    check_fused(function, images(shape), grad, per_channel(shape), dtype=dtype)
    assert launched(recorder, "return halving_max_pool_grad") == (name not in ("odd", "dilated"))


@every_dtype
def test_ties_nans_and_infinities_find_their_winners(dtype):
    rows, columns = POOLS["3x3"]

    def function(x, grad):
        maxima, indices = Op(MaxPool(rows, columns), [x]).outputs
        return maxima, MaxPoolGrad(rows, columns)(grad, indices)

    choices = floats([-np.inf, -np.inf, -np.inf, -2, -1, -1, -0.0, 0, 1, np.inf, np.nan])
    x = np.random.default_rng(0).choice(choices, (2, 8, rows.size, columns.size))
    x[0, 0] = -np.inf
    check_fused(function, x, images((2, 8, rows.out, columns.out)), dtype=dtype)


@every_dtype
def test_the_gradient_of_an_average_is_inlined(dtype):
    def function(x, grad):
        return [build.elementwise(lambda g, x: g * x, AvgPoolGrad(*POOLS["3x3"])(grad), x)]

    check_fused(function, images((2, 8, 8, 20)), images((2, 8, 4, 10)), dtype=dtype)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("shape", [(3, 3, 6, 8), (5, 2, 4, 6), (2, 4, 5, 8)], ids=str)
def test_planes_become_channels_last_as_a_formula_reads_them(recorder, shape, dtype):
    def function(flat, again, mean):
        centred = build.elementwise(lambda x, mean: x - mean, Reshape(shape)(flat), mean)
        return centred, Reshape(shape)(again)

    flat = sample((int(np.prod(shape)),), dtype)
    check_fused(function, flat, flat, per_channel(shape))
    assert [kernel.name for kernel in recorder.kernels] == ["dlcore_interleave"] * 2


@pytest.mark.parametrize("channels", [1, 3])
def test_a_batch_is_pooled_as_soon_as_it_is_scaled(channels):
    shape, axis = (6, channels, 4, 10), (fixed(4, 2, 2), fixed(10, 2, 2))

    def function(flat, grad, by_column):
        scaled = build.elementwise(lambda x: x * 2, build.reshape(flat, shape))
        maxima, indices = Op(MaxPool(*axis), [scaled]).outputs
        return maxima, build.elementwise(lambda g, k: g * k, MaxPoolGrad(*axis)(grad, indices), by_column)

    check_fused(function, sample((int(np.prod(shape)),)), sample((6, channels, 2, 5)), sample((1, 1, 1, 10)))


COPIES = {
    "flatten": lambda x: Reshape((3, 480))(x),
    "permute": lambda x: Permute((2, 0, 3, 1))(x),
    "concatenate": lambda x: Concat(1)(x, x),
    "crop": lambda x: Slice((0, 2, 1, 0), (1, 1, 1, 1), (3, 12, 4, 5))(x),
    "flip": lambda x: Slice((0, 0, 0, 4), (1, 1, 1, -1), x.shape)(x),
}


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("name", COPIES)
def test_copies(recorder, name, dtype):
    check_exact("cuda", COPIES[name], sample((3, 16, 6, 5), dtype))
    assert {kernel.name for kernel in recorder.kernels} == {"dlcore_sized_copy"}


@pytest.mark.parametrize("batch", [40, 300])
def test_the_splits_of_a_weight_gradient_are_added_up(batch):
    conv = ConvShape(batch, 24, 24, 1, *[ConvDim(4, 4, 3, 1, 1, 1)] * 2)
    arrays = images(conv.input), images(conv.output, 1)
    (found,) = run("cuda", ConvWeightGrad(conv), *arrays, precision="bfloat16")
    assert_close(found, *reference(ConvWeightGrad(conv), *arrays))


def residual_network(nn):
    def block():
        return residual(nn, conv_norm_relu(nn, 16, 16) + conv_norm_relu(nn, 16, 16)[:2])

    return nn.Sequential(
        *(*conv_norm_relu(nn, 3, 16), nn.MaxPool2d(3, 2, 1), block(), nn.ReLU(), block(), nn.ReLU()),
        *(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)),
    )


def test_bfloat16_gradients_are_as_accurate_as_those_of_autocast():
    x, labels = sample((16, 3, 12, 12)), np.arange(16) % 4
    dl.manual_seed(0)
    model = residual_network(dl.nn)
    before = {name: np.array(value) for name, value in model.state_dict().items()}
    optimizer = dl.optim.SGD(model.parameters(), 1.0)
    dl.Trainer(model, dl.nn.CrossEntropyLoss(), optimizer, precision="bfloat16", device="cuda").step(
        x, labels
    )

    def by_pytorch(dtype):
        twin = residual_network(torch.nn).to(dtype)
        twin.load_state_dict({name: torch.from_numpy(value) for name, value in before.items()})
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
            loss = torch.nn.functional.cross_entropy(
                twin(torch.from_numpy(x).to(dtype)), torch.from_numpy(labels)
            )
        loss.backward()
        return {name: parameter.grad.numpy() for name, parameter in twin.named_parameters()}

    exact, after = by_pytorch(torch.float64), model.state_dict()

    def error(gradients):
        return np.linalg.norm(np.concatenate([(gradients[name] - exact[name]).ravel() for name in exact]))

    own = {name: before[name] - after[name] for name in exact}
    assert error(own) <= 1.25 * error(by_pytorch(torch.float32))


def test_a_float32_step_gives_the_same_bits_large_or_not(recorder, monkeypatch):
    def outcome():
        recorder.requests.clear()
        trainer, losses = train(2)
        return trainer.model.state_dict() | {"losses": losses}, launched(recorder, "element_of")

    large, has_sweeps = outcome()
    monkeypatch.setattr(sweeps, "LARGE_ELEMENTS", 2**31)
    small, still_has = outcome()
    assert_identical(large, small)
    assert has_sweeps and not still_has
