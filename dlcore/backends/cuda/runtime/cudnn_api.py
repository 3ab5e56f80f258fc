"""Binds cuDNN 9's backend API, in which everything is a descriptor with typed attributes.

The names are those of cudnn_graph.h, less their prefixes.
"""

import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from ctypes import create_string_buffer as string_buffer
from enum import IntEnum
from typing import Any

from dlcore.errors import DeviceError

# Statuses are grouped by thousands.
STATUS_NOT_SUPPORTED = 3000
CROSS_CORRELATION = 1
_MAX_MESSAGE_BYTES = 512


class DescriptorType(IntEnum):
    CONVOLUTION = 1
    ENGINE = 2
    ENGINECFG = 3
    ENGINEHEUR = 4
    EXECUTION_PLAN = 5
    KNOB_CHOICE = 7
    OPERATION_CONVOLUTION_FORWARD = 10
    OPERATION_CONVOLUTION_BACKWARD_FILTER = 11
    OPERATION_CONVOLUTION_BACKWARD_DATA = 12
    OPERATIONGRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17
    DEVICEPROP = 38


class AttributeType(IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    INT64 = 3
    FLOAT = 4
    VOID_PTR = 6
    CONVOLUTION_MODE = 7
    HEUR_MODE = 8
    KNOB_TYPE = 9
    NUMERICAL_NOTE = 11
    BACKEND_DESCRIPTOR = 15
    CHAR = 24


class CudnnDataType(IntEnum):
    FLOAT = 0
    BFLOAT16 = 9


class HeurMode(IntEnum):
    FALLBACK = 2
    A = 3


class NumericalNote(IntEnum):
    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    REDUCED_PRECISION_REDUCTION = 2
    FFT = 3
    NONDETERMINISTIC = 4
    WINOGRAD = 5


_T = AttributeType
# Each attribute's number, and the type of its elements.
ATTRIBUTES: dict[str, tuple[int, AttributeType]] = {
    "CONVOLUTION_COMP_TYPE": (100, _T.DATA_TYPE),
    "CONVOLUTION_CONV_MODE": (101, _T.CONVOLUTION_MODE),
    "CONVOLUTION_DILATIONS": (102, _T.INT64),
    "CONVOLUTION_FILTER_STRIDES": (103, _T.INT64),
    "CONVOLUTION_POST_PADDINGS": (104, _T.INT64),
    "CONVOLUTION_PRE_PADDINGS": (105, _T.INT64),
    "CONVOLUTION_SPATIAL_DIMS": (106, _T.INT64),
    "ENGINEHEUR_MODE": (200, _T.HEUR_MODE),
    "ENGINEHEUR_OPERATION_GRAPH": (201, _T.BACKEND_DESCRIPTOR),
    "ENGINEHEUR_RESULTS": (202, _T.BACKEND_DESCRIPTOR),
    "ENGINEHEUR_DEVICEPROP": (204, _T.BACKEND_DESCRIPTOR),
    "ENGINECFG_ENGINE": (300, _T.BACKEND_DESCRIPTOR),
    "ENGINECFG_KNOB_CHOICES": (302, _T.BACKEND_DESCRIPTOR),
    "EXECUTION_PLAN_HANDLE": (400, _T.HANDLE),
    "EXECUTION_PLAN_ENGINE_CONFIG": (401, _T.BACKEND_DESCRIPTOR),
    "EXECUTION_PLAN_WORKSPACE_SIZE": (402, _T.INT64),
    "EXECUTION_PLAN_DEVICEPROP": (407, _T.BACKEND_DESCRIPTOR),
    "KNOB_CHOICE_KNOB_TYPE": (600, _T.KNOB_TYPE),
    "KNOB_CHOICE_KNOB_VALUE": (601, _T.INT64),
    "OPERATION_CONVOLUTION_FORWARD_ALPHA": (700, _T.FLOAT),
    "OPERATION_CONVOLUTION_FORWARD_BETA": (701, _T.FLOAT),
    "OPERATION_CONVOLUTION_FORWARD_CONV_DESC": (702, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_FORWARD_W": (703, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_FORWARD_X": (704, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_FORWARD_Y": (705, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_ALPHA": (706, _T.FLOAT),
    "OPERATION_CONVOLUTION_BWD_DATA_BETA": (707, _T.FLOAT),
    "OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC": (708, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_W": (709, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_DX": (710, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_DY": (711, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_ALPHA": (712, _T.FLOAT),
    "OPERATION_CONVOLUTION_BWD_FILTER_BETA": (713, _T.FLOAT),
    "OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC": (714, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_DW": (715, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_X": (716, _T.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_DY": (717, _T.BACKEND_DESCRIPTOR),
    "OPERATIONGRAPH_HANDLE": (800, _T.HANDLE),
    "OPERATIONGRAPH_OPS": (801, _T.BACKEND_DESCRIPTOR),
    "TENSOR_BYTE_ALIGNMENT": (900, _T.INT64),
    "TENSOR_DATA_TYPE": (901, _T.DATA_TYPE),
    "TENSOR_DIMENSIONS": (902, _T.INT64),
    "TENSOR_STRIDES": (903, _T.INT64),
    "TENSOR_UNIQUE_ID": (906, _T.INT64),
    "VARIANT_PACK_UNIQUE_IDS": (1000, _T.INT64),
    "VARIANT_PACK_DATA_POINTERS": (1001, _T.VOID_PTR),
    "VARIANT_PACK_WORKSPACE": (1003, _T.VOID_PTR),
    "ENGINE_GLOBAL_INDEX": (1301, _T.INT64),
    "ENGINE_NUMERICAL_NOTE": (1303, _T.NUMERICAL_NOTE),
    "DEVICEPROP_JSON_REPRESENTATION": (2702, _T.CHAR),
}
# The other types are enumerations, which are ints.
_ELEMENTS: dict[AttributeType, Any] = {
    _T.HANDLE: c_void_p,
    _T.INT64: c_int64,
    _T.FLOAT: c_float,
    _T.VOID_PTR: c_void_p,
    _T.BACKEND_DESCRIPTOR: c_void_p,
    _T.CHAR: c_char,
}
# Each function's result, and then its parameters.
PROTOTYPES: dict[str, list[Any]] = {
    "cudnnGetVersion": [c_size_t],
    "cudnnGetCudartVersion": [c_size_t],
    "cudnnGetErrorString": [c_char_p, c_int],
    "cudnnGetLastErrorString": [None, POINTER(c_char), c_size_t],
    "cudnnCreate": [c_int, POINTER(c_void_p)],
    "cudnnSetStream": [c_int, c_void_p, c_void_p],
    "cudnnBackendCreateDescriptor": [c_int, c_int, POINTER(c_void_p)],
    "cudnnBackendDestroyDescriptor": [c_int, c_void_p],
    "cudnnBackendSetAttribute": [c_int, c_void_p, c_int, c_int, c_int64, c_void_p],
    "cudnnBackendGetAttribute": [c_int, c_void_p, c_int, c_int, c_int64, POINTER(c_int64), c_void_p],
    "cudnnBackendFinalize": [c_int, c_void_p],
    "cudnnBackendExecute": [c_int, c_void_p, c_void_p, c_void_p],
}


class CudnnError(DeviceError):
    """Says that cuDNN cannot be used, or that a call failed. If it `is_unsupported`, cuDNN only declined."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.is_unsupported = status // 1000 * 1000 == STATUS_NOT_SUPPORTED


def version_of(library: Any) -> tuple[int, int, int]:
    """Returns the version of any cuDNN, also of one that lacks the other functions."""
    library.cudnnGetVersion.restype = PROTOTYPES["cudnnGetVersion"][0]
    number = library.cudnnGetVersion()
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return major, *divmod(rest, 100)


class CudnnApi:
    """Holds the library's functions, with their prototypes."""

    def __init__(self, library: Any) -> None:
        self.functions = {name: getattr(library, name) for name in PROTOTYPES}
        for name, function in self.functions.items():
            function.restype, *function.argtypes = PROTOTYPES[name]

    def call(self, name: str, *arguments: Any) -> None:
        """Calls a function that returns a status, and raises `CudnnError` if it fails."""
        if status := self.functions[name](*arguments):
            details = string_buffer(_MAX_MESSAGE_BYTES)
            self.functions["cudnnGetLastErrorString"](details, len(details))
            reason = self.functions["cudnnGetErrorString"](status) + b" " + details.value
            raise CudnnError(f"cuDNN failed in {name}: {reason.decode(errors='replace').strip()}", status)


class Descriptor:
    """Owns one of cuDNN's descriptors, and keeps alive those that it refers to."""

    def __init__(self, api: CudnnApi, kind: DescriptorType, owner: "Descriptor | None" = None) -> None:
        self._api, self._needs = api, [owner]
        pointer = c_void_p()
        api.call("cudnnBackendCreateDescriptor", kind, byref(pointer))
        self._as_parameter_ = pointer
        # At exit, the driver may have shut down already.
        weakref.finalize(self, api.functions["cudnnBackendDestroyDescriptor"], pointer).atexit = False

    def finalized(self, **attributes: Any) -> "Descriptor":
        """Sets attributes, each to one element or a sequence of them, and makes the descriptor read-only."""
        for name, given in attributes.items():
            elements = given if isinstance(given, Sequence) else [given]
            self._needs += [element for element in elements if isinstance(element, Descriptor)]
            array = _array(name, elements)
            self._api.call("cudnnBackendSetAttribute", self, *ATTRIBUTES[name], len(array), array)
        self._api.call("cudnnBackendFinalize", self)
        return self

    def numbers(self, name: str) -> list[int]:
        """Returns the elements of an attribute that holds integers."""
        array = _array(name, [0] * self._read(name, None))
        return array[: self._read(name, array)]

    def children(self, name: str, kind: DescriptorType, count: int | None = None) -> list["Descriptor"]:
        """Returns at most `count` elements of an attribute that holds descriptors, or else all of them."""
        count = self._read(name, None) if count is None else count
        children = [Descriptor(self._api, kind, self) for _ in range(count)]
        return children[: self._read(name, _array(name, children))] if children else []

    def _read(self, name: str, array: Any) -> int:
        """Fills the array, if there is one, and returns the number of elements."""
        count, room = c_int64(), 0 if array is None else len(array)
        self._api.call("cudnnBackendGetAttribute", self, *ATTRIBUTES[name], room, byref(count), array)
        return count.value


def _array(attribute: str, elements: Sequence[Any]) -> Any:
    element_type = _ELEMENTS.get(ATTRIBUTES[attribute][1], c_int)
    return (element_type * len(elements))(*(getattr(x, "_as_parameter_", x) for x in elements))
