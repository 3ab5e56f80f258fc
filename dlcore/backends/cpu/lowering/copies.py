"""Moving elements."""

from math import gcd, prod
from typing import NamedTuple

import numpy as np

from dlcore.backends.cpu.lowering.jobs import (
    MAX_PIECES,
    Bytes,
    Floats,
    Ints,
    Job,
    jobs_for,
    reads,
    temporary,
    writes,
)
from dlcore.backends.cpu.target import LANES
from dlcore.backends.memory import ceil_div
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import ITEMSIZE
from dlcore.ir.graph import Value

_LONGEST_RUN = 2**18


class CopyRuns(NamedTuple):
    """Describes a copy as runs of `length` elements, inside `depth` loops that are listed fastest first."""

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
    itemsize, (run, *loops) = ITEMSIZE[y.dtype], move.loops()
    if not loops and run.size > _LONGEST_RUN:  # In parts, so that threads can share it.
        parts = gcd(run.size, MAX_PIECES)
        run = run._replace(size=run.size // parts)
        loops = [p.CopyLoop(parts, run.size * run.source_stride, run.size * run.target_stride)]
    samples = 0
    if loops and [loops[-1].size * stride for stride in loops[-1][1:]] == [x.size, y.size]:
        # The slowest loop may merge the samples with their rows.
        leading = [value.shape[0] for value in (y, x.root) if value.ndim > 2]
        samples = next((n for n in leading if n > 1 and loops[-1].size % n == 0), loops[-1].size)
    across = next((loop for loop in loops if loop.source_stride == 1), p.CopyLoop(0, 0, 0))
    transposes = itemsize == 4 and run.target_stride == 1 and min(run.size, across.size) > 2
    if transposes:
        samples = 0 if across is loops[-1] else samples
        loops.remove(across)
        loops.insert(0, p.CopyLoop(ceil_div(across.size, LANES), LANES, across.target_stride * LANES))
    source, target = reads(x, samples > 0, move.source.offset), writes(y, samples > 0, move.target.offset)
    sizes, source_strides, target_strides = np.array(loops, np.int64).reshape(-1, 3).T
    arguments = CopyRuns(source, target, *run, across.size, len(loops), sizes, source_strides, target_strides)
    units, is_vectorised = prod(loop.size for loop in loops), transposes or run[1:] == (1, 1)
    cycles = 20 * units + prod(move.shape) * (0.4 if is_vectorised else 1.5)
    return Job("copies.strided", arguments, units, cycles, (itemsize, transposes), samples)


def transposed(x: Value, y: Value, rows: int, columns: int) -> Job:
    """Transposes a (rows, columns) matrix."""
    return transfer(x, y, p.Transfer((rows, columns), p.Region(0, (columns, 1)), p.Region(0, (1, rows))))


def zeroed(y: Value) -> list[Job]:
    return jobs_for(build.full(y.shape, 0, y.dtype).producer.primitive, y)  # type: ignore[union-attr]


@jobs_for.register
def _copy(op: p.Copy, *values: Value) -> list[Job]:
    *inputs, y = values
    moves = op.transfers([x.shape for x in inputs], y.shape)
    copies = [transfer(x, y, move) for x, move in zip(inputs, moves, strict=True) if x.size]
    return copies if op.fills_output else zeroed(y) + copies


class PadImages(NamedTuple):
    """Describes the zero padding of images. Lengths and `left` are in floats."""

    source: Floats
    target: Floats
    rows: int
    length: int
    top: int
    left: int
    padded_rows: int
    padded_length: int


def padded(images: Value, rows: tuple[int, int], columns: tuple[int, int]) -> tuple[Value, int, list[Job]]:
    """Pads images with (before, after) zeros along each axis. Returns the buffer, its width and the jobs."""
    count, channels, height, width = images.shape
    if not any((*rows, *columns)):
        return images, width, []
    new_height, new_width = height + sum(rows), width + sum(columns)
    result = temporary(count * new_height * new_width * channels)
    refs = reads(images, by_sample=True), writes(result, by_sample=True)
    pad = PadImages(
        *refs, height, width * channels, rows[0], columns[0] * channels, new_height, new_width * channels
    )
    units = count * new_height
    return (
        result,
        new_width,
        [Job("copies.pad", pad, units, 20 * units + 3 * result.size / LANES, samples=count)],
    )
