"""tf32 and bfloat16. The oracle rounds as PyTorch does, and then computes in float64."""

import numpy as np
import pytest
import torch

import dlcore as dl
from bench.paper import step_program
from bench.workloads import STANDARD
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.backends.cuda.lowering.planner import plan_program
from dlcore.compiler.passes.autocast import autocast
from dlcore.ir import build
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.formula import at_least, exp
from dlcore.ir.graph import Op, Program, Spec, Value
from dlcore.ir.primitives import (
    AvgPool,
    AvgPoolGrad,
    Conv,
    ConvInputGrad,
    ConvWeightGrad,
    Elementwise,
    MatMul,
    MaxPool,
    MaxPoolGrad,
    Moments,
)
from dlcore.ir.windows import ConvDim, ConvShape
from tests.backends.oracle import assert_close, floats, reference, run, sample
from tests.backends.test_convolution import CASES
from tests.backends.test_pooling import fixed
from tests.cuda.test_training import stripes

pytestmark = pytest.mark.cuda

# The largest relative error of one rounding.
ROUNDING = {"tf32": 2.0**-10, "bfloat16": 2.0**-8}


def as_bfloat16(array):
    return torch.tensor(array).bfloat16().float().numpy()


def test_conversion_rounds_as_pytorch_does():
    ties = np.array([0x3F808000, 0x3F818000, 0x3F807FFF, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF], np.uint32)
    x = np.concatenate([sample((200,)), ties.view(np.float32), floats([0, np.inf, -np.inf])])
    (y,) = run("cuda", lambda x: build.cast(build.cast(x, BFLOAT16), FLOAT32), x)
    np.testing.assert_array_equal(y, as_bfloat16(x))


def test_a_product_rounds_its_factors_and_sums_in_float32():
    a, b = sample((3, 9, 40)), sample((3, 7, 40))
    (product,) = run("cuda", MatMul(False, True), a, b, precision="bfloat16")
    assert_close(product, *reference(MatMul(False, True), as_bfloat16(a), as_bfloat16(b)))


@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("name", ["first layer", "3x3", "1x1", "grouped", "depthwise, one filter each"])
def test_convolution_is_within_its_roundings(name, precision):
    conv = CASES[name]
    x, weight, grad = sample(conv.input), sample(conv.weight, seed=1), sample(conv.output, seed=2)
    for kind, a, b in [(Conv, x, weight), (ConvInputGrad, grad, weight), (ConvWeightGrad, x, grad)]:
        (found,), (exact,) = run("cuda", kind(conv), a, b, precision=precision), reference(kind(conv), a, b)
        error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        assert error < 2 * ROUNDING[precision]
        if precision == "bfloat16":
            assert error > ROUNDING[precision] / 8
            if kind is ConvWeightGrad:
                assert_close(found, *reference(kind(conv), as_bfloat16(a), as_bfloat16(b)))


def test_statistics_of_a_bfloat16_result_are_float32():
    conv = CASES["first layer"]

    def statistics(x, weight):
        y = Conv(conv)(x, weight)
        return [y, *Op(Moments(), [y]).outputs]

    y, mean, variance = run("cuda", statistics, sample(conv.input), sample(conv.weight), precision="bfloat16")
    assert_close(mean, y.mean((0, 2, 3), np.float64, keepdims=True), scale=1)
    assert_close(variance, y.var((0, 2, 3), np.float64, keepdims=True))


def trained(precision, device="cuda"):
    dl.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)),
    )
    optimizer = dl.optim.AdamW(model.parameters(), lr=0.01)
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, precision=precision, device=device)
    trainer.fit(stripes(160), epochs=3, batch_size=16)
    return trainer


@pytest.mark.parametrize("precision", ROUNDING)
def test_training_learns_as_in_float32_and_keeps_float32_weights(recorder, precision):
    exact = trained("float32")
    recorder.requests.clear()
    trainer = trained(precision)
    in_cublas = {r.arguments[0].precision for r in recorder.requests if r.method == "gemm"}
    has_small_gemm = any("small_gemm" in kernel.preamble for kernel in recorder.kernels)
    assert (in_cublas, has_small_gemm) == (({precision}, False) if precision == "tf32" else (set(), True))
    assert recorder.count("replay") > 20
    assert trainer.history[0]["loss"] == pytest.approx(exact.history[0]["loss"], rel=0.02)
    assert trainer.evaluate(stripes(100))["accuracy"] >= 0.95
    weight = trainer.model.state_dict()["4.weight"]
    assert weight.dtype == np.float32 and (weight != as_bfloat16(weight)).mean() > 0.9


