"""Bilinear resampling."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlcore.ir.resampling import Resample
from tests.backends.oracle import assert_close, check, floats, run, sample


def coordinates(shape, size, seed):
    """Some lie beyond each edge, and some are whole."""
    values = np.random.default_rng(seed).uniform(-2, size + 1, shape)
    return floats(np.where(sample(shape, "bool", seed), values, values.round()))


def case(count, channels, height, width, new_height, new_width):
    shape = (count, 1, new_height, new_width)
    return (
        sample((count, channels, height, width)),
        coordinates(shape, height, 1),
        coordinates(shape, width, 2),
    )


@pytest.mark.parametrize("sizes", [(3, 1, 9, 7, 9, 7), (2, 3, 5, 8, 11, 6), (5, 19, 4, 6, 3, 9)])
def test_against_grid_sample(device, sizes):
    images, rows, columns = case(*sizes)
    (actual,) = run(device, Resample(), images, rows, columns, floats(2.5))
    axes = (2 * columns[:, 0] + 1) / images.shape[3] - 1, (2 * rows[:, 0] + 1) / images.shape[2] - 1
    expected = torch.nn.functional.grid_sample(
        torch.tensor(images - 2.5), torch.tensor(np.stack(axes, -1)), align_corners=False
    )
    assert_close(actual, expected.numpy() + 2.5)


@given(st.integers(0, 5), st.integers(1, 20), *[st.integers(1, 7)] * 4)
def test_any_shape(device, count, channels, height, width, new_height, new_width):
    check(device, Resample(), *case(count, channels, height, width, new_height, new_width), floats(-1))


def test_whole_coordinates_copy_pixels_whatever_their_neighbours(device):
    images = floats([[[[0.1, np.inf, 3], [np.nan, 1e-20, -np.inf]]]])
    rows, columns = floats(np.mgrid[:2, :3][:, None, None, :, ::-1])
    (actual,) = run(device, Resample(), images, rows, columns, floats(np.nan))
    np.testing.assert_array_equal(actual, images[..., ::-1])


def test_wild_coordinates_give_the_fill(device):
    wild = floats([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**32, 2, -1]).reshape(1, 1, 2, 4)
    for rows, columns in [(wild, np.zeros_like(wild)), (np.zeros_like(wild), wild)]:
        (actual,) = run(device, Resample(), sample((1, 3, 2, 2)), rows, columns, floats(7))
        assert (actual == 7).all()
