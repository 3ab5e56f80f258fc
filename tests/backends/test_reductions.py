"""Sums, maxima and each channel's moments."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from dlcore.ir.graph import Op
from dlcore.ir.primitives import Moments, Reduce
from tests.backends.oracle import assert_close, check, check_exact, check_sums, floats, reference, run, sample

LINES = [
    ((1,), 0),
    ((100_003,), 0),
    ((300, 10), 1),
    ((3, 1001), 1),
    ((3, 20_001), 1),
    ((1001, 3), 0),
    ((700, 67), 0),
    ((2, 601), 0),
    ((3, 600, 35), 1),
    ((2, 5, 3, 4), 1),
    ((2, 5, 3, 4), 2),
    ((0, 4), 1),
]


def check_every_kind(device, x, axis):
    check_sums(device, Reduce("sum", (axis,)), x)
    check_exact(device, Reduce("max", (axis,)), x)
    check_exact(device, Reduce("argmax", (axis,)), x)


@pytest.mark.parametrize(("shape", "axis"), LINES, ids=str)
def test_floats(device, shape, axis):
    check_every_kind(device, sample(shape), axis)


@pytest.mark.parametrize(("shape", "axis"), LINES, ids=str)
@pytest.mark.parametrize("kind", ["sum", "max", "argmax"])
def test_integers(device, kind, shape, axis):
    check_exact(device, Reduce(kind, (axis,)), sample(shape, "int64") >> 18)


@given(array_shapes(max_dims=5, max_side=9), st.data())
def test_any_axis(device, shape, data):
    check_every_kind(device, sample(shape), data.draw(st.integers(0, len(shape) - 1)))


@pytest.mark.parametrize("axes", [(0, 2, 3), (2, 3), (1, 2, 3), (0, 1, 2, 3)], ids=str)
def test_neighbouring_axes(device, axes):
    check_sums(device, Reduce("sum", axes), sample((3, 5, 6, 7)))
    check_exact(device, Reduce("max", axes), sample((3, 5, 6, 7)))


def test_the_sum_of_nothing_is_zero(device):
    (total,) = run(device, Reduce("sum", (0,)), sample((0, 3)))
    assert total.tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("shape", [(2_000_000,), (200_000, 3)], ids=str)
def test_a_long_sum_does_not_drift(device, shape):
    check(device, Reduce("sum", (0,)), np.full(shape, 0.1, np.float32))


@pytest.mark.parametrize("length", [5, 700, 20_000])
@pytest.mark.parametrize("axis", [0, 1])
def test_ties_nans_and_infinities(device, length, axis):
    x = -np.abs(sample((7, length))) - 1
    x[0] = -3
    x[1, [2, 3, -1]] = -0.5
    x[2, [1, -1]], x[2, 0] = np.nan, 9
    x[3, -1] = np.nan
    x[4] = -np.inf
    x[5, [1, 3]] = np.inf
    x[6, 0], x[6, -1] = np.nan, np.inf
    check_every_kind(device, x if axis else x.T, axis)


def moments(x):
    return Op(Moments(), [x]).outputs


def check_moments(device, x):
    (mean, variance), (true_mean, true_variance) = run(device, moments, x), reference(moments, x)
    assert_close(mean, true_mean, np.abs(true_mean) + np.sqrt(np.nan_to_num(true_variance)))
    assert_close(variance, true_variance, true_variance)


@pytest.mark.parametrize("shape", [(1, 3), (2, 1), (128, 70), (5, 19, 6, 7), (40, 33, 14, 14)], ids=str)
@pytest.mark.parametrize("mean", [0, 10_000])
def test_moments(device, shape, mean):
    check_moments(device, sample(shape) + np.float32(mean))


@given(st.sampled_from([2, 4]).flatmap(lambda rank: array_shapes(min_dims=rank, max_dims=rank, max_side=12)))
def test_moments_of_any_shape(device, shape):
    check_moments(device, sample(shape))


def test_moments_of_large_neighbours(device):
    mean, variance = run(device, moments, floats([[10000], [10001], [10002]]))
    assert_close(mean, np.array([[10001.0]]))
    assert_close(variance, np.array([[2 / 3]]))


def test_a_constant_channel_has_no_variance(device):
    mean, variance = run(device, moments, np.full((999, 2), 0.1, np.float32))
    assert (mean == np.float32(0.1)).all() and (variance == 0).all()


def test_moments_when_the_first_sample_is_an_outlier(device):
    x = sample((20_000, 2))
    x[0] = 3000
    check_moments(device, x)


def test_a_bad_value_spoils_only_its_own_channel(device):
    x = sample((50, 4))
    x[0, 0], x[49, 1], x[7, 2] = np.nan, np.nan, np.inf
    for actual, expected in zip(run(device, moments, x), reference(moments, x), strict=True):
        assert not np.isfinite(actual[:, :3]).any()
        assert_close(actual[:, 3], expected[:, 3])
