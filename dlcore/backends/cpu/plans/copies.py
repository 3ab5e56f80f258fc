"""Moving elements."""

from math import prod
from typing import NamedTuple

import numpy as np

from dlcore.backends.cpu.jobs import Bytes, Floats, Ints, Job, ceil_div, jobs_for, reads, temporary, writes
from dlcore.backends.cpu.target import LANES
from dlcore.ir import build, layout
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import ITEMSIZE
from dlcore.ir.graph import Value


class Strided(NamedTuple):
    """Runs of `length` elements, inside `depth` loops that are listed fastest first."""

    source: Bytes
    target: Bytes
    length: int
    source_step: int
    target_step: int
    across: int  # in a transposition, the size of the source's fastest axis
    depth: int
    sizes: Ints
    source_strides: Ints
    target_strides: Ints


def transfer(x: Value, y: Value, move: p.Transfer) -> Job:
    itemsize, size = ITEMSIZE[y.dtype], prod(move.shape)
    by_target = sorted(
        zip(move.shape, move.source.strides, move.target.strides, strict=True), key=lambda loop: -abs(loop[2])
    )
    # The extra axis keeps `collapse` from taking four loops for an image.
    shape, *strides = zip(*[(1, 0, 0)] * 5, *by_target, strict=True)
    sizes, (source, target) = layout.collapse(shape, strides)
    (length, source_step, target_step), *loops = list(zip(sizes, source, target, strict=True))[::-1]
    slowest = (loops or [(1, 0, 0)])[-1]
    across = next((loop for loop in loops if loop[1] == 1), None)
    transposes = across is not None and itemsize == 4 and target_step == 1 and min(length, across[0]) > 2
    if across is not None and transposes:
        loops.remove(across)
        loops.insert(0, (ceil_div(across[0], LANES), LANES, across[2] * LANES))
    samples, *sample_strides = slowest
    by_sample = slowest is not across and [samples * stride for stride in sample_strides] == [x.size, y.size]
    table = np.array(loops, np.int64).reshape(-1, 3).T
    arguments = Strided(
        reads(x, by_sample, move.source.offset),
        writes(y, by_sample, move.target.offset),
        *(length, source_step, target_step, across[0] if across else 0, len(loops), *table),
    )
    units, is_vectorised = prod(loop[0] for loop in loops), transposes or source_step == target_step == 1
    cycles = 20 * units + size * (0.4 if is_vectorised else 1.5)
    return Job(
        "copies.strided", arguments, units * bool(size), cycles, (itemsize, transposes), samples * by_sample
    )


def transposed(x: Value, y: Value, rows: int, columns: int) -> Job:
    """From a (rows, columns) matrix to a (columns, rows) one."""
    return transfer(x, y, p.Transfer((rows, columns), p.Region(0, (columns, 1)), p.Region(0, (1, rows))))


def zeroed(y: Value) -> list[Job]:
    return jobs_for(build.full(y.shape, 0, y.dtype).producer.primitive, y)  # type: ignore[union-attr]


@jobs_for.register
def _copy(op: p.Copy, *values: Value) -> list[Job]:
    *inputs, y = values
    moves = op.transfers([x.shape for x in inputs], y.shape)
    copies = [transfer(x, y, move) for x, move in zip(inputs, moves, strict=True) if x.size]
    return copies if op.fills_output else zeroed(y) + copies


class Pad(NamedTuple):
    """Lengths and `left` are in floats."""

    source: Floats
    target: Floats
    rows: int
    length: int
    top: int
    left: int
    padded_rows: int
    padded_length: int


def padded(images: Value, rows: tuple[int, int], columns: tuple[int, int]) -> tuple[Value, int, list[Job]]:
    """Images with zeros (before, after) along each axis: the buffer, its width in pixels, and the jobs."""
    count, channels, height, width = images.shape
    if not any((*rows, *columns)):
        return images, width, []
    new_height, new_width = height + sum(rows), width + sum(columns)
    result = temporary(count * new_height * new_width * channels)
    refs = reads(images, by_sample=True), writes(result, by_sample=True)
    pad = Pad(
        *refs, height, width * channels, rows[0], columns[0] * channels, new_height, new_width * channels
    )
    units = count * new_height
    return (
        result,
        new_width,
        [Job("copies.pad", pad, units, 20 * units + 3 * result.size / LANES, samples=count)],
    )


class Rows(NamedTuple):
    source: Bytes
    picks: Ints
    target: Bytes
    rows: int  # of the source
    width: int


@jobs_for.register
def _gather(op: p.Gather, table: Value, index: Value, y: Value) -> list[Job]:
    rows = Rows(reads(table), reads(index), writes(y), table.shape[0], table.shape[1] * ITEMSIZE[y.dtype])
    return [Job("copies.gather", rows, index.size, 10 * index.size + y.spec.nbytes / 8)]


@jobs_for.register
def _scatter_add(op: p.ScatterAdd, x: Value, index: Value, y: Value) -> list[Job]:
    rows = Rows(reads(x), reads(index), writes(y), *x.shape)
    return [Job("copies.scatter_add", rows, op.rows, (x.size + y.size) / 4, max_pieces=min(16, x.shape[1]))]
