"""When and how a convolution uses Winograd's transforms: for 3x3 filters, a quarter of the multiplications.

Narrow layers take a block of tiles through all steps while it is in cache. Wide ones transform their
inputs once, in a job of their own, and share them between pieces that each take some of the filters.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.cpu.jobs import (
    Floats,
    Ints,
    Job,
    Scratch,
    ceil_div,
    pieces_within,
    reads,
    temporary,
    writes,
)
from dlcore.backends.cpu.plans import products
from dlcore.backends.cpu.plans.products import CACHED_FLOATS
from dlcore.backends.cpu.plans.reductions import sum_partials
from dlcore.backends.cpu.target import LANES, PANEL, TILE_ROWS
from dlcore.backends.memory import round_up
from dlcore.ir import primitives as p
from dlcore.ir.graph import Value
from dlcore.ir.windows import ConvShape
from dlcore.ir.winograd import POINTS

TILES_AT_ONCE = 256  # in one sum of the weight gradient
# Cycles to transform one vector of one point, and to move it through the cache.
_TILE_POINT_CYCLES = {16: 4, 25: 6, 36: 8, 49: 10, 64: 12}  # by the points in a tile
_FILTER_POINT_CYCLES = 5


class Images(NamedTuple):
    """Images seen as tiles, the first of which starts `top` rows above and `left` columns before them."""

    data: Floats
    height: int
    width: int
    channels: int
    top: int
    left: int
    tile_rows: int
    tile_columns: int


class Points(NamedTuple):
    """Transformed data: for each point of a tile and each panel, rows of `width` floats.

    The `channels` of each group take `per_group` panels.
    """

    data: Floats
    channels: int
    width: int
    per_group: int
    panels: int
    panel_stride: int
    point_stride: int


class Filters(NamedTuple):
    """For each group and each tap, a matrix whose columns are neighbours."""

    data: Floats
    group_stride: int
    panel_stride: int
    row_stride: int
    tap_stride: int


class Transform(NamedTuple):
    """A unit is a tile."""

    images: Images
    points: Points


class PrepareFilters(NamedTuple):
    """A unit is one row of one panel."""

    filters: Filters
    rows: int
    points: Points


class Convolve(NamedTuple):
    """A unit is a tile or, if the job `shares_inputs` that are transformed already, a panel's `block` of tiles."""

    inputs: Images
    input_points: Points
    shares_inputs: int
    filters: Filters
    filter_points: Points
    transforms_filters: int  # itself, `chunk` rows at a time
    fetches_filters: int  # ahead, because they do not stay in its cache
    outputs: Images
    output_points: Points
    tiles: int
    block: int
    chunk: int
    input_rows: Ints
    input_channels: Ints
    output_rows: Ints


class WeightGrad(NamedTuple):
    """A unit is a tile or, if the job `shares_inputs` that are transformed already, a panel's `block` of filters."""

    inputs: Images
    input_points: Points
    grads: Images
    grad_points: Points
    shares_inputs: int
    sums: Points
    filters: Filters
    piece_stride: int
    tiles: int
    block: int
    grad_rows: Ints
    grad_channels: Ints
    sum_rows: Ints


def _panel_width(channels: int) -> int:
    return products.panels_of(0, products.evenly(1), channels).width


def _channel_offsets(points: Points) -> np.ndarray:
    panel, place = np.divmod(np.arange(points.channels), points.width)
    return panel * points.panel_stride + place


