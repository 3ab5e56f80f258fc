"""A convolution's input gradient gives the same with a formula as its epilogue as with that formula apart."""

import numpy as np
import pytest
import torch

import dlcore as dl
from dlcore import backends
from dlcore.backends.cuda import kernel
from dlcore.backends.cuda.lowering import epilogues, rewrites
from dlcore.backends.cuda.lowering.algorithms import algorithm_for
from dlcore.backends.cuda.lowering.epilogues import InputGradWithEpilogue, fuse_epilogues
from dlcore.backends.cuda.runtime.first_use import Verdicts, trial_of
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.formula import Formula, where
from dlcore.ir.graph import Op, Program, Spec, Value
from dlcore.ir.windows import ConvDim, ConvShape
from tests.cuda.test_first_use import VETTED

pytestmark = pytest.mark.cuda

# The channels, the filters and the stride. The first two leave part of a tile empty, and the last has two.
LAYERS = [(24, 8, 1), (8, 16, 2), (64, 8, 1), (136, 8, 2)]


@pytest.fixture
def backend(_cuda_for_marked_tests):
    backend = backends.get_backend("cuda")
    if BFLOAT16 not in backend.precisions:
        pytest.skip("this GPU has no bfloat16 tensor cores")
    return backend


def residual_backward(rng, channels, filters, stride):
    """Returns the backward pass of a residual block's ReLU and batch-norm sums, at a random size."""
    sizes = rng.integers(7, 14, 2).tolist()
    axes = [ConvDim(size, (size - 1) // stride + 1, 3, stride, 1, 1) for size in sizes]
    conv = ConvShape(int(rng.integers(3, 6)), channels, filters, 1, *axes)
    shapes = conv.output, conv.weight, conv.input, conv.input, (1, channels, 1, 1)
    inputs = [Value(Spec(shape, FLOAT32)) for shape in shapes]
    grad, weights, skipped, y = (build.cast(x, BFLOAT16) for x in inputs[:4])
    x_grad = algorithm_for(p.ConvInputGrad(conv), "bfloat16").applied(grad, weights)

    def masked(a, b, y):
        return where(y.to(FLOAT32) <= 0, 0, a.to(FLOAT32) + b.to(FLOAT32)).to(BFLOAT16)

    def terms(total, y, mean):
        return total.to(FLOAT32), total.to(FLOAT32) * (y.to(FLOAT32) - mean)

    total = p.Elementwise(Formula.trace(masked, [BFLOAT16] * 3), conv.input)(x_grad, skipped, y)
    summing = p.Elementwise(Formula.trace(terms, [BFLOAT16, BFLOAT16, FLOAT32]), conv.input, (0, 2, 3))
    sums = Op(summing, [total, y, inputs[4]]).outputs
    return Program(inputs, [], [*sums, build.cast(total, FLOAT32)])


def fused_in(program):
    ops = fuse_epilogues(program, lambda how: how).ops
    return [op.primitive for op in ops if isinstance(op.primitive, InputGradWithEpilogue)]


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(12)]
)
def test_random_layers(backend, seed):
    """Small integers make every rounding exact, so float64 must give the very same."""
    rng, layer = np.random.default_rng(seed), LAYERS[seed % len(LAYERS)]
    program = residual_backward(rng, *layer)
    assert [fused.sums for fused in fused_in(program)] == [2]
    arrays = [torch.from_numpy(rng.integers(-2, 3, x.shape)).double() for x in program.inputs]
    buffers = [backend.upload(x.permute(0, 2, 3, 1).float().flatten().numpy()) for x in arrays]
    results = backend.bind(program)(buffers, [])

    grad, weights, skipped, y, mean = arrays
    total = (torch.nn.grad.conv2d_input(y.shape, weights, grad, layer[2], 1) + skipped) * (y > 0)
    expected = [*(terms.sum((0, 2, 3)) for terms in (total, total * (y - mean))), total.permute(0, 2, 3, 1)]
    for result, value, wanted in zip(results, program.outputs, expected, strict=True):
        np.testing.assert_array_equal(backend.download(result, value.spec), wanted.flatten())


def test_the_first_use_check_catches_a_wrong_kernel(backend, monkeypatch):
    (fused,) = fused_in(residual_backward(np.random.default_rng(0), *LAYERS[0]))
    assert trial_of(fused).passes(backend)

    def planted(name):
        return kernel.expanded(name).replace("total += partial[row * TILE_N", "total -= partial[row * TILE_N")

    monkeypatch.setattr(
        epilogues, "expanded", lambda name: (planted if "epi" in name else kernel.expanded)(name)
    )
    assert not trial_of(fused).passes(backend)


def test_a_chain_that_fails_its_check_stays_apart():
    program = residual_backward(np.random.default_rng(0), *LAYERS[0])
    assert len(fuse_epilogues(program, lambda how: None).ops) == len(program.ops)


@pytest.mark.slow
def test_a_step_trains_alike_with_and_without_epilogues(recorder, monkeypatch, tmp_path):
    monkeypatch.setenv("DLCORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Verdicts, "vetted", VETTED)

    def gradients():
        dl.manual_seed(0)
        nn, rng = dl.nn, np.random.default_rng(0)
        first = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        layers = first, nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 10)
        model, before = nn.Sequential(*layers), first.weight.detach().numpy().copy()
        optimizer = dl.optim.SGD(model.parameters(), 1.0)
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, precision="bfloat16")
        trainer.step(rng.standard_normal((6, 8, 6, 6), np.float32), np.arange(6))
        return before - first.weight.detach().numpy()

    fused = gradients()
    assert "dlcore_conv_input_grad_with_epilogue" in {kernel.name for kernel in recorder.kernels}
    monkeypatch.setattr(rewrites, "fuse_epilogues", lambda program, vetted: program)
    np.testing.assert_allclose(fused, gradients(), atol=1e-3 * np.abs(fused).max())
