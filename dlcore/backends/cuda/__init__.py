"""The CUDA backend. This file is cheap to import: CuPy is loaded only when a device is opened."""

import ctypes
import sys
from functools import cache

from dlcore.backends.base import Backend
from dlcore.errors import DeviceError

_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NEWEST_CUDA, _OLDEST_CUDA = 13, 12


@cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the NVIDIA driver supports, or None if there is no driver.

    Asking does not initialise the driver, so the process may still fork afterwards.
    """
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def has_nvidia_driver() -> bool:
    return driver_version() is not None


def cupy_extra() -> str | None:
    """The extra that installs the CuPy for this machine's driver, or None if no CuPy suits it."""
    version = driver_version()
    if version is None or version[0] < _OLDEST_CUDA:
        return None
    return f"cuda{min(version[0], _NEWEST_CUDA)}"


def install_fix() -> str:
    return f'run `pip install ".[{cupy_extra()}]"` in the dlcore clone'


def open_cuda(index: int) -> Backend:
    """The backend for one GPU. If there is none, the error says why, and what would fix it."""
    version = driver_version()
    if version is None:
        raise DeviceError("no NVIDIA driver was found: CUDA needs an NVIDIA GPU and its driver")
    if cupy_extra() is None:
        raise DeviceError(
            f"the NVIDIA driver supports only CUDA {version[0]}.{version[1]}: "
            f"update it to one for CUDA {_OLDEST_CUDA} or later"
        )
    try:
        from dlcore.backends.cuda.gpu import Gpu
    except ImportError as error:
        problem = "is not installed" if error.name == "cupy" else f"cannot be loaded ({error})"
        raise DeviceError(f"the CuPy package {problem}: {install_fix()}") from error
    from dlcore.backends.cuda.backend import CudaBackend

    return CudaBackend(Gpu(index))
