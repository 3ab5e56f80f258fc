"""Data that stays on a device, and batches that are cut from it there."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np


class Table:
    """An array of samples, which `convert` gives the type and layout that programs take.

    `buffer` is its copy on the device of `backend`, which drops it when a step needs the memory.
    """

    def __init__(self, array: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> None:
        self.array, self.convert = array, convert
        self.dtype, self.row_shape = convert(array[:1]).dtype, array.shape[1:]
        self.row_bytes = prod(self.row_shape) * self.dtype.itemsize
        self.backend: Any = None
        self.buffer: Any = None

    @property
    def nbytes(self) -> int:
        return len(self.array) * self.row_bytes


class Rows:
    """Stands for `table.array[indices]`, which the host makes only if someone asks for the array."""

    __slots__ = ("dtype", "indices", "shape", "table")

    def __init__(self, table: Table, indices: np.ndarray) -> None:
        """`indices` are contiguous int64 indices, all in range."""
        self.table, self.indices = table, indices
        self.shape, self.dtype = (len(indices), *table.row_shape), table.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice) -> "Rows":
        return Rows(self.table, np.ascontiguousarray(self.indices[part]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.table.convert(self.table.array[self.indices])
