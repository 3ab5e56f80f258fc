"""What each geometric augmentation does to an image, alone and together."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlcore as dl
from dlcore.augment import Crop, Flip, Rotate, Scale, Translate, preview
from dlcore.ir import philox
from tests.backends.oracle import sample


def windows_of(padded, shape):
    height, width = shape[-2:]
    rows, columns = padded.shape[-2] - height + 1, padded.shape[-1] - width + 1
    return {(r, c): padded[..., r : r + height, c : c + width] for r in range(rows) for c in range(columns)}


def corners(results, padded):
    """Where each result is an exact copy of a window. Fails if one is none."""
    windows = windows_of(padded, results.shape)
    found = [[at for at, window in windows.items() if np.array_equal(window, one)] for one in results]
    assert all(found)
    return [places[0] for places in found]


@pytest.mark.parametrize(("direction", "axis"), [("horizontal", 3), ("vertical", 2)])
def test_flip_mirrors_exactly_the_samples_that_it_draws(device, direction, axis):
    x = sample((64, 3, 5, 6))
    chosen = philox.uniform(64, seed=3, step=0, ordinal=0).reshape(-1, 1, 1, 1) < 0.25
    np.testing.assert_array_equal(
        preview([Flip(0.25, direction)], x, seed=3), np.where(chosen, np.flip(x, axis), x)
    )


@pytest.mark.parametrize("fill", [None, 255, "edge", "reflect"])
def test_translate_takes_every_whole_move_equally_often(device, fill):
    image = sample((2, 7, 6))
    how = {"mode": fill} if isinstance(fill, str) else {"constant_values": fill or 0}
    padded = np.pad(image, ((0, 0), (1, 1), (2, 2)), **how)
    found = corners(preview([Translate((1, 2), fill)], np.stack([image] * 600)), padded)
    counts = np.unique(found, axis=0, return_counts=True)[1]
    assert len(counts) == 15
    assert 20 < counts.min() <= counts.max() < 65  # 40, give or take 6


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 13), st.sampled_from(["edge", "reflect"]))
def test_borders_are_those_of_numpy_pad(height, width, pixels, mode):
    image = sample((1, height, width))
    padded = np.pad(image, ((0, 0), (pixels, pixels), (pixels, pixels)), mode)
    assert (
        len(corners(preview([Translate(pixels, mode)], np.stack([image] * 4), device="numpy"), padded)) == 4
    )


@pytest.mark.parametrize(
    ("crop", "padding", "size"),
    [
        (Crop(padding=1), 1, (8, 9)),
        (Crop((8, 9), padding=1), 1, (8, 9)),
        (Crop(6, resize=False), 0, (6, 6)),
        (Crop(resize=False), 0, (7, 8)),
        (Crop((9, 10), padding=1, resize=False), 1, (9, 10)),
    ],
    ids=repr,
)
def test_crop_takes_every_window(device, crop, padding, size):
    image = sample((2, 8, 9))
    padded = np.pad(image, ((0, 0), (padding, padding), (padding, padding)))
    results = preview([crop], np.stack([image] * 200))
    assert results.shape == (200, 2, *size)
    assert set(corners(results, padded)) == set(windows_of(padded, size))


def test_crop_stretches_its_window_to_the_size_of_the_image(device):
    x = sample((6, 2, 8, 9))
    windows = torch.tensor(preview([Crop((5, 7), resize=False)], x))
    expected = torch.nn.functional.interpolate(windows, (8, 9), mode="bilinear", align_corners=True)
    np.testing.assert_allclose(preview([Crop((5, 7), fill=1000)], x), expected, atol=1e-3)
    np.testing.assert_allclose(preview([Crop((5, 7))], x), expected, atol=1e-5)


def test_a_positive_angle_turns_anticlockwise(device):
    x = sample((2, 3, 7, 7))
    np.testing.assert_allclose(preview([Rotate((90, 90))], x), np.rot90(x, 1, (2, 3)), atol=1e-5)


def test_settings_of_zero_change_no_bit(device):
    x = sample((5, 3, 7, 4))
    np.testing.assert_array_equal(preview([Flip(0), Rotate(0), Scale(0), Translate(0)], x), x)


@pytest.mark.parametrize("shape", [(16, 1, 28, 28), (5, 3, 10, 17)])
def test_several_make_one_affine_resampling(device, shape):
    x, (count, _, height, width) = sample(shape), shape
    actual = preview([Flip(), Rotate(40), Scale((0.7, 1.5)), Translate(3)], x, seed=5)
    down, across, zoom, turn, flip = (philox.uniform(count, 5, 0, n).astype(float) for n in range(5))
    angle, factor = np.radians(80 * turn - 40), 0.7 + 0.8 * zoom
    # From (x, y) in the result to (x, y) in the input: the last augmentation is undone first.
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) / factor
    linear[0] *= np.where(flip < 0.5, -1, 1)
    offset = np.einsum("ijn,jn->in", linear, np.floor(7 * np.array([across, down])) - 3)
    halves = np.array([width, height]) / 2
    theta = np.concatenate([linear.transpose(2, 0, 1) * halves, offset.T[..., None]], 2) / halves[:, None]
    grid = torch.nn.functional.affine_grid(torch.tensor(theta), shape, align_corners=False)
    expected = torch.nn.functional.grid_sample(torch.tensor(x).double(), grid, align_corners=False)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_fill_given_to_one_serves_all(device):
    white = np.full((8, 1, 6, 6), 255, np.uint8)
    assert (preview([Translate(2), Rotate(30, fill=255)], white) == 255).all()
    with pytest.raises(dl.errors.UsageError, match=r"one fill .* got \['edge', 255.0\]"):
        preview([Translate(2, "edge"), Rotate(30, fill=255)], white)


def test_float64_images_keep_their_bits():
    x = np.random.default_rng(0).random((4, 2, 3, 5))
    np.testing.assert_array_equal(Flip(1)(dl.tensor(x, "float64", "numpy")).numpy(), x[..., ::-1])
