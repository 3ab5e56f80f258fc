"""Matrix products and direct convolutions: blocks of work around the register tile."""

from typing import Any

from numba import int64, types

from dlcore.backends.cpu.kernels.building import compiled, inlined
from dlcore.backends.cpu.kernels.vectors import call_back, load, stack_array, store, transpose
from dlcore.backends.cpu.lowering.gemm import (
    BY_BLOCKS,
    K_BLOCK,
    ROW_BLOCK,
    SPLIT_K,
    GemmArguments,
    MatrixB,
    Offsets,
    Pack,
    PanelGemm,
)
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.backends.cpu.target import LANES

new_columns, new_rows = stack_array(types.int64, K_BLOCK), stack_array(types.int64, 2 * ROW_BLOCK)


@compiled
def expand(offsets: Offsets, first: int, count: int, target: Any) -> None:
    if offsets.period == 1:
        for i in range(count):
            target[i] = offsets.table[0] + (first + i) * offsets.stride
        return
    repeat, place = divmod(first, offsets.period)
    done = 0
    while done < count:
        run = min(count - done, offsets.period - place)
        for i in range(run):
            target[done + i] = repeat * offsets.stride + offsets.table[place + i]
        done, repeat, place = done + run, repeat + 1, 0


@compiled
def pack_block(b: MatrixB, source: Any, first: int, k: int, width: int, target: Any) -> None:
    """Copies `k` rows of one panel, so that each follows the one before."""
    if b.column_stride == 1:
        rows = new_columns()
        expand(b.rows, first, k, rows)
        for i in range(k):
            for n in range(0, width, LANES):
                store(target + (i * b.width + n), load(source + (rows[i] + n)))
    else:  # Then it is the rows that are neighbours.
        for n in range(0, width, LANES):
            for i in range(0, k, LANES):
                block = source + (n * b.column_stride + first + i)
                transpose(block, b.column_stride, width - n, target + (i * b.width + n), b.width, k - i)


@inlined
def locate(b: MatrixB, panel: int) -> tuple[int, int, int, int, Any]:
    """Returns a panel's index along both batch axes, its first column, its width and its data."""
    group, place = divmod(panel, b.per_group)
    outer = group // b.inner_groups if group >= b.inner_groups else 0
    group -= outer * b.inner_groups
    data = b.data + (outer * b.outer_stride + group * b.group_stride + place * b.panel_stride)
    return outer, group, place * b.width, min(b.columns - place * b.width, b.width), data


def pack(span: Span, job: Pack) -> None:
    """Packs B into panels. A unit is one K block of one panel."""
    b = job.b
    for unit in range(span.first, span.last):
        panel, place = divmod(unit, (b.k + K_BLOCK - 1) // K_BLOCK)
        first, (_, _, _, width, source) = place * K_BLOCK, locate(b, panel)
        target = job.packed + (panel * b.k + first) * b.width
        pack_block(b, source, first, min(b.k - first, K_BLOCK), width, target)


@inlined
def _block(span: Span, job: GemmArguments, rows: Any, panels: Any, k_range: Any, adds: bool) -> None:
    """Computes one block of C. Each of `rows`, `panels` and `k_range` is a (first, last) pair."""
    b, a_columns, a_rows = job.b, new_columns(), new_rows()
    c, c_rows = job.c.data + span.piece * job.partition.piece_stride, a_rows + ROW_BLOCK
    # Even if K is 0, one pass still writes the zeros.
    for first in range(k_range[0], max(k_range[1], 1), K_BLOCK):
        k = min(k_range[1] - first, K_BLOCK)
        expand(job.a.columns, first, k, a_columns)
        for row in range(rows[0], rows[1], ROW_BLOCK):
            count = min(rows[1] - row, ROW_BLOCK)
            expand(job.a.rows, row, count, a_rows)
            expand(job.c.rows, row, count, c_rows)
            for panel in range(panels[0], panels[1]):
                outer, group, column, width, source = locate(b, panel)
                if job.packs and (row == rows[0] or panels[1] - panels[0] > 1):
                    pack_block(b, source, first, k, width, job.packed)
                a = job.a.data + (outer * job.a.outer_stride + group * job.a.group_stride)
                a = a + (column if job.per_lane else 0)
                stride = b.width if job.packs else b.rows.stride
                right = job.packed if job.packs else source + first * stride
                target = c + (outer * job.c.outer_stride + group * job.c.group_stride + column)
                adding = int64(adds or first > k_range[0])
                operands = a, a_rows, a_columns, k, right, stride, target, c_rows
                call_back(job.microkernel, PanelGemm(*operands, count, width, adding, span.upcoming))


def multiply(span: Span, job: GemmArguments) -> None:
    by, unit_rows, _ = job.partition
    rows, panels, k_range = (0, job.rows), (0, job.b.groups * job.b.per_group), (0, job.b.k)
    unit = span.first
    while unit < span.last:
        if by == BY_BLOCKS:
            panel, place = divmod(unit, (job.rows + unit_rows - 1) // unit_rows)
            rows = place * unit_rows, min((place + 1) * unit_rows, job.rows)
            panels, unit = (panel, panel + 1), unit + 1
        elif by == SPLIT_K:
            k_range, unit = (unit, span.last), span.last
        else:
            rows = unit, min(unit + ROW_BLOCK, span.last)
            unit = rows[1]
        _block(span, job, rows, panels, k_range, by == SPLIT_K and not span.opens)
