"""Operations that move elements: strided copies, gathering rows, and adding them back."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from dlcore.ir import build
from dlcore.ir.primitives import Concat, Gather, Pad, Permute, Reshape, ScatterAdd, Slice
from tests.backends.oracle import DTYPES, check_exact, check_sums, floats, run, sample

every_dtype = pytest.mark.parametrize("dtype", DTYPES)
shapes = array_shapes(max_dims=5, min_side=0, max_side=5)


@every_dtype
@pytest.mark.parametrize(("before", "after"), [((3, 5, 4, 7), (3, 140)), ((3, 140), (3, 5, 4, 7))], ids=str)
def test_reshape_keeps_logical_order(device, dtype, before, after):
    x = sample(before, dtype)
    np.testing.assert_array_equal(run(device, Reshape(after), x)[0], x.reshape(after), strict=True)


def test_a_view_feeds_the_next_operation(device):
    check_exact(device, lambda x: Permute((1, 0))(build.view(build.copy(x), (12, 5))), sample((2, 5, 3, 2)))


@pytest.mark.parametrize(
    ("shape", "order"),
    [((67, 131), (1, 0)), ((2, 3, 4, 5), (0, 2, 3, 1)), ((2, 3, 2, 3, 2, 3), (5, 3, 1, 4, 2, 0))],
    ids=str,
)
def test_permute(device, shape, order):
    check_exact(device, Permute(order), sample(shape))


@given(shapes, st.data())
def test_any_permutation(device, shape, data):
    check_exact(device, Permute(tuple(data.draw(st.permutations(range(len(shape)))))), sample(shape))


def check_slice_and_unslice(device, shape, slices, dtype="float32"):
    ranges = [range(size)[part] for size, part in zip(shape, slices, strict=True)]
    starts, steps = tuple(r.start if r else 0 for r in ranges), tuple(r.step for r in ranges)
    part = tuple(map(len, ranges))
    check_exact(device, Slice(starts, steps, part), sample(shape, dtype))
    check_exact(device, Pad(starts, steps, shape), sample(part, dtype))


@every_dtype
def test_slices(device, dtype):
    check_slice_and_unslice(device, (4, 6, 5, 7), np.s_[1:, ::-2, 2:3, 5:0:-1], dtype)


def test_an_empty_slice_unslices_to_zeros(device):
    check_slice_and_unslice(device, (4, 3), np.s_[2:2, :])


@given(shapes, st.data())
def test_any_slice(device, shape, data):
    check_slice_and_unslice(device, shape, [data.draw(st.slices(size)) for size in shape])


@every_dtype
def test_concat(device, dtype):
    check_exact(device, Concat(1), *(sample((2, channels, 3, 4), dtype) for channels in (3, 0, 1, 5)))


@given(shapes, st.lists(st.integers(0, 4), min_size=1, max_size=3), st.data())
def test_any_concat(device, shape, sizes, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    parts = [sample((*shape[:axis], size, *shape[axis + 1 :]), seed=k) for k, size in enumerate(sizes)]
    check_exact(device, Concat(axis), *parts)


@every_dtype
def test_gather_gives_zeros_out_of_range(device, dtype):
    check_exact(device, Gather(), sample((5, 37), dtype), np.array([4, 0, 0, -1, 5, 2, 2**32 + 1, -(2**63)]))


def test_scatter_add_ignores_what_is_out_of_range(device):
    index = np.array([4, 0, 0, -1, 5, 2, 2**32 + 1, -(2**63), 4, 5, 0])
    check_sums(device, ScatterAdd(5), sample((len(index), 37)), index)


def test_scatter_add_adds_in_order(device):
    (result,) = run(device, ScatterAdd(2), floats([[1e8], [5], [1], [-1e8], [2]]), np.array([1, 0, 1, 1, 1]))
    assert result.tolist() == [[5], [2]]


@given(st.integers(0, 9), st.integers(0, 40), st.lists(st.integers(-1, 9), max_size=30))
def test_any_gather_and_scatter(device, rows, width, index):
    index = np.array(index, np.int64)
    check_exact(device, Gather(), sample((rows, width)), index)
    check_sums(device, ScatterAdd(rows), sample((len(index), width)), index)
