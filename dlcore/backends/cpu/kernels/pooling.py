"""Pooling, on vectors of channels. A unit is one row of the result.

Gradients are gathered, each cell asking the windows that cover it, so no two units write one place.
"""

from math import inf

from dlcore.backends.cpu.kernels.vectors import load, splat, splat_int, store_part, where
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.backends.cpu.lowering.pooling import Pooling
from dlcore.backends.cpu.target import LANES


def max_pool(span: Span, job: Pooling) -> None:
    rows, columns, channels = job.rows, job.columns, job.channels
    for unit in range(span.first, span.last):
        image, row = divmod(unit, rows.results)
        source = job.source + image * rows.sources * columns.sources * channels
        top, bottom = rows.starts[row], rows.stops[row]
        for column in range(columns.results):
            left, right = columns.starts[column], columns.stops[column]
            place = (unit * columns.results + column) * channels
            for channel in range(0, channels, LANES):
                best, argmax = splat(-inf), splat_int(top * columns.sources + left)
                y = top
                while y < bottom:
                    cell = y * columns.sources + left
                    while cell < y * columns.sources + right:
                        value = load(source + (cell * channels + channel))
                        wins = (best < value) | (value != value)
                        best, argmax = where(wins, value, best), where(wins, splat_int(cell), argmax)
                        cell += columns.step
                    y += rows.step
                store_part(job.result + (place + channel), best, channels - channel)
                store_part(job.indices + (place + channel), argmax, channels - channel)


def max_pool_grad(span: Span, job: Pooling) -> None:
    rows, columns, channels = job.rows, job.columns, job.channels
    for unit in range(span.first, span.last):
        image, row = divmod(unit, rows.results)
        top, bottom = image * rows.sources + rows.starts[row], image * rows.sources + rows.stops[row]
        for column in range(columns.results):
            left, right = columns.starts[column], columns.stops[column]
            result, cell = (
                job.result + (unit * columns.results + column) * channels,
                splat_int(row * columns.results + column),
            )
            if bottom - top == 1 and right - left == 1:  # The usual case: windows that do not overlap.
                window = (top * columns.sources + left) * channels
                for channel in range(0, channels, LANES):
                    won = load(job.indices + (window + channel)) == cell
                    grad = where(won, load(job.source + (window + channel)), splat(0.0))
                    store_part(result + channel, grad, channels - channel)
                continue
            for channel in range(0, channels, LANES):
                total = splat(0.0)
                for y in range(top, bottom):
                    for x in range(left, right):
                        window = (y * columns.sources + x) * channels + channel
                        total += where(
                            load(job.indices + window) == cell, load(job.source + window), splat(0.0)
                        )
                store_part(result + channel, total, channels - channel)


def weighted_sum(span: Span, job: Pooling) -> None:
    """Computes average pooling or its gradient: sums of sources, divided by the sizes of the windows."""
    rows, columns, channels = job.rows, job.columns, job.channels
    for unit in range(span.first, span.last):
        image, row = divmod(unit, rows.results)
        source = job.source + image * rows.sources * columns.sources * channels
        top, bottom = rows.starts[row], rows.stops[row]
        for column in range(columns.results):
            left, right = columns.starts[column], columns.stops[column]
            result = job.result + (unit * columns.results + column) * channels
            scale = splat(rows.result_scales[row] * columns.result_scales[column])
            if bottom - top == 1 and right - left == 1:  # The gradient of windows that do not overlap.
                cell = source + (top * columns.sources + left) * channels
                scale *= splat(rows.source_scales[top] * columns.source_scales[left])
                for channel in range(0, channels, LANES):
                    store_part(result + channel, load(cell + channel) * scale, channels - channel)
                continue
            for channel in range(0, channels, LANES):
                total, y = splat(0.0), top
                while y < bottom:
                    cells, line, x = source + (y * columns.sources * channels + channel), splat(0.0), left
                    while x < right:
                        line += load(cells + x * channels) * splat(columns.source_scales[x])
                        x += 1
                    total += line * splat(rows.source_scales[y])
                    y += 1
                store_part(result + channel, total * scale, channels - channel)
