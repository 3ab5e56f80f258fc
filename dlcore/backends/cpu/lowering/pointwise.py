"""Formulas and random draws."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from dlcore.backends.cpu.lowering.copies import transfer
from dlcore.backends.cpu.lowering.jobs import (
    Addresses,
    Bytes,
    Callback,
    Floats,
    Ints,
    Job,
    KernelRef,
    jobs_for,
    pieces_within,
    reads,
    temporary,
    writes,
)
from dlcore.backends.cpu.lowering.reductions import sum_partials
from dlcore.backends.cpu.target import LANES
from dlcore.backends.memory import ceil_div, round_up
from dlcore.ir import layout
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import ITEMSIZE
from dlcore.ir.graph import Primitive, Spec, Value

_WIDEST_STRIPPED = 512  # The hardware fetches ahead in one long row better than in several.
_BLOCK_VECTORS = 256  # Few enough that float32 sums stay accurate, and that a block stays in the first cache.


class Access(NamedTuple):
    """Says how the innermost loop reads an operand."""

    is_wide: bool  # a vector of elements, and not one element for all lanes
    moves: bool  # anew at each step, and not once before the loop


class FormulaBlock(NamedTuple):
    """Describes some `rows` of `columns` elements. Strides are in bytes, one for each operand."""

    rows: int
    columns: int
    upcoming: Bytes  # Row by row, each step fetches a cache line from here on.
    column_strides: Ints
    steps: Ints
    addresses: Addresses


class Loops(NamedTuple):
    """Describes a formula's loop nest.

    A unit is one row of `columns` elements, or one element if `columns` is 0.

    The kernel takes a block of rows one vector of columns at a time, so that whatever is the same for
    every row, and each column's sum, stays in a register. Or it goes row by row: see `_goes_by_rows`.
    """

    formula: Callback  # which takes a `FormulaBlock`
    operands: int
    columns: int
    column_strides: Ints
    depth: int  # of the loops around the columns, which are listed fastest first
    sizes: Ints
    strides: Ints
    steps: Ints  # from one step of the innermost loop to the next
    block: int
    lines_fetched: int  # for each row
    sums: int  # how many of the operands, the last ones, are sums
    sum_count: int  # floats of each group's own, for each sum
    group: int  # the units that share their sums; 0 if all do, and each piece keeps its part of them
    addresses: Addresses


def samples_of(shape: layout.Shape, units: int) -> int:
    return shape[0] if len(shape) > 1 and units and units % shape[0] == 0 else 0


def _goes_by_rows(columns: int, table: np.ndarray, sums: bool, is_grouped: bool) -> bool:
    """Whether rows have sums or operands of their own, or column strips would cut across cache lines."""
    if sums:
        return is_grouped and not table[0, -1]
    if columns <= 2 * LANES:
        return False
    has_row_operands = any(down and not across for across, down in table[:2].T)
    return has_row_operands or columns % LANES > 0 or columns > _WIDEST_STRIPPED


@dataclass(frozen=True)
class StridedElementwise(Primitive):
    """Runs `op` with each input read through a region of its buffer, or as usual where that is None."""

    op: p.Elementwise
    regions: tuple[p.Region | None, ...]

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return self.op.specs(*inputs)


@jobs_for.register
def _strided_elementwise(strided: StridedElementwise, *values: Value) -> list[Job]:
    return _elementwise(strided.op, *values, regions=strided.regions)


@jobs_for.register
def _elementwise(op: p.Elementwise, *values: Value, regions: Sequence[p.Region | None] = ()) -> list[Job]:
    inputs, outputs = values[: len(op.formula.input_dtypes)], values[len(op.formula.input_dtypes) :]
    places = [
        region or p.Region(0, layout.broadcast_strides(v.shape, len(op.shape)))
        for v, region in zip(values, [*regions, *[None] * len(values)], strict=False)
    ]
    sizes, strides = layout.collapse(op.shape, [place.strides for place in places])
    # Rows are loops, fastest first; columns are operands.
    table = (np.array(strides) * [[ITEMSIZE[value.dtype]] for value in values]).T[::-1]
    is_flat, sums, size = len(sizes) == 1, bool(op.sum_axes), prod(op.shape)
    loops, outer = (sizes, table) if is_flat else (sizes[-2::-1], table[1:])
    columns, units = 0 if is_flat else sizes[-1], prod(loops)
    groups = layout.split_around(op.shape, op.sum_axes)[0] if sums else 1
    by_rows = _goes_by_rows(columns, table, sums, groups > 1)
    steps = table[0] * LANES if is_flat else outer[0]
    moves = table[0] if by_rows else steps
    accesses = tuple(Access(bool(wide), bool(step)) for wide, step in zip(table[0], moves, strict=True))
    block = _BLOCK_VECTORS * LANES if is_flat else max(8, _BLOCK_VECTORS * LANES // round_up(columns, LANES))
    if sums and accesses[-1].moves:
        block = 1

    samples = samples_of(op.shape, units)
    vectors = size / LANES if is_flat else units * round_up(columns, LANES) / LANES
    cycles = vectors * (2 * sum(access.moves for access in accesses) + op.formula.cost / 2)
    has_partials, group = sums and groups == 1, units // groups if groups > 1 else 0
    sum_count = round_up(outputs[0].size, LANES) if has_partials else outputs[0].size // groups
    max_pieces = pieces_within(cycles, has_partials * 4 * sum_count * len(outputs) / LANES)
    partials = [temporary(max_pieces * sum_count) for _ in outputs] if has_partials else []
    addresses = [
        reads(x, by_sample=samples > 0 and place.strides[0] * samples == x.size, offset=place.offset)
        for x, place in zip(inputs, places, strict=False)
    ]
    addresses += [writes(y) for y in partials] or [writes(y, by_sample=True) for y in outputs]
    arguments = Loops(
        formula=KernelRef(
            "pointwise.formula_block", FormulaBlock, (op.formula, accesses, sums, by_rows), is_callback=True
        ),
        operands=len(values),
        columns=columns,
        column_strides=table[0],
        depth=len(loops),
        sizes=np.array(loops),
        strides=outer,
        steps=steps,
        block=block,
        lines_fetched=by_rows * ceil_div(columns, LANES),
        sums=sums * len(outputs),
        sum_count=sum_count,
        group=group,
        addresses=addresses,
    )
    grain = min(LANES, units // (samples or 1)) if is_flat else group or 1
    job = Job("pointwise.apply_formula", arguments, units, cycles, (), samples, grain, max_pieces)
    return [job, *(sum_partials(part, sum_count, y) for part, y in zip(partials, outputs, strict=False))]


class RandomArguments(NamedTuple):
    """Holds the arguments of a random draw. A unit is one element."""

    seed: Ints
    step: Ints
    ordinal: Ints
    output: Floats
    skipped: int  # elements of the draw that come before the output's


@jobs_for.register
def _random(op: p.Random, seed: Value, step: Value, ordinal: Value, output: Value) -> list[Job]:
    if op.transfer is not None:  # Philox makes neighbours together. In a chain, they stay in the cache.
        draws = temporary(output.size)
        in_order = _random(replace(op, transfer=None), seed, step, ordinal, draws)
        return [*in_order, transfer(draws, output, op.transfer)]
    draw = RandomArguments(reads(seed), reads(step), reads(ordinal), writes(output, by_sample=True), op.first)
    size = output.size
    return [
        Job(
            "pointwise.uniform",
            draw,
            size,
            24 * size / LANES,
            samples=samples_of(op.shape, size),
            grain=4 * LANES,
        )
    ]
