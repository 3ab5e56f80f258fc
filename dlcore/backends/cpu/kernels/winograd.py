"""Convolution by Winograd's transforms, with one small matrix product for each point of a tile.

Every transform works on whole vectors of channels. Each factory takes the (outputs, taps) of `ir.winograd`.
"""

from collections.abc import Callable
from functools import cache
from math import isqrt
from typing import Any

from numba.core import cgutils

from dlcore.backends.cpu.jobs import Span
from dlcore.backends.cpu.kernels.building import compiled
from dlcore.backends.cpu.kernels.emit import F32, I64, Emitter
from dlcore.backends.cpu.kernels.tile import multiply
from dlcore.backends.cpu.kernels.vectors import instruction
from dlcore.backends.cpu.plans.winograd import (
    Convolve,
    Filters,
    Images,
    Points,
    PrepareFilters,
    Transform,
    WeightGrad,
)
from dlcore.backends.cpu.target import LANES, PANEL
from dlcore.ir.formula import Formula
from dlcore.ir.winograd import transforms

_DEPTH_AT_ONCE = 256


def _tile_transform(formula: Formula, clips: str = "") -> Any:
    """Applies a formula to `width` channels of a tile. A tile is (pointer, row stride, column stride).

    The side named by `clips` has cells only within `bounds`, (top, bottom, left, right): the others read
    as zero, or are not written.
    """

    @instruction()
    def transform(emit: Emitter, source: Any, target: Any, width: Any, bounds: Any) -> None:
        builder = emit.builder
        top, bottom, left, right = cgutils.unpack_tuple(builder, bounds)
        spare = cgutils.alloca_once(builder, F32, PANEL)
        for start in range(0, PANEL if clips == "source" else 0, LANES):
            emit.store(emit.at(spare, start), emit.constant(0, "float32"))

        def within(index: int, first: Any, stop: Any) -> Any:
            return builder.and_(
                builder.icmp_signed(">=", I64(index), first), builder.icmp_signed("<", I64(index), stop)
            )

        def cells(tile: Any, count: int, is_clipped: bool) -> list[Any]:
            pointer, row_stride, column_stride = cgutils.unpack_tuple(builder, tile, 3)
            found = []
            for row, column in (divmod(cell, isqrt(count)) for cell in range(count)):
                cell = emit.at(
                    emit.at(pointer, builder.mul(I64(row), row_stride)),
                    builder.mul(I64(column), column_stride),
                )
                inside = builder.and_(within(row, top, bottom), within(column, left, right))
                found.append(builder.select(inside, cell, spare) if is_clipped else cell)
            return found

        sources = cells(source, len(formula.input_dtypes), clips == "source")
        targets = cells(target, len(formula.results), clips == "target")
        with cgutils.for_range_slice(builder, I64(0), width, I64(LANES)) as (channel, _):
            lanes = builder.sub(width, channel) if clips == "target" else None
            emit.streamed_formula(
                formula,
                lambda i: emit.load(emit.at(sources[i], channel)),
                lambda i, result: emit.store(emit.at(targets[i], channel), result, count=lanes),
            )

    return transform


@cache
def _tile_mover(outputs: int, taps: int, name: str) -> Any:
    """A function that takes `count` tiles from images to points or, for "outputs", the other way."""
    is_output, size = name == "outputs", outputs + taps - 1
    transform = _tile_transform(getattr(transforms(outputs, taps), name), "target" if is_output else "source")

    @compiled
    def move(images: Images, first: int, count: int, points: Points, place: int, panels: Any) -> None:
        """`place` is where the first tile stands among the points; `panels` is a (first, last) pair."""
        row_stride = images.width * images.channels
        image, rest = divmod(first, images.tile_rows * images.tile_columns)
        tile_row, tile_column = divmod(rest, images.tile_columns)
        for tile in range(place, place + count):
            y, x = tile_row * outputs - images.top, tile_column * outputs - images.left
            corner = images.data + ((image * images.height + y) * row_stride + x * images.channels)
            bounds = -y, images.height - y, -x, images.width - x
            for panel in range(panels[0], panels[1]):
                channel = panel * points.width
                pixels = corner + channel, row_stride, images.channels
                data = points.data + (panel * points.panel_stride + tile * points.width)
                grid, width = (
                    (data, size * points.point_stride, points.point_stride),
                    images.channels - channel,
                )
                if is_output:
                    transform(grid, pixels, min(width, points.width), bounds)
                else:
                    transform(pixels, grid, min(width, points.width), bounds)
            tile_column += 1
            if tile_column == images.tile_columns:
                tile_row, tile_column = tile_row + 1, 0
                if tile_row == images.tile_rows:
                    image, tile_row = image + 1, 0

    return move


@cache
def _filter_mover(outputs: int, taps: int, name: str) -> Any:
    """A function that takes rows of one panel from filters to points or, for "filter_grads", the other way."""
    is_grad, size = name == "filter_grads", outputs + taps - 1
    transform = _tile_transform(getattr(transforms(outputs, taps), name), "target" if is_grad else "")

    @compiled
    def move(filters: Filters, panel: int, first: int, count: int, points: Points) -> None:
        width, whole = min(filters.columns - panel * points.width, points.width), (0, size, 0, size)
        for row in range(count):
            data = filters.data + (panel * filters.panel_stride + (first + row) * filters.row_stride)
            cells = data, taps * filters.tap_stride, filters.tap_stride
            target = points.data + (panel * points.panel_stride + row * points.width)
            grid = target, size * points.point_stride, points.point_stride
            if is_grad:
                transform(grid, cells, width, whole)
            else:
                transform(cells, grid, width, whole)

    return move


