"""The general product that `kernels.tile` describes, and the ways to divide one into pieces."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dlcore.backends.cpu.lowering.jobs import (
    CACHED_BYTES,
    LINE_FLOATS,
    Callback,
    Floats,
    Ints,
    Job,
    Kernel,
    Scratch,
    pieces_within,
    reads,
    temporary,
    writes,
)
from dlcore.backends.cpu.lowering.reductions import sum_partials
from dlcore.backends.cpu.target import LANES, PANEL, TILE_ROWS
from dlcore.backends.memory import ceil_div, round_up
from dlcore.ir.graph import MAX_ELEMENTS, Value

ROW_BLOCK = 8 * TILE_ROWS
DEPTH_BLOCK = 256
TILE_OVERHEAD = 6  # Starting and storing a tile takes as long as this many steps of its depth.
CACHED_FLOATS = CACHED_BYTES // 4
BY_ROWS, BY_DEPTH, BY_BLOCKS = range(3)


class Algorithm:
    """A way to compute an operation of two operands, the second of which it may want rearranged first."""

    @property
    def cycles(self) -> float:
        """A rough total, by which to choose between algorithms."""
        return 0

    @property
    def prepared_size(self) -> int:
        """In floats; 0 if the second operand is used as it is."""
        return 0

    @property
    def prepared_form(self) -> Hashable:
        """With the operand's shape, all that decides what `prepare` makes. Batch sizes can share it."""
        return self

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        raise NotImplementedError

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        raise NotImplementedError


def cycles_per_vector(columns: int) -> float:
    """For one vector of multiply-adds. A tile one vector wide waits for its loads."""
    return 0.5 if columns > LANES else 0.68


class Offsets(NamedTuple):
    """Item `i` lies at `table[i % period] + i // period * stride`."""

    table: Ints
    period: int
    stride: int


def evenly(stride: int) -> Offsets:
    return Offsets(np.zeros(1, np.int64), 1, stride)


def repeating(table: np.ndarray, stride: int = 0) -> Offsets:
    return Offsets(table.reshape(-1), table.size, stride) if table.size else evenly(stride)


class MatrixA(NamedTuple):
    data: Floats
    rows: Offsets
    depths: Offsets
    group_stride: int
    outer_stride: int = 0


class MatrixC(NamedTuple):
    data: Floats
    rows: Offsets
    group_stride: int
    outer_stride: int = 0


class MatrixB(NamedTuple):
    """The right operand: for each group, a matrix of `depth` rows whose columns go `width` at a time."""

    data: Floats
    rows: Offsets
    depth: int
    columns: int
    column_stride: int  # If it is not 1, the rows are one float apart.
    groups: int
    group_stride: int
    width: int
    per_group: int
    panel_stride: int
    # With two batch axes: the size of the inner one. Each operand's `outer_stride` is that of the other.
    inner_groups: int = MAX_ELEMENTS
    outer_stride: int = 0

    @property
    def packed_size(self) -> int:
        return self.groups * self.per_group * self.depth * self.width

    def packed_in(self, data: Floats) -> "MatrixB":
        """Describes what `pack` makes of these."""
        size = self.depth * self.width
        packed = self._replace(data=data, rows=evenly(self.width), column_stride=1)
        return packed._replace(group_stride=size * self.per_group, panel_stride=size)


def panel_width(columns: int) -> int:
    """The width that splits the columns most evenly between as few panels as can hold them."""
    return ceil_div(ceil_div(columns, LANES), ceil_div(columns, PANEL)) * LANES


def panels_of(
    rows: Offsets, shape: tuple[int, int, int], column_stride: int, group_stride: int, per_lane: bool = False
) -> MatrixB:
    """A right operand of shape (groups, depth, columns), with no data yet."""
    groups, depth, columns = shape
    width = LANES if per_lane else panel_width(columns)
    per_group, stride = ceil_div(columns, width), width * column_stride
    return MatrixB(0, rows, depth, columns, column_stride, groups, group_stride, width, per_group, stride)


class Pack(NamedTuple):
    b: MatrixB
    packed: Floats


def pack(b: MatrixB, source: Value, packed: Value, offset: int = 0, source_offset: int = 0) -> Job:
    """Copies the panels, so that each is contiguous."""
    arguments = Pack(b._replace(data=reads(source, offset=source_offset)), writes(packed, offset=offset))
    units = b.groups * b.per_group * ceil_div(b.depth, DEPTH_BLOCK)
    return Job("gemm.pack", arguments, units, 6 * b.packed_size / LANES)


