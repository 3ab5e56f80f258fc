"""The general product that `kernels.tile` describes, and the ways to divide one into pieces."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from dlcore.backends.cpu.jobs import (
    CACHED_BYTES,
    Floats,
    Ints,
    Job,
    Scratch,
    ceil_div,
    pieces_within,
    temporary,
    writes,
)
from dlcore.backends.cpu.plans.reductions import sum_partials
from dlcore.backends.cpu.target import LANES, PANEL, TILE_ROWS
from dlcore.backends.memory import round_up
from dlcore.ir.graph import Value

ROW_BLOCK = 8 * TILE_ROWS
DEPTH_BLOCK = 256
CACHED_FLOATS = CACHED_BYTES // 4
BY_ROWS, BY_DEPTH, BY_BLOCKS = range(3)


class Algorithm(Protocol):
    """A way to compute an operation of two operands, the second of which it may want rearranged first."""

    @property
    def prepared_size(self) -> int:
        """In floats; 0 if the second operand is used as it is."""

    def prepare(self, b: Value, prepared: Value) -> list[Job]: ...

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]: ...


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


class Panels(NamedTuple):
    """The right operand: for each group, a matrix whose columns are taken `width` at a time."""

    data: Floats
    rows: Offsets
    columns: int
    column_stride: int  # If it is not 1, the rows are one float apart.
    width: int
    per_group: int
    panel_stride: int
    group_stride: int


def panels_of(
    data: Floats,
    rows: Offsets,
    columns: int,
    column_stride: int = 1,
    group_stride: int = 0,
    per_lane: bool = False,
) -> Panels:
    vectors = ceil_div(columns, LANES)
    count = vectors if per_lane else ceil_div(columns, PANEL)
    width = ceil_div(vectors, count) * LANES
    return Panels(
        data,
        rows,
        columns,
        column_stride,
        width,
        ceil_div(columns, width),
        width * column_stride,
        group_stride,
    )


def packed_size(b: Panels, depth: int, groups: int) -> int:
    return groups * b.per_group * depth * b.width


def as_packed(b: Panels, data: Floats, depth: int) -> Panels:
    """Describes what `pack` makes of `b`."""
    size = depth * b.width
    return Panels(data, evenly(b.width), b.columns, 1, b.width, b.per_group, size, size * b.per_group)


class Pack(NamedTuple):
    b: Panels
    depth: int
    packed: Floats


def pack(b: Panels, depth: int, groups: int, packed: Floats) -> Job:
    units = groups * b.per_group * ceil_div(depth, DEPTH_BLOCK)
    return Job("products.pack", Pack(b, depth, packed), units, 6 * packed_size(b, depth, groups) / LANES)


class Product(NamedTuple):
    a: Floats
    a_rows: Offsets
    a_depths: Offsets
    a_group_stride: int
    b: Panels
    c: Floats
    c_rows: Offsets
    c_group_stride: int
    rows: int
    depth: int
    panels: int  # of all groups
    adds: int = 0  # to what `c` holds
    split: int = BY_ROWS
    unit_rows: int = 0
    piece_stride: int = 0
    packs: int = 0  # Each block of `b` is copied to `packed` before it is used.
    packed: Floats = 0


@dataclass(frozen=True)
class Splitter:
    """Makes the jobs for a product. Its `a` and `c` are plain references; `samples` says how many they hold."""

    product: Product
    per_lane: bool = False
    samples: int = 0

    @property
    def cycles(self) -> float:
        product = self.product
        vectors = product.panels * product.b.width / LANES
        return max(product.rows, 4) * vectors * (product.depth + 6) / 2

    def _job(self, product: Product, units: int, reuse: int, **options: int) -> Job:
        """`reuse` is how many rows meet each block of `b`."""
        b = product.b
        must_pack = b.column_stride != 1 or b.rows.period != 1
        if must_pack or (b.rows.stride > 2 * b.width and reuse >= 2 * TILE_ROWS):
            product = product._replace(packs=1, packed=Scratch(DEPTH_BLOCK * b.width))
        return Job("products.product", product, units, self.cycles, (self.per_lane,), **options)

    def by_rows(self) -> Job:
        """Each unit is a row. Right where `b` is small, or the rows are many."""
        product, by_sample = self.product, self.samples > 0
        product = product._replace(
            a=replace(product.a, by_sample=by_sample), c=replace(product.c, by_sample=by_sample)
        )
        grain = (
            TILE_ROWS if product.panels * product.b.width * product.depth <= CACHED_FLOATS else ROW_BLOCK // 2
        )
        return self._job(product, product.rows, ROW_BLOCK, samples=self.samples, grain=grain)

    def by_blocks(self) -> Job:
        """Each unit is some rows of one panel, and those of one panel follow each other."""
        product = self.product
        blocks = max(
            ceil_div(product.rows, 4 * ROW_BLOCK), min(ceil_div(4, product.panels), product.rows // 64)
        )
        if blocks * product.panels % 2 and product.rows >= 64:
            blocks += 1
        rows = round_up(ceil_div(product.rows, blocks), 8)
        units = ceil_div(product.rows, rows) * product.panels
        return self._job(product._replace(split=BY_BLOCKS, unit_rows=rows), units, rows)

    def by_depth(self) -> list[Job]:
        """Each piece sums over its share of the depth, into its own copy of a small `c`."""
        product, output, by_sample = self.product, self.product.c.value, self.samples > 0
        stride = round_up(output.size, 16)
        max_pieces = pieces_within(self.cycles, 6 * stride / LANES)
        partials = temporary(max_pieces * stride)
        product = product._replace(
            a=replace(product.a, by_sample=by_sample),
            b=product.b._replace(data=replace(product.b.data, by_sample=by_sample)),
            c=writes(partials),
            split=BY_DEPTH,
            piece_stride=stride,
        )
        options = {"samples": self.samples, "grain": DEPTH_BLOCK // 2, "max_pieces": max_pieces}
        return [
            self._job(product, product.depth, product.rows, **options),
            sum_partials(partials, stride, output),
        ]

    def jobs(self) -> list[Job]:
        """For a product that writes all of `c`, and whose samples, if any, lie along its depth."""
        product = self.product
        if product.c.value.size <= CACHED_FLOATS and product.depth >= 8 * DEPTH_BLOCK:
            return self.by_depth()
        return [self.by_blocks()]
