"""Copies arrays to and from other libraries on a GPU, through DLPack. Both directions synchronise."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from dlcore.backends.cuda.runtime.device import Array, Device
from dlcore.ir import layout
from dlcore.ir.dtypes import stored_as
from dlcore.ir.graph import Spec, check_size


def lend(device: Device, buffer: Array, spec: Spec) -> Any:
    """Returns a copy of a buffer for another library.

    It is allocated outside CuPy's pool, which would reuse the memory on our stream while another stream might
    still read it. Freeing it waits for every stream.
    """
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(spec.nbytes), 0)
    dtype = stored_as(spec.dtype)
    device.copy(cupy.ndarray((spec.size,), dtype, memory), buffer)
    device.synchronize()
    strides = tuple(stride * np.dtype(dtype).itemsize for stride in layout.strides(spec.shape))
    return cupy.ndarray(spec.shape, dtype, memory, strides)


def take(device: Device, foreign: Any, dtype_for: Callable[[np.dtype], str]) -> tuple[Array, Spec]:
    """Copies another library's array into a new buffer, and returns that with its spec."""
    source = cupy.from_dlpack(foreign)  # It makes the current stream, which is ours, wait for the producer's.
    spec = Spec(source.shape, dtype_for(source.dtype))
    check_size(spec.shape)
    target = device.allocate(spec.size, spec.dtype)
    device.copy(target, source.astype(stored_as(spec.dtype), order="C", copy=False))
    device.synchronize()  # The producer may change or free its array at once.
    return target, spec