class PanelProduct(NamedTuple):
    """The arguments of `kernels.tile`: some `rows` times one panel of `width` columns."""

    a: Floats
    a_rows: Ints
    a_depths: Ints
    depth: int
    b: Floats
    b_stride: int
    c: Floats
    c_rows: Ints
    rows: int
    width: int
    adds: int
    upcoming: Ints


def multiplier(per_lane: bool = False) -> Kernel:
    return Kernel("tile.panel_product", PanelProduct, (per_lane,), is_callback=True)


class Partition(NamedTuple):
    """What a unit of a product is: a row, a step of the depth, or a block of `unit_rows` of one panel."""

    by: int
    unit_rows: int = 0
    piece_stride: int = 0  # between the pieces' own copies of `c`


class Multiply(NamedTuple):
    multiplier: Callback
    per_lane: int
    a: MatrixA
    b: MatrixB
    c: MatrixC
    rows: int
    partition: Partition
    packs: int  # each block of `b` into `packed`, before it is used
    packed: Floats


@dataclass(frozen=True)
class Gemm:
    """`c = a b` for each group, and the jobs that compute it."""

    a: MatrixA
    b: MatrixB
    c: MatrixC
    rows: int
    per_lane: bool = False

    @property
    def cycles(self) -> float:
        vectors = self.b.groups * self.b.per_group * self.b.width / LANES
        return max(self.rows, 4) * vectors * (self.b.depth + TILE_OVERHEAD) / 2

    def _job(self, partition: Partition, units: int, reuse: int, **options: int) -> Job:
        """`reuse` is how many rows meet each block of `b`."""
        b = self.b
        is_scattered = b.rows.stride > 2 * b.width and reuse >= 2 * TILE_ROWS
        packs = b.column_stride != 1 or b.rows.period != 1 or is_scattered
        packed = Scratch(DEPTH_BLOCK * b.width) if packs else 0
        tile = multiplier(self.per_lane)
        arguments = Multiply(tile, self.per_lane, self.a, b, self.c, self.rows, partition, packs, packed)
        return Job("gemm.product", arguments, units, self.cycles, (), **options)

    def by_rows(self, samples: int) -> Job:
        """For a `b` that stays in cache. The rows go sample by sample."""
        grain = TILE_ROWS if self.b.packed_size <= CACHED_FLOATS else ROW_BLOCK // 2
        product = replace(self, a=_by_sample(self.a), c=_by_sample(self.c))
        return product._job(Partition(BY_ROWS), self.rows, ROW_BLOCK, samples=samples, grain=grain)

    def by_blocks(self, samples: int = 0) -> Job:
        """Splits C into blocks. The groups may go sample by sample."""
        panels = self.b.groups * self.b.per_group
        blocks = max(ceil_div(self.rows, 4 * ROW_BLOCK), min(ceil_div(8, panels), self.rows // 64))
        rows = round_up(ceil_div(self.rows, blocks), 8)
        return self._job(
            Partition(BY_BLOCKS, rows), ceil_div(self.rows, rows) * panels, rows, samples=samples
        )

    @property
    def suits_split_k(self) -> bool:
        return self.c.data.value.size <= CACHED_FLOATS and self.b.depth >= 8 * DEPTH_BLOCK

    def by_depth_or_blocks(self, samples: int = 0) -> list[Job]:
        """A long sum into a small `c` is split between pieces. The depth may go sample by sample."""
        output = self.c.data.value
        if not self.suits_split_k:
            return [self.by_blocks()]
        stride = round_up(output.size, LINE_FLOATS)
        max_pieces = pieces_within(self.cycles, 6 * stride / LANES)
        partials = temporary(max_pieces * stride)
        product = replace(self, a=_by_sample(self.a), b=_by_sample(self.b))
        product = replace(product, c=self.c._replace(data=writes(partials)))
        options = {"samples": samples, "grain": DEPTH_BLOCK // 2, "max_pieces": max_pieces}
        job = product._job(Partition(BY_DEPTH, piece_stride=stride), self.b.depth, self.rows, **options)
        return [job, sum_partials(partials, stride, output)]


def _by_sample[Operand: (MatrixA, MatrixB, MatrixC)](operand: Operand) -> Operand:
    return operand._replace(data=replace(operand.data, by_sample=True))
