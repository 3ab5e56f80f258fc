"""The comparison itself: it must be able to fail."""

import numpy as np
import pytest

from tests.backends.oracle import assert_close, floats

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("actual", "expected"), [(NAN, 1), (1, NAN), (INF, 1), (1, INF), (-INF, INF), (NAN, INF), (1.00003, 1)]
)
def test_a_difference_fails(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(floats([actual, 1]), np.array([expected, 1.0]))


def test_rounding_and_matching_special_values_pass():
    assert_close(floats([NAN, INF, -INF, 1.00001, INF]), np.array([NAN, INF, -INF, 1, 1e300]))
