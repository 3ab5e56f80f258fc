"""Reshaping, joining and indexing, against PyTorch. Channels-last memory must never show."""

from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import dlcore as dl
from dlcore.ops.tracing import trace
from tests.pytorch import assert_identical, cases, compare, normal

pytestmark = pytest.mark.usefixtures("device")

IMAGES, CLIPS = (2, 3, 4, 5), (2, 3, 3, 4, 3)
ROWS, COLUMNS = np.array([[1, 0], [-1, 1]]), np.array([2, 2])

SHAPES = {
    "view": (lambda lib, x: (x.view(x.size(0), -1), x.reshape(2, 3, 5, 4), x.view(6, 2, 2, 5)), IMAGES),
    "flatten": (lambda lib, x: (x.flatten(), lib.flatten(x, 1), x.flatten(1, 2), x.flatten(2)), CLIPS),
    "squeeze": (lambda lib, x: (x.squeeze(), x.squeeze(1), x.squeeze(0), x.unsqueeze(-1)), (2, 1, 4, 5)),
    "unsqueeze to four": (lambda lib, x: (x.unsqueeze(0), x.unsqueeze(2), x.unsqueeze(3)), (2, 3, 4)),
    "transpose": (lambda lib, x: (x.transpose(1, 3), x[0, 0].T, x[0, 0].t().contiguous()), IMAGES),
    "expand": (lambda lib, x: (x.expand(2, -1, 4, 5), x.expand(2, 2, 3, 1, 5)), (3, 1, 5)),
    "cat": (lambda lib, a, b: (lib.cat([a, b], 1), lib.cat((b, a, b), dim=-3)), IMAGES, (2, 1, 4, 5)),
    "cat with nothing": (lambda lib, a, b, c: lib.cat([a, b, c]), (0,), (2, 3), (0, 3)),
    "cat of two types": (lambda lib, a, b: lib.cat([a, b]), (2, 2), ROWS),
    "stack": (lambda lib, a, b: (lib.stack([a, b]), lib.stack([a, b], -1)), (2, 3, 4), (2, 3, 4)),
    "stack of images": (lambda lib, a, b: lib.stack([a, b], 2), IMAGES, IMAGES),
    "split by sizes": (lambda lib, x: x.split([1, 0, x.shape[1] - 1], 1), IMAGES),
    "split": (lambda lib, x: (*x.split(2, 1), *x.split(3, dim=-1)), IMAGES),
    "flip": (lambda lib, x: (x.flip(3), lib.flip(x, [0, 1])), IMAGES),
    "iteration": (lambda lib, x: list(x), IMAGES),
    "empty": (lambda lib, x: (x.flatten(1), x.permute(3, 0, 1, 2), x.reshape(0, 7)), (0, 3, 4, 5)),
    "integers": (lambda lib, x: (x.T, x.flatten(), x[1], x[ROWS]), ROWS),
}

INDICES = {
    "array": (ROWS,),
    "list with repeats": ([1, 1, 0],),
    "no samples": ([],),
    "empty list": (slice(None), []),
    "channels": (slice(None), COLUMNS),
    "neighbours": (slice(None), ROWS, COLUMNS),
    "scattered": (ROWS, slice(1, None), slice(None), COLUMNS),
    "beside an integer": (1, slice(None), ROWS),
    "with new axes": (None, ..., COLUMNS, None),
    "mask": (np.array([[True, False, True], [False, False, True]]),),
    "mask of channels": (slice(None), np.array([True, False, True])),
}


def _for(lib, index):
    return tuple(lib.tensor(item) if isinstance(item, np.ndarray) else item for item in index)


@pytest.mark.parametrize(**cases(SHAPES))
def test_shapes(case):
    compare(*case)


@pytest.mark.parametrize("shape", [IMAGES, CLIPS], ids=str)
@pytest.mark.parametrize(**cases(INDICES))
def test_indexing_by_arrays(case, shape):
    compare(lambda lib, x: x[_for(lib, case)], shape)


