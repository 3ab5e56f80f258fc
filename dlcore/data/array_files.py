"""Reads NPY and NPZ files. Headers are checked before anything is allocated, and nothing is unpickled."""

import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from dlcore.backends.host_memory import host_bytes_free
from dlcore.data import streams
from dlcore.data.notes import some
from dlcore.errors import FileError

ARRAY_SUFFIXES = (".npy", ".npz")
MAX_ARRAYS = 1000
_ROLES = {
    "x": ("x", "images", "imgs", "inputs", "features", "data", "arr0"),
    "y": ("y", "labels", "label", "targets", "target", "arr1"),
}
_SPLITS = {"train": "train", "training": "train", "test": "test", "val": "validation", "valid": "validation"}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        *(OSError, ValueError, EOFError, TypeError, SyntaxError, RuntimeError, OverflowError),
        *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
    ) as error:
        raise FileError(
            f"cannot read the arrays in {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _declared_bytes(file: IO[bytes], available: int) -> int:
    """Checks an NPY header, and returns the size of the array that it declares."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        raise ValueError(f"it holds {dtype} values, not numbers or text. Objects are never unpickled")
    size = prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or size > available - file.tell():
        raise ValueError(f"it is cut short: it declares {dtype} of shape {shape}, in {available:,} bytes")
    file.seek(0)
    return size


def read_npy(path: Path) -> np.ndarray:
    """Reads an NPY file, or memory-maps it if it is too large for memory."""
    with _reading(path), open(path, "rb") as file:
        if streams.fits_in_memory(_declared_bytes(file, path.stat().st_size)):
            return npy.read_array(file, allow_pickle=False)
        return np.load(path, mmap_mode="r", allow_pickle=False)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Returns an NPZ file's arrays by name: those that `role_of` recognises, or its only one."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
        if len(members) > MAX_ARRAYS:
            raise ValueError(f"it has {len(members):,} arrays, and the limit is {MAX_ARRAYS:,}")
        wanted = {name: member for name, member in members.items() if role_of(name) or len(members) == 1}
        if not wanted:
            raise ValueError(f"expected arrays called x and y, or x_train and so on, got {some(members)}")
        if (size := sum(member.file_size for member in wanted.values())) > host_bytes_free() // 2:
            raise ValueError(
                f"they unpack to {size:,} bytes, over half of the free memory. NPY files have no such limit"
            )
        arrays = {}
        for name, member in wanted.items():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name!r} is packed in a way that NumPy never writes")
            with archive.open(member) as file:
                _declared_bytes(file, member.file_size)
                arrays[name] = npy.read_array(file, allow_pickle=False)
        return arrays


def role_of(name: str) -> tuple[str, str] | None:
    """Returns the split and the role that an array's name gives, as ("test", "y") for `test_labels`."""
    words = re.split(r"[-_. ]+", name.lower().replace("arr_", "arr").replace("validation", "val"))
    splits = [_SPLITS[word] for word in words if word in _SPLITS]
    rest = "".join(word for word in words if word not in _SPLITS)
    role = next((role for role, names in _ROLES.items() if rest in names), None)
    return None if role is None or len(splits) > 1 else (splits[0] if splits else "train", role)
