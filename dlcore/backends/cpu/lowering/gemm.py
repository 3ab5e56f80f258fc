"""The GEMM that `kernels.tile` computes, and the ways to divide one between threads."""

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
    KernelRef,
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
K_BLOCK = 256
TILE_OVERHEAD = 6  # Starting and storing a tile takes as long as this many steps along K.
CACHED_FLOATS = CACHED_BYTES // 4
BY_ROWS, SPLIT_K, BY_BLOCKS = range(3)


class CpuAlgorithm:
    """Computes a GEMM or a pass of convolution. It may first prepare its second operand, the weights."""

    @property
    def cycles(self) -> float:
        """A rough total, by which to choose between algorithms."""
        return 0

    @property
    def prepared_size(self) -> int:
        """The floats that `prepare` makes, or 0 if the second operand is used as it is."""
        return 0

    @property
    def prepared_form(self) -> Hashable:
        """The key of what `prepare` makes, beside the operand's shape. Batch sizes can share one."""
        return self

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        raise NotImplementedError

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        raise NotImplementedError


def cycles_per_vector(columns: int) -> float:
    """Estimates one vector of multiply-adds. A tile that is one vector wide waits for its loads."""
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
    columns: Offsets
    group_stride: int
    outer_stride: int = 0


class MatrixC(NamedTuple):
    data: Floats
    rows: Offsets
    group_stride: int
    outer_stride: int = 0


class MatrixB(NamedTuple):
    """Describes B: for each group, a matrix of `k` rows whose columns go in panels of `width`."""

    data: Floats
    rows: Offsets
    k: int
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
        return self.groups * self.per_group * self.k * self.width

    def packed_in(self, data: Floats) -> "MatrixB":
        """Describes what `pack` makes of these."""
        size = self.k * self.width
        packed = self._replace(data=data, rows=evenly(self.width), column_stride=1)
        return packed._replace(group_stride=size * self.per_group, panel_stride=size)


def panel_width(columns: int) -> int:
    """Returns the width that splits the columns most evenly between as few panels as can hold them."""
    return ceil_div(ceil_div(columns, LANES), ceil_div(columns, PANEL)) * LANES


def panels_of(
    rows: Offsets, shape: tuple[int, int, int], column_stride: int, group_stride: int, per_lane: bool = False
) -> MatrixB:
    """Describes a B of shape (groups, k, columns), with no data yet."""
    groups, k, columns = shape
    width = LANES if per_lane else panel_width(columns)
    per_group, stride = ceil_div(columns, width), width * column_stride
    return MatrixB(0, rows, k, columns, column_stride, groups, group_stride, width, per_group, stride)


class Pack(NamedTuple):
    b: MatrixB
    packed: Floats


def pack(b: MatrixB, source: Value, packed: Value, offset: int = 0, source_offset: int = 0) -> Job:
    """Copies the panels, so that each is contiguous."""
    arguments = Pack(b._replace(data=reads(source, offset=source_offset)), writes(packed, offset=offset))
    units = b.groups * b.per_group * ceil_div(b.k, K_BLOCK)
    return Job("gemm.pack", arguments, units, 6 * b.packed_size / LANES)


class PanelGemm(NamedTuple):
    """Holds the microkernel's arguments: some `rows` of A times one panel of `width` columns of B."""

    a: Floats
    a_rows: Ints
    a_columns: Ints
    k: int
    b: Floats
    b_stride: int
    c: Floats
    c_rows: Ints
    rows: int
    width: int
    adds: int
    upcoming: Ints


def microkernel(per_lane: bool = False) -> KernelRef:
    return KernelRef("tile.panel_gemm", PanelGemm, (per_lane,), is_callback=True)


class Partition(NamedTuple):
    """Says what a GEMM's unit of work is: a row, a step along K, or `unit_rows` rows of one panel."""

    by: int
    unit_rows: int = 0
    piece_stride: int = 0  # between the pieces' own copies of `c`


class GemmArguments(NamedTuple):
    microkernel: Callback
    per_lane: int
    a: MatrixA
    b: MatrixB
    c: MatrixC
    rows: int
    partition: Partition
    packs: int  # each block of `b` into `packed`, before it is used
    packed: Floats


@dataclass(frozen=True)
class BlockedGemm:
    """Describes C = A @ B for each group, and makes the jobs that compute it."""

    a: MatrixA
    b: MatrixB
    c: MatrixC
    rows: int
    per_lane: bool = False

    @property
    def cycles(self) -> float:
        vectors = self.b.groups * self.b.per_group * self.b.width / LANES
        return max(self.rows, 4) * vectors * (self.b.k + TILE_OVERHEAD) / 2

    def _job(self, partition: Partition, units: int, reuse: int, **options: int) -> Job:
        """Makes the job. `reuse` is how many rows of A meet each block of B."""
        b = self.b
        is_scattered = b.rows.stride > 2 * b.width and reuse >= 2 * TILE_ROWS
        packs = b.column_stride != 1 or b.rows.period != 1 or is_scattered
        packed = Scratch(K_BLOCK * b.width) if packs else 0
        tile = microkernel(self.per_lane)
        arguments = GemmArguments(tile, self.per_lane, self.a, b, self.c, self.rows, partition, packs, packed)
        return Job("gemm.multiply", arguments, units, self.cycles, (), **options)

    def by_rows(self, samples: int) -> Job:
        """Splits C by rows, which go sample by sample. It suits a B that stays in the cache."""
        grain = TILE_ROWS if self.b.packed_size <= CACHED_FLOATS else ROW_BLOCK // 2
        blocked = replace(self, a=_by_sample(self.a), c=_by_sample(self.c))
        return blocked._job(Partition(BY_ROWS), self.rows, ROW_BLOCK, samples=samples, grain=grain)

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
        return self.c.data.value.size <= CACHED_FLOATS and self.b.k >= 8 * K_BLOCK

    def split_k_or_by_blocks(self, samples: int = 0) -> list[Job]:
        """Splits K if it is long and C is small, else C into blocks. K may go sample by sample."""
        output = self.c.data.value
        if not self.suits_split_k:
            return [self.by_blocks()]
        stride = round_up(output.size, LINE_FLOATS)
        max_pieces = pieces_within(self.cycles, 6 * stride / LANES)
        partials = temporary(max_pieces * stride)
        blocked = replace(self, a=_by_sample(self.a), b=_by_sample(self.b))
        blocked = replace(blocked, c=self.c._replace(data=writes(partials)))
        options = {"samples": samples, "grain": K_BLOCK // 2, "max_pieces": max_pieces}
        job = blocked._job(Partition(SPLIT_K, piece_stride=stride), self.b.k, self.rows, **options)
        return [job, sum_partials(partials, stride, output)]


def _by_sample[Operand: (MatrixA, MatrixB, MatrixC)](operand: Operand) -> Operand:
    return operand._replace(data=replace(operand.data, by_sample=True))
