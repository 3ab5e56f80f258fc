"""Exchanges tensors with other libraries, by DLPack and the CUDA array interface.

Both directions copy. A write may give a tensor a new buffer or reuse the old one, while PyTorch and CuPy
ignore DLPack's read-only flag: shared memory could change under either side.
"""

from typing import Any

import numpy as np

from dlcore.backends import get_backend
from dlcore.compiler.storage import Storage
from dlcore.errors import Error, UsageError
from dlcore.ir.dtypes import BFLOAT16, numpy_dtype, stored_as
from dlcore.ir.graph import Spec
from dlcore.ir.layout import from_memory
from dlcore.ops.capsules import Bfloat16AsBits, labelled, numpy_from_dlpack
from dlcore.ops.conversion import as_array, check_unmasked
from dlcore.ops.core import Device, TensorBase, apply, choose_backend, from_array
from dlcore.ops.rules import expect, shapes

_HOST = 1, 0  # DLPack's kind of device, and its index
_CUDA, _CUDA_MANAGED = 2, 13
_NO_STREAM = -1  # A copy is complete when it is handed over, so no stream needs to wait.


def dlpack_device(self: Any) -> tuple[int, int]:
    index = self._storage.backend.gpu_index
    return _HOST if index is None else (_CUDA, index)


def to_dlpack(
    self: Any, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> Any:
    """Returns a copy that belongs to the consumer, in the tensor's shape and with its strides."""
    if copy is False:
        raise BufferError("a dlcore tensor never shares its memory: allow a copy")
    storage, own, dtype = self._storage, self.__dlpack_device__(), self.dtype.name
    wanted = own if dl_device is None else tuple(dl_device)
    if wanted == _HOST:
        flat = storage.backend.download(storage.ready(), storage.spec).view(stored_as(dtype))
        return labelled(from_memory(flat, self.shape).__dlpack__(max_version=max_version), dtype)
    if wanted != own:
        raise BufferError(f"a tensor on {self.device} cannot go to DLPack's device {wanted}: use to()")
    lent = storage.backend.lend(storage.ready(), storage.spec)
    return labelled(lent.__dlpack__(stream=_NO_STREAM, max_version=max_version), dtype)


def cuda_array_interface(self: Any) -> dict[str, Any]:
    """Describes a copy. This protocol cannot hand memory over, so the tensor keeps it alive."""
    storage = self._storage
    if storage.backend.gpu_index is None:
        raise AttributeError(f'a tensor on "{self.device}" has no CUDA array interface: use to("cuda")')
    if storage.spec.dtype == BFLOAT16:
        raise AttributeError("the CUDA array interface has no bfloat16: use DLPack")
    if not hasattr(self, "_lent"):
        self._lent = storage.version, storage.backend.lend(storage.ready(), storage.spec)
    version, lent = self._lent
    if version != storage.version:
        raise UsageError(
            "this tensor has changed since it last gave its CUDA array interface, and another library "
            "may still hold that value: pass tensor.detach(), or use from_dlpack"
        )
    return {
        "version": 3,
        "shape": self.shape,
        "typestr": self.dtype.str,
        "data": (lent.data.ptr, False),
        "strides": None if lent.flags.c_contiguous else lent.strides,
        "stream": None,
    }


def from_dlpack(ext_tensor: Any, *, device: Device = None) -> Any:
    """Copies another library's array, with the dtype that `dlcore.tensor` would give it.

    Unless `device` says otherwise, an array on a GPU stays there, and any other goes to the default device.
    """
    expected = "an array with __dlpack__, from NumPy, PyTorch, JAX, CuPy or the like"
    expect(hasattr(ext_tensor, "__dlpack_device__"), expected, type(ext_tensor).__name__)
    check_unmasked(ext_tensor)
    kind, index = ext_tensor.__dlpack_device__()
    try:
        if kind in (_CUDA, _CUDA_MANAGED):
            return _from_gpu(Bfloat16AsBits(ext_tensor), f"cuda:{index}").to(device)
        array = numpy_from_dlpack(ext_tensor)
    except (BufferError, RuntimeError) as error:
        if isinstance(error, Error):
            raise
        raise UsageError(f"cannot take this {type(ext_tensor).__name__} by DLPack: {error}") from None
    return from_array(as_array(array), choose_backend(device))


def _from_gpu(source: Bfloat16AsBits, device: str) -> Any:
    def dtype_for(found: np.dtype) -> str:
        return as_array(np.empty(0, numpy_dtype(BFLOAT16) if source.is_bfloat16 else found)).dtype.name

    backend = get_backend(device)
    buffer, spec = backend.take(source, dtype_for)
    flat = TensorBase.plain_type(Storage(backend, Spec((spec.size,), spec.dtype), buffer))
    return apply(shapes.batch_input, (flat,), spec)
