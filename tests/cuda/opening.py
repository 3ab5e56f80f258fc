"""Gives tests a working "cuda" device: the GPU if there is one, or else the host harness."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest

from dlcore import backends
from dlcore.backends.cuda import has_nvidia_driver
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.runtime import driver
from dlcore.errors import DeviceError
from tests.tools import missing, require_module


@cache
def gpu_count() -> int:
    """A driver alone is not enough: containers and laptops have them with no GPU to use."""
    try:
        return len(driver.visible_cards()) if has_nvidia_driver() else 0
    except DeviceError:
        return 0


def has_gpu() -> bool:
    return gpu_count() > 0


def require_harness() -> None:
    if has_gpu():
        pytest.skip("this machine has a GPU, so the harness is not used")
    if sys.platform != "linux":
        missing("the CUDA harness runs only on Linux")
    if shutil.which("g++") is None:
        missing("the CUDA harness needs g++")
    cupy = require_module("cupy")
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        missing(f"the CUDA harness needs NVRTC ({error})")


@cache
def _harness_backend() -> CudaBackend:
    require_harness()
    from tests.cuda.harness.device import HostDevice

    return CudaBackend(HostDevice())


@contextmanager
def cuda_device() -> Iterator[None]:
    """Afterwards the harness is gone again, also as the choice for "auto"."""
    if has_gpu():
        try:
            backends.get_backend("cuda")
        except DeviceError as error:
            missing(f"the GPU cannot be used, because {error}")
        yield
        return
    harness = _harness_backend()
    others = {name: backend for name, backend in backends._opened.items() if name != "auto"}
    opened = others | {"cuda": harness, "cuda:0": harness}
    before = backends._opened
    try:
        with mock.patch.object(backends, "_opened", opened):
            yield
    finally:
        # There must be one backend for each name, since tensors are compared by theirs.
        before.update({name: backend for name, backend in opened.items() if backend.name != "cuda"})
