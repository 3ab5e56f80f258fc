"""Image filters, against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal

import dlcore as dl
from dlcore import filters
from dlcore.errors import UsageError
from tests.backends.oracle import assert_close, sample

PHOTO = sample((3, 21, 34), "uint8")
SCIPY_MODES = {"edge": "nearest", "reflect": "mirror", "zeros": "constant"}


def test_a_patch_worked_by_hand(device):
    patch, kernel = [[3, 3, 0], [5, 2, 2], [2, 2, 0]], [[1, 1, 0], [2, 0, -1], [-2, 1, 3]]
    assert filters.apply(patch, kernel, "valid").tolist() == [[12]]
    assert filters.apply(patch, kernel)[1, 1] == 12


@given(st.integers(0, 8), st.none() | st.floats(0.01, 100))
def test_low_pass_sums_to_one_and_high_pass_to_zero(radius, sigma):
    assert filters.low_pass(2 * radius + 1, sigma).sum() == pytest.approx(1, abs=1e-12)
    assert filters.high_pass(2 * radius + 1, sigma).sum() == pytest.approx(0, abs=1e-12)


def test_blurs_and_edges(device):
    exact, how = PHOTO.astype(float), {"mode": "nearest", "axes": (1, 2)}
    mean = ndimage.uniform_filter(exact, 3, **how)
    assert_close(filters.apply(PHOTO, filters.low_pass()), mean)
    assert_close(filters.apply(PHOTO, filters.high_pass()), exact - mean)
    gaussian = ndimage.gaussian_filter(exact, 1.5, radius=4, **how)
    assert_close(filters.apply(PHOTO, filters.low_pass(9, sigma=1.5)), gaussian)


@pytest.mark.parametrize("padding", filters.PADDINGS)
@pytest.mark.parametrize(("shape", "taps"), [((9, 14), (3, 3)), ((2, 3, 8, 7), (4, 1)), ((2, 6, 9), (5, 2))])
def test_any_kernel(device, padding, shape, taps):
    x, kernel = sample(shape), sample(taps)
    stacked = kernel.reshape((1,) * (x.ndim - 2) + taps).astype(float)
    if padding == "valid":
        expected = signal.correlate(x, stacked, "valid")
    else:
        origin = [n % 2 - 1 for n in stacked.shape]
        expected = ndimage.correlate(x.astype(float), stacked, mode=SCIPY_MODES[padding], origin=origin)
    assert_close(filters.apply(x, kernel, padding), expected)


def test_tensors_have_gradients(device):
    x, kernel = (dl.tensor(sample(shape), requires_grad=True) for shape in [(2, 5, 6), (3, 3)])
    upstream = sample((2, 5, 6), seed=1)
    filters.apply(x, kernel).backward(upstream)
    # The result is linear in each, so a gradient times any direction is the result for that direction.
    other_x, other_kernel = sample(x.shape, seed=2), sample(kernel.shape, seed=2)
    for found, pair in [
        (x.grad * other_x, (other_x, kernel)),
        (kernel.grad * other_kernel, (x, other_kernel)),
    ]:
        images, weights = (np.asarray(part, float) for part in pair)
        expected = ndimage.correlate(images, weights[None], mode="nearest") * upstream
        assert float(found.sum()) == pytest.approx(expected.sum(), abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: filters.low_pass(4), "size to be odd"),
        (lambda: filters.high_pass(3, 0), "high_pass: expected sigma to be above 0"),
        (lambda: filters.apply(PHOTO, [1, 2, 1]), r"a kernel of shape \(height, width\)"),
        (lambda: filters.apply(PHOTO[0, 0], [[1]]), r"images of shape \(H, W\)"),
        (lambda: filters.apply(PHOTO.transpose(1, 2, 0), [[1]]), "move the colours"),
        (lambda: filters.apply(PHOTO, [[1]], "wrap"), "one of edge, reflect, zeros, valid"),
        (lambda: filters.apply(PHOTO, np.ones((30, 3)), "valid"), "at least 30 x 3"),
    ],
)
def test_mistakes_are_named(call, message, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    with pytest.raises(UsageError, match=message):
        call()
