"""Tuples, targets, settings and text."""

import re

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.augment import Compose, Crop, Cutout, Flip, Noise, Rotate, Scale, Translate, parse, preview
from dlcore.context import context
from dlcore.errors import GradientError, UsageError
from dlcore.ir import build
from dlcore.ir.resampling import Resample
from dlcore.ops.shard import Shard
from dlcore.parity import check_parity
from tests.backends.oracle import sample
from tests.parity.cases import images, small_cnn
from tests.parity.faults import Faulty, Twin, changing

X = sample((12, 3, 8, 10))
LABELS = np.arange(12)
MASK = sample((12, 8, 10), "uint8")


def everything():
    return [Flip(), Rotate(), Scale(), Crop(), Translate(), Noise(), Cutout()]


def test_image_inputs_move_together_and_others_stay(device):
    table = sample((12, 4))
    moved = preview([Flip(), Rotate(30)], X)
    (first, same, second), labels = preview([Flip(), Rotate(30)], (X, table, X[:, :1]), LABELS)
    for actual, expected in [(first, moved), (same, table), (second, moved[:, :1]), (labels, LABELS)]:
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_inputs_can_be_chosen(device):
    small = X[..., :5]
    with pytest.raises(UsageError, match=r"one size, got \(8, 10\) and \(8, 5\)"):
        preview([Flip()], (X, small))
    kept, flipped = preview(Compose([Flip(1)], inputs=[1]), (X, small))
    np.testing.assert_array_equal(kept, X)
    np.testing.assert_array_equal(flipped, small[..., ::-1])


def test_an_image_target_moves_but_gets_no_noise(device):
    moves = [Rotate(30), Crop(6, resize=False)]
    noisy, clean = preview([*moves, Noise(), Cutout()], X, X)
    np.testing.assert_array_equal(clean, preview(moves, X))
    assert (noisy != clean).mean() > 0.8


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool"])
def test_a_mask_keeps_its_labels_and_stays_aligned(device, dtype):
    x = np.zeros((12, 1, 16, 16), np.float32)
    x[:, :, 3:9, 2:13] = 1
    moved, mask = preview([Flip(), Rotate(45), Scale(), Translate()], x, (7 * x[:, 0]).astype(dtype))
    assert (mask.dtype, mask.shape) == (dtype, (12, 16, 16))
    assert set(mask.ravel()) == {0, 1 if dtype == "bool" else 7}
    # The nearest pixel has at least a quarter of the weight.
    assert (moved[:, 0][mask != 0] >= 0.25).all()
    assert (moved[:, 0][mask == 0] <= 0.75).all()


def test_a_target_has_its_own_fill(device):
    x, mask = np.ones((12, 1, 6, 6), np.float32), np.full((12, 6, 6), 3)
    moved, labels = preview(Compose([Translate(2, fill=255)], target_fill=-100), x, mask)
    np.testing.assert_array_equal(labels, np.where(moved[:, 0] == 255, -100, 3))
    assert (labels == -100).any()


@pytest.mark.parametrize("shape", [(3, 16, 20), (8, 10, 3), (240,), (80,), (5, 7)])
def test_a_target_that_cannot_follow_is_refused_unless_it_is_left_alone(shape):
    y = sample((12, *shape))
    with pytest.raises(UsageError, match=re.escape(f"a target of shape {y.shape} cannot move")):
        preview([Flip()], X, y, device="numpy")
    for augment in (Compose([Flip()], targets=[]), [Noise()]):
        np.testing.assert_array_equal(preview(augment, X, y, device="numpy")[1], y)


def test_a_function_is_not_trusted_with_image_targets(device):
    np.testing.assert_array_equal(preview([Flip(1), lambda x: 2 * x], X, LABELS)[0], 2 * X[..., ::-1])
    with pytest.raises(UsageError, match="would not follow an augmentation of your own"):
        preview([lambda x: x.flip(3)], X, X)
    _, target = preview(Compose([Flip(1), lambda x: 2 * x], targets=[0]), X, X)
    np.testing.assert_array_equal(target, X[..., ::-1])