def test_a_cpu_trains_in_float32_and_says_so_once(capsys):
    assert trained("bfloat16", "cpu").history[-1]["loss"] == trained("float32", "cpu").history[-1]["loss"]
    assert capsys.readouterr().err.count("has no bfloat16, so it trains in float32") == 1


def stored_types(build_outputs, *shapes):
    """The type in which each formula of the lowered program leaves its result, but for plain conversions."""
    inputs = [Value(Spec(shape, FLOAT32)) for shape in shapes]
    program = Program(inputs, [], list(build_outputs(*inputs)), precision="bfloat16")
    program = get_backend("cuda").lower(autocast(program), inference=False)
    formulas = (op.primitive.formula for op in program.ops if isinstance(op.primitive, Elementwise))
    return [f.result_dtypes[0] for f in formulas if any(step.args and step.op != "cast" for step in f.steps)]


SAME = ConvShape(2, 8, 8, 1, *[ConvDim(6, 6, 3, 1, 1, 1)] * 2)
# From a convolution's result, a float32 image and a value for each channel.
FORMULAS = {
    "relu": (BFLOAT16, lambda y, image, channel: at_least(y, 0)),
    "bias": (FLOAT32, lambda y, image, channel: y + channel),
    "offset": (FLOAT32, lambda y, image, channel: y * 0.5 + 288),
    "scalar": (BFLOAT16, lambda y, image, channel: y * 0.1),
    "layer scale": (FLOAT32, lambda y, image, channel: y * channel),
    "float32 residual": (FLOAT32, lambda y, image, channel: y + image),
    "no convolution": (FLOAT32, lambda y, image, channel: image * 0.1),
    "exp": (FLOAT32, lambda y, image, channel: exp(y)),
    "square": (FLOAT32, lambda y, image, channel: y * y),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_only_what_autocast_holds_as_bfloat16_is_rounded(name):
    dtype, formula = FORMULAS[name]

    def read_twice(image, weight, channel):
        value = build.elementwise(formula, Conv(SAME)(image, weight), image, channel)
        return build.elementwise(lambda x: -x, value), build.elementwise(abs, value)

    assert stored_types(read_twice, SAME.input, SAME.weight, (1, 8, 1, 1)) == [dtype, FLOAT32, FLOAT32]


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
def test_a_gradient_is_rounded_only_if_its_value_is(dtype):
    def gradient(image, first, second):
        x = Conv(SAME)(image, first) if dtype == BFLOAT16 else image
        grad = build.elementwise(lambda g: g * 0.1, ConvInputGrad(SAME)(Conv(SAME)(x, second), second))
        return build.elementwise(lambda x: -x, grad), build.elementwise(abs, grad)

    assert stored_types(gradient, SAME.input, SAME.weight, SAME.weight)[0] == dtype


def test_a_residual_network_stores_its_large_images_in_few_bytes():
    program = step_program(STANDARD["resnet18"], "bfloat16")
    inlined = plan_program(program).inlined
    images = [y for op in program.ops for y in op.outputs if y.size > 2**23 and y.shape[1] > 4]
    assert {y.dtype for y in images if y not in inlined} == {BFLOAT16, "uint8"}
    assert BFLOAT16 not in {value.dtype for value in program.results}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (16, 3, 0), (17, 3, 0), (3, 1, 1, 7)])
def test_pooling_a_convolution_loses_nothing(window, precision):
    conv, axis = ConvShape(2, 3, 8, 1, *[ConvDim(36, 36, 3, 1, 1, 1)] * 2), fixed(36, *window)

    def pooled(y):
        maxima, indices = Op(MaxPool(axis, axis), [y]).outputs
        averages = [AvgPool(axis, axis)(y), AvgPoolGrad(axis, axis)(maxima)] if axis.step == 1 else []
        return [maxima, MaxPoolGrad(axis, axis)(maxima, indices), *averages]

    def convolved(x, weight):
        return [y := Conv(conv)(x, weight), *pooled(y)]

    y, *found = run("cuda", convolved, sample(conv.input), sample(conv.weight), precision=precision)
    for actual, expected in zip(found, reference(pooled, y), strict=True):
        assert_close(actual, expected)
