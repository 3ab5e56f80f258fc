"""The oracle itself must notice wrong answers."""

import numpy as np
import pytest

import dlcore as dl
from tests.pytorch import cases, compare

WRONG = {
    "value": lambda x: x * 1.0001,
    "gradient": lambda x: x * 2 - x.detach(),
    "nan": lambda x: x * np.nan,
    "shape": lambda x: x[None],
}


@pytest.mark.parametrize(**cases(WRONG))
def test_a_wrong_answer_fails(case, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    with pytest.raises(AssertionError):
        compare(lambda lib, x: case(x) if lib is dl else x * 1, (3,))
