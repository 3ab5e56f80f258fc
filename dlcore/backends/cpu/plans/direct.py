"""Convolution of any shape as a product whose left operand is read in place from a padded image.

All three passes are the same kernel with different tables. Depthwise filters use its per-lane form.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.cpu.jobs import Job, ceil_div, reads, temporary, writes
from dlcore.backends.cpu.plans import copies, products
from dlcore.backends.cpu.plans.products import (
    Offsets,
    Panels,
    Product,
    Splitter,
    evenly,
    repeating,
)
from dlcore.backends.cpu.target import LANES
from dlcore.ir import primitives as p
from dlcore.ir.graph import Value
from dlcore.ir.windows import ConvShape, Slide


def _grid(rows: np.ndarray, columns: np.ndarray, width: int, channels: int) -> np.ndarray:
    """The offset of each of these pixels, in an image of that width."""
    return ((rows[:, None] * width + columns) * channels).reshape(-1)


def _with_channels(pixels: np.ndarray, count: int, stride: int = 1) -> np.ndarray:
    return pixels[:, None] + np.arange(count) * stride


@dataclass(frozen=True)
class _Direct:
    conv: ConvShape

    @property
    def is_depthwise(self) -> bool:
        return self.conv.groups == self.conv.in_channels == self.conv.out_channels > 1

    @property
    def groups(self) -> int:
        """As the product sees them: depthwise filters are the columns of one group."""
        return 1 if self.is_depthwise else self.conv.groups

    @property
    def inputs(self) -> int:
        return self.conv.in_channels // self.conv.groups

    @property
    def outputs(self) -> int:
        return self.conv.out_channels // self.conv.groups

    @property
    def filter_size(self) -> int:
        return self.conv.rows.taps * self.conv.columns.taps * self.inputs

    @property
    def cycles(self) -> float:
        conv, columns = self.conv, self.conv.out_channels // self.groups
        vectors = conv.batch * conv.rows.out * conv.columns.out * self.groups * ceil_div(columns, LANES)
        return vectors * (self.filter_size + 6) * products.cycles_per_vector(columns)

    def _patches(self, x: Value) -> tuple[Value, Offsets, Offsets, list[Job]]:
        """The padded input, where each output pixel's patch starts, where its elements lie, and the jobs."""
        conv, axes = self.conv, (self.conv.rows, self.conv.columns)
        image, width, jobs = copies.padded(x, *((a.pad, max(a.reach - a.pad - a.size, 0)) for a in axes))
        pixels = _grid(*(np.arange(a.out) * a.stride for a in axes), width, conv.in_channels)
        taps = _grid(*(np.arange(a.taps) * a.dilation for a in axes), width, conv.in_channels)
        return (
            image,
            repeating(pixels, image.size // conv.batch),
            repeating(_with_channels(taps, self.inputs)),
            jobs,
        )

    def _split(self, product: Product) -> Job:
        splitter = Splitter(product, self.is_depthwise, self.conv.batch)
        is_cached = product.panels * product.b.width * product.depth <= 3 * products.CACHED_FLOATS
        return (
            splitter.by_rows()
            if is_cached and product.rows >= 2 * products.ROW_BLOCK
            else splitter.by_blocks()
        )


class _Forward(_Direct):
    def _filters(self, data: Any) -> Panels:
        columns, size = self.conv.out_channels // self.groups, self.filter_size
        return products.panels_of(data, evenly(1), columns, size, columns * size, self.is_depthwise)

    @property
    def prepared_size(self) -> int:
        return products.packed_size(self._filters(0), self.filter_size, self.groups)

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        return [products.pack(self._filters(reads(b)), self.filter_size, self.groups, writes(prepared))]

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        image, pixels, patch, jobs = self._patches(a)
        filters = products.as_packed(self._filters(0), reads(b), self.filter_size)
        product = Product(
            *(reads(image), pixels, patch, self.inputs),
            filters,
            *(writes(output), evenly(self.conv.out_channels), self.outputs),
            *(self.conv.batch * pixels.period, self.filter_size, self.groups * filters.per_group),
        )
        return [*jobs, self._split(product)]


class _Phase(NamedTuple):
    """The input cells along one axis that the same taps reach: every `stride`-th one."""

    cells: np.ndarray
    taps: np.ndarray
    shifts: np.ndarray  # Through each tap, the i-th of the cells feeds output `i + shift`.


def _phases(axis: Slide) -> list[_Phase]:
    phases = []
    for first in range(min(axis.stride, axis.size)):
        shifts, missed = np.divmod(first + axis.pad - np.arange(axis.taps) * axis.dilation, axis.stride)
        phases.append(
            _Phase(np.arange(first, axis.size, axis.stride), np.flatnonzero(missed == 0), shifts[missed == 0])
        )
    return phases


class _InputGrad(_Direct):
    """A stride makes most taps miss a given cell, so each pair of phases is a product of its own."""

    @property
    def cycles(self) -> float:
        columns = self.conv.in_channels // self.groups
        work = sum(
            len(rows.cells) * len(columns.cells) * (depth + 6) for rows, columns, depth, _ in self.parts
        )
        return (
            self.conv.batch
            * self.groups
            * ceil_div(columns, LANES)
            * work
            * products.cycles_per_vector(columns)
        )

    @cached_property
    def parts(self) -> list[tuple[_Phase, _Phase, int, int]]:
        """Each pair of phases, its depth, and where its filters start among the prepared ones."""
        parts, start = [], 0
        for rows in _phases(self.conv.rows):
            for columns in _phases(self.conv.columns):
                depth = len(rows.taps) * len(columns.taps) * self.outputs
                parts.append((rows, columns, depth, start))
                start += products.packed_size(self._filters(0, rows, columns), depth, self.groups)
        return parts

    def _filters(self, data: Any, rows: _Phase, columns: _Phase) -> Panels:
        taps = _grid(rows.taps, columns.taps, self.conv.columns.taps, self.inputs)
        offsets = repeating(_with_channels(taps, self.outputs, self.filter_size))
        if self.is_depthwise:  # Read from a transposed copy, whose channels are neighbours.
            offsets = repeating(taps * self.conv.in_channels)
        width = self.conv.in_channels // self.groups
        return products.panels_of(data, offsets, width, 1, self.outputs * self.filter_size, self.is_depthwise)

    @property
    def prepared_size(self) -> int:
        rows, columns, depth, start = self.parts[-1]
        return max(1, start + products.packed_size(self._filters(0, rows, columns), depth, self.groups))

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        weight, jobs = b, []
        if self.is_depthwise:
            weight = temporary(b.size)
            jobs.append(copies.transposed(b, weight, self.conv.out_channels, self.filter_size))
        return jobs + [
            products.pack(
                self._filters(reads(weight), rows, columns),
                depth,
                self.groups,
                writes(prepared, offset=start),
            )
            for rows, columns, depth, start in self.parts
        ]

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        conv = self.conv
        margins = [self._margins(axis) for axis in (conv.rows, conv.columns)]
        grad, width, jobs = copies.padded(a, *margins)
        for rows, columns, depth, start in self.parts:
            pixels = _grid(
                np.arange(len(rows.cells)), np.arange(len(columns.cells)), width, conv.out_channels
            )
            taps = _grid(
                rows.shifts + margins[0][0], columns.shifts + margins[1][0], width, conv.out_channels
            )
            cells = _grid(rows.cells, columns.cells, conv.columns.size, conv.in_channels)
            filters = products.as_packed(self._filters(0, rows, columns), reads(b, offset=start), depth)
            product = Product(
                *(reads(grad), repeating(pixels, grad.size // conv.batch)),
                *(repeating(_with_channels(taps, self.outputs)), self.outputs),
                filters,
                *(writes(output), repeating(cells, output.size // conv.batch), self.inputs),
                *(conv.batch * cells.size, depth, self.groups * filters.per_group),
            )
            jobs.append(self._split(product))
        return jobs

    @staticmethod
    def _margins(axis: Slide) -> tuple[int, int]:
        reached = [(int(s), int(s) + len(phase.cells)) for phase in _phases(axis) for s in phase.shifts]
        return max([0, *(-first for first, _ in reached)]), max(
            [0, *(stop - axis.out for _, stop in reached)]
        )


class _WeightGrad(_Direct):
    """Rows are the elements of a patch and the depth is every output pixel, so the result comes out transposed."""

    prepared_size = 0

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        return []

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        conv, flipped = self.conv, temporary(output.size)
        image, pixels, patch, jobs = self._patches(a)
        columns = conv.out_channels // self.groups
        grad = products.panels_of(reads(b), evenly(conv.out_channels), columns, 1, columns, self.is_depthwise)
        product = Product(
            *(reads(image), patch, pixels, self.inputs),
            grad,
            *(writes(flipped), evenly(conv.out_channels), self.outputs),
            *(self.filter_size, conv.batch * pixels.period, self.groups * grad.per_group),
        )
        jobs += Splitter(product, self.is_depthwise, conv.batch).jobs()
        return [*jobs, copies.transposed(flipped, output, self.filter_size, conv.out_channels)]


def algorithm(op: p.Conv | p.ConvInputGrad | p.ConvWeightGrad) -> Any:
    if isinstance(op, p.Conv):
        return _Forward(op.conv)
    return _InputGrad(op.conv) if isinstance(op, p.ConvInputGrad) else _WeightGrad(op.conv)
