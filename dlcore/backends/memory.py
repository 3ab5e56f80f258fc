"""Packs short-lived buffers into one arena, sharing space between those that are never live together."""

import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from dlcore.ir.graph import Value

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int  # inclusive


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def plan_arena(lifetimes: Mapping[Key, Lifetime], alignment: int) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the arena's size. The largest go first, each into the lowest gap."""
    offsets: dict[Key, int] = {}
    placed: list[tuple[int, int, int, int]] = []
    for key, (nbytes, first, last) in sorted(lifetimes.items(), key=lambda item: -item[1].nbytes):
        size, offset = round_up(nbytes, alignment), 0
        for start, end in sorted((s, e) for s, e, born, dies in placed if born <= last and first <= dies):
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[key] = offset
        placed.append((offset, offset + size, first, last))
    return offsets, max((end for _, end, _, _ in placed), default=0)


NUMBER_BYTES = 8
_NUMBER_CODES = {
    "bool": "?7x",
    "uint8": "B7x",
    "int32": "i4x",
    "int64": "q",
    "float32": "f4x",
    "float64": "d",
}


def number_codes(numbers: Sequence[Value]) -> str:
    """A `struct` format that puts each of a program's numbers at the start of its own eight bytes."""
    return "".join(_NUMBER_CODES[number.dtype] for number in numbers)


def number_packer(numbers: Sequence[Value]) -> struct.Struct:
    """Native mode, in which a float too large for float32 becomes infinity, as it does in NumPy."""
    return struct.Struct("@" + number_codes(numbers))
