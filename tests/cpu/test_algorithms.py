"""Each convolution algorithm and each way of dividing work, at sizes large enough to be chosen."""

from unittest import mock

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.backends.cpu.lowering import direct, recurrent, rewrites, space_to_depth, widening, winograd
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.windows import ConvDim, ConvShape
from tests.backends.oracle import bind, check, run, sample

PASSES = [p.Conv, p.ConvInputGrad, p.ConvWeightGrad]


def shape(batch, inputs, outputs, size, kernel_size, stride=1, groups=1, pad=None):
    pad = kernel_size // 2 if pad is None else pad
    rows, columns = (
        ConvDim(n, (n + 2 * pad - kernel_size) // stride + 1, kernel_size, stride, pad, 1) for n in size
    )
    return ConvShape(batch, inputs, outputs, groups, rows, columns)


def operands(kind, conv):
    """The first is never negative, as after a ReLU: that is the harder case for Winograd's transforms."""
    first = conv.output if kind is p.ConvInputGrad else conv.input
    second = conv.output if kind is p.ConvWeightGrad else conv.weight
    return abs(sample(first, seed=1)), sample(second, seed=2)


def kernels_of(kind, conv):
    inputs = [Value(Spec(array.shape, "float32")) for array in operands(kind, conv)]
    return [
        job for stage in bind("cpu", Program(inputs, [], [kind(conv)(*inputs)])).stages for job in stage.jobs
    ]


def force_side(monkeypatch, side):
    tilings = winograd.tilings
    monkeypatch.setattr(winograd, "tilings", lambda op: [t for t in tilings(op) if t.side == side])
    monkeypatch.setattr(direct, "algorithm", lambda op: winograd.tilings(op)[0])
    monkeypatch.setattr(widening, "widenings", lambda conv: [])


def tile(side, kernel_size):
    is_common = (side, kernel_size) in [(4, 3), (5, 3), (4, 5)]
    return pytest.param(side, kernel_size, marks=[] if is_common else [pytest.mark.slow])


ALL_TILES = [
    tile(tiling.side, kernel_size)
    for kernel_size in range(2, 8)
    for tiling in winograd.tilings(p.Conv(shape(1, 1, 1, (9, 9), kernel_size)))
]


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(("side", "kernel_size"), ALL_TILES)
def test_every_tile_size_is_accurate(monkeypatch, kind, side, kernel_size):
    force_side(monkeypatch, side)
    for conv in (
        shape(3, 5, 7, (9, 12), kernel_size, pad=0),
        shape(2, 130, 70, (7, 6), kernel_size, pad=kernel_size),
        shape(40, 38, 42, (17, 19), kernel_size, groups=2),
    ):
        check("cpu", kind(conv), *operands(kind, conv))


@pytest.mark.parametrize(
    ("conv", "shares", "transforms"),
    [
        (shape(24, 20, 33, (19, 16), 3), False, False),
        (shape(2, 100, 130, (12, 12), 3), True, False),
        (shape(9, 200, 190, (8, 8), 3), True, True),
        (shape(19, 350, 340, (16, 16), 3), False, True),
    ],
)
@pytest.mark.parametrize("kind", [p.Conv, p.ConvInputGrad])
def test_each_way_of_dividing_a_winograd_convolution(monkeypatch, kind, conv, shares, transforms):
    force_side(monkeypatch, 4)
    (job,) = (job for job in kernels_of(kind, conv) if job.name == "winograd.convolve")
    assert (job.arguments.shares_inputs, job.arguments.transforms_filters) == (shares, transforms)
    check("cpu", kind(conv), *operands(kind, conv))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    "conv",
    [shape(12, 30, 50, (31, 28), 5, stride=2), shape(6, 24, 66, (47, 50), 9, stride=3, groups=2, pad=1)],
)
def test_a_stride_folds_into_the_channels(monkeypatch, kind, conv):
    monkeypatch.setattr(rewrites, "_space_to_depth_cycles", lambda folded, tiling: 0)
    assert space_to_depth.SpaceToDepthConv(conv).conv.rows.kernel_size == 3
    assert "copies.move_runs" in [job.name for job in kernels_of(kind, conv)]
    check("cpu", kind(conv), *operands(kind, conv))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    "conv",
    [
        shape(33, 1, 6, (28, 28), 5),
        shape(9, 70, 150, (23, 21), 1, stride=2),
        shape(5, 210, 260, (14, 13), 3, stride=2),
        shape(17, 37, 37, (20, 19), 3, groups=37),
        shape(17, 12, 18, (20, 19), 3, stride=2, groups=3),
    ],
)
def test_direct_convolution_in_many_pieces(monkeypatch, kind, conv):
    monkeypatch.setattr(winograd, "tilings", lambda op: [])
    check("cpu", kind(conv), *operands(kind, conv))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_winograd_never_loses_a_value_that_is_not_finite(bad):
    conv = shape(8, 32, 32, (16, 16), 3)
    assert "winograd.convolve" in [job.name for job in kernels_of(p.Conv, conv)]
    x, weight = operands(p.Conv, conv)
    x[3, 5, 7, 8] = bad
    (y,) = run("cpu", p.Conv(conv), x, weight)
    assert not np.isfinite(y[3, :, 6:9, 7:10]).any()
    assert np.isfinite(np.delete(y, 3, axis=0)).all()


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 700, 300), (131, 3000, 70), (900, 150, 130), (300, 70, 900)]
)
@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_large_matrix_products(rows, depth, columns, transpose_a, transpose_b):
    a, b = sample((rows, depth)), sample((depth, columns))
    check("cpu", p.MatMul(transpose_a, transpose_b), a.T if transpose_a else a, b.T if transpose_b else b)


def test_what_only_a_chain_reads_takes_no_shared_memory():
    conv = shape(64, 3, 32, (28, 28), 3)
    arrays = operands(p.Conv, conv)

    def scaled_total(x, weight):
        return build.reduce("max", build.elementwise(lambda y: y * y, p.Conv(conv)(x, weight)), (1,))

    inputs = [Value(Spec(array.shape, "float32")) for array in arrays]
    executable = bind("cpu", Program(inputs, [], [scaled_total(*inputs)]))
    assert executable.arena_bytes + executable.scratch_bytes < Spec(conv.output, "float32").nbytes / 10
    check("cpu", scaled_total, *arrays)


@pytest.mark.parametrize("kind", ["sum", "max"])
@pytest.mark.parametrize("length", [64, 1000, 70_001])
def test_long_rows_reduce_in_vectors(kind, length):
    x = abs(sample((5, length)))
    x[1, -1], x[2, 17], x[3, -1], x[4] = np.nan, np.nan, 1e6, -x[4]
    check("cpu", lambda x: build.reduce(kind, x, (1,)), x[[0, 1, 2, 4]])
    check("cpu", lambda x: build.reduce(kind, x, (1,)), x[[3, 3]])


def test_an_lstm_is_not_unrolled():
    backend, ops = get_backend("cpu"), []
    bind = backend.bind
    with mock.patch.object(backend, "bind", lambda program: ops.extend(program.ops) or bind(program)):
        nn.LSTM(3, 4, device="cpu")(dl.zeros(13, 2, 3, device="cpu"))[0].sum().backward()
    assert sum(isinstance(op.primitive, recurrent.Prepared) for op in ops) == 2  # Forward and backward.
