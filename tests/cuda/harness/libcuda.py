"""Stands in for the NVIDIA driver's library, behind the C prototypes of cuda.h."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_void_p
from types import SimpleNamespace

from dlcore.backends.cuda.runtime import driver

CARDS = {"GTX 1080": (6, 1), "V100": (7, 0), "T4": (7, 5), "H100": (9, 0)}
_NO_DEVICE = 100
_NO_DEVICE_TEXT = b"no CUDA-capable device is detected"


def install_driver(monkeypatch, version, *names):
    """Makes this machine seem to have a driver for a version of CUDA, and GPUs named in `CARDS`."""

    def storing(function, *inputs):
        def store(result, *arguments):
            result[0] = function(*arguments)
            return 0

        return CFUNCTYPE(c_int, POINTER(c_int), *inputs)(store)

    def get_name(buffer, size, device):
        ctypes.memmove(buffer, names[device].encode() + b"\0", len(names[device]) + 1)
        return 0

    def get_error_string(status, text):
        c_void_p.from_address(text).value = ctypes.cast(_NO_DEVICE_TEXT, c_void_p).value
        return 0

    library = SimpleNamespace(
        cuInit=CFUNCTYPE(c_int, c_uint)(lambda flags: 0 if names else _NO_DEVICE),
        cuDeviceGetCount=storing(lambda: len(names)),
        cuDeviceGet=storing(lambda index: index, c_int),
        cuDeviceGetAttribute=storing(lambda which, at: CARDS[names[at]][{75: 0, 76: 1}[which]], c_int, c_int),
        cuDeviceGetName=CFUNCTYPE(c_int, c_void_p, c_int, c_int)(get_name),
        cuGetErrorString=CFUNCTYPE(c_int, c_int, c_void_p)(get_error_string),
    )
    monkeypatch.setattr(driver, "driver_version", lambda: version)
    monkeypatch.setattr(driver, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: library}))
