"""Tells which CuPy to install for this machine's driver and GPUs. It imports no CuPy."""

from dlcore.backends.cuda.runtime import driver
from dlcore.errors import DeviceError

# For each major version of CUDA, the oldest compute capability that it can build our kernels for.
# Their `__grid_constant__` parameters need 7.0, and CUDA 13 dropped everything before 7.5.
OLDEST_CAPABILITY = {12: (7, 0), 13: (7, 5)}
MINIMUM_CAPABILITY = min(OLDEST_CAPABILITY.values())


def cupy_extra() -> str | None:
    """Returns the extra whose CUDA suits the driver and every supported GPU, or None if there is none."""
    version = driver.driver_version()
    if version is None:
        return None
    try:
        oldest = min(
            card.capability for card in driver.visible_cards() if card.capability >= MINIMUM_CAPABILITY
        )
    except (DeviceError, ValueError):  # A driver with no GPU, or with none that is supported.
        return None
    majors = [
        major for major, needed in OLDEST_CAPABILITY.items() if major <= version[0] and needed <= oldest
    ]
    return f"cuda{max(majors)}" if majors else None


def install_fix() -> str:
    return f'run `pip install ".[{cupy_extra()}]"` in the dlcore clone'
