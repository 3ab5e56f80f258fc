"""When and how a convolution uses Winograd's transforms: for 3x3 filters, a quarter of the multiplications.

Narrow layers take a block of tiles through all steps while it is in cache. Wide ones transform their
inputs once, in a job of their own, and share them between pieces that each take some of the filters.
"""

import os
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
from dlcore.backends.cpu.plans.products import CACHED_FLOATS, Algorithm
from dlcore.backends.cpu.plans.reductions import sum_partials
from dlcore.backends.cpu.target import LANES, PANEL, TILE_ROWS
from dlcore.backends.memory import round_up
from dlcore.ir import primitives as p
from dlcore.ir.graph import Value
from dlcore.ir.windows import ConvShape
from dlcore.ir.winograd import POINTS


def T(name, default):
    return int(os.environ.get(name, default))


_CYCLES_PER_POINT = 3  # to transform one vector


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
    """Transformed data: for each point of a tile and each panel of channels, rows of `width` floats."""

    data: Floats
    width: int
    panels: int
    panel_stride: int
    point_stride: int


class Filters(NamedTuple):
    """For each tap, a matrix whose columns are neighbours."""

    data: Floats
    columns: int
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


def _channel_offsets(points: Points, channels: int) -> np.ndarray:
    panel, place = np.divmod(np.arange(channels), points.width)
    return panel * points.panel_stride + place


@dataclass(frozen=True)
class _Tiling:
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
    def filter_floats(self) -> int:
        return self.point_count * self.conv.in_channels * round_up(self.conv.out_channels, LANES)

    @property
    def cycles(self) -> float:
        vectors = ceil_div(self.conv.in_channels, LANES) + ceil_div(self.conv.out_channels, LANES)
        products = round_up(self.tiles, 2) * self.filter_floats / LANES / 2
        return products + _CYCLES_PER_POINT * (
            self.tiles * vectors * self.point_count + self.filter_floats / LANES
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
        panels = ceil_div(channels, width)
        # An odd number of cache lines between points keeps a tile's cells out of each other's cache sets.
        stride = round_up((1 if one_panel else panels) * rows * width, 32) + 16
        return Points(0, width, panels, 0 if one_panel else rows * width, stride), stride * self.point_count

    def in_scratch(self, channels: int, rows: int, one_panel: bool = False, kept: bool = False) -> Points:
        points, size = self.points(channels, rows, one_panel)
        return points._replace(data=Scratch(size, kept))

    def transformed(self, images: Images, name: str) -> tuple[Points, Job]:
        """All the tiles of some images, and the job that transforms them."""
        points, size = self.points(images.channels, self.tiles)
        buffer = temporary(size)
        job = Job(
            "winograd.transform_tiles",
            Transform(images, points._replace(data=writes(buffer))),
            self.tiles,
            2 * _CYCLES_PER_POINT * size / LANES,
            (*self.settings, name),
            self.conv.batch,
        )
        return points._replace(data=reads(buffer)), job


@dataclass(frozen=True)
class _Convolution(_Tiling):
    """The forward pass or, `flipped`, the input gradient, which is a convolution too."""

    flipped: bool
    inference: bool

    @property
    def shares_inputs(self) -> bool:
        return self.filter_floats > T("SHARE", 16) * CACHED_FLOATS or (
            self.tiles < 8 * TILE_ROWS and self.filter_floats > CACHED_FLOATS
        )

    @property
    def transforms_filters(self) -> bool:
        """Transformed, large filters take longer to fetch from memory than to make again for a few blocks."""
        return (
            self.shares_inputs
            and self.filter_floats > T("FLY", 8) * CACHED_FLOATS
            and self.tiles <= T("FLYT", 300)
        )

    def _packed(self, data: Any) -> tuple[products.Panels, int]:
        depth = self.conv.rows.taps**2 * self.conv.in_channels
        return products.panels_of(data, products.evenly(1), self.conv.out_channels, depth), depth

    def _filters(self, source: Value) -> Filters:
        """Forward, from a transposed copy of the weights; flipped, from the weights, last tap first."""
        rows, columns, taps = self.conv.in_channels, self.conv.out_channels, self.conv.rows.taps**2
        width = _panel_width(columns)
        if self.flipped:
            return Filters(
                reads(source, offset=(taps - 1) * columns), columns, width, taps * columns, -columns
            )
        return Filters(reads(source), columns, taps * rows * width, width, rows * width)

    @property
    def prepared_size(self) -> int:
        if not self.transforms_filters:
            return self.points(self.conv.out_channels, self.conv.in_channels)[1]
        return 0 if self.flipped else products.packed_size(*self._packed(0), 1)

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        jobs, source = [], b
        if not self.flipped:
            source = (
                prepared if self.transforms_filters else temporary(products.packed_size(*self._packed(0), 1))
            )
            jobs.append(products.pack(*self._packed(reads(b)), 1, writes(source)))
        if not self.transforms_filters:
            rows = self.conv.in_channels
            points, size = self.points(self.conv.out_channels, rows)
            arguments = PrepareFilters(self._filters(source), rows, points._replace(data=writes(prepared)))
            cycles = 2 * _CYCLES_PER_POINT * size / LANES
            jobs.append(
                Job("winograd.prepare_filters", arguments, points.panels * rows, cycles, self.settings)
            )
        return jobs

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        channels, filters, shares = self.conv.in_channels, self.conv.out_channels, self.shares_inputs
        inputs, jobs = self.inputs(reads(a, by_sample=True)), []
        if shares:
            most = T("SB", 128)
            blocks = max(
                ceil_div(self.tiles, most), min(ceil_div(4 * PANEL, filters), self.tiles // TILE_ROWS)
            )
            block = round_up(ceil_div(self.tiles, blocks), 6)
            input_points, transform = self.transformed(inputs, "inputs")
            inputs, jobs = inputs._replace(data=0), [transform]
        else:
            block = T("NB", 48) if self.filter_floats > CACHED_FLOATS // 2 else T("SMB", 48)
            input_points = self.in_scratch(channels, block)
        if self.transforms_filters:
            chunk, source = T("CH", 64), self._filters(b)
            filter_points = self.in_scratch(filters, chunk, one_panel=True)
        else:
            chunk, source = 512, Filters(0, 0, 0, 0, 0)
            filter_points = self.points(filters, channels)[0]._replace(data=reads(b))
        output_points = self.in_scratch(filters, block, one_panel=True)
        arguments = Convolve(
            *(inputs, input_points, shares, source, filter_points, self.transforms_filters),
            *(self.outputs(writes(output, by_sample=not shares)), output_points, self.tiles, block, chunk),
            np.arange(block) * input_points.width,
            _channel_offsets(input_points, channels),
            np.arange(block) * output_points.width,
        )
        job = Job(
            "winograd.convolve", arguments, self.tiles, self.cycles, self.settings, self.conv.batch, block
        )
        if shares:
            job.units, job.samples, job.grain = ceil_div(self.tiles, block) * filter_points.panels, 0, 1
        return [*jobs, job]


class _WeightGradient(_Tiling):
    prepared_size = 0

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        return []

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        channels, filters, taps = self.conv.in_channels, self.conv.out_channels, self.conv.rows.taps**2
        inputs, grads = self.inputs(reads(a, by_sample=True)), self.outputs(reads(b, by_sample=True))
        shares = self.filter_floats > T("WSH", 5) * CACHED_FLOATS or self.tiles < 16 * TILE_ROWS
        if shares:
            block, stride, max_pieces, result = (
                min(T("WB", 48), round_up(ceil_div(filters, 2), 6)),
                0,
                64,
                output,
            )
            input_points, transform_inputs = self.transformed(inputs, "inputs")
            grad_points, transform_grads = self.transformed(grads, "output_grads")
            inputs, grads = inputs._replace(data=0), grads._replace(data=0)
            sums = self.in_scratch(channels, block, one_panel=True)
        else:
            block, stride = T("WNB", 48), round_up(output.size, 16)
            max_pieces = pieces_within(self.cycles, 2 * _CYCLES_PER_POINT * self.filter_floats / LANES)
            input_points, grad_points = self.in_scratch(channels, block), self.in_scratch(filters, block)
            sums, result = self.in_scratch(channels, filters, kept=True), temporary(max_pieces * stride)
        arguments = WeightGrad(
            *(inputs, input_points, grads, grad_points, shares, sums),
            *(
                Filters(writes(result), channels, sums.width, taps * channels, channels),
                stride,
                self.tiles,
                block,
            ),
            np.arange(256) * grad_points.width,
            _channel_offsets(grad_points, filters),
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
    return ConvShape(conv.batch, conv.out_channels, conv.in_channels, 1, rows, columns)


def choose(op: p.Conv | p.ConvInputGrad | p.ConvWeightGrad, inference: bool) -> Algorithm | None:
    """The cheapest tiling, if the convolution has one that is cheaper than the direct product."""
    conv, taps = op.conv, op.conv.rows.taps
    is_dense = conv.groups == 1 and all(a.stride == a.dilation == 1 for a in (conv.rows, conv.columns))
    if not is_dense or taps != conv.columns.taps or taps == 1 or T("NOW", 0):
        return None
    flipped = isinstance(op, p.ConvInputGrad)
    conv = _backwards(conv) if flipped else conv
    sides = [size - taps + 1 for size in POINTS if 2 <= size - taps + 1 <= 4]
    tilings = [
        _WeightGradient(conv, side)
        if isinstance(op, p.ConvWeightGrad)
        else _Convolution(conv, side, flipped, inference)
        for side in sides
    ]
    pixels = conv.batch * conv.rows.out * conv.columns.out
    direct_cycles = pixels * taps**2 * conv.in_channels * ceil_div(conv.out_channels, LANES) / 2
    best = min(tilings, key=lambda tiling: tiling.cycles, default=None)
    return best if best is not None and best.cycles < 0.85 * direct_cycles else None
