"""Faults in layers and losses that other frameworks have shipped."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.nn import functional as F
from tests.pytorch import assert_close, assert_identical, normal

pytestmark = pytest.mark.usefixtures("device")


def image(*rows):
    return dl.tensor(np.array([[rows]], np.float32), requires_grad=True)


def test_the_first_of_equal_maxima_takes_the_gradient():
    x = image([1, 1], [1, 1])
    nn.MaxPool2d(2)(x).sum().backward()
    assert x.grad.flatten().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("cell", range(4))
def test_max_pool_keeps_a_nan_in_any_cell(cell):
    x = np.where(np.arange(4) == cell, np.nan, np.arange(4)).reshape(1, 1, 2, 2)
    assert np.isnan(nn.MaxPool2d(2)(x).item())
    assert np.isnan(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)).predict(x)).all()


def test_max_pool_padding_never_wins():
    x = image([-np.inf, -5])
    assert F.max_pool2d(x, (1, 2), (1, 1), (0, 1)).flatten().tolist() == [-np.inf, -5, -5]


def test_ceil_mode_makes_no_window_of_padding_alone():
    pool = nn.MaxPool2d((1, 2), (1, 2), (0, 1), ceil_mode=True)
    assert pool(image([1, 2, 3, 4, 5])).flatten().tolist() == [1, 3, 5]


@pytest.mark.parametrize(("layer", "shape"), [(nn.BatchNorm1d, (3, 1)), (nn.BatchNorm2d, (1, 1, 1, 3))])
def test_batch_norm_of_large_values_close_together(layer, shape):
    x = np.array([10000, 10001, 10002], np.float32).reshape(shape)
    expected = np.array([-1, 0, 1]).reshape(shape) / np.sqrt(2 / 3 + 1e-5)
    assert_close(layer(1)(x), expected, "eager")
    assert_close(layer(1, track_running_stats=False).predict(x), expected, "fused")


def test_batch_norm_refuses_one_value_per_channel_in_training_only():
    layer = nn.BatchNorm1d(3)
    with pytest.raises(UsageError, match="more than one value per channel"):
        layer(normal(1, 3))
    assert layer.num_batches_tracked.item() == 0
    assert layer.eval()(normal(1, 3)).shape == (1, 3)


@pytest.mark.parametrize(("taps", "stride", "expected"), [(2, 1, [3, 5, 7, 4]), (3, 2, [6, 7])])
def test_spare_same_padding_goes_at_the_end(taps, stride, expected):
    y = F.conv2d(image([1, 2, 3, 4]), dl.ones(1, 1, 1, taps), stride=stride, padding="same")
    assert y.flatten().tolist() == expected


def test_dropout_of_everything():
    layer, x = nn.Dropout(1.0), dl.tensor([1.0, 2.0], requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == [0, 0]
    assert layer.eval()(x).tolist() == [1, 2]


def test_dropout_is_inverted_and_backward_uses_the_same_mask():
    dl.manual_seed(0)
    x = dl.ones(100, 100, requires_grad=True)
    y = F.dropout(x, 0.75)
    y.sum().backward()
    assert set(np.unique(y.numpy())) == {0, 4} and abs(y.mean().item() - 1) < 0.06
    assert_identical(x.grad.numpy(), y.numpy())


def test_dropout_masks_differ_between_layers_and_calls_but_not_devices():
    def masks(device):
        dl.manual_seed(0)
        x, first, second = dl.ones(2, 3, 4, 5, device=device), nn.Dropout(), nn.Dropout()
        return [layer(x).numpy().tobytes() for layer in (first, second, first)]

    assert len(set(masks(None))) == 3
    assert masks(None) == masks("numpy")


@pytest.mark.parametrize(
    ("logits", "target", "loss", "gradient"),
    [
        ([1e8, 1e8], 1, np.log(2), [0.5, -0.5]),
        ([1000, 0], 1, 1000.0, [1, -1]),
        ([-np.inf, 0, 0], [0.0, 1.0, 0.0], np.log(2), [0, -0.5, 0.5]),
        ([-np.inf, 0, 0], 1, np.log(2), [0, -0.5, 0.5]),
        ([1, 2], -100, 0.0, [0, 0]),
    ],
)
def test_cross_entropy_at_the_extremes(logits, target, loss, gradient):
    x = dl.tensor([logits], np.float32, requires_grad=True)
    found = nn.CrossEntropyLoss()(x, dl.tensor([target]))
    found.backward()
    assert_close(found, loss)
    assert_close(x.grad, np.array([gradient], float))


def test_mse_of_a_column_against_a_list_does_not_broadcast():
    column = dl.tensor([[1.0], [2.0], [3.0]])
    assert nn.MSELoss()(column, dl.tensor([1, 2, 3])).item() == 0
    assert nn.MSELoss()(column.flatten(), column).item() == 0


def test_a_tensor_past_the_size_limit_is_refused():
    with pytest.raises(UsageError, match="the limit is 2,147,483,647"):
        dl.zeros(2**16, 1) + dl.zeros(2**15)
    with pytest.raises(UsageError, match=r"Conv2d.*the limit is"):
        nn.Conv2d(1, 64, 1, padding=2**12)(normal(1, 1, 1, 1))
