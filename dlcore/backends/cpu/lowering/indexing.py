"""Jobs that gather, scatter, sort and scan."""

from typing import NamedTuple

from dlcore.backends.cpu.lowering.jobs import (
    MAX_PIECES,
    Bytes,
    Ints,
    Job,
    jobs_for,
    reads,
    temporary,
    writes,
)
from dlcore.backends.memory import ceil_div
from dlcore.ir.dtypes import FLOAT32, INT32, INT64, ITEMSIZE, UINT8
from dlcore.ir.graph import Value
from dlcore.ir.indexing import Argsort, Scatter
from dlcore.ir.primitives import Gather, ScatterAdd
from dlcore.ir.scan import Scan

SCAN_COLUMNS = 256  # A scan keeps this many running values on its stack.
_MOST_TABLE_PIECES = 16  # Each piece of a table reads all of that table's indices.
_LONGEST_RANKED, _FEWEST_CANDIDATES = 160, 128
_SORT_WORKSPACE_BYTES = 2**26  # Long rows get fewer pieces, since each piece has its own workspace.


def _words(x: Value) -> tuple[str, int]:
    """Returns the widest integer type that a row of `x` can move in, and how many of those a row has."""
    nbytes = x.shape[-1] * ITEMSIZE[x.dtype]
    word = INT64 if nbytes == 8 else INT32 if nbytes % 4 == 0 else UINT8
    return word, nbytes // ITEMSIZE[word]


class GatherRows(NamedTuple):
    table: Bytes
    indices: Ints
    result: Bytes
    rows: int
    width: int


@jobs_for.register
def _gather(op: Gather, table: Value, index: Value, y: Value) -> list[Job]:
    word, width = _words(y)
    arguments = GatherRows(reads(table), reads(index), writes(y), table.shape[0], width)
    cycles = 3 * index.size + y.spec.nbytes / 8
    return [Job("indexing.gather", arguments, index.size, cycles, (word, width == 1))]


class ScatterRows(NamedTuple):
    tables: Bytes
    starts_at_zero: int  # If so, `tables` is not read.
    source: Bytes
    indices: Ints
    result: Bytes
    rows: int  # of one table
    updates: int  # of one table
    width: int


def _scatter_job(kind: str, tables: Value | None, source: Value, index: Value, y: Value) -> Job:
    word, width = _words(y) if kind == "set" else (y.dtype, y.shape[-1])
    rows, units = y.shape[-2], y.size // y.shape[-1]
    buffers = reads(tables or source), int(tables is None), reads(source), reads(index), writes(y)
    arguments = ScatterRows(*buffers, rows, index.shape[-1], width)
    cycles = 3 * index.size + (source.size + y.size) / 4
    pieces = min(MAX_PIECES, units // rows * min(_MOST_TABLE_PIECES, width))
    return Job("indexing.scatter", arguments, units, cycles, (kind, word, width == 1), max_pieces=pieces)


@jobs_for.register
def _scatter(op: Scatter, tables: Value, source: Value, index: Value, y: Value) -> list[Job]:
    return [_scatter_job(op.kind, tables, source, index, y)]


@jobs_for.register
def _scatter_add(op: ScatterAdd, source: Value, index: Value, y: Value) -> list[Job]:
    return [_scatter_job("add", None, source, index, y)]


class SortRows(NamedTuple):
    input: Bytes
    order: Ints
    length: int
    kept: int
    held: int  # the elements that the workspace has room for
    flip: int  # Keys are XORed with it: all ones reverses their order.
    workspace: Bytes
    piece_bytes: int


@jobs_for.register
def _argsort(op: Argsort, x: Value, order: Value) -> list[Job]:
    rows, length = x.shape
    is_short = length <= _LONGEST_RANKED
    held = length if is_short else min(length, max(_FEWEST_CANDIDATES, 4 * op.count))
    cycles = x.size * (10 + length // 8) if is_short else 3 * x.size + 20 * rows * held * ITEMSIZE[x.dtype]
    # Two arrays of keys and two of int32 positions, padded to whole cache lines.
    piece_bytes = 2 * (ITEMSIZE[x.dtype] + 4) * 16 * ceil_div(held, 16)
    pieces = min(rows, MAX_PIECES, max(4, _SORT_WORKSPACE_BYTES // piece_bytes))
    workspace = writes(temporary(pieces * piece_bytes // ITEMSIZE[FLOAT32]))
    arguments = SortRows(
        reads(x), writes(order), length, op.count, held, -op.descending, workspace, piece_bytes
    )
    return [Job("sorting.argsort", arguments, rows, cycles, (is_short, x.dtype), max_pieces=pieces)]


class ScanLines(NamedTuple):
    input: Bytes
    factors: Bytes
    result: Bytes
    length: int
    inner: int
    reverse: int


@jobs_for.register
def _scan(op: Scan, x: Value, *others: Value) -> list[Job]:
    *factors, y = others
    outer, length, inner = x.shape
    arguments = ScanLines(
        reads(x), reads(factors[0] if factors else x), writes(y), length, inner, int(op.reverse)
    )
    units, cycles = outer * ceil_div(inner, SCAN_COLUMNS), x.size * (4 if inner == 1 else 1)
    return [Job("scan.scan", arguments, units, cycles, (op.kind, x.dtype))]
