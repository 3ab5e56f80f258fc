"""Changes the dtype inside a DLPack capsule, so that NumPy and CuPy can carry narrow floats as integers."""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from dlcore.ir.dtypes import BFLOAT16, FLOAT16, numpy_dtype

# DLPack's type codes.
_UNSIGNED_CODE, _FLOAT_CODES = 1, {FLOAT16: 2, BFLOAT16: 4}


class _DLTensor(ctypes.Structure):
    """The first fields of DLPack's struct."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


@cache
def _python_api(name: str, returns: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(returns, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


def _tensor_in(capsule: Any) -> _DLTensor:
    name = _python_api("PyCapsule_GetName", ctypes.c_char_p)(capsule)
    address = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)(capsule, name)
    if name == b"dltensor_versioned":
        return _DLManagedTensorVersioned.from_address(address).dl_tensor
    return _DLTensor.from_address(address)


def labelled(capsule: Any, dtype: str) -> Any:
    """Returns the capsule of an array that holds `dtype`, marked as that if it is a narrow float's bits."""
    if dtype in _FLOAT_CODES:
        _tensor_in(capsule).code = _FLOAT_CODES[dtype]
    return capsule


class Bfloat16AsBits:
    """Wraps another library's array, which it exports as uint16 if that is bfloat16."""

    def __init__(self, array: Any) -> None:
        self._array, self.is_bfloat16 = array, False

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        self.is_bfloat16 = (tensor.code, tensor.bits) == (_FLOAT_CODES[BFLOAT16], 16)
        if self.is_bfloat16:
            tensor.code = _UNSIGNED_CODE
        return capsule


def numpy_from_dlpack(foreign: Any) -> np.ndarray:
    """Does what `np.from_dlpack` does, for bfloat16 too."""
    source = Bfloat16AsBits(foreign)
    array = np.from_dlpack(source)
    return array.view(numpy_dtype(BFLOAT16)) if source.is_bfloat16 else array
