"""Nested Python data with arrays in it, as strict JSON beside a flat table of arrays, and back."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir.dtypes import is_float
from dlcore.ops.functions import tensor
from dlcore.ops.tensor import Tensor


def _is_numeric(array: np.ndarray | np.generic) -> bool:
    return array.dtype.kind in "biu" or is_float(array)


def flatten(state: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], Any]:
    """What JSON lacks becomes an object with one key, which starts with `$`."""
    arrays: dict[str, np.ndarray] = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            return {"$tensor": encode(value.numpy(), path)}
        if isinstance(value, np.generic) and _is_numeric(value):
            return {"$scalar": encode(np.asarray(value), path)}
        if isinstance(value, np.ndarray) and _is_numeric(value):
            key = path if path not in arrays else f"{path}#{len(arrays)}"
            arrays[key] = value
            return {"$array": key}
        if isinstance(value, Mapping):
            items = [(key, encode(item, f"{path}.{key}".lstrip("."))) for key, item in value.items()]
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return dict(items)
            return {"$items": [[encode(key, path), item] for key, item in items]}
        if isinstance(value, list | tuple):
            members = [encode(item, f"{path}.{place}") for place, item in enumerate(value)]
            return members if isinstance(value, list) else {"$tuple": members}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if isinstance(value, int | float | str | None):
            return value
        raise UsageError(
            f"a checkpoint holds numbers, strings, arrays, tensors, lists, tuples and dicts, "
            f"but '{path}' is a {type(value).__name__}"
        )

    return arrays, encode(state, "")


def unflatten(arrays: Mapping[str, np.ndarray], encoded: Any) -> Any:
    def decode(value: Any) -> Any:
        match value:
            case list():
                return [decode(item) for item in value]
            case {"$array": key}:
                return arrays[key]
            case {"$tensor": {"$array": key}}:
                return tensor(arrays[key], arrays[key].dtype)
            case {"$scalar": {"$array": key}}:
                return arrays[key][()]
            case {"$items": items}:
                return dict(decode(items))
            case {"$tuple": members}:
                return tuple(decode(members))
            case {"$float": text}:
                return float(text)
            case dict():
                return {key: decode(item) for key, item in value.items()}
        return value

    return decode(encoded)