def test_picking_one_value_a_row():
    compare(lambda lib, x, labels: (x[lib.arange(2), labels], x[range(2), labels], x[x > 0]), (2, 3), COLUMNS)


@pytest.mark.parametrize(
    "index",
    [(1,), (..., slice(1, None, 2)), INDICES["mask"], (slice(None), [2, 0]), (0, 1, 2, 3)],
    ids=str,
)
def test_assignment(index):
    def assigned(lib, x, value):
        with_tensor, with_number = x.clone(), x.clone()
        with_tensor[_for(lib, index)] = value
        with_number[_for(lib, index)] = 2.5
        return with_tensor, with_number

    compare(assigned, IMAGES, ())


@given(array_shapes(min_dims=3, max_dims=5, max_side=4), st.data())
def test_assignment_to_slices_follows_numpy(shape, data):
    index, expected = data.draw(basic_indices(shape, allow_newaxis=True)), normal(*shape)
    x = dl.tensor(expected, requires_grad=True)
    value = dl.tensor(normal(*expected[index].shape, seed=1), requires_grad=True)
    y, upstream = x.clone(), normal(*shape, seed=2)
    y[index], expected[index] = value, value.numpy()
    assert_identical(y.numpy(), expected)
    y.backward(upstream)
    assert_identical(value.grad.numpy(), upstream[index])
    upstream[index] = 0
    assert_identical(x.grad.numpy(), upstream)


def test_assignment_under_a_whole_mask():
    def assigned(lib, x):
        y = x.clone()
        y[x < 0] = 0
        return y

    compare(assigned, IMAGES)


@given(array_shapes(min_dims=3, max_dims=5, max_side=4), st.data())
def test_slices_follow_numpy(shape, data):
    """PyTorch has no negative steps, so NumPy is the oracle here."""
    index, array = data.draw(basic_indices(shape, allow_newaxis=True)), normal(*shape)
    x = dl.tensor(array, requires_grad=True)
    part = x[index]
    assert part.shape == array[index].shape
    assert_identical(part.numpy(), array[index])
    expected = np.zeros_like(array)
    expected[index] = upstream = normal(*part.shape, seed=1)
    part.backward(upstream)
    assert_identical(x.grad.numpy(), expected)


@given(array_shapes(min_dims=2, max_dims=5, max_side=4), st.data())
def test_permute_then_reshape(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    sizes = data.draw(st.permutations([*shape, 1]))
    cut = data.draw(st.integers(0, len(sizes) - 1))
    compare(lambda lib, x: x.permute(*order).reshape(*sizes[:cut], prod(sizes[cut:])), shape)


@pytest.mark.parametrize("index", [7, -1, slice(5, 8), (6, None), (slice(4, None), ...)], ids=str)
@pytest.mark.parametrize("shape", [(9,), (9, 3), (9, 2, 3, 4), (9, 2, 3, 2, 2)], ids=str)
def test_later_rows(shape, index):
    compare(lambda lib, x: x[index], shape)


def test_a_walk_over_rows_traces_one_rule():
    x = dl.arange(600).reshape(300, 2)
    x[10]
    traced = trace.cache_info().misses
    assert [x[row].tolist() for row in range(11, 300)] == [[2 * row, 2 * row + 1] for row in range(11, 300)]
    assert trace.cache_info().misses == traced


@pytest.mark.parametrize("length", [15, 16, 37, 2**18 + 6])
def test_long_runs_are_reversed_and_stacked_whole(length):
    for x in (np.arange(length), np.arange(length, dtype=np.float32), np.arange(length) % 3 == 0):
        found = dl.stack([dl.tensor(x), dl.tensor(x).flip(0)])
        np.testing.assert_array_equal(found.numpy(), [x, x[::-1]], strict=True)


def test_chunks_and_rounding():
    compare(lambda lib, x: lib.cat(x.chunk(3, 1)[::-1], 1), (2, 7))
    halves = np.arange(-3, 3, 0.25)
    assert dl.tensor(halves).round().tolist() == np.round(halves).tolist()
