"""Converts Python and NumPy data to the dtypes that tensors have, refusing what would be lost on the way."""

from math import inf
from typing import Any

import numpy as np

from dlcore.compiler.storage import DTYPE_NAMES
from dlcore.errors import UsageError
from dlcore.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    INTEGERS,
    NARROW_FLOATS,
    TENSOR_DTYPES,
    is_float,
    numpy_dtype,
)
from dlcore.ops.capsules import numpy_from_dlpack

_RANGES: dict[str, tuple[float, float]] = {
    BOOL: (-inf, inf),
    **{name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in INTEGERS},
    **{name: (float(np.finfo(name).min), float(np.finfo(name).max)) for name in (FLOAT16, FLOAT32, FLOAT64)},
    BFLOAT16: (-(2.0**128 - 2.0**120), 2.0**128 - 2.0**120),
}


def dtype_name(dtype: Any) -> str:
    """Returns the name of a tensor dtype, given as its name or as anything that `np.dtype` takes."""
    try:
        return DTYPE_NAMES[numpy_dtype(dtype) if type(dtype) is str else np.dtype(dtype)]
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"expected one of the dtypes {', '.join(TENSOR_DTYPES)}, got {dtype!r}") from None


def check_range(number: float, dtype: str) -> None:
    """Raises if a Python number would overflow `dtype`. Floats and bools take NaN and infinities."""
    low, high = _RANGES[dtype]
    if not low <= number <= high and (dtype in INTEGERS or abs(number) < inf):
        raise UsageError(
            f"expected a number that {dtype} can hold, from {low} to {high}, got {number}: "
            "use a wider dtype, as with .long() or .float()"
        )


def as_scalar(number: float, dtype: str) -> float:
    """Converts a Python number to the bool, int or float that a tensor of `dtype` stores for it."""
    check_range(number, dtype)
    return float(number) if dtype in FLOATS else bool(number) if dtype == BOOL else int(number)


def _has_masked_values(data: Any) -> bool:
    if isinstance(data, list | tuple):
        is_nested = any(issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, data)))
        return is_nested and any(map(_has_masked_values, data))
    return isinstance(data, np.ndarray) and hasattr(data, "filled") and bool(np.ma.is_masked(data))


def check_unmasked(data: Any) -> None:
    """Raises for a masked array that masks anything, also inside lists: `np.asarray` drops the mask."""
    if type(data) is not np.ndarray and _has_masked_values(data):
        raise UsageError(
            "expected a plain array, got a masked array whose masked values would count as data: "
            "replace them with .filled(value), or leave those samples out"
        )


def plain_array(data: Any) -> np.ndarray:
    """Converts as `np.asarray` does, but refuses masked values and ragged rows."""
    if type(data) is np.ndarray:
        return data
    check_unmasked(data)
    try:
        return np.asarray(data)
    except TypeError:
        if str(getattr(data, "dtype", "")).endswith(BFLOAT16):  # PyTorch gives it to NumPy no other way.
            return numpy_from_dlpack(data)
        raise
    except ValueError as error:
        raise UsageError(f"expected an array of numbers with rows of one length, but {error}") from None


def is_permuted(array: np.ndarray) -> bool:
    """Returns whether the array's strides are permuted from row-major order.

    PyTorch's copy would keep that.
    """
    if array.flags.c_contiguous:
        return False
    strides = [abs(stride) for stride in array.strides if stride]
    return strides != sorted(strides, reverse=True)


def as_array(data: Any, dtype: Any = None, floats: str | None = None) -> np.ndarray:
    """Returns `data` as an array in a dtype that tensors have.

    Without `dtype`, floats become `floats` and the integers that tensors lack become int64. Without `floats`
    either, bfloat16 stays as it is and other floats become float32.

    As in PyTorch, an array is cast to an integer `dtype` whatever it holds, but Python numbers must fit.
    """
    array = plain_array(data)
    if array.dtype.kind not in "biuf":
        if is_float(array):
            return _converted(array, dtype_name(dtype or floats or BFLOAT16))
        if array.dtype == object and array.size and all(type(n) is int for n in array.flat):
            check_range(max(array.flat, key=abs), INT64)
        got = f"dtype {array.dtype}" if array.ndim else type(data).__name__
        raise UsageError(f"expected an array of real numbers, got {got}")
    must_fit = isinstance(data, int | float | list | tuple | range | np.generic)
    if dtype is None:
        dtype = (
            (floats or FLOAT32) if is_float(array) else DTYPE_NAMES.get(array.dtype.newbyteorder("="), INT64)
        )
        must_fit = array.dtype.kind == "u" and array.itemsize == 8
    dtype = dtype_name(dtype)
    if must_fit and dtype in INTEGERS and array.size:
        check_range(array.min().item(), dtype)
        check_range(array.max().item(), dtype)
        if array.dtype.kind == "f":  # A large integer beside a float has been rounded.
            return np.array(data, dtype)
    return _converted(array, dtype)


def _converted(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype in NARROW_FLOATS and array.dtype != dtype:  # PyTorch goes through float32, and does not warn.
        with np.errstate(over="ignore", invalid="ignore"):
            return array.astype(FLOAT32, copy=False).astype(dtype)
    return array.astype(dtype, copy=False)
