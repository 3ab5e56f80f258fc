"""Near copies of images and arrays stay on one side of a split, and distinct samples are no copies."""

import numpy as np
import pytest

from dlcore.data import image_folder, load
from dlcore.data.groups import seen_in_training
from tests.data.files import write_image, write_split
from tests.data.test_leaks import picture


def assert_groups_are(data, originals):
    assert len(set(data.groups)) == len(set(zip(data.groups, originals, strict=True))) == len(set(originals))


def noisy(images):
    return (images + np.random.default_rng(0).integers(-1, 2, images.shape)).clip(0, 255).astype(np.uint8)


def pictures(count, side):
    return np.stack([picture(number, 5).resize((side, side)) for number in range(count)])


def test_many_copies_of_each_photo(tmp_path):
    for number, pixels in enumerate(pictures(8, 32)):
        for quality in range(70, 90):
            write_image(tmp_path / "ab"[number % 2] / f"{number}-{quality}.jpg", pixels, quality=quality)
    data = image_folder(tmp_path)
    assert_groups_are(data, [name[-len("0-70.jpg")] for name in data.names])


@pytest.mark.parametrize("kind", ["images", "features"])
@pytest.mark.parametrize("copies", [3, 20])
def test_near_copies_in_arrays(tmp_path, kind, copies):
    rng, originals = np.random.default_rng(0), np.arange(40).repeat(copies)
    x = rng.normal(size=(40, 128))[originals] + rng.normal(0, 0.01, (len(originals), 128))
    np.savez(
        tmp_path / "a.npz", x=noisy(pictures(40, 16)[originals]) if kind == "images" else x, y=originals % 2
    )
    assert_groups_are(load(tmp_path / "a.npz")[0], originals)


def test_an_idx_test_split_that_copies_training_images(tmp_path):
    images, labels = pictures(60, 16)[..., 0], np.arange(60, dtype=np.uint8) % 2
    write_split(tmp_path, "train", images[:40], labels[:40])
    write_split(tmp_path, "t10k", noisy(images[30:]), labels[30:])
    assert seen_in_training(*load(tmp_path)).tolist() == [True] * 10 + [False] * 20
    assert not seen_in_training(*load(tmp_path, version=1)).any()


def test_real_clothes_are_no_copies():
    train, test = load("fashion-mini")
    train.finds_groups = test.finds_groups = True
    assert not seen_in_training(train, test).any()


def test_a_small_object_before_a_fixed_camera_makes_another_photo(tmp_path):
    frames = pictures(30, 48).repeat(3, 0) // 2
    for number, frame in enumerate(frames):
        corner = 4 + 15 * (number % 3)
        frame[corner : corner + 3, corner : corner + 3] = 255
    for number, frame in enumerate(noisy(frames)):
        write_image(tmp_path / "ab"[number % 2] / f"{number}.png", frame)
    assert len(set(image_folder(tmp_path, 16).groups)) == len(frames)
