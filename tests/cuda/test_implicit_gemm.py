"""Convolution on tensor cores. The oracle computes in float64, from operands that need no rounding."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.paper import step_program
from bench.workloads import STANDARD
from dlcore.backends import get_backend
from dlcore.backends.cuda.lowering import algorithms, implicit_gemm
from dlcore.backends.cuda.lowering.lines import LANES
from dlcore.backends.cuda.lowering.plan import Launch
from dlcore.backends.cuda.lowering.planner import plan_program
from dlcore.backends.cuda.lowering.tiles import Tile
from dlcore.ir.graph import Op
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad, Moments
from dlcore.ir.windows import ConvShape
from tests.backends.oracle import assert_close, reference, run, sample
from tests.backends.test_convolution import CASES, slide, slides
from tests.cuda.test_precision import as_bfloat16

pytestmark = pytest.mark.cuda

# Each has several ragged tiles along M and N in some pass, and more steps along K than there are stages.
# The first and the last split their weights' gradient.
SHAPES = {
    "strided": ConvShape(6, 40, 72, 1, slide(15, 5, 2, 1), slide(13, 3, 2, 2)),
    "wide": ConvShape(2, 136, 136, 1, slide(11, 2, pad=1), slide(7, 1)),
    "odd channels": ConvShape(13, 5, 19, 1, slide(13, 5, 1, 2, 2), slide(9, 4, 1, 1, 2)),
}
TILES = {
    "mma, narrow": Tile(128, 32, 4, 1, 3),
    "mma, wide": Tile(128, 128, 2, 2, 3),
    "wgmma, narrow": Tile(64, 16, 4, 1, 2, wgmma=True),
    "wgmma, wide": Tile(256, 128, 8, 1, 4, wgmma=True, in_flight=1),
}


def check_passes(conv, precision="bfloat16"):
    """Sums of small integers are exact in any order, so each result must be the true one, rounded once."""
    rng = np.random.default_rng(0)
    x, weight, grad = (
        rng.integers(-4, 5, s).astype(np.float32) for s in (conv.input, conv.weight, conv.output)
    )

    def with_moments(x, weight):
        y = Conv(conv)(x, weight)
        return [y, *Op(Moments(), [y]).outputs]

    y, mean, variance = run("cuda", with_moments, x, weight, precision=precision)
    assert_close(mean, y.mean((0, 2, 3), np.float64, keepdims=True), scale=1)
    assert_close(variance, y.var((0, 2, 3), np.float64, keepdims=True))
    for kind, a, b in [(Conv, x, weight), (ConvInputGrad, grad, weight), (ConvWeightGrad, x, grad)]:
        if implicit_gemm.ImplicitGemmConv.suits(kind(conv), precision):
            (found,), (exact,) = (
                run("cuda", kind(conv), a, b, precision=precision),
                reference(kind(conv), a, b),
            )
            is_float32 = kind is ConvWeightGrad or precision == "tf32"
            expected = exact if is_float32 else as_bfloat16(exact.astype(np.float32))
            np.testing.assert_array_equal(found, expected, err_msg=kind.__name__)


@pytest.mark.parametrize(
    ("tile", "name", "precision"),
    [
        ("mma, narrow", "strided", "bfloat16"),
        ("mma, narrow", "strided", "tf32"),
        ("wgmma, wide", "wide", "bfloat16"),
        ("mma, wide", "wide", "bfloat16"),
        ("mma, narrow", "odd channels", "bfloat16"),
        ("wgmma, narrow", "strided", "bfloat16"),
        ("mma, wide", "wide", "tf32"),
        ("mma, narrow", "odd channels", "tf32"),
    ],
)
def test_each_tile(monkeypatch, tile, name, precision):
    tile = TILES[tile]
    if tile.wgmma and get_backend("cuda").capability != (9, 0):
        pytest.skip("only Hopper has wgmma")
    monkeypatch.setattr(algorithms, "tile_for", lambda problem, capability: tile)
    check_passes(SHAPES[name], precision)


@pytest.mark.parametrize(
    "name", ["first layer", "1x1 strided", "7x7 strided", "padding wider than the filter"]
)
def test_known_shapes(name):
    check_passes(CASES[name])


def test_moments_stay_accurate_when_the_mean_dwarfs_the_spread(monkeypatch):
    monkeypatch.setattr(implicit_gemm, "_MOST_TILES_FOR_ONE_BLOCK", 2)
    conv = ConvShape(9, 8, 12, 1, slide(12, 2), slide(12, 2))
    x, weight = np.full(conv.input, 251, np.float32), np.zeros(conv.weight, np.float32)
    x[0, 0, 0, 0], weight[:, 0, 0, 0], weight[::2, 0, 0, 0], weight[::2, 1, 0, 0] = 252, 1, 0, 1
    _, variance = run(
        "cuda", lambda x, w: Op(Moments(), [Conv(conv)(x, w)]).outputs, x, weight, precision="bfloat16"
    )
    np.testing.assert_allclose(variance.ravel(), [0, x[:, 0, :11, :11].var(dtype=np.float64)] * 6, rtol=1e-6)


@settings(max_examples=6)
@given(st.integers(1, 9), *[st.sampled_from([1, 3, 8, 19, 24, 72])] * 2, slides(), slides())
def test_any_shape(batch, inputs, outputs, rows, columns):
    check_passes(ConvShape(batch, inputs, outputs, 1, rows, columns))


@settings(max_examples=4)
@given(st.integers(1, 9), *[st.sampled_from([12, 3, 4, 19, 72])] * 2, slides(), slides())
def test_any_shape_in_tf32(batch, inputs, outputs, rows, columns):
    check_passes(ConvShape(batch, inputs, outputs, 1, rows, columns), "tf32")


def test_tf32_rounds_each_factor_to_the_nearest():
    """Float16 has tf32's ten bits of fraction. Truncation would be off by about 7e-4."""
    conv = CASES["3x3"]
    x, weight, grad = sample(conv.input), sample(conv.weight, seed=1), sample(conv.output, seed=2)
    for kind, *factors in [(Conv, x, weight), (ConvInputGrad, grad, weight), (ConvWeightGrad, x, grad)]:
        (found,) = run("cuda", kind(conv), *factors, precision="tf32")
        (exact,) = reference(kind(conv), *(a.astype(np.float16).astype(np.float32) for a in factors))
        assert np.linalg.norm(found - exact) < 5e-5 * np.linalg.norm(exact)


