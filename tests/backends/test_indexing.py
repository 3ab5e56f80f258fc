"""Scattering, sorting and scanning, against plain Python."""

from itertools import accumulate
from operator import add, mul

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlcore.ir.indexing import Argsort, Scatter
from dlcore.ir.primitives import ScatterAdd
from dlcore.ir.scan import Scan
from tests.backends.oracle import DTYPES, assert_close, floats, run, sample

UPDATES = {"set": lambda old, new: new, "add": add, "multiply": mul}
EDGES = floats([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 3e38])


def check_scatter(device, kind, dtype, batch, rows, count, width):
    tables, source = sample((batch, rows, width), dtype), sample((batch, count, width), dtype, seed=1)
    index = np.random.default_rng(count).choice([*range(-1, rows + 1), 2**32, -(2**63)], (batch, count))
    expected = tables.copy()
    for (table, place), row in np.ndenumerate(index):
        if 0 <= row < rows:
            expected[table, row] = UPDATES[kind](expected[table, row], source[table, place])
    np.testing.assert_array_equal(run(device, Scatter(kind), tables, source, index)[0], expected, strict=True)


@pytest.mark.parametrize("width", [1, 19])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*(("set", d) for d in DTYPES), *((k, d) for k in ("add", "multiply") for d in ("float32", "int64"))],
)
def test_scatter_applies_updates_in_order(device, kind, dtype, width):
    check_scatter(device, kind, dtype, 3, 7, 20, width)


@given(st.integers(0, 3), st.integers(0, 5), st.integers(0, 9), st.integers(0, 3))
def test_any_scatter(device, batch, rows, count, width):
    check_scatter(device, "add", "float32", batch, rows, count, width)


def test_scatter_in_pieces_that_cut_tables(device):
    check_scatter(device, "add", "float32", 3, 301, 2100, 24)


def test_scatter_add_starts_at_zero(device):
    index = np.arange(300) * 7 % 11
    (counts,) = run(device, ScatterAdd(13), np.ones((300, 1), np.float32), index)
    assert counts[:, 0].tolist() == np.bincount(index, minlength=13).tolist()


def check_argsort(device, x, count):
    keys = [[(v != v, v if v == v else 0) for v in row] for row in x.tolist()]
    for descending in (False, True):
        expected = [sorted(range(len(row)), key=row.__getitem__, reverse=descending)[:count] for row in keys]
        assert run(device, Argsort(descending, count), x)[0].tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(("length", "count"), [(1, 1), (37, 37), (37, 20), (200, 9), (300, 200), (777, 777)])
def test_argsort_is_stable(device, dtype, length, count):
    x, rng = sample((4, length), dtype), np.random.default_rng(0)
    x[1] = rng.integers(0, 5, length)
    x[2] = rng.choice(EDGES if dtype == "float32" else [-(2**63), -1, 0, 2**63 - 1], length)
    check_argsort(device, x, count)


@pytest.mark.parametrize("count", [3, 100])
def test_argsort_in_several_pieces(device, count):
    check_argsort(device, sample((130, 100)), count)


def check_scan(device, kind, shape, dtype="float32"):
    x, factors = sample(shape, dtype), 1 + sample(shape, seed=1) / 16
    if kind == "product":
        x = factors if dtype == "float32" else x | 1
    wide = x.astype(np.float64 if dtype == "float32" else dtype)
    step = {"sum": add, "product": mul, "max": np.maximum}.get(kind)
    for reverse in (False, True):
        first, *rest = range(shape[1])[:: -1 if reverse else 1]
        totals = accumulate(
            rest,
            lambda y, i: step(y, wide[:, i]) if step else wide[:, i] + factors[:, i] * y,
            initial=wide[:, first],
        )
        expected = np.stack(list(totals), 1)[:, :: -1 if reverse else 1]
        assert_close(run(device, Scan(kind, reverse), x, *[] if step else [factors])[0], expected)


@pytest.mark.parametrize("shape", [(2, 1, 3), (3, 200, 1), (2, 150, 3), (2, 5, 300)], ids=str)
@pytest.mark.parametrize("kind", ["sum", "product", "max", "linear"])
def test_scan(device, kind, shape):
    check_scan(device, kind, shape)


@pytest.mark.parametrize("kind", ["sum", "product"])
def test_integer_scans_wrap_round(device, kind):
    check_scan(device, kind, (2, 150, 3), "int64")


def test_a_long_sum_does_not_drift(device):
    (y,) = run(device, Scan("sum"), floats([2**24, *[1] * 5000]).reshape(1, -1, 1))
    assert y[0, -1, 0] == 2**24 + 5000


def test_scans_keep_nan_and_ignore_the_first_factor(device):
    x = floats([1, np.nan, 3]).reshape(1, -1, 1)
    np.testing.assert_array_equal(run(device, Scan("max"), x)[0].ravel(), [1, np.nan, np.nan])
    factors = floats([np.nan, 2, 2]).reshape(x.shape)
    assert run(device, Scan("linear"), np.ones_like(x), factors)[0].ravel().tolist() == [1, 3, 7]
