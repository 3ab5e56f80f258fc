"""Space to depth: moves a convolution's stride into its channels, so that Winograd's transforms apply.

Each block of stride-by-stride pixels becomes one pixel with that many times the channels, in the images and
in the filters alike. A 7x7 filter at stride 2 is then a 4x4 filter at stride 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dlcore.backends.cpu.lowering.jobs import Floats, Ints, Job, jobs_for, reads, writes
from dlcore.backends.cpu.target import LANES
from dlcore.backends.memory import ceil_div
from dlcore.ir.graph import Primitive, Spec, Value
from dlcore.ir.windows import ConvDim, ConvShape


class Blocks(NamedTuple):
    """Cuts an axis of `size` into blocks of `stride` cells, the first starting `pad` cells before it."""

    size: int
    pad: int
    stride: int
    blocks: int


@dataclass(frozen=True)
class SpaceToDepth(Primitive):
    """Moves blocks of pixels into channels ordered (group, row, column, channel), or back."""

    channels: int
    groups: int
    rows: Blocks
    columns: Blocks
    is_inverse: bool = False

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        rows, columns = self.rows, self.columns
        blocked = self.channels * rows.stride * columns.stride, rows.blocks, columns.blocks
        shape = (self.channels, rows.size, columns.size) if self.is_inverse else blocked
        return [Spec((inputs[0].shape[0], *shape), inputs[0].dtype)]

    def inverse(self, x: Value) -> Value:
        return replace(self, is_inverse=True)(x)

    @property
    def cycles_per_image(self) -> float:
        runs = self.rows.size * self.columns.size * self.groups
        return runs * (3 + 3 * ceil_div(self.channels // self.groups, LANES))


@dataclass(frozen=True)
class SpaceToDepthConv:
    strided: ConvShape

    @property
    def conv(self) -> ConvShape:
        def blocked(axis: ConvDim) -> ConvDim:
            kernel_size = ceil_div(axis.kernel_size, axis.stride)
            return ConvDim(axis.out + kernel_size - 1, axis.out, kernel_size, 1, 0, axis.dilation)

        conv = self.strided
        channels = conv.in_channels * conv.rows.stride * conv.columns.stride
        return conv._replace(in_channels=channels, rows=blocked(conv.rows), columns=blocked(conv.columns))

    def _axes(self) -> list[tuple[ConvDim, ConvDim]]:
        return [(self.strided.rows, self.conv.rows), (self.strided.columns, self.conv.columns)]

    @property
    def images(self) -> SpaceToDepth:
        rows, columns = (Blocks(old.size, old.pad, old.stride, new.size) for old, new in self._axes())
        return SpaceToDepth(self.strided.in_channels, self.strided.groups, rows, columns)

    @property
    def filters(self) -> SpaceToDepth:
        rows, columns = (Blocks(old.kernel_size, 0, old.stride, new.kernel_size) for old, new in self._axes())
        return SpaceToDepth(self.strided.weight[1], 1, rows, columns)

    @property
    def cycles(self) -> float:
        conv = self.strided
        return conv.batch * self.images.cycles_per_image + conv.out_channels * self.filters.cycles_per_image


class Runs(NamedTuple):
    """Describes a copy of runs of `length` floats. A unit is one image row. A negative source gives zeros."""

    source: Floats
    source_size: int
    source_rows: Ints
    source_runs: Ints
    target: Floats
    target_size: int
    target_rows: Ints
    target_runs: Ints
    rows: int
    runs: int
    length: int


def _offsets(
    axis: Blocks, is_inverse: bool, cell: int, block: int, in_block: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (sources, targets) of each target cell along one axis, given three strides."""
    cells = np.arange(axis.size) if is_inverse else np.arange(axis.blocks * axis.stride) - axis.pad
    blocks, places = np.divmod(cells + axis.pad, axis.stride)
    plain = np.where((cells >= 0) & (cells < axis.size), cells * cell, -(2**40))
    blocked = np.where(blocks < axis.blocks, blocks * block + places * in_block, -(2**40))
    return (blocked, plain) if is_inverse else (plain, blocked)


@jobs_for.register
def _space_to_depth(op: SpaceToDepth, x: Value, y: Value) -> list[Job]:
    count, length = x.shape[0], op.channels // op.groups
    group = length * op.rows.stride * op.columns.stride
    pixel = group * op.groups
    rows = _offsets(
        op.rows,
        op.is_inverse,
        op.columns.size * op.channels,
        op.columns.blocks * pixel,
        op.columns.stride * length,
    )
    columns = _offsets(op.columns, op.is_inverse, op.channels, pixel, length)
    strides = (group, length) if op.is_inverse else (length, group)
    runs = [
        (starts[:, None] + np.arange(op.groups) * stride).ravel()
        for starts, stride in zip(columns, strides, strict=True)
    ]
    arguments = Runs(
        *(reads(x, by_sample=True), x.size // count, rows[0], runs[0]),
        *(writes(y, by_sample=True), y.size // count, rows[1], runs[1]),
        *(len(rows[0]), len(runs[0]), length),
    )
    return [
        Job("copies.move_runs", arguments, count * len(rows[0]), count * op.cycles_per_image, samples=count)
    ]