@pytest.mark.parametrize("kind", [Conv, ConvInputGrad, ConvWeightGrad])
def test_changing_lengths_share_their_kernels(kind):
    layers = (ConvShape(32, 16, 64, 1, slide(1, 1), slide(length, 5, 2, 2)) for length in range(50, 3000, 7))
    kernels = {implicit_gemm.kernel_of(algorithms.algorithm_for(kind(conv), "bfloat16")) for conv in layers}
    assert len(kernels) <= 2


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_the_multiplier_divides_exactly(positions, dividend):
    axis = implicit_gemm._ConvExtent.of(Conv, slide(positions, 1))
    multiplier = int(np.int32(axis.multiplier).view(np.uint32))
    for n in (dividend, 2**31 - 1, max(dividend // positions * positions - 1, 0)):
        assert n * multiplier >> axis.shift == n // positions


def test_the_sums_of_very_many_tiles_have_room_for_every_split():
    """Only a layer too large for the harness has so many, so this reads its plan."""
    steps = plan_program(step_program(STANDARD["resnet18"], "bfloat16")).steps
    launches = [part for step in steps if isinstance(step, Launch) for part in step.parts or [step]]
    named = [dict(zip((p.name for p in x.kernel.parameters), x.arguments, strict=False)) for x in launches]
    of_doubles = [args for args in named if "out0" in args and args["out0"].dtype == "float64"]
    assert any(args["lines_splits"] > 1 for args in of_doubles)
    for args in of_doubles:
        assert args["out0"].size == args["lines_splits"] * args["lines_inner"] * LANES
