"""Sums, maxima and moments."""

from collections.abc import Callable
from math import inf

from numba import types

from dlcore.backends.cpu.kernels.vectors import (
    load,
    load_part,
    max_of_lanes,
    pointer_cast,
    splat,
    stack_array,
    store,
    store_part,
    sum_of_lanes,
    where,
)
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.backends.cpu.lowering.reductions import Along, MergeMoments, Partials, PieceMoments
from dlcore.backends.cpu.target import LANES

_COLUMNS_AT_ONCE = 64
_ROWS_AT_ONCE = 32
_VECTORS_AT_ONCE = 64
new_doubles = stack_array(types.float64, 2 * _COLUMNS_AT_ONCE)
as_floats, as_places = pointer_cast(types.float32), pointer_cast(types.int64)


def along(kind: str, dtype: str) -> Callable[[Span, Along], None]:
    """Builds a reduction over the middle axis.

    A unit is one result; neighbours are made together to read memory in order.
    """
    is_sum, is_argmax = kind == "sum", kind == "argmax"
    element = getattr(types, dtype)
    as_input, as_output = pointer_cast(element), pointer_cast(types.int64 if is_argmax else element)
    new_values = stack_array(types.float64 if is_sum and dtype == "float32" else element, _COLUMNS_AT_ONCE)
    new_places = stack_array(types.int64, _COLUMNS_AT_ONCE)

    def kernel(span: Span, job: Along) -> None:
        values, places, output = new_values(), new_places(), as_output(job.output)
        unit = span.first
        while unit < span.last:
            outer, column = divmod(unit, job.inner)
            source = as_input(job.input) + (outer * job.length * job.inner + column)
            # One lane for each result: the columns of a matrix, or, if it has only one, several matrices.
            spacing = job.length if job.inner == 1 else 1
            count = min(span.last - unit, 8 if job.inner == 1 else min(job.inner - column, _COLUMNS_AT_ONCE))
            for i in range(count):
                values[i], places[i] = 0 if is_sum else source[i * spacing], 0
            for place in range(job.length):
                for i in range(count):
                    x, best = source[place * job.inner + i * spacing], values[i]
                    if is_sum:
                        values[i] = best + x
                    else:
                        wins = (x > best) | ((x != x) & (best == best))
                        values[i], places[i] = x if wins else best, place if wins else places[i]
            for i in range(count):
                output[unit + i] = places[i] if is_argmax else values[i]
            unit += count

    return kernel


def sum_rows(span: Span, job: Along) -> None:
    """Sums rows of floats, one a unit. The sums of a row's runs are added in float64."""
    for unit in range(span.first, span.last):
        row, result = as_floats(job.input) + unit * job.length, 0.0
        for first in range(0, job.length, _VECTORS_AT_ONCE * LANES):
            total = splat(0.0)
            for start in range(first, min(first + _VECTORS_AT_ONCE * LANES, job.length), LANES):
                total += load_part(row + start, job.length - start, splat(0.0))
            result += sum_of_lanes(total)
        as_floats(job.output)[unit] = result


def max_rows(is_argmax: bool) -> Callable[[Span, Along], None]:
    """Builds the maximum of rows of floats, one a unit.

    NaNs are kept apart, so a maximum is one instruction.
    """

    def kernel(span: Span, job: Along) -> None:
        for unit in range(span.first, span.last):
            row, best, nans = as_floats(job.input) + unit * job.length, splat(-inf), splat(0.0)
            for start in range(0, job.length, LANES):
                x = load_part(row + start, job.length - start, splat(-inf))
                best, nans = where(best < x, x, best), where(x != x, x, nans)
            flag = sum_of_lanes(nans)
            top = max_of_lanes(best) if flag == 0 else flag
            if is_argmax:
                place = 0
                while row[place] < top or (top != top and row[place] == row[place]):
                    place += 1
                as_places(job.output)[unit] = place
            else:
                as_floats(job.output)[unit] = top

    return kernel


def sum_partials(span: Span, job: Partials) -> None:
    """Adds the pieces' partial sums in order. A unit is one element."""
    for start in range(span.first, span.last, LANES):
        total = load(job.partials + start)
        for piece in range(1, job.pieces):
            total += load(job.partials + (piece * job.stride + start))
        store_part(job.output + start, total, span.last - start)


def piece_moments(span: Span, job: PieceMoments) -> None:
    """Sums distances from a rough mean, so that nothing cancels. A unit is one row of channels."""
    centres = job.partials + span.piece * job.piece_stride
    sums, squares, count = centres + job.padded, centres + 2 * job.padded, centres + 3 * job.padded
    if span.opens:
        rows = min(span.last - span.first, _ROWS_AT_ONCE)
        spacing = (span.last - span.first) // rows
        for channel in range(0, job.channels, LANES):
            first = load(job.input + (span.first * job.channels + channel))
            total = splat(0.0)
            for row in range(rows):
                total += load(job.input + ((span.first + row * spacing) * job.channels + channel)) - first
            store(centres + channel, first + total * splat(1 / rows))
            store(sums + channel, splat(0.0))
            store(squares + channel, splat(0.0))
        count[0] = 0
    count[0] += span.last - span.first
    for start in range(span.first, span.last, _ROWS_AT_ONCE):
        for channel in range(0, job.channels, LANES):
            centre, total, square = load(centres + channel), splat(0.0), splat(0.0)
            for row in range(start, min(start + _ROWS_AT_ONCE, span.last)):
                distance = load(job.input + (row * job.channels + channel)) - centre
                total += distance
                square += distance * distance
            store(sums + channel, load(sums + channel) + total)
            store(squares + channel, load(squares + channel) + square)


def merge_moments(span: Span, job: MergeMoments) -> None:
    """Merges the pieces' sums in float64, around the first piece's centre. A unit is one channel."""
    sums = new_doubles()
    squares = sums + _COLUMNS_AT_ONCE
    for start in range(span.first, span.last, _COLUMNS_AT_ONCE):
        width, count = min(span.last - start, _COLUMNS_AT_ONCE), 0.0
        for i in range(width):
            sums[i], squares[i] = 0.0, 0.0
        for piece in range(job.pieces):
            part = job.partials + piece * job.piece_stride
            rows = float(part[3 * job.padded])
            count += rows
            for i in range(width):
                shift = types.float64(part[start + i]) - types.float64(job.partials[start + i])
                total = part[job.padded + start + i]
                sums[i] += total + rows * shift
                squares[i] += part[2 * job.padded + start + i] + shift * (2.0 * total + rows * shift)
        for i in range(width):
            offset = sums[i] / count
            variance = squares[i] / count - offset * offset
            job.mean[start + i] = job.partials[start + i] + offset
            job.variance[start + i] = 0.0 if variance < 0 else variance
