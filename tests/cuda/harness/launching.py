"""Runs a kernel on the host, with its arguments laid out as CuPy lays them out."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import c_bool, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from math import prod

import numpy as np

from dlcore.backends.cuda.kernel import Kernel, page_of
from dlcore.backends.cuda.runtime.gpu import cupy_kernel
from dlcore.backends.cuda.target import Grid
from dlcore.ir.dtypes import stored_as
from tests.cuda.harness import build

_ELEMENTWISE_BLOCK = 128  # CuPy's default

# The runtime's threads and shared memory are global.
_runtime_lock = threading.Lock()


class KernelFault(AssertionError):
    """A kernel did something that is undefined on a GPU."""


class HostArray:
    """Device memory. It is no NumPy array, so the backend cannot look inside it by accident."""

    def __init__(self, data: np.ndarray) -> None:
        self.hidden, self.size, self.dtype, self.address = data, data.size, data.dtype, data.ctypes.data

    @property
    def span(self) -> tuple[int, int]:
        return self.address, self.address + self.hidden.nbytes


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("arguments", c_void_p),
        ("ranges", c_void_p),
        ("writable", c_int),
        ("readable", c_int),
        ("shared", c_size_t * 2),
        ("blocks", c_uint),
        ("block", c_uint * 3),
        ("cooperative", c_bool),
    )


@cache
def _runtime() -> ctypes.CDLL:
    runtime = ctypes.CDLL(str(build.runtime_library()))
    runtime.run_launch.restype = ctypes.c_char_p
    return runtime


@cache
def _loaded(kernel: Kernel) -> tuple[int, tuple[int, int], tuple[int, int]]:
    """The addresses of a kernel's entry, of its constants and of its shared memory."""
    library = ctypes.CDLL(str(build.kernel_library(cupy_kernel(kernel), kernel.resources)))
    start, shared_start, end = (c_size_t * 3).in_dll(library, "landmarks")
    return ctypes.cast(library.run_thread, c_void_p).value, (start, shared_start), (shared_start, end)


def _check_arguments(kernel: Kernel, arguments: Sequence) -> None:
    for parameter, argument in zip(kernel.parameters, arguments, strict=True):
        kind = np.generic if parameter.role == "scalar" else HostArray
        assert isinstance(argument, kind) and argument.dtype == stored_as(parameter.dtype), (
            f"{parameter} got {argument!r}"
        )


def _check_grid(grid: Grid) -> None:
    assert 0 < grid.blocks < 2**31 and 0 < prod(grid.block) <= 1024 and grid.block[2] <= 64, grid


def _words(kernel: Kernel, argument: HostArray | np.generic) -> list[int]:
    """An argument as CuPy passes it. A `CArray` is an address, a size, a shape and strides in bytes."""
    if isinstance(argument, np.generic):
        return [int.from_bytes(argument.tobytes(), "little")]
    if kernel.cooperative:
        return [argument.address]
    return [argument.address, argument.size, argument.size, argument.dtype.itemsize]


def run_kernel(kernel: Kernel, extent: int | Grid, arguments: Sequence) -> None:
    named = len(kernel.parameters) if kernel.takes_page else len(arguments)
    arguments, page = arguments[:named], arguments[named:]
    _check_arguments(kernel, arguments)
    assert isinstance(extent, Grid) == kernel.cooperative
    fields = [_words(kernel, argument) for argument in arguments]
    if kernel.takes_page:
        fields.append(page_of([array.address for array in page])["addresses"][0].tolist())
    if not isinstance(extent, Grid):
        fields.append([extent, extent, 0])  # A `CIndexer` is a size, a shape and an index.
        extent = Grid(-(-extent // _ELEMENTWISE_BLOCK), (min(extent, _ELEMENTWISE_BLOCK), 1, 1))
    _check_grid(extent)
    assert not kernel.cooperative or prod(extent.block) <= kernel.resources.threads

    words = np.array([word for field in fields for word in field], np.uint64)
    addresses = words.ctypes.data + words.itemsize * np.cumsum([0, *map(len, fields)])
    entry, constants, shared = _loaded(kernel)
    outputs, inputs = (
        [
            array.span
            for parameter, array in zip(kernel.parameters, arguments, strict=True)
            if parameter.role == role
        ]
        for role in ("output", "input")
    )
    outputs += [array.span for array in page]
    ranges = np.array(
        [*outputs, *inputs, HostArray(words).span, HostArray(addresses).span, constants], np.uint64
    )
    launch = _Launch(
        entry,
        addresses.ctypes.data,
        ranges.ctypes.data,
        len(outputs),
        len(ranges),
        shared,
        *extent,
        kernel.cooperative,
    )
    with _runtime_lock:
        if fault := _runtime().run_launch(ctypes.byref(launch)):
            raise KernelFault(f"{kernel.name}: {fault.decode()}")
