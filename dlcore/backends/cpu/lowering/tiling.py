"""Cutting a convolution into tiles for Winograd's transforms, and laying out what the transforms make."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.cpu.lowering import gemm
from dlcore.backends.cpu.lowering.gemm import CpuAlgorithm
from dlcore.backends.cpu.lowering.jobs import LINE_FLOATS, Floats, Job, Scratch, reads, temporary, writes
from dlcore.backends.cpu.target import LANES
from dlcore.backends.memory import ceil_div, round_up
from dlcore.ir.windows import ConvShape

# Measured cycles to transform one vector of one point, and to move it through the cache.
_TILE_POINT_CYCLES = {16: 4, 25: 6, 36: 8, 49: 10, 64: 12}  # by the points in a tile
FILTER_POINT_CYCLES = 5


class Images(NamedTuple):
    """Describes images as tiles, the first starting `top` rows above and `left` columns before them."""

    data: Floats
    height: int
    width: int
    channels: int
    top: int
    left: int
    tile_rows: int
    tile_columns: int


class Points(NamedTuple):
    """Describes transformed data: for each point of a tile and each panel, rows of `width` floats.

    The `channels` of each group take `per_group` panels.
    """

    data: Floats
    channels: int
    width: int
    per_group: int
    panels: int
    panel_stride: int
    point_stride: int

    def row_offsets(self, count: int) -> np.ndarray:
        return np.arange(count) * self.width

    def channel_offsets(self) -> np.ndarray:
        panel, place = np.divmod(np.arange(self.channels), self.width)
        return panel * self.panel_stride + place


class Filters(NamedTuple):
    """Describes filters: for each group and each kernel tap, a row-major matrix."""

    data: Floats
    group_stride: int
    panel_stride: int
    row_stride: int
    tap_stride: int


class Transform(NamedTuple):
    """Holds the arguments of a Winograd transform. A unit is a tile."""

    images: Images
    points: Points


@dataclass(frozen=True)
class Tiling(CpuAlgorithm):
    """Cuts a stride-1 convolution into tiles of `side` by `side` outputs."""

    conv: ConvShape
    side: int

    @property
    def settings(self) -> tuple[int, int]:
        return self.side, self.conv.rows.kernel_size

    @property
    def point_count(self) -> int:
        return (self.side + self.conv.rows.kernel_size - 1) ** 2

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.conv.rows.out, self.side), ceil_div(self.conv.columns.out, self.side)

    @property
    def tiles(self) -> int:
        return self.conv.batch * self.grid[0] * self.grid[1]

    @property
    def channels(self) -> tuple[int, int]:
        """The input and the output channels of one group."""
        return self.conv.in_channels // self.conv.groups, self.conv.out_channels // self.conv.groups

    @property
    def matrix(self) -> tuple[int, int]:
        """The rows and columns of one group's filters, as the GEMMs see them."""
        return self.channels

    @property
    def filter_floats(self) -> int:
        return self.point_count * self.conv.groups * self.matrix[0] * round_up(self.matrix[1], LANES)

    @property
    def cycles(self) -> float:
        tile_vectors = self.point_count * self.conv.groups * sum(ceil_div(n, LANES) for n in self.channels)
        filter_vectors = self.filter_floats / LANES
        multiplying = round_up(self.tiles, 2) * filter_vectors * gemm.cycles_per_vector(self.matrix[1])
        moving_tiles = _TILE_POINT_CYCLES[self.point_count] * self.tiles * tile_vectors
        return multiplying + moving_tiles + FILTER_POINT_CYCLES * filter_vectors

    def inputs(self, data: Any) -> Images:
        rows, columns = self.conv.rows, self.conv.columns
        return Images(data, rows.size, columns.size, self.conv.in_channels, rows.pad, columns.pad, *self.grid)

    def outputs(self, data: Any) -> Images:
        rows, columns = self.conv.rows, self.conv.columns
        return Images(data, rows.out, columns.out, self.conv.out_channels, 0, 0, *self.grid)

    def points(self, channels: int, rows: int, one_panel: bool = False) -> tuple[Points, int]:
        """Returns a layout, with no data yet, and its size.

        With `one_panel`, all panels take turns in one place.
        """
        width = gemm.panel_width(channels)
        per_group = ceil_div(channels, width)
        panels = per_group * self.conv.groups
        # An odd number of cache lines between points keeps a tile's cells out of each other's cache sets.
        stride = round_up((1 if one_panel else panels) * rows * width, 2 * LINE_FLOATS) + LINE_FLOATS
        points = Points(0, channels, width, per_group, panels, 0 if one_panel else rows * width, stride)
        return points, stride * self.point_count

    def in_scratch(self, channels: int, rows: int, one_panel: bool = False, kept: bool = False) -> Points:
        points, size = self.points(channels, rows, one_panel)
        return points._replace(data=Scratch(size, kept))

    def transformed(self, images: Images, name: str) -> tuple[Points, Job]:
        """Returns the transformed tiles of some images, and the job that makes them."""
        points, size = self.points(images.channels // self.conv.groups, self.tiles)
        buffer = temporary(size)
        arguments = Transform(images, points._replace(data=writes(buffer)))
        cycles, settings = _TILE_POINT_CYCLES[self.point_count] * size / LANES, (*self.settings, name)
        job = Job("winograd.transform_tiles", arguments, self.tiles, cycles, settings, self.conv.batch)
        return points._replace(data=reads(buffer)), job
