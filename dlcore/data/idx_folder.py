"""A folder of IDX files that are named as MNIST's are."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlcore.data.dataset import Dataset
from dlcore.data.folders import entries
from dlcore.data.idx import read_idx
from dlcore.data.preparation import MOST_CHANNELS
from dlcore.data.targets import MOST_CLASSES
from dlcore.errors import FileError

_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<split>train|t10k|test)[-_.](?P<content>images|labels)([-_.]idx\d?([-_.][a-z]+)?)?(\.gz)?",
    re.IGNORECASE,
)
_DEEPEST_SUBFOLDER = 2  # As in torchvision's `FashionMNIST/raw/`.


class _File(NamedTuple):
    path: Path
    home: Path  # The folder that it belongs to.
    prefix: str
    split: str
    content: str


def _search(folder: Path, depth: int) -> Iterator[_File]:
    folders, files = entries(folder)
    for inner in folders if depth else ():
        yield from _search(inner, depth - 1)
    for path in files:
        if match := _NAME.fullmatch(path.name):
            # Some unzippers put each file in a folder that has the archive's name.
            home = folder.parent if _NAME.fullmatch(folder.name) else folder
            split = "train" if match["split"].lower() == "train" else "test"
            yield _File(path, home, match["prefix"].lower(), split, match["content"].lower())


def is_idx_name(path: Path) -> bool:
    return bool(
        _NAME.fullmatch(path.name) or re.search(r"[-_.]idx\d?([-_.]u?byte)?(\.gz)?$", path.name.lower())
    )


def holds_idx(folder: Path) -> bool:
    return any(_search(folder, _DEEPEST_SUBFOLDER))


def _choose(folder: Path, files: Sequence[_File], split: str, content: str) -> Path:
    found = [file for file in files if (file.split, file.content) == (split, content)]
    if not found:
        usual = f"{'t10k' if split == 'test' else split}-{content}-idx{3 if content == 'images' else 1}-ubyte"
        raise FileError(
            f"found no {split} {content} in {folder}: expected a file such as {usual} or {usual}.gz"
        )
    if len({(file.home, file.prefix) for file in found}) > 1:
        listed = ", ".join(str(file.path.relative_to(folder)) for file in found)
        raise FileError(f"{folder} holds several datasets ({listed}): give a folder with just one")
    # An archive beside its unpacked copy is the one that has a checksum.
    return max((file.path for file in found), key=lambda path: path.suffix.lower() == ".gz")


def _read_images(path: Path) -> np.ndarray:
    images = read_idx(path)
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[3] <= MOST_CHANNELS < images.shape[1]:
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] > MOST_CHANNELS or not images.size:
        raise FileError(
            f"expected images in {path}, of shape (N, H, W) or with 1 to {MOST_CHANNELS} channels "
            f"before or after H and W, got shape {images.shape}"
        )
    return np.ascontiguousarray(images, np.uint8 if images.dtype == np.uint8 else np.float32)


def _read_split(folder: Path, files: Sequence[_File], split: str) -> tuple[np.ndarray, np.ndarray]:
    images_path, labels_path = (_choose(folder, files, split, content) for content in ("images", "labels"))
    images, labels = _read_images(images_path), read_idx(labels_path)
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise FileError(
            f"expected one label in {labels_path} for each of {len(images)} images in {images_path.name}, "
            f"got shape {labels.shape}"
        )
    wrong = labels[~np.isin(labels, np.arange(MOST_CLASSES))]
    if wrong.size:
        raise FileError(f"expected labels from 0 to {MOST_CLASSES - 1} in {labels_path}, got {wrong[0]}")
    return images, labels.reshape(-1).astype(np.int64)


def read_idx_folder(folder: Path, classes: Sequence[str] | None = None) -> tuple[Dataset, Dataset | None]:
    """The training split, and the test split if there is one. Classes are named by number unless given."""
    files = list(_search(folder, _DEEPEST_SUBFOLDER))
    files = [file for file in files if file.home == folder] or files
    x, y = _read_split(folder, files, "train")
    classes = classes or [str(label) for label in range(y.max() + 1)]
    if all(file.split == "train" for file in files):
        return Dataset(x, y, classes, prefix="train sample "), None
    test_x, test_y = _read_split(folder, files, "test")
    if test_x.shape[1:] != x.shape[1:] or test_x.dtype != x.dtype:
        raise FileError(
            f"expected the test images in {folder} to be {x.dtype} of shape {x.shape[1:]} like the training "
            f"images, got {test_x.dtype} of shape {test_x.shape[1:]}"
        )
    if unseen := np.setdiff1d(test_y, y).tolist():
        raise FileError(
            f"the test labels in {folder} include {unseen[0]}, a class that no training image has"
        )
    return Dataset(x, y, classes, prefix="train sample "), Dataset(
        test_x, test_y, classes, prefix="test sample "
    )
