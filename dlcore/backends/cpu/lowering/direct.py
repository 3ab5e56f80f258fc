"""Convolution of any shape as an implicit GEMM, whose left operand is read in place from a padded image.

All three passes are the same kernel with different tables. Depthwise filters use its per-lane form.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dlcore.backends.cpu.lowering import copies, gemm
from dlcore.backends.cpu.lowering.gemm import (
    BlockedGemm,
    CpuAlgorithm,
    MatrixA,
    MatrixB,
    MatrixC,
    evenly,
    repeating,
)
from dlcore.backends.cpu.lowering.jobs import Job, reads, temporary, writes
from dlcore.backends.cpu.target import LANES
from dlcore.backends.memory import ceil_div
from dlcore.ir import primitives as p
from dlcore.ir.graph import Value
from dlcore.ir.windows import ConvDim, ConvShape


def _grid(rows: np.ndarray, columns: np.ndarray, width: int, channels: int) -> np.ndarray:
    """Returns the offset of each of these pixels, in an image of that width."""
    return ((rows[:, None] * width + columns) * channels).reshape(-1)


def _with_channels(pixels: np.ndarray, count: int, stride: int = 1) -> gemm.Offsets:
    return repeating(pixels[:, None] + np.arange(count) * stride)


@dataclass(frozen=True)
class _Direct(CpuAlgorithm):
    conv: ConvShape

    @property
    def is_depthwise(self) -> bool:
        return self.conv.groups == self.conv.in_channels == self.conv.out_channels > 1

    @property
    def groups(self) -> int:
        """The GEMM's groups. Depthwise filters are the columns of a single one."""
        return 1 if self.is_depthwise else self.conv.groups

    @property
    def group_inputs(self) -> int:
        return self.conv.in_channels // self.conv.groups

    @property
    def group_outputs(self) -> int:
        return self.conv.out_channels // self.conv.groups

    @property
    def filter_size(self) -> int:
        return self.conv.rows.kernel_size * self.conv.columns.kernel_size * self.group_inputs

    @property
    def pixels(self) -> int:
        return self.conv.batch * self.conv.rows.out * self.conv.columns.out

    @property
    def cycles(self) -> float:
        return self._cycles(self.pixels, self.filter_size, self.conv.out_channels)

    def _cycles(self, rows: int, k: int, channels: int) -> float:
        columns = channels // self.groups
        vectors = rows * self.groups * ceil_div(columns, LANES)
        return vectors * (k + gemm.TILE_OVERHEAD) * gemm.cycles_per_vector(columns)

    def _patches(self, x: Value) -> tuple[MatrixA, list[Job]]:
        """Returns A, which has each output pixel's patch as a row, and the jobs that pad `x`."""
        rows, columns, channels = self.conv.rows, self.conv.columns, self.conv.in_channels
        margins = [(axis.pad, max(axis.reach - axis.pad - axis.size, 0)) for axis in (rows, columns)]
        image, width, jobs = copies.padded(x, *margins)
        tops, lefts = (np.arange(axis.out) * axis.stride for axis in (rows, columns))
        downs, rights = (np.arange(axis.kernel_size) * axis.dilation for axis in (rows, columns))
        corners = repeating(_grid(tops, lefts, width, channels), image.size // self.conv.batch)
        patch = _with_channels(_grid(downs, rights, width, channels), self.group_inputs)
        return MatrixA(reads(image), corners, patch, self.group_inputs), jobs

    def _over_pixels(self, a: MatrixA, b: MatrixB, c: MatrixC) -> Job:
        blocked = BlockedGemm(a, b, c, self.conv.batch * a.rows.period, self.is_depthwise)
        if b.packed_size <= 3 * gemm.CACHED_FLOATS and blocked.rows >= 2 * gemm.ROW_BLOCK:
            return blocked.by_rows(self.conv.batch)
        return blocked.by_blocks()


class _DirectForward(_Direct):
    @property
    def _filters(self) -> MatrixB:
        size, columns = self.filter_size, self.conv.out_channels // self.groups
        shape = self.groups, size, columns
        return gemm.panels_of(evenly(1), shape, size, columns * size, self.is_depthwise)

    @property
    def prepared_size(self) -> int:
        return self._filters.packed_size

    @property
    def prepared_form(self) -> Hashable:
        return self.conv.groups

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        return [gemm.pack(self._filters, b, prepared)]

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        patches, jobs = self._patches(a)
        target = MatrixC(writes(output), evenly(self.conv.out_channels), self.group_outputs)
        return [*jobs, self._over_pixels(patches, self._filters.packed_in(reads(b)), target)]


class _Phase(NamedTuple):
    """Lists the input cells along one axis that the same kernel taps reach: every `stride`-th one."""

    cells: np.ndarray
    taps: np.ndarray
    shifts: np.ndarray  # Through each tap, the i-th of the cells feeds output `i + shift`.


def _phases(axis: ConvDim) -> list[_Phase]:
    phases = []
    for first in range(min(axis.stride, axis.size)):
        shifts, missed = np.divmod(
            first + axis.pad - np.arange(axis.kernel_size) * axis.dilation, axis.stride
        )
        taps = np.flatnonzero(missed == 0)
        phases.append(_Phase(np.arange(first, axis.size, axis.stride), taps, shifts[taps]))
    return phases


def _margins(axis: ConvDim) -> tuple[int, int]:
    """Returns the zeros that the output gradient needs before and after it."""
    spans = [(int(shift), int(shift) + len(phase.cells)) for phase in _phases(axis) for shift in phase.shifts]
    return max([0, *(-first for first, _ in spans)]), max([0, *(stop - axis.out for _, stop in spans)])


class _PhasePair(NamedTuple):
    rows: _Phase
    columns: _Phase
    filters: MatrixB
    start: int  # among the prepared filters


class _DirectInputGrad(_Direct):
    """Computes the input gradient with a GEMM for each pair of phases, to skip taps that a stride misses."""

    @cached_property
    def _parts(self) -> list[_PhasePair]:
        parts, start = [], 0
        for rows in _phases(self.conv.rows):
            for columns in _phases(self.conv.columns):
                parts.append(_PhasePair(rows, columns, self._filters(rows, columns), start))
                start += parts[-1].filters.packed_size
        return parts

    def _filters(self, rows: _Phase, columns: _Phase) -> MatrixB:
        # Depthwise filters are read from a transposed copy, in which the channels are neighbours.
        width = self.conv.in_channels // self.groups
        taps = _grid(rows.taps, columns.taps, self.conv.columns.kernel_size, width)
        offsets = _with_channels(taps, self.group_outputs, self.filter_size)
        shape = self.groups, taps.size * self.group_outputs, width
        return gemm.panels_of(offsets, shape, 1, self.group_outputs * self.filter_size, self.is_depthwise)

    @property
    def cycles(self) -> float:
        return self.conv.batch * sum(
            self._cycles(len(rows.cells) * len(columns.cells), filters.k, self.conv.in_channels)
            for rows, columns, filters, _ in self._parts
        )

    @property
    def prepared_size(self) -> int:
        return max(1, sum(part.filters.packed_size for part in self._parts))

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        weight, jobs = b, []
        if self.is_depthwise:
            weight = temporary(b.size)
            jobs.append(copies.transposed(b, weight, self.conv.out_channels, self.filter_size))
        return jobs + [gemm.pack(part.filters, weight, prepared, part.start) for part in self._parts]

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        conv, outputs = self.conv, self.group_outputs
        above, beside = _margins(conv.rows), _margins(conv.columns)
        grad, width, jobs = copies.padded(a, above, beside)
        for rows, columns, filters, start in self._parts:
            pixels = _grid(
                np.arange(len(rows.cells)), np.arange(len(columns.cells)), width, conv.out_channels
            )
            taps = _grid(rows.shifts + above[0], columns.shifts + beside[0], width, conv.out_channels)
            cells = _grid(rows.cells, columns.cells, conv.columns.size, conv.in_channels)
            corners = repeating(pixels, grad.size // conv.batch)
            left = MatrixA(reads(grad), corners, _with_channels(taps, outputs), outputs)
            target = MatrixC(writes(output), repeating(cells, output.size // conv.batch), self.group_inputs)
            jobs.append(self._over_pixels(left, filters.packed_in(reads(b, offset=start)), target))
        return jobs


class _DirectWeightGrad(_Direct):
    """Computes the weight gradient transposed: M is the elements of a patch, and K is all the pixels."""

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        filters, transposed = self.conv.out_channels, temporary(output.size)
        patches, jobs = self._patches(a)
        shape = self.groups, self.pixels, filters // self.groups
        blocked = BlockedGemm(
            patches._replace(rows=patches.columns, columns=patches.rows),
            gemm.panels_of(evenly(filters), shape, 1, shape[2], self.is_depthwise)._replace(data=reads(b)),
            MatrixC(writes(transposed), evenly(filters), self.group_outputs),
            self.filter_size,
            self.is_depthwise,
        )
        jobs += blocked.split_k_or_by_blocks(self.conv.batch)
        return [*jobs, copies.transposed(transposed, output, self.filter_size, filters)]


def algorithm(op: p.Conv | p.ConvInputGrad | p.ConvWeightGrad) -> CpuAlgorithm:
    if isinstance(op, p.Conv):
        return _DirectForward(op.conv)
    return _DirectInputGrad(op.conv) if isinstance(op, p.ConvInputGrad) else _DirectWeightGrad(op.conv)
