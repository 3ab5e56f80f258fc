"""Writing data files for tests."""

import gzip
import struct
from pathlib import Path

import numpy as np
from PIL import Image

TYPE_CODES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}
IMAGES = np.random.default_rng(0).integers(256, size=(30, 12, 14), dtype=np.uint8)
LABELS = np.arange(30, dtype=np.uint8) % 3


def idx_bytes(array: np.ndarray) -> bytes:
    header = struct.pack(f">xxBB{array.ndim}I", TYPE_CODES[array.dtype.name], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx(path: Path, array: np.ndarray) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(idx_bytes(array)) if path.suffix.lower() == ".gz" else idx_bytes(array))
    return path


def write_split(folder: Path, split: str, images: np.ndarray = IMAGES, labels: np.ndarray = LABELS) -> Path:
    write_idx(folder / f"{split}-images-idx3-ubyte", images)
    write_idx(folder / f"{split}-labels-idx1-ubyte", labels)
    return folder


def write_image(path: Path, pixels: np.ndarray, **options) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_photos(folder: Path, classes="abc", count: int = 4, side: int = 12) -> Path:
    """Noise, which is brighter for a class whose name comes later in the alphabet."""
    for name in classes:
        rng = np.random.default_rng(list(name.encode()))
        for number in range(count):
            pixels = rng.integers(40, size=(side, side, 3)) + ord(name[0]) % 4 * 60
            write_image(folder / name / f"{number}.png", pixels.astype(np.uint8))
    return folder


def write_table(path: Path, text: str) -> Path:
    path.write_bytes(text.encode())
    return path
