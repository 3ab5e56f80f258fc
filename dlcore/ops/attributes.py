"""Defines the types of a tensor's `dtype`, `device` and `shape`, with PyTorch's names and attributes."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any

import numpy as np

from dlcore.backends import get_backend
from dlcore.ir.dtypes import BOOL, FLOATS, ITEMSIZE, TENSOR_DTYPES, UINT8, numpy_dtype


class dtype:
    """The type of a tensor's elements, such as `dlcore.float32`.

    It equals the NumPy dtype and its name, hashes as that dtype does, and has its attributes. NumPy accepts
    it wherever it takes a dtype. The `kind` of bfloat16 is "f".
    """

    __slots__ = ("is_floating_point", "is_signed", "itemsize", "kind", "name")
    is_complex = False

    def __init__(self, name: str) -> None:
        self.name, self.itemsize = name, ITEMSIZE[name]
        self.is_floating_point, self.is_signed = name in FLOATS, name not in (BOOL, UINT8)
        self.kind = "f" if self.is_floating_point else np.dtype(name).kind

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype. NumPy reads this attribute, or `__numpy_dtype__` from version 2.4 on."""
        return numpy_dtype(self.name)

    __numpy_dtype__ = dtype

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__:
            raise AttributeError(name)
        return getattr(self.dtype, name)

    def __eq__(self, other: object) -> bool:
        if type(other) is dtype:
            return self.name == other.name
        if type(other) is str and other in ITEMSIZE:
            return self.name == other
        return other is not None and self.dtype == other

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"dlcore.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _dtype_named, (self.name,)


DTYPES = {name: dtype(name) for name in TENSOR_DTYPES}


def _dtype_named(name: str) -> dtype:
    return DTYPES[name]


class device(str):
    """A device, as its name: `device("cpu")`, `device("cuda:1")` or `device("cuda", 1)`.

    Making one checks that the device works. The first GPU is named "cuda".
    """

    __slots__ = ()

    def __new__(cls, type: Any, index: int | None = None) -> device:
        if isinstance(type, int):
            type, index = "cuda", type
        is_plain = index is None or (type, index) == ("cpu", 0)
        return device_named(get_backend(type if is_plain else f"{type}:{index}").name)

    @property
    def type(self) -> str:
        """The name without its index: "cuda", "cpu" or "numpy"."""
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        """The number of a GPU, and None for any other device."""
        return int(self.partition(":")[2] or 0) if self.type == "cuda" else None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return device_named, (str(self),)  # The machine that unpickles it may lack the device.


@cache
def device_named(name: str) -> device:
    """Returns the `device` for a backend's name, with no check."""
    return str.__new__(device, name)


class Size(tuple[int, ...]):
    """A tensor's shape: a tuple that also has `numel()`, as do its slices and its sums with other tuples."""

    __slots__ = ()

    def numel(self) -> int:
        """Returns the number of elements of a tensor of this shape."""
        return prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Size(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented
