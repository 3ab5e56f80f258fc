"""A formula over broadcast operands, and random draws."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils

from dlcore.backends.cpu.kernels.copies import zero_run
from dlcore.backends.cpu.kernels.emit import I8, I64, Emitter, vector_type
from dlcore.backends.cpu.kernels.lookahead import LINE_BYTES, take_lines
from dlcore.backends.cpu.kernels.vectors import (
    address_of,
    call_kernel,
    instruction,
    pointer_cast,
    stack_array,
)
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.backends.cpu.lowering.pointwise import Access, FormulaBlock, Loops, RandomArguments
from dlcore.backends.cpu.tables import MAX_WORDS
from dlcore.backends.cpu.target import LANES
from dlcore.ir import philox
from dlcore.ir.dtypes import FLOAT32, INT32, INT64, ITEMSIZE
from dlcore.ir.formula import Formula

_BLOCK_HEAD = len(FormulaBlock._fields) - 1
as_floats, new_block = pointer_cast(types.float32), stack_array(types.int64, MAX_WORDS)


def _emit_line(
    emit: Emitter, formula: Formula, accesses: tuple[Access, ...], sums: bool,
    starts: list[Any], steps: list[Any], count: Any, width_at: Callable[[Any], Any],
    upcoming: Any = None,
) -> None:  # fmt: skip
    """Emits the innermost loop: `count` steps of one vector, of which `width_at` each step lanes are real."""
    builder, inputs = emit.builder, len(formula.input_dtypes)
    dtypes = formula.input_dtypes + formula.result_dtypes

    def read(i: int, pointer: Any) -> Any:
        return (emit.load if accesses[i].is_wide else emit.broadcast)(pointer, dtypes[i])

    fixed = {i: read(i, starts[i]) for i in range(inputs) if not accesses[i].moves}
    zero = emit.constant(0, FLOAT32)
    totals = [cgutils.alloca_once_value(builder, zero) for _ in formula.results] if sums else []
    with emit.loop(count) as index:
        pointers = [
            emit.at(start, builder.mul(index, step)) for start, step in zip(starts, steps, strict=True)
        ]
        if upcoming is not None:
            emit.prefetch(emit.at(upcoming, builder.mul(index, I64(LINE_BYTES))))
        values = [fixed[i] if i in fixed else read(i, pointers[i]) for i in range(inputs)]
        for i, result in enumerate(emit.formula(formula, values), inputs):
            if sums:
                before = builder.load(totals[i - inputs])
                total = emit.operation("add", FLOAT32, before, result)
                if not accesses[i].is_wide:
                    total = builder.select(emit.first_lanes(width_at(index)), total, before)
                builder.store(total, totals[i - inputs])
            else:
                emit.store(pointers[i], result, dtypes[i], width_at(index))
    for i, cell in enumerate(totals, inputs):
        total, lanes = builder.load(cell), width_at(I64(0))
        if not accesses[i].is_wide:
            total, lanes = emit.fold_lanes(total, builder.fadd), I64(1)
        emit.store(starts[i], builder.fadd(read(i, starts[i]), total), count=lanes)


def formula_block(
    formula: Formula, accesses: tuple[Access, ...], sums: bool, by_rows: bool
) -> Callable[[FormulaBlock], None]:
    """Builds the only code that is compiled for each formula. The loops around it are compiled once."""

    @instruction()
    def lines(emit: Emitter, block: Any) -> None:
        builder, emit_line = emit.builder, partial(_emit_line, emit, formula, accesses, sums)
        rows, columns, upcoming, *tables = cgutils.unpack_tuple(builder, block)
        column_strides, steps, addresses = (
            [builder.load(emit.at(table, i)) for i in range(len(accesses))] for table in tables
        )

        def starts(place: Any, strides: list[Any]) -> list[Any]:
            moved = (builder.add(a, builder.mul(place, s)) for a, s in zip(addresses, strides, strict=True))
            return [builder.inttoptr(address, I8.as_pointer()) for address in moved]

        if not by_rows:
            with emit.loop(columns, LANES) as column:
                emit_line(starts(column, column_strides), steps, rows, lambda _: builder.sub(columns, column))
            return
        dtypes = formula.input_dtypes + formula.result_dtypes
        along = [I64(LANES * ITEMSIZE[dtype]) for dtype in dtypes]
        vectors = builder.udiv(builder.add(columns, I64(LANES - 1)), I64(LANES))

        def width_at(step: Any) -> Any:
            return builder.sub(columns, builder.mul(step, I64(LANES)))

        with emit.loop(rows) as row:
            ahead = emit.at(upcoming, builder.mul(builder.mul(row, vectors), I64(LINE_BYTES)))
            emit_line(starts(row, steps), along, vectors, width_at, ahead)

    return lines


def apply_formula(span: Span, job: Loops) -> None:
    block = new_block()
    block[3], block[4], starts = address_of(job.column_strides), address_of(job.steps), block + _BLOCK_HEAD
    for i in range(job.operands - job.sums, job.operands):
        if job.group:
            first, groups = span.first // job.group, (span.last - span.first) // job.group
            zero_run(as_floats(job.addresses[i]) + first * job.sum_count, groups * job.sum_count)
        else:
            job.addresses[i] += span.piece * job.sum_count * 4
            if span.opens:
                zero_run(as_floats(job.addresses[i]), job.sum_count)
    unit = span.first
    while unit < span.last:
        count, columns, rest = span.last - unit, job.columns, unit
        for i in range(job.operands):
            starts[i] = job.addresses[i]
        for loop in range(job.depth):
            rest, index = divmod(rest, job.sizes[loop]) if loop < job.depth - 1 else (0, rest)
            if loop == 0:
                count = min(count, job.sizes[0] - index, job.block)
            for i in range(job.operands):
                starts[i] += index * job.strides[loop * job.operands + i]
        if columns:
            unit += count
        else:  # Whole vectors first; what is left becomes a block of one short vector.
            columns = min(count, LANES)
            count //= columns
            unit += count * columns
        block[0], block[1], block[2] = count, columns, starts[0]
        if job.lines_fetched and span.upcoming[0]:
            block[2] = take_lines(span.upcoming, count * job.lines_fetched)[0]
        call_kernel(job.formula, block)


class _Words:
    """A vector of 64-bit words, with the operators that `philox` is written in."""

    def __init__(self, emit: Emitter, vector: Any) -> None:
        self.emit, self.vector = emit, vector

    def _apply(self, instruction: str, other: _Words | int) -> _Words:
        operand = other.vector if isinstance(other, _Words) else self.emit.constant(other, INT64)
        return _Words(self.emit, getattr(self.emit.builder, instruction)(self.vector, operand))

    def __add__(self, other: _Words | int) -> _Words:
        return self._apply("add", other)

    def __mul__(self, other: int) -> _Words:
        return self._apply("mul", other)

    def __and__(self, other: int) -> _Words:
        return self._apply("and_", other)

    def __xor__(self, other: _Words) -> _Words:
        return self._apply("xor", other)

    def __rshift__(self, other: int) -> _Words:
        return self._apply("lshr", other)


@instruction()
def draw_blocks(emit: Emitter, target: Any, first_block: Any, seed: Any, step: Any, ordinal: Any) -> None:
    """Writes the four floats of each of a vector's worth of blocks."""
    builder = emit.builder
    first, *key = (_Words(emit, emit.splat(number)) for number in (first_block, seed, step, ordinal))
    index = (first + _Words(emit, vector_type(INT64)(list(range(LANES))))) & philox.WORD
    scale = emit.constant(2.0**-24, FLOAT32)
    tops = [builder.trunc((word >> 8).vector, vector_type(INT32)) for word in philox.draw(index, *key)]
    a, b, c, d = (builder.fmul(emit.cast(top, INT32, FLOAT32), scale) for top in tops)
    low, high = emit.shuffle(a, b, range(2 * LANES)), emit.shuffle(c, d, range(2 * LANES))
    for part in range(4):
        elements = range(part * LANES, (part + 1) * LANES)
        emit.store(
            emit.at(target, part * LANES), emit.shuffle(low, high, [e % 4 * LANES + e // 4 for e in elements])
        )


new_draws = stack_array(types.float32, 4 * LANES)


def uniform(span: Span, job: RandomArguments) -> None:
    spare = new_draws()
    for start in range(span.first - (job.skipped + span.first) % 4, span.last, 4 * LANES):
        is_whole = span.first <= start and start + 4 * LANES <= span.last
        target, block = job.output + start if is_whole else spare, (job.skipped + start) // 4
        draw_blocks(target, block, job.seed[0], job.step[0], job.ordinal[0])
        if not is_whole:
            for element in range(max(start, span.first), min(start + 4 * LANES, span.last)):
                job.output[element] = spare[element - start]
