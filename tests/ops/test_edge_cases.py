"""Cases that PyTorch's own samples do not reach."""

import itertools
import tracemalloc

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import IndexingError, UsageError
from dlcore.nn import functional as F
from dlcore.ops.core import apply
from dlcore.ops.rules.pointwise import PointwiseRule
from tests.pytorch import assert_close, cases, compare, normal, torch

FLAT_IN_PLACES = {
    "round": lambda lib, x: lib.round(x) * 3,
    "round and the input": lambda lib, x: lib.round(x) * x,
    "the root of a relu": lambda lib, x: (x.relu() * 2).sqrt(),
    "the root of a clamp": lambda lib, x: x.clamp(min=0) ** 0.5,
    "the root of a rounded value": lambda lib, x: lib.round(x * x).sqrt() + x,
}


@pytest.mark.parametrize(**cases(FLAT_IN_PLACES))
@pytest.mark.parametrize("fused", [False, True])
def test_a_derivative_of_zero_stays_zero(case, fused, device):
    def function(lib, x):
        return nn.Pointwise(lambda x: case(dl, x))(x) if fused and lib is dl else case(lib, x)

    compare(function, (3, 7))


def test_a_gradient_formula_of_one_step_need_not_be_the_identity(device):
    x = dl.tensor([2.0, 3.0], requires_grad=True)
    apply(PointwiseRule(lambda x: x * 5, lambda g, y, x: y), (x,)).sum().backward()
    assert x.grad.tolist() == [10, 15]


def test_circular_padding_wraps_what_cropping_leaves(device):
    assert F.pad(dl.arange(4), (-1, 1), "circular").tolist() == [1, 2, 3, 1]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_by_any_amounts_agrees_with_pytorch_or_is_refused(mode, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    x, compared = normal(1, 2, 3, 4), 0
    for *columns, rows in itertools.product(range(-5, 6), range(-5, 6), [(0, 0), (-1, 2), (1, -1)]):
        pad = (*columns, *rows)
        try:
            torch.nn.functional.pad(torch.tensor(x), pad, mode), F.pad(dl.tensor(x), pad, mode)
        except (RuntimeError, UsageError):
            continue
        compare(lambda lib, x, pad=pad: lib.nn.functional.pad(x, pad, mode), x, smooth=False)
        compared += min(columns) < 0
    assert compared >= 63  # as many as crop the columns and leave enough of them to wrap


def test_integer_powers_are_exact(device):
    bases, powers = np.array([[-3], [-1], [0], [1], [2], [7]]), np.array([-3, -2, 0, 1, 5, 22, 63])
    compare(lambda lib, a, b: a**b, bases, powers)
    assert (dl.tensor([-1, 0, 1]) ** dl.tensor(2**40 + 1)).tolist() == [-1, 0, 1]
    with pytest.raises(UsageError, match="integer powers of at most 63"):
        2 ** dl.tensor([64])


def test_the_lowest_integer_is_the_minimum(device):
    x = dl.tensor([5, -(2**63), 2**63 - 1])
    assert (x.min().item(), x.argmin().item()) == (-(2**63), 1)


@pytest.mark.parametrize("index", [(0, slice(None), [0, 1]), ([0, 1], slice(None), 1), (slice(None), 1, [1])])
def test_an_index_without_dimensions_counts_as_an_integer(index, device):
    def pick(lib, x):
        return x[tuple(item if isinstance(item, slice) else lib.tensor(item) for item in index)]

    compare(pick, (2, 3, 2))


SMALL_PROGRAMS = {
    "any over no dimensions": lambda lib: lib.arange(4).view(2, 2).any(()),
    "all over no dimensions": lambda lib: lib.arange(4).view(2, 2).all([]),
    "the sign of a rounded zero": lambda lib: 1 / lib.tensor([-0.4, 0.4, -0.5]).round(),
    "a root of minus infinity": lambda lib: lib.tensor([-np.inf, 4]) ** 0.5,
    "a list of tensors with one element": lambda lib: lib.tensor([lib.ones(1), lib.zeros(1)]),
    "a large integer beside a float": lambda lib: lib.tensor([2**60 + 1, 1.0], dtype=lib.int64),
    "the dtype of an empty part": lambda lib: lib.cat([lib.tensor([]), lib.arange(2)]),
    "chunks of nothing": lambda lib: lib.stack(lib.ones(0).chunk(3)),
}


@pytest.mark.parametrize(**cases(SMALL_PROGRAMS))
def test_a_small_program_gives_pytorchs_result(case, device):
    np.testing.assert_array_equal(case(dl).numpy(), case(torch).numpy(), strict=True)


def test_a_nested_list_as_an_index_is_refused():
    with pytest.raises(IndexingError, match=r"x\[tuple\(index\)\]"):
        dl.ones(2, 2)[[[0, 1], [1, 0]]]


def test_a_uint8_index_is_refused():
    with pytest.raises(UsageError, match=r"\.long\(\), or a mask made with \.bool\(\)"):
        dl.arange(3)[dl.tensor([1, 0, 1], dl.uint8)]


@pytest.mark.parametrize("method", ["add", "mul", "eq", "maximum", "matmul", "pow", "fill_"])
def test_a_method_refuses_none(method):
    with pytest.raises(UsageError):
        getattr(dl.ones(2), method)(None)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_refuses_a_spent_iterator(clip):
    layer = nn.Linear(2, 2)
    (layer(dl.ones(2)) * 100).sum().backward()
    parameters = layer.parameters()
    clip(parameters, 50.0)
    assert layer.bias.grad.max().item() <= 50
    with pytest.raises(UsageError, match="empty or used up"):
        clip(parameters, 1.0)


IMPOSSIBLE_SIZES = {
    "one side": lambda x: F.adaptive_avg_pool2d(x, (1, 2**32 + 1)),
    "just under the limit": lambda x: F.adaptive_max_pool2d(x, (1, 2**31 - 2)),
    "two sides": lambda x: F.adaptive_avg_pool2d(x, 46_000),
    "a signal": lambda x: F.adaptive_avg_pool1d(x[0], 2**31 - 2),
    "a window": lambda x: F.avg_pool2d(x, 2**40, padding=2**39),
    "padding": lambda x: F.pad(x, (0, 2**33, 0, 0), "replicate"),
    "one_hot": lambda x: F.one_hot(x.long(), 2**30),
    "arange": lambda x: dl.arange(2**33),
    "linspace": lambda x: dl.linspace(0, 1, 2**33),
    "randperm": lambda x: dl.randperm(2**33),
}


@pytest.mark.parametrize(**cases(IMPOSSIBLE_SIZES))
def test_an_impossible_size_is_refused_before_memory_grows(case):
    x = dl.ones(1, 1, 1, 4, device="numpy")
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"of at most [\d,]+ cells|the limit is"):
            case(x)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_huge_pooling_window_costs_only_the_cells_that_it_covers(device):
    x = dl.tensor(normal(1, 1, 2, 2))
    assert_close(F.max_pool2d(x, 2**30, padding=2**29), x.max().reshape(1, 1, 1, 1))
