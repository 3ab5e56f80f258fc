"""Noise and cutout."""

import numpy as np
import pytest
from scipy import stats

from dlcore.augment import Cutout, Noise, preview
from dlcore.ir import philox
from tests.backends.oracle import sample


def test_noise_follows_the_spread_of_each_channel_of_each_image(device):
    x = sample((2, 2, 64, 64)) * np.float32([[1, 255], [0.01, 40]])[..., None, None]
    relative = (preview([Noise(0.2)], x) - x) / x.std((2, 3), keepdims=True)
    np.testing.assert_allclose(relative.std((2, 3)), 0.2, rtol=0.05)
    assert stats.kstest(relative.ravel() / 0.2, "norm").pvalue > 0.01


def test_noise_in_the_units_of_the_data_takes_any_shape(device):
    noisy = preview([Noise(std=3)], np.full((500, 20), 100, np.float32))
    assert stats.kstest(noisy.ravel(), stats.norm(100, 3).cdf).pvalue > 0.01


@pytest.mark.parametrize(("size", "tall", "wide"), [(None, 2, 3), (4, 4, 4), ((1, 5), 1, 5), (30, 30, 30)])
def test_cutout_fills_a_patch_about_any_pixel(device, size, tall, wide):
    x = sample((100, 2, 9, 12))
    expected = x.copy()
    for image, down, across, used in zip(
        expected, *(philox.uniform(100, 1, 0, n) for n in range(3)), strict=True
    ):
        top, left = int(down * 9) - tall // 2, int(across * 12) - wide // 2
        if used < 0.75:
            image[:, max(top, 0) : top + tall, max(left, 0) : left + wide] = 9
    np.testing.assert_array_equal(preview([Cutout(size, p=0.75, fill=9)], x, seed=1), expected)
