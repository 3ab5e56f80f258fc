"""What PyTorch scripts ask before they choose a device."""

from dlcore.backends import is_available as _is_available


def is_available() -> bool:
    return _is_available("cuda")
