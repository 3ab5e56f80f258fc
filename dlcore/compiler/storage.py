"""Defines `Storage`, which holds a tensor's contents, and run-time scalars."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from dlcore.backends import get_backend
from dlcore.backends.base import Backend, Buffer, Executable
from dlcore.errors import DeviceError, UsageError
from dlcore.ir import build
from dlcore.ir.dtypes import BFLOAT16, FLOAT64, TENSOR_DTYPES
from dlcore.ir.graph import Program, Spec, Value, check_size
from dlcore.ir.layout import from_memory, memory_order

_versions = itertools.count()
next_version = _versions.__next__


class _DtypeNames(dict[np.dtype, str]):
    """Maps a tensor's NumPy dtype to its name. NumPy starts without bfloat16, so that is added late."""

    def __missing__(self, dtype: np.dtype) -> str:
        if dtype.name != BFLOAT16:
            raise KeyError(dtype)
        return self.setdefault(dtype, BFLOAT16)


DTYPE_NAMES = _DtypeNames({np.dtype(name): name for name in TENSOR_DTYPES if name != BFLOAT16})


class Recorder(Protocol):
    """Describes what storage and tensors need from a `Tracer`."""

    holders: list[Any]  # weak references to the tensors that hold its pending results

    def compute(self, storage: Storage) -> None: ...


class ContentsTag:
    """Holds the flags that a tensor's contents share with its views' copies of them."""

    invalid_for = range(0)  # the versions of the autograd nodes that can no longer use them
    is_state = False  # whether a traced step has written them, so that a replay may too


class Storage:
    """Holds a buffer with its shape and dtype. Under a tracer it may be a promise, with no buffer yet.

    Contents are immutable, except for writes in place, which assign a new `version`. A `shared` buffer is
    copied on write.
    """

    __slots__ = ("backend", "buffer", "is_saved", "shared", "slot", "spec", "tag", "tracer", "version")

    def __init__(
        self, backend: Backend, spec: Spec, buffer: Buffer, tracer: Recorder | None = None, slot: int = 0
    ) -> None:
        self.backend, self.spec, self.buffer = backend, spec, buffer
        self.tracer, self.slot = tracer, slot
        self.shared = self.is_saved = False  # `is_saved` contents are never written in place eagerly.
        self.tag: ContentsTag | None = None
        self.version = next_version()

    @staticmethod
    def from_array(array: np.ndarray, device: Backend | str) -> Storage:
        backend, spec = get_backend(device), Spec(array.shape, DTYPE_NAMES[array.dtype])
        check_size(spec.shape)
        check_dtype(backend, spec.dtype)
        ordered = np.ascontiguousarray(array.transpose(memory_order(array.ndim)))
        return Storage(backend, spec, backend.upload(ordered))

    def ready(self) -> Buffer:
        """Returns the buffer. If it is still a promise, the operations recorded so far run first."""
        if self.tracer is not None:
            self.tracer.compute(self)
        if self.buffer is None:
            raise UsageError(
                "this value was never computed: it belongs to a step that failed, or to the inside of one "
                "that has finished (detach() a tensor to carry it into the next step)"
            )
        return self.buffer

    def to_array(self) -> np.ndarray:
        shape = (spec := self.spec).shape
        flat = self.backend.download(self.ready() if self.buffer is None else self.buffer, spec)
        return np.asarray(from_memory(flat, shape), order="C") if len(shape) == 4 else flat.reshape(shape)

    def host_array(self) -> Any:
        """Returns a NumPy view of the buffer in logical order, or None if it is on a GPU."""
        flat = self.backend.host_array(self.ready(), self.spec)
        return None if flat is None else from_memory(flat, self.spec.shape)

    def alias(self, spec: Spec) -> Storage:
        """Returns another storage on the same buffer. Both then copy on write."""
        other = Storage(self.backend, spec, self.ready())
        self.shared = other.shared = True
        return other

    def overwrite(self, array: np.ndarray) -> None:
        """Replaces the contents in place, so that cached programs see the change.

        `array` is in memory order.
        """
        self.prepare_for_write()
        self.buffer = self.backend.overwrite(self.buffer, np.ascontiguousarray(array, self.spec.dtype))

    def prepare_for_write(self) -> None:
        if self.shared:
            (self.buffer,) = _copier(self.backend, self.spec)([self.buffer], ())
            self.shared = False
        self.version = next_version()

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage.from_array, (self.to_array(), self.backend.name)


def prepare_all_for_write(storages: list[Storage]) -> None:
    """Does what `prepare_for_write` does to each, in half the time."""
    for storage, version in zip(storages, _versions, strict=False):
        if storage.shared:
            storage.prepare_for_write()
        storage.version = version


def check_dtype(backend: Backend, dtype: str) -> None:
    if dtype == FLOAT64 and not backend.has_float64:
        raise DeviceError(
            f'the device "{backend.name}" has no float64: convert with .float(), or compute on "cpu"'
        )


@lru_cache(maxsize=256)
def _copier(backend: Backend, spec: Spec) -> Executable:
    original = Value(spec)
    return backend.bind(Program([original], [], [build.copy(original)]))


class RuntimeScalar:
    """Holds a scalar that is read anew on each run of a program: a rate, a seed, a counter."""

    __slots__ = ("value",)

    def __init__(self, value: float) -> None:
        self.value = value


type Scalar = float | RuntimeScalar


def values_of(scalars: list[Scalar]) -> list[float]:
    return [number.value if isinstance(number, RuntimeScalar) else number for number in scalars]
