"""Draws: their distributions, and that they are the same everywhere."""

import numpy as np
import pytest

import dlcore as dl
from tests.pytorch import assert_close, assert_identical

pytestmark = pytest.mark.usefixtures("device")


def draws(seed, device=None):
    dl.manual_seed(seed)
    return [dl.rand(2, 3, 4, 5, device=device).numpy() for _ in range(2)] + [dl.randperm(50).numpy()]


def test_a_seed_gives_the_same_bits_on_every_device():
    assert_identical(draws(7), draws(7, "numpy"))


def test_draws_differ_from_each_other_and_between_seeds():
    first, second, order = draws(7)
    assert (first != second).all() and (first != draws(2**64 - 1)[0]).all()
    assert sorted(order) == list(range(50)) != list(order)


def test_draws_like_a_tensor():
    x, found = dl.zeros(2, 3, requires_grad=True), []
    for uniform, normal, size in ((dl.rand, dl.randn, x.shape), (dl.rand_like, dl.randn_like, x)):
        dl.manual_seed(0)
        found.append([uniform(size).numpy(), normal(size).numpy()])
    assert_identical(*found)


def test_normal_draws_agree_with_the_reference_and_have_unit_variance():
    dl.manual_seed(3)
    found = dl.randn(20_000).numpy()
    dl.manual_seed(3)
    assert_close(found, dl.randn(20_000, device="numpy"))
    assert abs(found.mean()) < 0.03 and abs(found.std() - 1) < 0.02
    assert abs(np.mean(abs(found) > 2) - 0.0455) < 0.006


def test_whole_numbers_cover_their_range_evenly(device):
    values, counts = np.unique(dl.randint(-2, 3, (5000,)).numpy(), return_counts=True)
    assert values.tolist() == [-2, -1, 0, 1, 2] and abs(counts - 1000).max() < 120
    assert dl.randint(2**31, (2, 50)).max() > 2**30 and dl.randint(1, size=(3,)).tolist() == [0, 0, 0]
