"""Python numbers and tensors without dimensions beside each dtype, within its range and beyond it."""

import itertools

import numpy as np
import pytest

import dlcore as dl
from dlcore.errors import UsageError
from dlcore.nn import functional as F
from tests.ops.op_db.outcomes import Verdict, describe, outcome
from tests.ops.op_db.samples import DTYPES, Sample
from tests.pytorch import torch

ORDINARY = [True, 2, 200, 2.5]
OUT_OF_RANGE = [-1, 256, 456, 2**31, 2**32 + 2, -(2**31) - 1, 2**63, 2**64 + 2, 1e39, np.int64(456)]
SPECIAL = [2.0**24 + 1, 2**24 + 1, float("nan"), float("inf"), torch.tensor(456), torch.tensor(2**32 + 2)]
OPERATORS = "add radd iadd sub rsub mul imul truediv rtruediv floordiv rfloordiv mod rmod pow rpow eq ne lt"

MASK = torch.tensor([True, False, True, False])
CALLS = {f"Tensor.__{name}__": lambda x, n: ((x, n), {}) for name in OPERATORS.split()} | {
    "Tensor.fill_": lambda x, n: ((x, n), {}),
    "Tensor.add": lambda x, n: ((x, x), {"alpha": n}),
    "Tensor.add_": lambda x, n: ((x.float(), x), {"alpha": n}),
    "Tensor.clamp": lambda x, n: ((x, n), {}),
    "clamp": lambda x, n: ((x,), {"max": n}),
    "Tensor.masked_fill": lambda x, n: ((x, x == 2, n), {}),
    "Tensor.__setitem__": lambda x, n: ((x, ..., n), {}),
    "where": lambda x, n: ((MASK, x, n), {}),
    "nn.functional.pad": lambda x, n: ((x, (1, 0)), {"value": n}),
    "full": lambda x, n: (((2,), n), {"dtype": x.dtype}),
    "tensor": lambda x, n: (([1, n],), {"dtype": x.dtype}),
    "linspace": lambda x, n: ((0, n, 3), {"dtype": x.dtype}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_scalar_gives_pytorchs_result_or_a_clear_error(name, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    faults, agreed = [], 0
    inputs = [torch.tensor(data).to(dtype) for dtype in DTYPES.values() for data in ([0, 2, 200, 255], 200)]
    for x, number in itertools.product(inputs, ORDINARY + OUT_OF_RANGE + SPECIAL):
        sample = Sample(name, "scalar", "", *CALLS[name](x, number), is_elementwise=True)
        result = outcome(name, sample)
        agreed += result.verdict is Verdict.AGREES
        # A tensor's value is on its device, so it is cast without a check.
        is_overflow = "without overflow" in result.detail and not isinstance(number, torch.Tensor)
        if result.verdict in (Verdict.DIFFERS, Verdict.CRASHES) or is_overflow:
            faults.append(f"{describe(sample)} {number}: {result.detail}")
    assert not faults, "\n".join(faults[:8])
    assert agreed >= len(inputs)


REFUSED = {
    "==": lambda x: x == 456,
    "<": lambda x: x < 256,
    "!=": lambda x: x != -100,
    "//": lambda x: x // 456,
    "maximum": lambda x: x.maximum(456),
    "clamp": lambda x: x.clamp(0, 456),
    "fill_": lambda x: x.fill_(456),
    "assignment": lambda x: x.__setitem__([0], 456),
    "tensor": lambda x: dl.tensor([456], dl.uint8),
    "randint": lambda x: dl.randint(456, (2,), dtype=dl.uint8),
    "pad": lambda x: F.pad(x, (1, 1), value=456),
    "uint64": lambda x: dl.tensor(np.array([2**63], np.uint64)),
    "uniform_": lambda x: x.float().uniform_(-3e38, 3e38),
    "float32": lambda x: x.float().masked_fill(x > 0, -1e39),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_number_that_does_not_fit_is_refused(case, device):
    x = dl.tensor([200, 7], dl.uint8)
    with pytest.raises(UsageError, match=r"expected a number that (uint8|int64|float32) can hold"):
        REFUSED[case](x)
    assert x.tolist() == [200, 7]


def test_arithmetic_takes_any_number_as_in_pytorch(device):
    def results(lib):
        x = lib.tensor([200, 7], dtype=lib.uint8)
        return [y.tolist() for y in (x + 456, x * -1, x / 256, x == lib.tensor(456), x.float() * 1e39)]

    assert results(dl) == results(torch)
