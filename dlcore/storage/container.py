"""The file format: safetensors, with a version, a checksum and a description in one metadata entry."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.atomic import write_atomically
from dlcore.errors import DamagedFileError, FileError
from dlcore.ir.dtypes import BFLOAT16, numpy_dtype
from dlcore.storage.migration import migrate_model

FORMAT = 2
# One entry, because safetensors writes several in a random order, and equal models should give equal files.
_ENTRY = "dlcore"


def _as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=np.generic.item)


def _checksum(arrays: Mapping[str, np.ndarray], description: Any) -> str:
    keys = sorted(arrays)
    layout = [(key, arrays[key].dtype.name, arrays[key].shape) for key in keys]
    digest = hashlib.sha256(_as_json([description, layout]).encode())
    for key in keys:
        digest.update(arrays[key].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(path: Path, arrays: Mapping[str, np.ndarray], description: Any) -> None:
    from safetensors.numpy import save

    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    entry = {"format": FORMAT, "sha256": _checksum(arrays, description), "description": description}
    write_atomically(path, save(arrays, {_ENTRY: _as_json(entry)}))


def read(path: Path) -> tuple[dict[str, np.ndarray], Any]:
    """The arrays and the description, which is None in a safetensors file that another program wrote."""
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # safetensors would call a folder or a forbidden file missing.
    try:
        with safe_open(path, framework="numpy") as file:
            text = (file.metadata() or {}).get(_ENTRY)
            entry = None if text is None else _parse_entry(path, text)
            arrays = {key: _read_array(path, file, key) for key in file.offset_keys()}
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged, or is no safetensors file ({error})") from None
    if entry is None:
        return arrays, None
    if entry.get("sha256") != _checksum(arrays, entry.get("description")):
        raise DamagedFileError(f"{path} is damaged: its contents do not match their checksum")
    migrate_model(entry.get("description"), entry["format"])
    return arrays, entry.get("description")


def _parse_entry(path: Path, text: str) -> dict[str, Any]:
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError):
        entry = None
    if not isinstance(entry, dict) or type(entry.get("format")) is not int or entry["format"] < 1:
        raise DamagedFileError(f"{path} is damaged: its metadata cannot be read")
    check_format(path, entry["format"])
    return entry


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise FileError(
            f"{path} has format {version}, and this dlcore reads up to format {FORMAT}: "
            "it needs a newer dlcore"
        )


def _read_array(path: Path, file: Any, key: str) -> np.ndarray:
    found = file.get_slice(key)
    if found.get_dtype() == "BF16":
        numpy_dtype(BFLOAT16)  # safetensors asks NumPy for it by name.
    try:
        return file.get_tensor(key)
    except (TypeError, AttributeError, ValueError):  # float8, or too many dimensions
        raise FileError(
            f"cannot read '{key}' in {path}: NumPy has no {found.get_dtype()} array of shape "
            f"{tuple(found.get_shape())}. Save the weights as float32"
        ) from None
