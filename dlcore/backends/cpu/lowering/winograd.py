"""Convolution by Winograd's transforms: for 3x3 filters, a quarter of the multiplications.

With many tiles, a piece takes a block of them through all steps while it is in cache. With few tiles and
wide filters, a job of its own transforms the tiles, and pieces that each take some filters share them.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from dlcore.backends.cpu.lowering import gemm
from dlcore.backends.cpu.lowering.gemm import CACHED_FLOATS
from dlcore.backends.cpu.lowering.jobs import (
    LINE_FLOATS,
    Callback,
    Ints,
    Job,
    pieces_within,
    reads,
    temporary,
    writes,
)
from dlcore.backends.cpu.lowering.reductions import sum_partials
from dlcore.backends.cpu.lowering.tiling import FILTER_POINT_CYCLES, Filters, Images, Points, Tiling
from dlcore.backends.cpu.target import LANES, PANEL, TILE_ROWS
from dlcore.backends.memory import ceil_div, round_up
from dlcore.ir import primitives as p
from dlcore.ir.graph import Value
from dlcore.ir.windows import ConvShape
from dlcore.ir.winograd import POINTS

# The terms in one running sum. The transforms magnify its rounding error, which grows with its length.
SUM_LENGTH = 64
_MAX_SIDE = 5  # A tile with more outputs loses more digits, and is no faster.


class PrepareFilters(NamedTuple):
    """Holds the arguments of the filter transform. A unit is one row of one panel."""

    filters: Filters
    rows: int
    points: Points


class Convolve(NamedTuple):
    """Describes a convolution.

    A unit is a tile or, if it `shares_inputs`, one panel for a `block` of tiles.
    """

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
    microkernel: Callback
    input_rows: Ints
    input_channels: Ints
    output_rows: Ints


class WeightGrad(NamedTuple):
    """Describes a weight gradient.

    A unit is a tile or, if it `shares_inputs`, one panel for a `block` of filters.
    """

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
    microkernel: Callback
    grad_rows: Ints
    grad_channels: Ints
    sum_rows: Ints


@dataclass(frozen=True)
class _WinogradPass(Tiling):
    """Computes the forward pass or, `flipped`, the input gradient, which is a convolution too."""

    flipped: bool

    @property
    def _block(self) -> int:
        """The tiles that share each load of filters.

        Filters that come from further out in memory get more.
        """
        sizes = 0, CACHED_FLOATS // 2, 16 * CACHED_FLOATS
        return TILE_ROWS * sum(self.filter_floats > size for size in sizes)

    @property
    def shares_inputs(self) -> bool:
        return self.filter_floats > CACHED_FLOATS and self.tiles < 4 * self._block

    @property
    def transforms_filters(self) -> bool:
        """Whether each block transforms the filters: large ones are slower to fetch than to remake."""
        return self.filter_floats > (8 if self.shares_inputs else 32) * CACHED_FLOATS

    @property
    def _transposed(self) -> gemm.MatrixB:
        """The weights as a B to pack, since the forward pass needs the filters of a panel side by side."""
        rows, columns = self.matrix
        k = self.conv.rows.kernel_size**2 * rows
        shape = self.conv.groups, k, columns
        return gemm.panels_of(gemm.evenly(1), shape, k, columns * k)

    def _filters(self, source: Value) -> Filters:
        (rows, columns), taps = self.matrix, self.conv.rows.kernel_size**2
        if self.flipped:
            last_tap, width = reads(source, offset=(taps - 1) * columns), gemm.panel_width(columns)
            return Filters(last_tap, rows * taps * columns, width, taps * columns, -columns)
        packed = self._transposed.packed_in(reads(source))
        return Filters(
            packed.data, packed.group_stride, packed.panel_stride, packed.width, rows * packed.width
        )

    @property
    def prepared_size(self) -> int:
        if not self.transforms_filters:
            return self.points(self.matrix[1], self.matrix[0])[1]
        return 0 if self.flipped else self._transposed.packed_size

    @property
    def prepared_form(self) -> Hashable:
        return self.conv.groups, self.flipped, None if self.transforms_filters else self.side

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        if self.transforms_filters:
            return [gemm.pack(self._transposed, b, prepared)]
        source = b if self.flipped else temporary(self._transposed.packed_size)
        rows, columns = self.matrix
        points, size = self.points(columns, rows)
        arguments = PrepareFilters(self._filters(source), rows, points._replace(data=writes(prepared)))
        cycles = FILTER_POINT_CYCLES * size / LANES
        job = Job("winograd.prepare_filters", arguments, points.panels * rows, cycles, self.settings)
        return [job] if self.flipped else [gemm.pack(self._transposed, b, source), job]

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        channels, filters = self.channels
        inputs, block, jobs = self.inputs(reads(a, by_sample=True)), self._block, []
        if self.shares_inputs:
            for_threads = min(ceil_div(4 * PANEL, self.conv.out_channels), self.tiles // TILE_ROWS)
            blocks = max(ceil_div(self.tiles, 3 * TILE_ROWS), for_threads)
            block = round_up(ceil_div(self.tiles, blocks), 6)
            input_points, transform = self.transformed(inputs, "inputs")
            inputs, jobs = inputs._replace(data=0), [transform]
        else:
            input_points = self.in_scratch(channels, block)
        if self.transforms_filters:
            filter_points = self.in_scratch(filters, SUM_LENGTH, one_panel=True)
        else:
            filter_points = self.points(filters, channels)[0]._replace(data=reads(b))
        output_points = self.in_scratch(filters, block, one_panel=True)
        arguments = Convolve(
            inputs=inputs,
            input_points=input_points,
            shares_inputs=self.shares_inputs,
            filters=self._filters(b) if self.transforms_filters else Filters(0, 0, 0, 0, 0),
            filter_points=filter_points,
            transforms_filters=self.transforms_filters,
            fetches_filters=not self.transforms_filters and self.filter_floats > 2 * CACHED_FLOATS,
            outputs=self.outputs(writes(output, by_sample=not self.shares_inputs)),
            output_points=output_points,
            tiles=self.tiles,
            block=block,
            chunk=SUM_LENGTH * (1 if self.transforms_filters or self.point_count > 36 else 8),
            microkernel=gemm.microkernel(),
            input_rows=input_points.row_offsets(block),
            input_channels=input_points.channel_offsets(),
            output_rows=output_points.row_offsets(block),
        )
        job = Job("winograd.convolve", arguments, self.tiles, self.cycles, self.settings)
        if self.shares_inputs:
            return [*jobs, replace(job, units=ceil_div(self.tiles, block) * filter_points.panels)]
        return [replace(job, samples=self.conv.batch, grain=block)]


class _WinogradWeightGrad(Tiling):
    @property
    def matrix(self) -> tuple[int, int]:
        return self.channels[::-1]

    @property
    def shares_inputs(self) -> bool:
        """Whether pieces share transformed tiles.

        If not, each needs room for the points of all the filters.
        """
        return self.filter_floats > 16 * CACHED_FLOATS or self.tiles < 16 * TILE_ROWS

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        inputs, grads = self.inputs(reads(a, by_sample=True)), self.outputs(reads(b, by_sample=True))
        return (self._by_filters if self.shares_inputs else self._by_tiles)(inputs, grads, output)

    def _by_filters(self, inputs: Images, grads: Images, output: Value) -> list[Job]:
        channels, filters = self.channels
        block = min(2 * TILE_ROWS, round_up(ceil_div(filters, 2), 6))
        input_points, transform_inputs = self.transformed(inputs, "inputs")
        grad_points, transform_grads = self.transformed(grads, "output_grads")
        sums = self.in_scratch(channels, block, one_panel=True)
        sides = inputs._replace(data=0), input_points, grads._replace(data=0), grad_points
        job = replace(self._job(sides, sums, output, 0, block), units=ceil_div(filters, block) * sums.panels)
        return [transform_grads, transform_inputs, job]

    def _by_tiles(self, inputs: Images, grads: Images, output: Value) -> list[Job]:
        (channels, filters), block = self.channels, 2 * TILE_ROWS
        pieces = pieces_within(self.cycles, FILTER_POINT_CYCLES * self.filter_floats / LANES)
        stride = round_up(output.size, LINE_FLOATS)
        partials = temporary(pieces * stride)
        sides = inputs, self.in_scratch(channels, block), grads, self.in_scratch(filters, block)
        job = self._job(sides, self.in_scratch(channels, filters, kept=True), partials, stride, block)
        job = replace(job, samples=self.conv.batch, grain=block, max_pieces=pieces)
        return [job, sum_partials(partials, stride, output)]

    def _job(
        self,
        sides: tuple[Images, Points, Images, Points],
        sums: Points,
        result: Value,
        stride: int,
        block: int,
    ) -> Job:
        (channels, filters), grad_points = self.channels, sides[3]
        size = self.conv.rows.kernel_size**2 * channels
        arguments = WeightGrad(
            *sides,
            shares_inputs=self.shares_inputs,
            sums=sums,
            filters=Filters(writes(result), filters * size, sums.width, size, channels),
            piece_stride=stride,
            tiles=self.tiles,
            block=block,
            microkernel=gemm.microkernel(),
            grad_rows=grad_points.row_offsets(SUM_LENGTH),
            grad_channels=grad_points.channel_offsets(),
            sum_rows=sums.row_offsets(filters),
        )
        return Job("winograd.weight_grad", arguments, self.tiles, self.cycles, self.settings)


def _backwards(conv: ConvShape) -> ConvShape:
    """Returns the convolution that gives the input gradient."""
    axes = conv.rows, conv.columns
    rows, columns = (a._replace(size=a.out, out=a.size, pad=a.kernel_size - 1 - a.pad) for a in axes)
    return ConvShape(conv.batch, conv.out_channels, conv.in_channels, conv.groups, rows, columns)


def tilings(op: p.Conv | p.ConvInputGrad | p.ConvWeightGrad) -> list[Tiling]:
    """Lists the ways to tile an operation. Only square filters with no stride or dilation have any."""
    conv, kernel_size = op.conv, op.conv.rows.kernel_size
    if not all(
        a.stride == a.dilation == 1 and a.kernel_size == kernel_size > 1 for a in (conv.rows, conv.columns)
    ):
        return []
    sides = [side for side in range(2, _MAX_SIDE + 1) if side + kernel_size - 1 in POINTS]
    if isinstance(op, p.ConvWeightGrad):
        return [_WinogradWeightGrad(conv, side) for side in sides]
    flipped = isinstance(op, p.ConvInputGrad)
    return [_WinogradPass(_backwards(conv) if flipped else conv, side, flipped) for side in sides]
