import hashlib

import numpy as np
import pytest

import dlcore as dl
from dlcore.errors import FileError, UsageError
from tests.data.files import IMAGES, LABELS, write_idx, write_split


def test_fashion_mini_is_the_start_of_fashion_mnist():
    train, test = dl.data.load("fashion-mini")
    image, label = train[0]
    assert (len(train), len(test), image.shape, image.dtype) == (6000, 1000, (1, 28, 28), np.uint8)
    assert train.classes[label] == "Ankle boot"
    assert test.classes == train.classes
    content = b"".join(array.astype(np.uint8).tobytes() for part in (train, test) for array in part.arrays())
    assert hashlib.sha256(content).hexdigest()[:16] == "6f8596ccb3e4234b"


@pytest.mark.parametrize(
    "patterns",
    [
        ["{split}-{content}-idx{n}-ubyte"],
        ["{split}-{content}-idx{n}-ubyte.gz"],
        ["{split}-{content}.idx{n}-ubyte"],
        ["{split}-{content}-IDX{n}-UBYTE.GZ"],
        ["emnist-digits-{split}-{content}-idx{n}-ubyte"],
        ["{split}-{content}-idx{n}-ubyte", "{split}-{content}-idx{n}-ubyte.gz"],
        ["{split}-{content}-idx{n}-ubyte/{split}-{content}.idx{n}-ubyte"],
        ["{split}-{content}-idx{n}-ubyte/{split}-{content}-idx{n}-ubyte", "{split}-{content}.idx{n}-ubyte"],
        ["FashionMNIST/raw/{split}-{content}-idx{n}-ubyte"],
        ["{split}/{split}-{content}-idx{n}-ubyte"],
        ["a/{split}-{content}-idx{n}-ubyte", "__MACOSX/{split}-{content}", "a/._{split}-{content}"],
    ],
    ids=" and ".join,
)
def test_finds_the_files_however_they_were_unpacked(tmp_path, patterns):
    for pattern in patterns:
        for split, count in (("train", 30), ("t10k", 6)):
            for content, array in (("images", IMAGES), ("labels", LABELS)):
                write_idx(
                    tmp_path / pattern.format(split=split, content=content, n=array.ndim), array[:count]
                )
    train, test = dl.data.load(tmp_path)
    np.testing.assert_array_equal(train.arrays()[0], IMAGES[:, None], strict=True)
    assert test.arrays()[1].tolist() == [0, 1, 2, 0, 1, 2]
    assert train.classes == test.classes == ["0", "1", "2"]


def test_no_test_split(tmp_path):
    write_split(tmp_path / "other", "t10k")
    train, test = dl.data.load(str(write_split(tmp_path, "train")))
    assert (len(train), test) == (30, None)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_colour_images_become_channels_first(tmp_path, order):
    images = np.stack([IMAGES, IMAGES // 2, IMAGES // 3], axis=1)
    train, _ = dl.data.load(write_split(tmp_path, "train", images.transpose(order)))
    np.testing.assert_array_equal(train.arrays()[0], images)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("t10k-labels-idx1-ubyte", LABELS[:-1], r"each of 30 images .* got shape \(29,\)"),
        ("t10k-labels-idx1-ubyte", LABELS + 1, "include 3, a class that no training image has"),
        ("train-labels-idx1-ubyte", LABELS.astype(np.int8) - 1, "labels from 0 to 65535 .* got -1"),
        ("train-labels-idx1-ubyte", LABELS / 2, "got 0.5"),
        ("train-images-idx3-ubyte", LABELS, r"expected images .* got shape \(30,\)"),
        ("t10k-images-idx3-ubyte", IMAGES[:, 1:], "like the training images"),
        ("k49-train-images-idx3-ubyte", IMAGES, "several datasets .*k49-train"),
    ],
)
def test_files_that_do_not_belong_together_are_named(tmp_path, name, array, message):
    write_split(write_split(tmp_path, "train"), "t10k")
    write_idx(tmp_path / name, array)
    with pytest.raises(FileError, match=message):
        dl.data.load(tmp_path)


def test_missing_things_are_named(tmp_path):
    with pytest.raises(FileError, match=r"expected one of fashion-mini, mnist, .* does not exist"):
        dl.data.load(tmp_path / "absent")
    with pytest.raises(FileError, match=r"expected a folder of images or of IDX files"):
        dl.data.load(tmp_path)
    lone_file = write_idx(write_split(tmp_path, "train") / "t10k-images-idx3-ubyte", IMAGES)
    with pytest.raises(FileError, match=r"no test labels .* t10k-labels-idx1-ubyte"):
        dl.data.load(tmp_path)
    with pytest.raises(FileError, match="give the folder that holds it"):
        dl.data.load(lone_file)


def test_split_is_seeded_stratified_and_loses_nothing():
    data = dl.data.Dataset(np.arange(100), np.arange(100) // 25, "abcd")
    rest, held = data.split(0.2, seed=1)
    assert np.bincount(held.arrays()[1]).tolist() == [5] * 4
    assert sorted(x for part in (rest, held) for x, _ in part) == list(range(100))
    assert held.classes == ["a", "b", "c", "d"]
    assert list(data.split(0.2, seed=1)[1]) == list(held) != list(data.split(0.2, seed=2)[1])


def test_changing_a_sample_leaves_the_dataset_alone():
    data = dl.data.Dataset(np.ones((2, 3)), np.zeros(2, int), ["a"])
    data[0][0][:] = 0
    assert data.arrays()[0].all()


def test_inputs_and_labels_must_match():
    with pytest.raises(UsageError, match="same number of samples"):
        dl.data.Dataset(IMAGES, LABELS[1:], "abc")
