"""Packs short-lived buffers into one arena, sharing space between those that are never live together."""

import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Buffer, Hashable, Mapping, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from dlcore.ir.formula import Instruction
from dlcore.ir.graph import Op, Program, Spec, Value, View
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Elementwise

_COPIES = 3
# Shared among a program's buffers, so that planning takes linear time. Only very long programs reach it.
_RANGES_SEARCHED, _FEWEST_RANGES = 2**18, 8


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int  # inclusive


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def _occupy(ranges: list[int], start: int, end: int) -> None:
    """Adds a range to the sorted starts and ends of disjoint ones, and merges those that touch."""
    low, high = bisect_left(ranges, start), bisect_right(ranges, end)
    ranges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)


def _tree_nodes(first: int, stop: int) -> tuple[list[int], set[int]]:
    """Returns the fewest nodes that cover some leaves of a binary tree with root 1, and those above."""
    covering = []
    while first < stop:
        covering += [first] * (first % 2) + [stop - 1] * (stop % 2)
        first, stop = (first + 1) // 2, stop // 2
    above = set()
    for node in covering:
        while (node := node // 2) and node not in above:
            above.add(node)
    return covering, above


def plan_arena[Key: Hashable](
    lifetimes: Mapping[Key, Lifetime], alignment: int
) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the arena's size. The largest go first, each into the lowest gap.

    A segment tree over time holds the occupied ranges. Of a node that has many, the highest are searched.
    """
    leaves = 1 << max((life.last for life in lifetimes.values()), default=0).bit_length()
    # By node: the ranges that are occupied for all of its time, and for any of it.
    always: dict[int, list[int]] = defaultdict(list)
    ever: dict[int, list[int]] = defaultdict(list)
    offsets: dict[Key, int] = {}
    arena_bytes, searched = 0, 2 * max(_FEWEST_RANGES, _RANGES_SEARCHED // max(len(lifetimes), 1))
    for key, (nbytes, first, last) in sorted(lifetimes.items(), key=lambda item: -item[1].nbytes):
        size = round_up(nbytes, alignment)
        covering, above = _tree_nodes(leaves + first, leaves + last + 1)
        taken = [*(ever[node] for node in covering), *(always[node] for node in above)]
        offset = max((ranges[-searched - 1] for ranges in taken if len(ranges) > searched), default=0)
        for start, end in sorted(
            pair for ranges in taken if ranges for pair in batched(ranges[-searched:], 2)
        ):
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[key], arena_bytes = offset, max(arena_bytes, offset + size)
        for ranges in (*(always[node] for node in covering), *(ever[node] for node in (*covering, *above))):
            _occupy(ranges, offset, offset + size)
    return offsets, arena_bytes


def _temporary_bytes(op: Op) -> int:
    """A formula keeps each of its steps. Other operations make a few copies of their largest array."""
    if not isinstance(op.primitive, Elementwise):
        return _COPIES * max(value.spec.nbytes for value in (*op.inputs, *op.outputs))
    steps: list[Spec] = []

    def shape_of(step: Instruction, *shapes: Shape) -> Shape:
        steps.append(Spec(np.broadcast_shapes(*shapes), step.dtype))
        return steps[-1].shape

    op.primitive.formula.evaluate([value.shape for value in op.inputs], shape_of)
    return sum(spec.nbytes for spec in steps)


def peak_live_bytes(program: Program) -> int:
    """The most that is held at once if operations run one by one, each with its temporaries."""
    ops = [op for op in program.ops if not isinstance(op.primitive, View)]
    last_reader = {value.root: op for op in ops for value in op.inputs}
    kept, live, peak = {value.root for value in program.results}, 0, 0
    for op in ops:
        values = {value.root for value in (*op.inputs, *op.outputs)}
        live += sum(value.spec.nbytes for value in op.outputs)
        peak = max(peak, live + _temporary_bytes(op))
        live -= sum(v.spec.nbytes for v in values - kept if v.producer and last_reader.get(v, op) is op)
    return peak


NUMBER_BYTES = 8
_NUMBER_CODES = {
    "bool": "?7x",
    "uint8": "B7x",
    "int32": "i4x",
    "int64": "q",
    "float32": "f4x",
    "float64": "d",
}


class NumberPacker:
    """Puts each of a program's scalars at the start of its own eight bytes, after any `words` integers."""

    def __init__(self, scalars: Sequence[Value], words: int = 0) -> None:
        self._dtypes = ["int64"] * words + [number.dtype for number in scalars]
        self._struct = struct.Struct("@" + "".join(_NUMBER_CODES[dtype] for dtype in self._dtypes))

    def pack(self, *values: float) -> bytes:
        try:
            return self._struct.pack(*values)
        except OverflowError:
            return self._struct.pack(*self._rounded(values))

    def pack_into(self, buffer: Buffer, *values: float) -> None:
        try:
            self._struct.pack_into(buffer, 0, *values)
        except OverflowError:
            self._struct.pack_into(buffer, 0, *self._rounded(values))

    def _rounded(self, values: Sequence[float]) -> list[float]:
        """`struct` refuses a float too large for float32. It becomes infinity, as it does in NumPy."""
        pairs = zip(values, self._dtypes, strict=True)
        with np.errstate(over="ignore"):
            return [float(np.float32(value)) if dtype == "float32" else value for value, dtype in pairs]
