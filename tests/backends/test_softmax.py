"""Softmax, its logarithm, and their gradients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from dlcore.ir.primitives import Softmax, SoftmaxGrad
from tests.backends.oracle import assert_close, check, floats, run, sample

both_forms = pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])


def check_both_passes(device, shape, axis, log):
    x = 3 * sample(shape)
    check(device, Softmax(axis, log), x, scale=1 if log else None)
    (y,) = run("numpy", Softmax(axis, log), x)
    check(device, SoftmaxGrad(axis, log), sample(shape, seed=1), y, scale=None if x.size > 50 else 1)


@both_forms
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1,), 0),
        ((131, 10), 1),
        ((5, 128), 1),
        ((5, 129), 1),
        ((2, 20_001), 1),
        ((300, 37), 0),
        ((3, 200, 5), 1),
        ((2, 5, 3, 4), 1),
        ((2, 5, 3, 4), 3),
        ((0, 4), 1),
        ((4, 0), 1),
    ],
    ids=str,
)
def test_softmax(device, shape, axis, log):
    check_both_passes(device, shape, axis, log)


@given(array_shapes(max_dims=5, max_side=7), st.booleans(), st.data())
def test_any_axis(device, shape, log, data):
    check_both_passes(device, shape, data.draw(st.integers(0, len(shape) - 1)), log)


@both_forms
@pytest.mark.parametrize("width", [3, 500])
def test_extreme_rows(device, width, log):
    x = sample((7, width))
    x[0, 1] = np.nan
    x[1, -1] = np.inf
    x[2, 0] = -np.inf
    x[3] = -np.inf
    x[4] -= 1000
    x[5] = 1e8
    x[6, -1] = 200
    check(device, Softmax(1, log), x)


def test_huge_logits_lose_no_precision(device):
    (result,) = run(device, Softmax(1, log=True), floats([[1e8, 1e8], [1000, 0]]))
    assert_close(result, np.array([[-np.log(2), -np.log(2)], [0, -1000]]), scale=1)


def test_an_impossible_class_has_no_gradient(device):
    half = np.log(0.5)
    (result,) = run(device, SoftmaxGrad(1, log=True), floats([[0, -1, 0]]), floats([[-np.inf, half, half]]))
    assert_close(result, np.array([[0, -0.5, 0.5]]))