def transform_tiles(outputs: int, taps: int, name: str) -> Callable[[Span, Transform], None]:
    move = _tile_mover(outputs, taps, name)

    def kernel(span: Span, job: Transform) -> None:
        move(job.images, span.first, span.last - span.first, job.points, span.first, (0, job.points.panels))

    return kernel


def prepare_filters(outputs: int, taps: int) -> Callable[[Span, PrepareFilters], None]:
    move = _filter_mover(outputs, taps, "filters")

    def kernel(span: Span, job: PrepareFilters) -> None:
        p = job.points
        for unit in range(span.first, span.last):
            panel, row = divmod(unit, job.rows)
            move(
                job.filters,
                panel,
                row,
                1,
                Points(p.data + row * p.width, p.width, p.panels, p.panel_stride, p.point_stride),
            )

    return kernel


@compiled
def _even_block(left: int, most: int) -> int:
    """The size of the next block, so that the last one is not a sliver."""
    blocks = (left + most - 1) // most
    return min(left, most, (left // blocks + 5) // 6 * 6)


def convolve(outputs: int, taps: int) -> Callable[[Span, Convolve], None]:
    read_inputs, write_outputs = _tile_mover(outputs, taps, "inputs"), _tile_mover(outputs, taps, "outputs")
    read_filters, point_count = _filter_mover(outputs, taps, "filters"), (outputs + taps - 1) ** 2

    def kernel(span: Span, job: Convolve) -> None:
        v, u, m, channels = job.input_points, job.filter_points, job.output_points, job.inputs.channels
        unit = span.first
        while unit < span.last:
            if job.shares_inputs:
                panel, first = divmod(unit, (job.tiles + job.block - 1) // job.block)
                first, panels, unit = first * job.block, (panel, panel + 1), unit + 1
                count, place = min(job.tiles - first, job.block), first
            else:
                first, count, panels, place = (
                    unit,
                    _even_block(span.last - unit, job.block),
                    (0, u.panels),
                    unit * 0,
                )
                read_inputs(job.inputs, first, count, v, place, (0, v.panels))
                unit += count
            for panel in range(panels[0], panels[1]):
                width = min(job.outputs.channels - panel * u.width, u.width)
                for start in range(0, channels, job.chunk):
                    depth, b = min(channels - start, job.chunk), u.data + panel * u.panel_stride
                    if job.transforms_filters:
                        read_filters(job.filters, panel, start, depth, u)
                    else:
                        b = b + start * u.width
                    for point in range(point_count):
                        a, c = (
                            v.data + (point * v.point_stride + place * v.width),
                            m.data + point * m.point_stride,
                        )
                        multiply(
                            a, job.input_rows, job.input_channels + start, depth,
                            b + point * u.point_stride, u.width,
                            c, job.output_rows, count, width, start > 0,
                        )  # fmt: skip
                write_outputs(job.outputs, first, count, m, place * 0, (panel, panel + 1))

    return kernel


def weight_grad(outputs: int, taps: int) -> Callable[[Span, WeightGrad], None]:
    read_inputs, read_grads = _tile_mover(outputs, taps, "inputs"), _tile_mover(outputs, taps, "output_grads")
    write_filters, point_count = _filter_mover(outputs, taps, "filter_grads"), (outputs + taps - 1) ** 2

    def kernel(span: Span, job: WeightGrad) -> None:
        v, w, sums, f = job.input_points, job.grad_points, job.sums, job.filters
        filters = Filters(
            f.data + span.piece * job.piece_stride, f.columns, f.panel_stride, f.row_stride, f.tap_stride
        )
        unit = span.first
        while unit < span.last:
            if job.shares_inputs:
                panel, row = divmod(unit, (job.grads.channels + job.block - 1) // job.block)
                row, panels, tiles, unit = row * job.block, (panel, panel + 1), job.tiles, unit + 1
                rows, adds, is_complete = min(job.grads.channels - row, job.block), False, True
            else:
                row, rows, panels = unit * 0, job.grads.channels, (0, v.panels)
                tiles, adds = _even_block(span.last - unit, job.block), unit > span.first or not span.opens
                read_inputs(job.inputs, unit, tiles, v, row, panels)
                read_grads(job.grads, unit, tiles, w, row, (0, w.panels))
                unit += tiles
                is_complete = unit == span.last and span.closes != 0
            for panel in range(panels[0], panels[1]):
                width = min(filters.columns - panel * v.width, v.width)
                for point in range(point_count):
                    for start in range(0, tiles, _DEPTH_AT_ONCE):
                        multiply(
                            w.data + (point * w.point_stride + start * w.width), job.grad_channels + row, job.grad_rows,
                            min(tiles - start, _DEPTH_AT_ONCE),
                            v.data + (point * v.point_stride + panel * v.panel_stride + start * v.width), v.width,
                            sums.data + (point * sums.point_stride + panel * sums.panel_stride), job.sum_rows,
                            rows, width, adds or start > 0,
                        )  # fmt: skip
                if is_complete:
                    write_filters(filters, panel, row, rows, sums)

    return kernel
