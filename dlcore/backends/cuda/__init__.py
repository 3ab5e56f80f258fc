"""The CUDA backend. This file is cheap to import: CuPy is loaded only when a device is opened."""

from dlcore.backends.base import Backend
from dlcore.backends.cuda.runtime import driver
from dlcore.backends.cuda.runtime.driver import dotted
from dlcore.backends.cuda.runtime.installation import MINIMUM_CAPABILITY, OLDEST_CAPABILITY, install_fix
from dlcore.errors import DeviceError


def has_nvidia_driver() -> bool:
    return driver.driver_version() is not None


def open_cuda(index: int) -> Backend:
    """Opens the backend for one GPU. If it cannot be used, the error says why, and what would fix it."""
    version, card = _supported_hardware(index)
    try:
        from dlcore.backends.cuda.runtime import libraries
        from dlcore.backends.cuda.runtime.gpu import Gpu
    except ImportError as error:
        problem = "is not installed" if error.name == "cupy" else f"cannot be loaded ({error})"
        raise DeviceError(f"the CuPy package {problem}: {install_fix()}") from error
    from dlcore.backends.cuda.backend import CudaBackend

    major = libraries.cuda_major()
    if major > version[0] or card.capability < OLDEST_CAPABILITY.get(major, MINIMUM_CAPABILITY):
        part = "NVIDIA driver" if major > version[0] else card.name
        raise DeviceError(
            f"the installed CuPy is for CUDA {major}, which is too new for the {part}: "
            f"run `pip uninstall cupy-cuda{major}x`, and then {install_fix()}"
        )
    return CudaBackend(Gpu(index))


def _supported_hardware(index: int) -> tuple[driver.Version, driver.Card]:
    """Returns the driver's CUDA version and the GPU, or raises if no installation could make them work."""
    version, oldest_cuda = driver.driver_version(), min(OLDEST_CAPABILITY)
    if version is None:
        raise DeviceError("no NVIDIA driver was found: CUDA needs an NVIDIA GPU and its driver")
    if version[0] < oldest_cuda:
        raise DeviceError(
            f"the NVIDIA driver supports only CUDA {dotted(version)}: "
            f"update it to one for CUDA {oldest_cuda} or later"
        )
    cards = driver.visible_cards()
    if index >= len(cards):
        raise DeviceError(f"there is no cuda:{index}: the last GPU is cuda:{len(cards) - 1}")
    name, capability = cards[index]
    if capability < MINIMUM_CAPABILITY:
        raise DeviceError(
            f"the {name} has compute capability {dotted(capability)}, "
            f"and dlcore needs {dotted(MINIMUM_CAPABILITY)} or later (a V100, GTX 16, RTX 20 or newer)"
        )
    return version, cards[index]
