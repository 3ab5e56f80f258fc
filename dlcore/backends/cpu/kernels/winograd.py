"""Convolution by Winograd's transforms, with one small matrix product for each point of a tile.

Every transform works on whole vectors of channels. Factories take the arguments of `ir.winograd.transforms`.
"""

from collections.abc import Callable
from functools import cache
from math import isqrt
from typing import Any

from numba import int64
from numba.core import cgutils

from dlcore.backends.cpu.kernels.building import compiled, inlined
from dlcore.backends.cpu.kernels.emit import F32, I64, Emitter
from dlcore.backends.cpu.kernels.lookahead import look_at
from dlcore.backends.cpu.kernels.vectors import call_back, instruction, prefetch
from dlcore.backends.cpu.lowering.gemm import PanelGemm
from dlcore.backends.cpu.lowering.jobs import LINE_FLOATS, Span
from dlcore.backends.cpu.lowering.tiling import Filters, Images, Points, Transform
from dlcore.backends.cpu.lowering.winograd import SUM_LENGTH, Convolve, PrepareFilters, WeightGrad
from dlcore.backends.cpu.target import LANES, PANEL
from dlcore.backends.memory import ceil_div
from dlcore.ir.formula import Formula
from dlcore.ir.winograd import transforms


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
        with emit.loop(width, LANES) as channel:
            lanes = builder.sub(width, channel) if clips == "target" else None
            emit.streamed_formula(
                formula,
                lambda i: emit.load(emit.at(sources[i], channel)),
                lambda i, result: emit.store(emit.at(targets[i], channel), result, count=lanes),
            )

    return transform


@inlined
def _columns_of(points: Points, panel: int) -> tuple[int, int, int]:
    """Returns a panel's group, its first channel within the group, and its number of channels."""
    group, place = divmod(panel, points.per_group) if points.per_group < points.panels else (0, panel)
    return group, place * points.width, min(points.channels - place * points.width, points.width)


@inlined
def _filter_offset(filters: Filters, points: Points, panel: int) -> int:
    group, channel, _ = _columns_of(points, panel)
    return group * filters.group_stride + channel // points.width * filters.panel_stride


@cache
def _tile_mover(outputs: int, kernel_size: int, name: str) -> Any:
    """Returns a function that takes `count` tiles from images to points or, for "outputs", the other way."""
    is_output, size = name == "outputs", outputs + kernel_size - 1
    transform = _tile_transform(
        getattr(transforms(outputs, kernel_size), name), "target" if is_output else "source"
    )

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
                group, channel, width = _columns_of(points, panel)
                pixels = corner + (group * points.channels + channel), row_stride, images.channels
                data = points.data + (panel * points.panel_stride + tile * points.width)
                grid = data, size * points.point_stride, points.point_stride
                if is_output:
                    transform(grid, pixels, width, bounds)
                else:
                    transform(pixels, grid, width, bounds)
            tile_column += 1
            if tile_column == images.tile_columns:
                tile_row, tile_column = tile_row + 1, 0
                if tile_row == images.tile_rows:
                    image, tile_row = image + 1, 0

    return move


@cache
def _filter_mover(outputs: int, kernel_size: int, name: str) -> Any:
    """Returns a function that takes rows of one panel from filters to points or, for "filter_grads", back."""
    is_grad, size = name == "filter_grads", outputs + kernel_size - 1
    transform = _tile_transform(getattr(transforms(outputs, kernel_size), name), "target" if is_grad else "")

    @compiled
    def move(
        filters: Filters, shift: int, panel: int, first: int, count: int, points: Points, place: int
    ) -> None:
        """Moves filters that are `shift` floats further on, from `place` among the points."""
        start, width = shift + _filter_offset(filters, points, panel), _columns_of(points, panel)[2]
        for row in range(count):
            cells = filters.data + (start + (first + row) * filters.row_stride)
            data = points.data + (panel * points.panel_stride + (place + row) * points.width)
            filter_ = cells, kernel_size * filters.tap_stride, filters.tap_stride
            grid = data, size * points.point_stride, points.point_stride
            if is_grad:
                transform(grid, filter_, width, (0, size, 0, size))
            else:
                transform(filter_, grid, width, (0, size, 0, size))

    return move


def transform_tiles(outputs: int, kernel_size: int, name: str) -> Callable[[Span, Transform], None]:
    move = _tile_mover(outputs, kernel_size, name)

    def kernel(span: Span, job: Transform) -> None:
        move(job.images, span.first, span.last - span.first, job.points, span.first, (0, job.points.panels))

    return kernel


def prepare_filters(outputs: int, kernel_size: int) -> Callable[[Span, PrepareFilters], None]:
    move = _filter_mover(outputs, kernel_size, "filters")

    def kernel(span: Span, job: PrepareFilters) -> None:
        for unit in range(span.first, span.last):
            panel, row = divmod(unit, job.rows)
            move(job.filters, int64(0), panel, row, int64(1), job.points, row)

    return kernel


