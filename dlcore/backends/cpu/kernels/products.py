"""Matrix products and direct convolutions: blocks of work around the register tile."""

from collections.abc import Callable
from typing import Any

from numba import types

from dlcore.backends.cpu.jobs import Span
from dlcore.backends.cpu.kernels import tile
from dlcore.backends.cpu.kernels.building import compiled
from dlcore.backends.cpu.kernels.vectors import load, stack_array, store, transpose
from dlcore.backends.cpu.plans.products import (
    BY_BLOCKS,
    BY_DEPTH,
    DEPTH_BLOCK,
    ROW_BLOCK,
    Offsets,
    Pack,
    Panels,
    Product,
)
from dlcore.backends.cpu.target import LANES

new_depths, new_rows = stack_array(types.int64, DEPTH_BLOCK), stack_array(types.int64, 2 * ROW_BLOCK)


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
def pack_block(b: Panels, source: Any, first: int, depth: int, width: int, target: Any) -> None:
    """Copies `depth` rows of one panel, so that each follows the one before."""
    if b.column_stride == 1:
        rows = new_depths()
        expand(b.rows, first, depth, rows)
        for k in range(depth):
            for n in range(0, width, LANES):
                store(target + (k * b.width + n), load(source + (rows[k] + n)))
    else:  # Then it is the rows that are neighbours.
        for n in range(0, width, LANES):
            for k in range(0, depth, LANES):
                block = source + (n * b.column_stride + first + k)
                transpose(block, b.column_stride, width - n, target + (k * b.width + n), b.width, depth - k)


def pack(span: Span, job: Pack) -> None:
    """A unit is one block of the depth of one panel."""
    b, blocks = job.b, (job.depth + DEPTH_BLOCK - 1) // DEPTH_BLOCK
    for unit in range(span.first, span.last):
        panel, first = unit // blocks, unit % blocks * DEPTH_BLOCK
        group, place = divmod(panel, b.per_group)
        source = b.data + (group * b.group_stride + place * b.panel_stride)
        depth, width = min(job.depth - first, DEPTH_BLOCK), min(b.columns - place * b.width, b.width)
        pack_block(b, source, first, depth, width, job.packed + (panel * job.depth + first) * b.width)


def product(per_lane: bool) -> Callable[[Span, Product], None]:
    multiply = tile.multiply_per_lane if per_lane else tile.multiply

    @compiled
    def block(job: Product, c: Any, rows: Any, panels: Any, depths: Any, adds: bool, upcoming: Any) -> None:
        """Each of `rows`, `panels` and `depths` is a (first, last) pair."""
        b, a_depths, a_rows = job.b, new_depths(), new_rows()
        c_rows = a_rows + ROW_BLOCK
        for first in range(depths[0], max(depths[1], 1), DEPTH_BLOCK):
            depth = min(depths[1] - first, DEPTH_BLOCK)
            expand(job.a_depths, first, depth, a_depths)
            for row in range(rows[0], rows[1], ROW_BLOCK):
                count = min(rows[1] - row, ROW_BLOCK)
                expand(job.a_rows, row, count, a_rows)
                expand(job.c_rows, row, count, c_rows)
                for panel in range(panels[0], panels[1]):
                    group, place = divmod(panel, b.per_group)
                    column = place * b.width
                    width = min(b.columns - column, b.width)
                    source, stride = b.data + (group * b.group_stride + place * b.panel_stride), b.rows.stride
                    if job.packs:
                        if row == rows[0] or panels[1] - panels[0] > 1:
                            pack_block(b, source, first, depth, width, job.packed)
                        source, stride = job.packed, b.width
                    else:
                        source = source + first * stride
                    a = job.a + (group * job.a_group_stride + (column if per_lane else 0))
                    target, adding = c + (group * job.c_group_stride + column), adds or first > depths[0]
                    multiply(
                        a,
                        a_rows,
                        a_depths,
                        depth,
                        source,
                        stride,
                        target,
                        c_rows,
                        count,
                        width,
                        adding,
                        upcoming,
                    )

    def kernel(span: Span, job: Product) -> None:
        rows, panels, depths, c, adds = (0, job.rows), (0, job.panels), (0, job.depth), job.c, job.adds
        unit = span.first
        while unit < span.last:
            if job.split == BY_BLOCKS:
                panel, place = divmod(unit, (job.rows + job.unit_rows - 1) // job.unit_rows)
                rows, panels = (
                    (place * job.unit_rows, min((place + 1) * job.unit_rows, job.rows)),
                    (panel, panel + 1),
                )
                unit += 1
            elif job.split == BY_DEPTH:
                depths, c, adds = (unit, span.last), c + span.piece * job.piece_stride, 1 - span.opens
                unit = span.last
            else:
                rows = unit, min(unit + ROW_BLOCK, span.last)
                unit = rows[1]
            block(job, c, rows, panels, depths, adds != 0, span.upcoming)

    return kernel
