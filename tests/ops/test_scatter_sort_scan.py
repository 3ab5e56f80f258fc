"""Gathers, scatters, sorts, scans, triangles and norms against PyTorch. `op_db` has their edge cases."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import dlcore as dl
from dlcore import nn
from dlcore.context import context
from dlcore.errors import GradientError, IndexingError, UsageError
from dlcore.ir.indexing import Scatter
from tests.pytorch import assert_close, assert_identical, cases, compare, normal, torch

SHAPE = (2, 5, 3, 4)


def indices(size, *shape):
    return np.random.default_rng(size).integers(0, size, shape)


def with_zeros(*shape):
    return normal(*shape) * (normal(*shape, seed=1) < 0.7)


CASES = {
    "gather": (lambda lib, x, i: lib.gather(x, 1, i), SHAPE, indices(5, 2, 7, 2, 4)),
    "take_along_dim": (lambda lib, x, i: lib.take_along_dim(x, i, 1), (1, 5, 3), indices(5, 2, 4, 1)),
    "index_select": (lambda lib, x, i: lib.index_select(x, 2, i), SHAPE, indices(3, 5)),
    "scatter": (lambda lib, x, y: x.scatter(1, y.argsort(1)[:, :2], y[:, :2]), SHAPE, SHAPE),
    "scatter_ of a number": (lambda lib, x, i: (x * 2).scatter_(1, i, 0.5), (3, 5), indices(5, 3, 2)),
    "scatter_add": (
        lambda lib, x, i, y: x.scatter_add(-2, i, y),
        SHAPE,
        indices(3, 2, 4, 6, 4),
        (2, 4, 6, 4),
    ),
    "counts": (lambda lib, i: (i[:4] * 0).scatter_add_(0, i, i * 0 + 1), indices(4, 200)),
    "index_add_": (
        lambda lib, x, i, y: x.exp().clone().index_add_(1, i, y, alpha=-2),
        (2, 3, 4),
        indices(3, 6),
        (2, 6, 4),
    ),
    "sort": (lambda lib, x: (*lib.sort(x, 1), *x.sort(descending=True)), SHAPE),
    "topk": (lambda lib, x: (*lib.topk(x, 3), *x.topk(2, 0, largest=False)), (4, 50)),
    "cumsum": (lambda lib, x: (lib.cumsum(x, 1), (x > 0).cumsum(-1)), SHAPE),
    "cumprod with zeros": (lambda lib, x: lib.cumprod(x, 1), with_zeros(6, 7, 2)),
    "logcumsumexp": (lambda lib, x: (lib.logcumsumexp(x * 300, 1), x.logcumsumexp(0)), (3, 90)),
    "triangles": (lambda lib, x: (lib.tril(x), x.triu(1), (x > 0).tril(-1)), SHAPE),
    "unbind": (lambda lib, x: lib.unbind(x, -2), SHAPE),
    "bmm": (lambda lib, a, b: lib.bmm(a, b), (2, 3, 4), (2, 4, 5)),
    "norms": (
        lambda lib, x: (lib.norm(x), x.norm(1, 1), x.norm(2.5, (0, 2), True), x.norm(np.inf, -1)),
        SHAPE,
    ),
}


@pytest.mark.parametrize(**cases(CASES))
def test_values_and_gradients(device, case):
    compare(*case)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf])
def test_a_norm_has_the_subgradient_zero(device, p):
    compare(lambda lib, x: x.norm(p, 1), np.float32([[0, 0, 0], [0, 3, -4]]), smooth=False)


@given(array_shapes(max_dims=4, min_side=0, max_side=6), st.booleans(), st.data())
def test_ties_and_nans_sort_as_in_pytorchs_stable_sort(device, shape, descending, data):
    x = np.random.default_rng(0).choice(np.float32([np.nan, np.inf, -np.inf, -0.0, 0, 1]), shape)
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    k = data.draw(st.integers(0, shape[dim]))
    expected = torch.tensor(x).sort(dim=dim, descending=descending, stable=True)
    ours = dl.tensor(x)
    for whole, top, wanted in zip(
        ours.sort(dim, descending), ours.topk(k, dim, descending), expected, strict=True
    ):
        assert_identical(whole.numpy(), wanted.numpy())
        assert_identical(top.numpy(), wanted.narrow(dim, 0, k).numpy())


# The harness compiles kernels for each new shape.
@pytest.mark.parametrize(
    "device",
    ["numpy", "cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])],
    indirect=True,
)
@given(array_shapes(max_dims=4, max_side=4), st.data())
def test_any_gather_and_scatter(device, shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    sizes = [data.draw(st.integers(1, 6 if axis == dim else size)) for axis, size in enumerate(shape)]

    def function(lib, x, index, source):
        return x.gather(dim, index), x.scatter(dim, index, source), x.scatter_add(dim, index, source)

    compare(function, shape, indices(shape[dim], *sizes), tuple(sizes), smooth=False)


def test_bfloat16_gives_pytorchs_results(device):
    def results(lib):
        x, index = lib.tensor(normal(3, 9)).bfloat16(), lib.tensor(indices(9, 3, 1))
        moved = x.gather(1, index), x.scatter(1, index, 0.3), x.sort().values, x.tril()
        return *moved, x.scatter_add(1, index, x), x.cumsum(1), x.norm(dim=1)

    for got, wanted in zip(results(dl), results(torch), strict=True):
        assert got.dtype == dl.bfloat16
        assert_identical(got.float().numpy(), wanted.float().numpy())


BAD_INDICES = {
    "gather": lambda x, i: x.gather(1, i[None]),
    "take_along_dim": lambda x, i: x.take_along_dim(i[None] * 4, 1),
    "index_select": lambda x, i: x.index_select(1, i),
    "scatter": lambda x, i: x.scatter_(1, i[None], 1.0),
    "index_add": lambda x, i: x.index_add_(1, i, dl.ones(2, 2)),
}


@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize(**cases(BAD_INDICES))
def test_an_index_out_of_range_raises_and_changes_nothing(device, case, bad):
    x = dl.zeros(2, 3)
    with pytest.raises(IndexingError, match=r"index -?\d+ is out of range for dimension 1 of size 3"):
        case(x, dl.tensor([0, bad]))
    assert not x.any()


def test_a_bad_index_stops_a_compiled_step(device):
    model = nn.Linear(2, 3)
    before, optimizer = model.state_dict(), dl.optim.SGD(model.parameters(), lr=0.1)
    trainer = dl.Trainer(model, lambda scores, labels: scores.gather(1, labels[:, None]).mean(), optimizer)
    with pytest.raises(IndexingError, match="index 3 is out of range"):
        float(trainer.step(normal(2, 2), np.array([3, 0])))
    assert_identical(model.state_dict(), before)


class Bank(nn.Module):
    """Keeps each sample's output in the row that the sample names."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 3)
        self.register_buffer("bank", dl.zeros(5, 3))

    def forward(self, x):
        y = self.linear(x)
        self.bank[x[:, 0].long()] = y.detach()
        return y