@inlined
def _even_block(left: int, most: int) -> int:
    """Returns the size of the next block, so that the last one is not a sliver."""
    blocks = (left + most - 1) // most
    return min(left, most, (left // blocks + 5) // 6 * 6)


def _filter_fetcher(kernel_size: int, point_count: int) -> Any:
    """Returns a function that prefetches, at each point, the next rows of filters to transform."""
    rows_a_point = ceil_div(SUM_LENGTH, point_count)

    @inlined
    def fetch(filters: Filters, points: Points, panel: int, first: int, rows: int, point: int) -> None:
        data, start = filters.data + _filter_offset(filters, points, panel), first + point * rows_a_point
        for row in range(start, min(start + rows_a_point, first + SUM_LENGTH, rows)):
            for tap in range(kernel_size * kernel_size):
                for column in range(0, points.width, LINE_FLOATS):
                    prefetch(data + (row * filters.row_stride + tap * filters.tap_stride + column))

    return fetch


def convolve(outputs: int, kernel_size: int) -> Callable[[Span, Convolve], None]:
    read_inputs, write_outputs = (
        _tile_mover(outputs, kernel_size, "inputs"),
        _tile_mover(outputs, kernel_size, "outputs"),
    )
    read_filters, point_count = (
        _filter_mover(outputs, kernel_size, "filters"),
        (outputs + kernel_size - 1) ** 2,
    )
    fetch_filters = _filter_fetcher(kernel_size, point_count)

    def kernel(span: Span, job: Convolve) -> None:
        v, u, m, zero = job.input_points, job.filter_points, job.output_points, int64(0)
        unit = span.first
        while unit < span.last:
            if job.shares_inputs:
                first, panel = divmod(unit, u.panels)
                first, panels, unit = first * job.block, (panel, panel + 1), unit + 1
                count, place = min(job.tiles - first, job.block), first
            else:
                first, count, panels, place = (
                    unit,
                    _even_block(span.last - unit, job.block),
                    (0, u.panels),
                    zero,
                )
                read_inputs(job.inputs, first, count, v, zero, (0, v.panels))
                unit += count
            for panel in range(panels[0], panels[1]):
                group, _, width = _columns_of(u, panel)
                a = v.data + (group * v.per_group * v.panel_stride + place * v.width)
                for start in range(0, v.channels, job.chunk):
                    k, b = min(v.channels - start, job.chunk), u.data + panel * u.panel_stride
                    if job.transforms_filters:
                        read_filters(job.filters, zero, panel, start, k, u, zero)
                    else:
                        b = b + start * u.width
                    for point in range(point_count):
                        if job.fetches_filters:
                            look_at(span.upcoming, b + (point + 1) * u.point_stride, k * u.width)
                        elif job.transforms_filters:
                            following = a + (job.input_channels[start] + (point + 1) * v.point_stride)
                            look_at(span.upcoming, following, count * v.width)
                            fetch_filters(job.filters, u, panel, start + k, v.channels, point)
                        left = a + point * v.point_stride, job.input_rows, job.input_channels + start, k
                        right = b + point * u.point_stride, u.width
                        target = (
                            m.data + point * m.point_stride,
                            job.output_rows,
                            count,
                            width,
                            int64(start > 0),
                        )
                        call_back(job.microkernel, PanelGemm(*left, *right, *target, span.upcoming))
                write_outputs(job.outputs, first, count, m, zero, (panel, panel + 1))

    return kernel


def weight_grad(outputs: int, kernel_size: int) -> Callable[[Span, WeightGrad], None]:
    read_inputs, read_grads = (
        _tile_mover(outputs, kernel_size, "inputs"),
        _tile_mover(outputs, kernel_size, "output_grads"),
    )
    write_filters, point_count = (
        _filter_mover(outputs, kernel_size, "filter_grads"),
        (outputs + kernel_size - 1) ** 2,
    )

    def kernel(span: Span, job: WeightGrad) -> None:
        v, w, sums, zero = job.input_points, job.grad_points, job.sums, int64(0)
        unit = span.first
        while unit < span.last:
            if job.shares_inputs:
                panel, row = divmod(unit, (w.channels + job.block - 1) // job.block)
                row, panels, tiles, unit = row * job.block, (panel, panel + 1), job.tiles, unit + 1
                rows, adds, is_complete = min(w.channels - row, job.block), False, True
            else:
                row, rows, panels = zero, w.channels, (0, v.panels)
                tiles, adds = _even_block(span.last - unit, job.block), unit > span.first or not span.opens
                read_inputs(job.inputs, unit, tiles, v, zero, panels)
                read_grads(job.grads, unit, tiles, w, zero, (0, w.panels))
                unit += tiles
                is_complete = unit == span.last and span.closes != 0
            for panel in range(panels[0], panels[1]):
                group, _, width = _columns_of(v, panel)
                a, b = w.data + group * w.per_group * w.panel_stride, v.data + panel * v.panel_stride
                for point in range(point_count):
                    c = sums.data + (point * sums.point_stride + panel * sums.panel_stride)
                    if job.shares_inputs:
                        following = row // w.width * w.panel_stride + (point + 1) * w.point_stride
                        look_at(span.upcoming, a + following, tiles * w.width)
                    for start in range(0, tiles, SUM_LENGTH):
                        rows_of_a = a + (point * w.point_stride + start * w.width), job.grad_channels + row
                        left = *rows_of_a, job.grad_rows, min(tiles - start, SUM_LENGTH)
                        right = b + (point * v.point_stride + start * v.width), v.width
                        target = c, job.sum_rows, rows, width, int64(adds or start > 0)
                        call_back(job.microkernel, PanelGemm(*left, *right, *target, span.upcoming))
                if is_complete:
                    write_filters(job.filters, span.piece * job.piece_stride, panel, row, rows, sums, zero)

    return kernel
