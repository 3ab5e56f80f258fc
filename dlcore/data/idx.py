"""Reads IDX files, MNIST's format, and folders of them that are named as MNIST's are.

A file has two zero bytes, a type, a count of dimensions, their sizes, and big-endian data.
"""

import gzip
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from io import BufferedIOBase
from math import prod
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlcore.backends.host_memory import host_bytes_free
from dlcore.data.dataset import Dataset
from dlcore.data.folders import entries
from dlcore.data.preparation import MAX_CHANNELS
from dlcore.data.targets import MAX_CLASSES
from dlcore.errors import FileError

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES, _ALWAYS_ALLOWED_BYTES = 2**20, 2**24
_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<split>train|t10k|test)[-_.](?P<content>images|labels)([-_.]idx\d?([-_.][a-z]+)?)?(\.gz)?",
    re.IGNORECASE,
)
_DEEPEST_SUBFOLDER = 2  # As in torchvision's `FashionMNIST/raw/`.


def read_idx(path: str | PathLike[str]) -> np.ndarray:
    """Returns the array in the IDX file at `path`, in native byte order. The file may be gzipped."""
    with open(path, "rb") as file:
        try:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FileError(f"cannot read {path}: its gzip data is cut short or damaged ({error})") from None
        except ValueError as error:
            raise FileError(f"cannot read {path} as an IDX file: {error}") from None


def _parse(stream: BufferedIOBase) -> np.ndarray:
    magic = _read(stream, 4, "the header")
    if any(magic[:2]) or magic[2] not in _DTYPES:
        raise ValueError(f"it starts with {bytes(magic)!r}, not with two zero bytes and a known type")
    dtype, dimensions = np.dtype(_DTYPES[magic[2]]), magic[3]
    shape = struct.unpack(f">{dimensions}I", _read(stream, 4 * dimensions, "the list of sizes"))
    declared = f"the declared {dtype.name} array of shape {shape}"
    size = prod(shape) * dtype.itemsize
    if size > _ALWAYS_ALLOWED_BYTES and size > host_bytes_free() // 2:
        raise ValueError(
            f"it is cut short or too large: {declared} needs {size:,} bytes, over half of the free memory"
        )
    data = _read(stream, size, declared)
    if stream.read(1):  # Reading to the end also makes gzip verify its checksum.
        raise ValueError(f"it has more data after {declared}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read(stream: BufferedIOBase, count: int, purpose: str) -> bytearray:
    """Reads `count` bytes in chunks, so that a false size in a header allocates nothing."""
    data = bytearray()
    while len(data) < count:
        chunk = stream.read(min(count - len(data), _CHUNK_BYTES))
        if not chunk:
            raise ValueError(f"it is cut short: {purpose} needs {count:,} bytes, and {len(data):,} are there")
        data += chunk
    return data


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
    elif images.ndim == 4 and images.shape[3] <= MAX_CHANNELS < images.shape[1]:
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] > MAX_CHANNELS or not images.size:
        raise FileError(
            f"expected images in {path}, of shape (N, H, W) or with 1 to {MAX_CHANNELS} channels "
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
    wrong = labels[~np.isin(labels, np.arange(MAX_CLASSES))]
    if wrong.size:
        raise FileError(f"expected labels from 0 to {MAX_CLASSES - 1} in {labels_path}, got {wrong[0]}")
    return images, labels.reshape(-1).astype(np.int64)


def read_idx_folder(folder: Path, classes: Sequence[str] | None = None) -> tuple[Dataset, Dataset | None]:
    """Returns the training split, and the test split or None. `classes` default to numbers."""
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
