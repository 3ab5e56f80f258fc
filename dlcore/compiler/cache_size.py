"""Measures and bounds the memory that cached programs hold."""

import gc
from collections.abc import Callable

from dlcore.ir.graph import Program
from dlcore.ir.windows import Windows

CACHE_BYTES = 768 * 2**20
# Tables are quick to rebuild, so they get only a part of that. Inputs of ever new shapes, which are what
# fills a cache with tables, also leave up to 512 MiB of idle buffers with the CPU backend.
TABLE_BYTES = CACHE_BYTES // 3
# A pooling window's start, stop and divisor: three pointers in tuples, and two `int` objects of their own.
_WINDOW_BYTES = 3 * 8 + 2 * 32


def table_bytes(program: Program) -> int:
    """Returns the bytes of a program's constants and pooling windows, which grow with its shapes."""
    arrays = {value: value.constant for op in program.ops for value in op.inputs}
    settings = (setting for op in program.ops for setting in vars(op.primitive).values())
    windows = {id(setting): len(setting.starts) for setting in settings if isinstance(setting, Windows)}
    constant_bytes = sum(array.nbytes for array in arrays.values() if array is not None)
    return constant_bytes + _WINDOW_BYTES * sum(windows.values())


class ByteBudget:
    """Bounds caches in bytes at no cost to a lookup: it counts what is added, and empties them when full."""

    def __init__(self, limit: int) -> None:
        self.limit, self._used = limit, 0
        self.on_full: list[Callable[[], object]] = []

    def charge(self, nbytes: int) -> None:
        self._used += nbytes
        if self._used > self.limit:
            self._used = nbytes
            for clear in self.on_full:
                clear()
            gc.collect()  # Values and their operations refer to each other.


# For the traced rules, and the programs that eager calls bind for them.
rule_budget = ByteBudget(TABLE_BYTES)
