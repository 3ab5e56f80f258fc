"""Asks the NVIDIA driver what it supports. It needs no CuPy, so it can tell which CuPy to install."""

import ctypes
import sys
from functools import cache
from typing import NamedTuple

from dlcore.backends.cuda.target import TENSOR_CORE_CAPABILITY as TENSOR_CORE_CAPABILITY
from dlcore.backends.cuda.target import Version
from dlcore.errors import DeviceError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class Card(NamedTuple):
    """A GPU's name and its compute capability."""

    name: str
    capability: Version


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@cache
def driver_version() -> Version | None:
    """Returns the newest CUDA version that the driver supports, or None if there is no driver.

    Asking does not initialise the driver, so the process may still fork afterwards.
    """
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def visible_cards() -> list[Card]:
    """Returns the GPUs in the order of `cuda:N`. It initialises the driver, which must be installed."""
    library = ctypes.CDLL(_LIBRARY)

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            text = ctypes.c_char_p()
            library.cuGetErrorString(status, ctypes.byref(text))
            reason = text.value.decode() if text.value else f"{function} gave status {status}"
            raise DeviceError(f"no GPU can be used ({reason})")

    def integer(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        call(function, ctypes.byref(result), *arguments)
        return result.value

    def card(index: int) -> Card:
        device, name = integer("cuDeviceGet", index), ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        major = integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        return Card(name.value.decode(), (major, integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)))

    call("cuInit", 0)
    return [card(index) for index in range(integer("cuDeviceGetCount"))]
