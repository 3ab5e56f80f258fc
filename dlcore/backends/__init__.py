"""Maps device names to backends. Each backend is imported only when it is asked for."""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from dlcore import ranks
from dlcore.backends.base import Backend
from dlcore.context import context
from dlcore.errors import DeviceError

_opened: dict[str, Backend] = {}
_lock = threading.RLock()
_main_device: str | None = None  # the main thread's `default_device`


def get_backend(device: str | Backend | None = None) -> Backend:
    """Returns the backend for a device name. `None` means `default_device`, `DLCORE_DEVICE` or "auto"."""
    if isinstance(device, Backend):
        return device
    name = (
        (context.device or _main_device or os.environ.get("DLCORE_DEVICE") or "auto")
        if device is None
        else device
    )
    if not isinstance(name, str) or name not in _opened:
        ranks.join()
        with _lock:
            if not isinstance(name, str) or name not in _opened:
                _opened[name] = _open(name)
    return _opened[name]


@contextmanager
def default_device(name: str | None) -> Iterator[None]:
    """Makes a device the default for the length of a `with` block. `None` keeps the present one.

    Set in the main thread, it is also the default of other threads, such as those that a user's model starts.
    """
    global _main_device
    name, outer = get_backend(name).name, _main_device
    is_main = threading.current_thread() is threading.main_thread()
    with context.using(device=name):
        try:
            if is_main:
                _main_device = name
            yield
        finally:
            if is_main:
                _main_device = outer


def _open(name: object) -> Backend:
    if name == "auto":
        return _first_that_works()
    if name == "numpy":
        from dlcore.backends.numpy import NumpyBackend

        return NumpyBackend()
    if name == "cpu":
        from dlcore.backends.cpu import open_cpu

        return open_cpu()
    if name == "cuda":
        # A scheduler may show each rank only the GPU that is its own.
        sees_one = "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
        return get_backend(f"cuda:{0 if sees_one else ranks.local_place()[0]}")
    if isinstance(name, str) and re.fullmatch(r"cuda:(0|[1-9][0-9]*)", name):
        from dlcore.backends.cuda import open_cuda

        return open_cuda(int(name.removeprefix("cuda:")))
    raise DeviceError(f'expected the device "auto", "cuda", "cuda:N", "cpu" or "numpy", got {name!r}')


def _first_that_works() -> Backend:
    from dlcore.backends.cuda import has_nvidia_driver

    for name in ("cuda", "cpu"):
        if name == "cuda" and "cuda:0" not in _opened and not has_nvidia_driver():
            continue
        try:
            return get_backend(name)
        except DeviceError as error:
            warnings.warn(f"dlcore is using a slower device, because {error}", stacklevel=2)
    return get_backend("numpy")


def is_available(name: str) -> bool:
    try:
        get_backend(name)
    except DeviceError:
        return False
    return True


def available_devices() -> list[str]:
    """Returns the devices that work on this machine, fastest first."""
    return list(filter(is_available, ("cuda", "cpu", "numpy")))