def test_an_assignment_by_index_stays_inside_one_compiled_step(device, monkeypatch):
    model = Bank()
    trainer = dl.Trainer(model, nn.MSELoss(), dl.optim.SGD(model.parameters(), lr=0.0))
    expected, programs = np.zeros((5, 3), np.float32), []
    for rows in ([4, 1, 4], [0, -2, 1], [2, 2, 2]):
        x = np.float32([rows, [1, 2, 3]]).T
        expected[rows] = model.linear(dl.tensor(x)).numpy()
        with monkeypatch.context() as patch:
            patch.setattr(context, "on_program", lambda compiled, *_: programs.append(compiled))
            trainer.step(x, normal(3, 3))
        assert_close(model.bank, expected)
    assert sum(any(isinstance(op.primitive, Scatter) for op in p.recorded.ops) for p in programs) == 3
    assert programs[-1].recorded.writes and programs[-1] is programs[-2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_a_step_that_sorts_and_scans_passes_parity(device):
    def loss(scores, labels):
        best, places = scores.topk(3)
        spread = scores.scatter_add(1, places, best.cumprod(1)).logcumsumexp(1).cumsum(0)
        return spread.gather(1, labels[:, None]).norm()

    dl.manual_seed(0)
    dl.testing.assert_parity(nn.Linear(4, 6), normal(5, 4), indices(6, 5), loss, devices=("numpy", device))


def test_refusals():
    x, index = dl.ones(2, 3, requires_grad=True), dl.tensor([[0]])
    with pytest.raises(GradientError, match="multiply"):
        x.scatter(0, index, 2.0, reduce="multiply")
    for call in (
        lambda: x.gather(0, index.float()),
        lambda: x.gather(0, 0),
        lambda: x.gather(0, index, sparse_grad=True),
        lambda: x.scatter(0, index),
        lambda: x.scatter(0, index, index),
        lambda: x.topk(4),
        lambda: x.bmm(x),
    ):
        with pytest.raises(UsageError):
            call()


def test_a_source_may_be_larger_than_the_index(device):
    """PyTorch has no gradient for this."""
    source = dl.tensor([[1.0, 2, 3], [4, 5, 6]], requires_grad=True)
    result = dl.zeros(2, 2).scatter(1, dl.tensor([[1, 0]]), source)
    (result * dl.tensor([7.0, 8])).sum().backward()
    assert (result.tolist(), source.grad.tolist()) == ([[2, 1], [0, 0]], [[8, 7, 0], [0, 0, 0]])


def test_unbind_gives_views():
    x = dl.zeros(2, 3)
    x.unbind(1)[2].fill_(1)
    assert_close(x, np.float32([[0, 0, 1]] * 2))


def test_the_number_of_threads_changes_no_bit():
    x, index = dl.tensor(normal(300, 700), device="cpu"), dl.tensor(indices(50, 300, 700), device="cpu")
    results, threads = [], dl.get_num_threads()
    try:
        for count in (1, 3):
            dl.set_num_threads(count)
            found = x.scatter_add(1, index, x), x.index_add(0, index[:, 0], x), x.cumsum(0), *x.round().sort()
            results.append([y.numpy() for y in found])
    finally:
        dl.set_num_threads(threads)
    assert_identical(*results)
