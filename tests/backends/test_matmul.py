"""Matrix products."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlcore.ir.primitives import MatMul
from tests.backends.oracle import check_sums, sample


def check_product(device, stack, rows, depth, columns, transpose_a, transpose_b):
    a, b = sample((*stack, rows, depth)), sample((*stack, depth, columns), seed=1)
    check_sums(
        device, MatMul(transpose_a, transpose_b), a.mT if transpose_a else a, b.mT if transpose_b else b
    )


@pytest.mark.parametrize("transpose_a", [False, True], ids=["a", "aT"])
@pytest.mark.parametrize("transpose_b", [False, True], ids=["b", "bT"])
@pytest.mark.parametrize(
    "sizes",
    [
        ((), 1, 1, 1),
        ((), 1, 50, 7),
        ((), 7, 50, 1),
        ((), 37, 1, 19),
        ((), 128, 784, 10),
        ((), 67, 1031, 131),
        ((3,), 5, 7, 9),
        ((), 0, 3, 4),
        ((), 3, 0, 4),
        ((), 3, 4, 0),
        ((0,), 2, 3, 4),
    ],
    ids=str,
)
def test_product(device, sizes, transpose_a, transpose_b):
    check_product(device, *sizes, transpose_a, transpose_b)


@given(st.sampled_from([(), (1,), (4,)]), st.tuples(*[st.integers(0, 70)] * 3), st.booleans(), st.booleans())
def test_any_product(device, stack, sizes, transpose_a, transpose_b):
    check_product(device, stack, *sizes, transpose_a, transpose_b)


def test_a_bad_value_spoils_only_its_row_or_column(device):
    a, b = sample((9, 20)), sample((20, 21))
    a[2, 3], b[5, 20] = np.nan, np.inf
    check_sums(device, MatMul(), a, b)