def test_choices_are_those_of_the_reference(device):
    exact = [Flip(), Crop(padding=1), Translate(), Cutout()]
    np.testing.assert_array_equal(preview(exact, X), preview(exact, X, device="numpy"))
    np.testing.assert_allclose(preview(everything(), X), preview(everything(), X, device="numpy"), atol=1e-4)


def test_a_rank_gets_the_choices_of_its_own_samples(device):
    whole = preview(everything(), X)
    with context.using(shard=Shard(counts=(5, 7), rank=1)):
        part = preview(everything(), X[5:])
    np.testing.assert_allclose(part, whole[5:], atol=1e-5)


def test_as_a_layer_it_acts_in_training_alone(device):
    layer = Compose([Flip(), Translate()])
    assert not np.array_equal(layer(X).numpy(), layer(X).numpy())
    np.testing.assert_array_equal(layer.predict(X), X)
    np.testing.assert_array_equal(Noise().eval()(X).numpy(), X)
    with pytest.raises(GradientError, match="no gradient flows"):
        layer(dl.tensor(X, requires_grad=True))


def test_parity_finds_a_wrong_resampling():
    fault = changing(
        lambda op: isinstance(op.primitive, Resample), lambda x: build.elementwise(lambda x: x * 1.0001, x)
    )
    model = nn.Sequential({"turn": Rotate(), "rest": small_cnn()})
    assert check_parity(model, *images(4), devices=[Faulty(fault), "numpy"]).first_failure.layer == "turn"


@pytest.mark.slow
def test_parity_raises_no_false_alarm(device):
    model = nn.Sequential(Compose(everything()), small_cnn())
    assert check_parity(model, *images(4), devices=[Twin(device), "numpy"]).worst.shard < 0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Flip(2), "Flip: expected p to be between 0 and 1"),
        (lambda: Flip(direction="up"), '"horizontal" or "vertical"'),
        (lambda: setattr(Flip(), "p", -1), "between 0 and 1"),
        (lambda: Translate(0.1), "a whole number"),
        (lambda: Translate(2**40), "at most 1,048,576 pixels"),
        (lambda: Rotate((10, -10)), r"\(low, high\)"),
        (lambda: Rotate(float("nan")), r"\(low, high\)"),
        (lambda: Rotate(fill="wrap"), '"edge" or "reflect"'),
        (lambda: Scale(1.2), "a fraction below 1"),
        (lambda: Scale((0, 1)), "factors"),
        (lambda: Noise(10), "std= takes the data's own units"),
        (lambda: Noise(0.1, std=1), "since std is given"),
        (lambda: Cutout(0), "at least 1"),
        (lambda: Compose([Flip]), "an instance such as"),
        (lambda: Compose(Flip()), "a list such as"),
        (lambda: preview([Crop(11)], X), r"within images of \(8, 10\)"),
        (lambda: preview([Flip()], X[:, 0]), r"\(N, C, H, W\), got shape \(12, 8, 10\)"),
        (lambda: preview([Noise()], X[:, 0, 0]), r"Noise\(std=...\)"),
        (lambda: preview([lambda x: None], X), "to return a tensor"),
        (lambda: preview(Compose([Flip()], inputs=[1]), X), "positions below 1"),
        (lambda: preview(Compose([Rotate()], target_fill=-1), X, MASK), "uint8 can hold, got -1"),
        (lambda: preview(Compose([Rotate()], target_fill=255), X, MASK > 0), "bool can hold, got 255"),
        (lambda: preview(Compose([Rotate()], target_fill=0.5), X, MASK), "uint8 can hold, got 0.5"),
        (lambda: parse("flip,blur"), "from flip, rotate, .* got 'blur'"),
        (lambda: parse("rotate=much"), "a number after rotate="),
        (lambda: parse("translate=1.5"), "Translate: expected pixels to be a whole number"),
    ],
)
def test_mistakes_are_named(make, message, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    with pytest.raises(UsageError, match=message):
        make()


def test_text_names_augmentations():
    found = parse("Flip, translate=3,rotate:7.5, scale,crop=24,noise=0.05,cutout=8")
    expected = [Flip(), Translate(3), Rotate(7.5), Scale(), Crop(24), Noise(0.05), Cutout(8)]
    assert [(type(one), vars(one)) for one in found] == [(type(one), vars(one)) for one in expected]
    assert parse("none") == parse("") == []
