"""Reads the constants and prototypes of cuDNN from its own header."""

import re
from ctypes import POINTER, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path

from tests.tools import missing

# The handle, the stream and descriptors are pointers, and the other named types are enumerations.
_C_TYPES = {
    "void": None, "void*": c_void_p, "char*": POINTER(c_char), "size_t": c_size_t, "int64_t": c_int64,
    "cudnnHandle_t": c_void_p, "cudaStream_t": c_void_p, "cudnnBackendDescriptor_t": c_void_p,
}  # fmt: skip


def cudnn_file(name: str) -> Path:
    wheels = [wheel for major in (13, 12) for wheel in metadata.distributions(name=f"nvidia-cudnn-cu{major}")]
    if not wheels:
        missing("cuDNN's wheel is not installed")
    return next(Path(file.locate()) for file in wheels[0].files if file.name == name)


@cache
def _text() -> str:
    return cudnn_file("cudnn_graph.h").read_text()


@cache
def _code() -> str:
    return re.sub(r"/\*.*?\*/|//[^\n]*|CUDNN_DEPRECATED\w*|CUDNNWINAPI", "", _text(), flags=re.DOTALL)


@cache
def constants() -> dict[str, int]:
    """Returns the value of each enumerator, by its name without `CUDNN_`."""
    return {name: int(value) for name, value in re.findall(r"CUDNN_(\w+)\s*=\s*(\d+)", _code())}


def documented_types() -> dict[str, str]:
    """Returns the type of each attribute whose documentation gives one."""
    return dict(re.findall(r"CUDNN_ATTR_(\w+) \(CUDNN_TYPE_(\w+)", _text()))


def _c_type(declared: str):
    declared = re.sub(r"\bconst\b|\s", "", declared)
    if declared in _C_TYPES:
        return _C_TYPES[declared]
    if declared.endswith("*"):
        return POINTER(_c_type(declared[:-1]))
    assert re.search(rf"enum\s*\w*\s*{{[^}}]*}}\s*{declared}\s*;", _code()), f"{declared} is no enumeration"
    return c_int


@cache
def prototype(function: str) -> list:
    """Returns the ctypes of a function's result, and then of its parameters."""
    result, parameters = re.search(rf"^([\w *]+?)\s*\n{function}\(([^)]*)\);", _code(), re.MULTILINE).groups()
    types = [re.sub(r"\w+\s*$", "", parameter) for parameter in parameters.split(",") if parameter != "void"]
    return [c_char_p if "char" in result else _c_type(result), *map(_c_type, types)]
