"""Max and average pooling, and their gradients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlcore.ir.graph import Op
from dlcore.ir.primitives import AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad
from dlcore.ir.windows import Windows
from tests.backends.oracle import check, check_exact, check_sums, floats, run, sample


def fixed(size, taps, stride, pad=0, step=1):
    """Padding counts towards an average. A window that is cut off stops where the image does."""
    firsts = range(-pad, size + pad - (taps - 1) * step, stride)
    starts = tuple(first if first >= 0 else first % step for first in firsts)
    stops = tuple(min(first + (taps - 1) * step + 1, size) for first in firsts)
    return Windows(size, starts, stops, step, (taps,) * len(starts))


def adaptive(size, out):
    starts = tuple(k * size // out for k in range(out))
    stops = tuple(-(-(k + 1) * size // out) for k in range(out))
    return Windows(size, starts, stops, 1, tuple(b - a for a, b in zip(starts, stops, strict=True)))


CASES = {
    "2x2": (3, 32, fixed(8, 2, 2), fixed(8, 2, 2)),
    "2x2 with a remainder": (2, 19, fixed(7, 2, 2), fixed(5, 2, 2)),
    "overlapping": (2, 5, fixed(9, 3, 2, 1), fixed(8, 3, 1, 1)),
    "with gaps": (2, 3, fixed(10, 2, 4), fixed(7, 1, 3)),
    "dilated": (2, 3, fixed(9, 3, 1, 1, step=2), fixed(11, 2, 2, step=3)),
    "adaptive": (2, 1, adaptive(7, 3), adaptive(3, 5)),
    "global": (2, 70, adaptive(20, 1), adaptive(17, 1)),
    "empty batch": (0, 3, fixed(4, 2, 2), fixed(4, 2, 2)),
}


def max_pool(rows, columns):
    return lambda x: Op(MaxPool(rows, columns), [x]).outputs


def check_max_pool(device, x, rows, columns):
    check_exact(device, max_pool(rows, columns), x)
    _, indices = run("numpy", max_pool(rows, columns), x)
    check_sums(device, MaxPoolGrad(rows, columns), sample(indices.shape, seed=1), indices)


def check_pooling(device, batch, channels, rows, columns):
    x = sample((batch, channels, rows.size, columns.size))
    check_max_pool(device, x, rows, columns)
    if rows.step == columns.step == 1:
        check(device, AvgPool(rows, columns), x + 3)
        check(device, AvgPoolGrad(rows, columns), sample((batch, channels, rows.out, columns.out)) + 3)


@pytest.mark.parametrize("name", CASES)
def test_pooling(device, name):
    check_pooling(device, *CASES[name])


@st.composite
def windows(draw):
    size = draw(st.integers(1, 12))
    if draw(st.booleans()):
        return adaptive(size, draw(st.integers(1, 7)))
    taps = draw(st.integers(1, min(size, 4)))
    return fixed(size, taps, draw(st.integers(1, 4)), draw(st.integers(0, taps // 2)))


@given(st.integers(1, 3), st.integers(1, 20), windows(), windows())
def test_any_pooling(device, batch, channels, rows, columns):
    check_pooling(device, batch, channels, rows, columns)


@pytest.mark.parametrize("name", ["2x2", "overlapping", "dilated"])
def test_ties_nans_and_infinities(device, name):
    batch, channels, rows, columns = CASES[name]
    choices = floats([-np.inf, -np.inf, -np.inf, -1, -1, 0, 0, 1, np.inf, np.nan])
    x = np.random.default_rng(0).choice(choices, (batch, channels, rows.size, columns.size))
    x[0, 0] = -np.inf
    check_max_pool(device, x, rows, columns)


def test_the_first_of_equal_cells_gets_the_whole_gradient(device):
    axis = fixed(2, 2, 2)
    _, indices = run(device, max_pool(axis, axis), np.ones((1, 1, 2, 2), np.float32))
    (grad,) = run(device, MaxPoolGrad(axis, axis), floats([[[[5]]]]), indices)
    assert grad.ravel().tolist() == [5, 0, 0, 0]


def test_a_long_average_does_not_drift(device):
    axis = adaptive(224, 1)
    check(device, AvgPool(axis, axis), np.full((1, 2, 224, 224), 0.1, np.float32))
