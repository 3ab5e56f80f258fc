"""Defines the dtypes, under NumPy's names, and their promotion table."""

from functools import cache
from importlib import import_module

import numpy as np

BOOL, UINT8, INT32, INT64 = "bool", "uint8", "int32", "int64"
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = "float16", "bfloat16", "float32", "float64"

ITEMSIZE = {BOOL: 1, UINT8: 1, INT32: 4, INT64: 8, FLOAT16: 2, BFLOAT16: 2, FLOAT32: 4, FLOAT64: 8}
# In order of promotion: as in PyTorch, any float outranks any integer.
TENSOR_DTYPES = tuple(ITEMSIZE)
INTEGERS = UINT8, INT32, INT64
# These are storage types. Arithmetic on them is done in float32, and its result is rounded.
NARROW_FLOATS = FLOAT16, BFLOAT16
FLOATS = FLOAT32, FLOAT64, *NARROW_FLOATS
_RANK = {dtype: rank for rank, dtype in enumerate(TENSOR_DTYPES)}


def promote(*dtypes: str) -> str:
    """Returns the dtype that PyTorch's `promote_types` gives. Neither narrow float holds the other."""
    highest = max(dtypes, key=_RANK.__getitem__)
    return FLOAT32 if highest == BFLOAT16 and FLOAT16 in dtypes else highest


def category(dtype: str) -> int:
    """Returns 0 for bool, 1 for an integer and 2 for a float."""
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def can_cast(source: str, target: str) -> bool:
    """Returns whether an in-place operation may store a result of `source` in a tensor of `target`."""
    return category(source) <= category(target)


def of_number(number: float, beside: str) -> str:
    """Returns the type that a Python number takes next to an array of type `beside`. No float is widened."""
    if beside in FLOATS or isinstance(number, bool):
        return beside
    if isinstance(number, float):
        return FLOAT32
    return INT64 if beside == BOOL else beside


def compute_dtype(dtype: str) -> str:
    """Returns the type in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def stored_as(dtype: str) -> str:
    """Returns the integer type that holds a narrow float's bits where a library lacks the float itself."""
    return {BFLOAT16: "uint16", FLOAT16: "int16"}.get(dtype, dtype)


def is_float(array: np.ndarray | np.generic) -> bool:
    """Returns whether a NumPy array holds floats. The `kind` of its dtype is "V" if they are bfloat16."""
    return array.dtype.kind == "f" or (array.dtype.kind == "V" and array.dtype.name == BFLOAT16)


@cache
def numpy_dtype(dtype: str) -> np.dtype:
    """Returns NumPy's dtype. NumPy knows the name "bfloat16" only once this has been called with it."""
    if dtype == BFLOAT16:
        import_module("ml_dtypes")  # Slow to import.
    return np.dtype(dtype)
