"""Reads CIFAR-10's binary batches: for each image, a label and then three planes of 32x32 bytes."""

from pathlib import Path

import numpy as np

from dlcore.backends.host_memory import host_bytes_free
from dlcore.data.dataset import Dataset
from dlcore.errors import FileError

_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
_TRAINING, _TEST = [f"data_batch_{number}.bin" for number in range(1, 6)], ["test_batch.bin"]


def holds_cifar(folder: Path) -> bool:
    if (folder / "data_batch_1").is_file():
        raise FileError(f"{folder} holds CIFAR's pickles, which are never loaded: use its binary version")
    return (folder / _TRAINING[0]).is_file()


def read_cifar(folder: Path) -> tuple[Dataset, Dataset]:
    return _read_split(folder, _TRAINING, "train"), _read_split(folder, _TEST, "test")


def _read_split(folder: Path, names: list[str], split: str) -> Dataset:
    batches = [_read_batch(folder / name) for name in names]
    x, y = (np.concatenate([batch[field] for batch in batches]) for field in ("image", "label"))
    return Dataset(x, y.astype(np.int64), _CLASSES, prefix=f"{split} sample ")


def _read_batch(path: Path) -> np.ndarray:
    size = path.stat().st_size if path.is_file() else 0
    if not size or size % _RECORD.itemsize or size > host_bytes_free() // 16:
        raise FileError(f"expected records of {_RECORD.itemsize:,} bytes in {path}, got {size:,} bytes")
    records = np.fromfile(path, _RECORD)
    if (label := records["label"].max()) >= len(_CLASSES):
        raise FileError(f"expected labels from 0 to {len(_CLASSES) - 1} in {path}, got {label}")
    return records