@dataclass(frozen=True)
class Tiling:
    """A stride-1 convolution cut into tiles of `side` by `side` outputs."""

    conv: ConvShape
    side: int

    @property
    def settings(self) -> tuple[int, int]:
        return self.side, self.conv.rows.taps

    @property
    def point_count(self) -> int:
        return (self.side + self.conv.rows.taps - 1) ** 2

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.conv.rows.out, self.side), ceil_div(self.conv.columns.out, self.side)

    @property
    def tiles(self) -> int:
        return self.conv.batch * self.grid[0] * self.grid[1]

    @property
    def channels(self) -> tuple[int, int]:
        """Of one group: the inputs and the outputs."""
        return self.conv.in_channels // self.conv.groups, self.conv.out_channels // self.conv.groups

    @property
    def matrix(self) -> tuple[int, int]:
        """The rows and columns of one group's filters, as the products see them."""
        return self.channels

    @property
    def filter_floats(self) -> int:
        return self.point_count * self.conv.groups * self.matrix[0] * round_up(self.matrix[1], LANES)

    @property
    def cycles(self) -> float:
        tile_vectors = self.point_count * self.conv.groups * sum(ceil_div(n, LANES) for n in self.channels)
        filter_vectors = self.filter_floats / LANES
        multiplying = round_up(self.tiles, 2) * filter_vectors * products.cycles_per_vector(self.matrix[1])
        return (
            multiplying
            + _TILE_POINT_CYCLES[self.point_count] * self.tiles * tile_vectors
            + _FILTER_POINT_CYCLES * filter_vectors
        )

    def inputs(self, data: Any) -> Images:
        rows, columns = self.conv.rows, self.conv.columns
        return Images(data, rows.size, columns.size, self.conv.in_channels, rows.pad, columns.pad, *self.grid)

    def outputs(self, data: Any) -> Images:
        return Images(
            data, self.conv.rows.out, self.conv.columns.out, self.conv.out_channels, 0, 0, *self.grid
        )

    def points(self, channels: int, rows: int, one_panel: bool = False) -> tuple[Points, int]:
        """A layout, with no data yet, and its size. With `one_panel`, all panels take turns in one place."""
        width = _panel_width(channels)
        per_group = ceil_div(channels, width)
        panels = per_group * self.conv.groups
        # An odd number of cache lines between points keeps a tile's cells out of each other's cache sets.
        stride = round_up((1 if one_panel else panels) * rows * width, 32) + 16
        points = Points(0, channels, width, per_group, panels, 0 if one_panel else rows * width, stride)
        return points, stride * self.point_count

    def in_scratch(self, channels: int, rows: int, one_panel: bool = False, kept: bool = False) -> Points:
        points, size = self.points(channels, rows, one_panel)
        return points._replace(data=Scratch(size, kept))

    def transformed(self, images: Images, name: str) -> tuple[Points, Job]:
        """All the tiles of some images, and the job that transforms them."""
        points, size = self.points(images.channels // self.conv.groups, self.tiles)
        buffer = temporary(size)
        arguments = Transform(images, points._replace(data=writes(buffer)))
        cycles, settings = _TILE_POINT_CYCLES[self.point_count] * size / LANES, (*self.settings, name)
        job = Job("winograd.transform_tiles", arguments, self.tiles, cycles, settings, self.conv.batch)
        return points._replace(data=reads(buffer)), job


@dataclass(frozen=True)
class _Convolution(Tiling):
    """The forward pass or, `flipped`, the input gradient, which is a convolution too."""

    flipped: bool

    @property
    def shares_inputs(self) -> bool:
        """Whether there are too few tiles to give each piece enough of them to pay for reading all the filters."""
        return self.filter_floats > CACHED_FLOATS and self.tiles < 4 * self.block

    @property
    def block(self) -> int:
        """How many tiles meet each part of the filters while it is at hand."""
        return TILE_ROWS * (
            1 + (self.filter_floats > CACHED_FLOATS // 2) + (self.filter_floats > 16 * CACHED_FLOATS)
        )

    @property
    def transforms_filters(self) -> bool:
        """Transformed, large filters take longer to fetch from memory than to make again for a few blocks."""
        return self.filter_floats > (8 if self.shares_inputs else 32) * CACHED_FLOATS

    def _packing(self, data: Any) -> tuple[products.Panels, int, int]:
        depth, columns = self.conv.rows.taps**2 * self.matrix[0], self.matrix[1]
        return (
            products.panels_of(data, products.evenly(1), columns, depth, columns * depth),
            depth,
            self.conv.groups,
        )

    def _filters(self, source: Value) -> Filters:
        """Forward, from a transposed copy of the weights; flipped, from the weights, last tap first."""
        (rows, columns), taps = self.matrix, self.conv.rows.taps**2
        width = _panel_width(columns)
        if self.flipped:
            last_tap = reads(source, offset=(taps - 1) * columns)
            return Filters(last_tap, rows * taps * columns, width, taps * columns, -columns)
        panel = taps * rows * width
        return Filters(reads(source), panel * ceil_div(columns, width), panel, width, rows * width)

    @property
    def prepared_size(self) -> int:
        if not self.transforms_filters:
            return self.points(self.matrix[1], self.matrix[0])[1]
        return 0 if self.flipped else products.packed_size(*self._packing(0))

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        jobs, source = [], b
        if not self.flipped:
            source = (
                prepared if self.transforms_filters else temporary(products.packed_size(*self._packing(0)))
            )
            jobs.append(products.pack(*self._packing(reads(b)), writes(source)))
        if not self.transforms_filters:
            rows, columns = self.matrix
            points, size = self.points(columns, rows)
            arguments = PrepareFilters(self._filters(source), rows, points._replace(data=writes(prepared)))
            cycles = _FILTER_POINT_CYCLES * size / LANES
            jobs.append(
                Job("winograd.prepare_filters", arguments, points.panels * rows, cycles, self.settings)
            )
        return jobs

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        (channels, filters), shares = self.channels, self.shares_inputs
        inputs, jobs = self.inputs(reads(a, by_sample=True)), []
        if shares:
            few = min(ceil_div(4 * PANEL, self.conv.out_channels), self.tiles // TILE_ROWS)
            block = round_up(ceil_div(self.tiles, max(ceil_div(self.tiles, 3 * TILE_ROWS), few)), 6)
            input_points, transform = self.transformed(inputs, "inputs")
            inputs, jobs = inputs._replace(data=0), [transform]
        else:
            block = self.block
            input_points = self.in_scratch(channels, block)
        if self.transforms_filters:
            chunk, source = 64, self._filters(b)
            filter_points = self.in_scratch(filters, chunk, one_panel=True)
        else:
            chunk, source = 512, Filters(0, 0, 0, 0, 0)
            filter_points = self.points(filters, channels)[0]._replace(data=reads(b))
        output_points = self.in_scratch(filters, block, one_panel=True)
        arguments = Convolve(
            *(inputs, input_points, shares, source, filter_points, self.transforms_filters),
            not self.transforms_filters and self.filter_floats > 2 * CACHED_FLOATS,
            *(self.outputs(writes(output, by_sample=not shares)), output_points, self.tiles, block, chunk),
            np.arange(block) * input_points.width,
            _channel_offsets(input_points),
            np.arange(block) * output_points.width,
        )
        job = Job(
            "winograd.convolve", arguments, self.tiles, self.cycles, self.settings, self.conv.batch, block
        )
        if shares:
            job.units, job.samples, job.grain = ceil_div(self.tiles, block) * filter_points.panels, 0, 1
        return [*jobs, job]


class _WeightGradient(Tiling):
    prepared_size = 0

    @property
    def matrix(self) -> tuple[int, int]:
        return self.channels[::-1]

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        return []

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        (channels, filters), taps = self.channels, self.conv.rows.taps**2
        inputs, grads = self.inputs(reads(a, by_sample=True)), self.outputs(reads(b, by_sample=True))
        # Otherwise each piece sums over its own tiles, for which it needs all the filters' points.
        shares = self.filter_floats > 16 * CACHED_FLOATS or self.tiles < 16 * TILE_ROWS
        if shares:
            block, stride, max_pieces, result = min(48, round_up(ceil_div(filters, 2), 6)), 0, 64, output
            input_points, transform_inputs = self.transformed(inputs, "inputs")
            grad_points, transform_grads = self.transformed(grads, "output_grads")
            inputs, grads = inputs._replace(data=0), grads._replace(data=0)
            sums = self.in_scratch(channels, block, one_panel=True)
        else:
            block, stride = 48, round_up(output.size, 16)
            max_pieces = pieces_within(self.cycles, _FILTER_POINT_CYCLES * self.filter_floats / LANES)
            input_points, grad_points = self.in_scratch(channels, block), self.in_scratch(filters, block)
            sums, result = self.in_scratch(channels, filters, kept=True), temporary(max_pieces * stride)
        weights = Filters(writes(result), filters * taps * channels, sums.width, taps * channels, channels)
        arguments = WeightGrad(
            *(inputs, input_points, grads, grad_points, shares, sums, weights, stride, self.tiles, block),
            np.arange(TILES_AT_ONCE) * grad_points.width,
            _channel_offsets(grad_points),
            np.arange(filters) * sums.width,
        )
        job = Job(
            "winograd.weight_grad",
            arguments,
            self.tiles,
            self.cycles,
            self.settings,
            self.conv.batch,
            block,
            max_pieces,
        )
        if not shares:
            return [job, sum_partials(result, stride, output)]
        job.units, job.samples, job.grain = ceil_div(filters, block) * sums.panels, 0, 1
        return [transform_grads, transform_inputs, job]


def _backwards(conv: ConvShape) -> ConvShape:
    """The convolution that gives the input gradient."""
    rows, columns = (
        a._replace(size=a.out, out=a.size, pad=a.taps - 1 - a.pad) for a in (conv.rows, conv.columns)
    )
    return ConvShape(conv.batch, conv.out_channels, conv.in_channels, conv.groups, rows, columns)


def tilings(op: p.Conv | p.ConvInputGrad | p.ConvWeightGrad) -> list[Any]:
    """Each way in which Winograd's transforms can compute the operation: there are some for square filters."""
    conv, taps = op.conv, op.conv.rows.taps
    if not all(
        axis.stride == axis.dilation == 1 and axis.taps == taps > 1 for axis in (conv.rows, conv.columns)
    ):
        return []
    # The more outputs a tile has, the more digits they lose.
    sides = [size - taps + 1 for size in POINTS if taps < size <= taps + 4]
    if isinstance(op, p.ConvWeightGrad):
        return [_WeightGradient(conv, side) for side in sides]
    flipped = isinstance(op, p.ConvInputGrad)
    return [_Convolution(_backwards(conv) if flipped else conv, side, flipped) for side in sides]
