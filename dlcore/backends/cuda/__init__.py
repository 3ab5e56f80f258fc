"""The CUDA backend. This file is cheap to import: CuPy is loaded only when a device is opened."""

from dlcore.backends.base import Backend
from dlcore.backends.cuda.runtime import driver
from dlcore.backends.cuda.runtime.driver import dotted
from dlcore.errors import DeviceError

# For each major version of CUDA, the oldest compute capability that it can build our kernels for.
# Their `__grid_constant__` parameters need 7.0, and CUDA 13 dropped everything before 7.5.
OLDEST_CAPABILITY = {12: (7, 0), 13: (7, 5)}
_MINIMUM = min(OLDEST_CAPABILITY.values())


def has_nvidia_driver() -> bool:
    return driver.driver_version() is not None


def cupy_extra() -> str | None:
    """Returns the extra whose CUDA suits the driver and every supported GPU, or None if there is none."""
    version = driver.driver_version()
    if version is None:
        return None
    try:
        oldest = min(card.capability for card in driver.visible_cards() if card.capability >= _MINIMUM)
    except (DeviceError, ValueError):  # A driver with no GPU, or with none that is supported.
        return None
    majors = [
        major for major, needed in OLDEST_CAPABILITY.items() if major <= version[0] and needed <= oldest
    ]
    return f"cuda{max(majors)}" if majors else None


def install_fix() -> str:
    return f'run `pip install ".[{cupy_extra()}]"` in the dlcore clone'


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
    if major > version[0] or card.capability < OLDEST_CAPABILITY.get(major, _MINIMUM):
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
    if capability < _MINIMUM:
        raise DeviceError(
            f"the {name} has compute capability {dotted(capability)}, "
            f"and dlcore needs {dotted(_MINIMUM)} or later (a V100, GTX 16, RTX 20 or newer)"
        )
    return version, cards[index]
