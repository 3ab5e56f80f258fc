"""Sums, maxima and moments."""

from math import gcd
from typing import NamedTuple

from dlcore.backends.cpu.lowering.jobs import (
    LINE_FLOATS,
    Bytes,
    Count,
    Floats,
    Job,
    PiecesOf,
    jobs_for,
    pieces_within,
    reads,
    temporary,
    writes,
)
from dlcore.backends.cpu.target import LANES
from dlcore.backends.memory import round_up
from dlcore.ir import layout
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.graph import Value

_SHORTEST_VECTOR_ROW, _WIDE_COLUMNS = 5, 64


class Along(NamedTuple):
    """Describes a reduction of (outer, `length`, `inner`) over its middle axis."""

    input: Bytes
    output: Bytes
    length: int
    inner: int


@jobs_for.register
def _reduce(op: p.Reduce, x: Value, y: Value) -> list[Job]:
    _, length, inner = layout.split_around(x.shape, op.axes)
    samples = 0 if 0 in op.axes else x.shape[0]
    along = Along(reads(x, by_sample=True), writes(y, by_sample=True), length, inner)
    if inner == 1 and length >= _SHORTEST_VECTOR_ROW and x.dtype == FLOAT32:
        name, settings = ("sum_rows", ()) if op.kind == "sum" else ("max_rows", (op.kind == "argmax",))
        return [
            Job(f"reductions.{name}", along, y.size, y.size * (3 * length / LANES + 12), settings, samples)
        ]
    side_by_side = gcd(length, 1 << max(_WIDE_COLUMNS // inner, 1).bit_length() - 1)
    if op.kind == "max" and inner > 1 and 4 <= side_by_side <= length // 4 and x.dtype == FLOAT32:
        # Too few columns would leave the lanes empty, so first take several rows at a time as one.
        partial = temporary(y.size * side_by_side)
        first = Along(along.input, writes(partial, True), length // side_by_side, inner * side_by_side)
        second = Along(reads(partial, True), along.output, side_by_side, inner)
        return [
            Job("reductions.along", first, partial.size, x.size / 2, (op.kind, x.dtype), samples, grain=64),
            Job("reductions.along", second, y.size, 2 * partial.size, (op.kind, x.dtype), samples, grain=8),
        ]
    return [Job("reductions.along", along, y.size, 2 * x.size, (op.kind, x.dtype), samples, grain=8)]


class Partials(NamedTuple):
    partials: Floats
    pieces: Count
    stride: int
    output: Floats


def sum_partials(partials: Value, stride: int, output: Value) -> Job:
    """Adds up what each piece of another job left `stride` floats apart."""
    arguments = Partials(reads(partials), PiecesOf(partials), stride, writes(output))
    return Job("reductions.sum_partials", arguments, output.size, 3 * partials.size / LANES, grain=LANES)


class PieceMoments(NamedTuple):
    """Each piece leaves `padded` centres, sums and sums of squares, then its number of rows."""

    input: Floats
    channels: int
    partials: Floats
    padded: int
    piece_stride: int


class MergeMoments(NamedTuple):
    partials: Floats
    pieces: Count
    padded: int
    piece_stride: int
    mean: Floats
    variance: Floats


@jobs_for.register
def _moments(op: p.Moments, x: Value, mean: Value, variance: Value) -> list[Job]:
    channels = x.shape[1]
    rows, padded = x.size // channels, round_up(channels, LINE_FLOATS)
    stride, cycles = 3 * padded + LINE_FLOATS, 4 * rows * padded / LANES
    max_pieces = pieces_within(cycles, channels)
    partials = temporary(max_pieces * stride)
    gather = PieceMoments(reads(x, by_sample=True), channels, writes(partials), padded, stride)
    merge = MergeMoments(reads(partials), PiecesOf(partials), padded, stride, writes(mean), writes(variance))
    return [
        Job("reductions.piece_moments", gather, rows, cycles, samples=x.shape[0], max_pieces=max_pieces),
        Job("reductions.merge_moments", merge, channels, max_pieces * channels, grain=LINE_FLOATS),
    ]
