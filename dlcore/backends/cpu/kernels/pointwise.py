"""A formula over broadcast operands, and random draws."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from dlcore.backends.cpu.jobs import Span
from dlcore.backends.cpu.kernels.copies import zero_run
from dlcore.backends.cpu.kernels.emit import I8, I64, Emitter, vector_type
from dlcore.backends.cpu.kernels.vectors import (
    address_of,
    call_kernel,
    instruction,
    pointer_cast,
    stack_array,
)
from dlcore.backends.cpu.plans.pointwise import Access, Block, Draw, Loops
from dlcore.backends.cpu.tables import MAX_WORDS
from dlcore.backends.cpu.target import LANES
from dlcore.ir import philox
from dlcore.ir.dtypes import FLOAT32, INT32, INT64
from dlcore.ir.formula import Formula

_BLOCK_HEAD = len(Block._fields) - 1
as_floats, new_block = pointer_cast(types.float32), stack_array(types.int64, MAX_WORDS)


def _emit_strip(
    emit: Emitter, formula: Formula, accesses: tuple[Access, ...], sums: bool,
    starts: list[Any], steps: list[Any], count: Any, width: Any,
) -> None:  # fmt: skip
    """The innermost loop: `count` steps of one vector, `width` lanes of which are real."""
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
        values = [fixed[i] if i in fixed else read(i, pointers[i]) for i in range(inputs)]
        for i, result in enumerate(emit.formula(formula, values), inputs):
            if sums:
                total = totals[i - inputs]
                builder.store(emit.operation("add", FLOAT32, builder.load(total), result), total)
            else:
                emit.store(pointers[i], result, dtypes[i], width)
    for i, cell in enumerate(totals, inputs):
        total, lanes = builder.load(cell), width
        if not accesses[i].is_wide:
            total, lanes = emit.sum_lanes(builder.select(emit.first_lanes(width), total, zero)), I64(1)
        emit.store(starts[i], builder.fadd(read(i, starts[i]), total), count=lanes)


def formula_block(formula: Formula, accesses: tuple[Access, ...], sums: bool) -> Callable[[Block], None]:
    """All that is compiled for each formula. The loops around it are compiled once."""

    @instruction()
    def strips(emit: Emitter, block: Any) -> None:
        builder = emit.builder
        count, columns, *tables = cgutils.unpack_tuple(builder, block)
        column_strides, steps, addresses = (
            [builder.load(emit.at(table, i)) for i in range(len(accesses))] for table in tables
        )
        with emit.loop(columns, LANES) as column:
            starts = [
                builder.inttoptr(builder.add(address, builder.mul(column, stride)), I8.as_pointer())
                for address, stride in zip(addresses, column_strides, strict=True)
            ]
            _emit_strip(emit, formula, accesses, sums, starts, steps, count, builder.sub(columns, column))

    return strips


def apply_formula(span: Span, job: Loops) -> None:
    block = new_block()
    block[2], block[3], starts = address_of(job.column_strides), address_of(job.steps), block + _BLOCK_HEAD
    for i in range(job.operands - job.sums, job.operands):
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
        block[0], block[1] = count, columns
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


def uniform(span: Span, job: Draw) -> None:
    spare = new_draws()
    for start in range(span.first - (job.skipped + span.first) % 4, span.last, 4 * LANES):
        is_whole = span.first <= start and start + 4 * LANES <= span.last
        target, block = job.output + start if is_whole else spare, (job.skipped + start) // 4
        draw_blocks(target, block, job.seed[0], job.step[0], job.ordinal[0])
        if not is_whole:
            for element in range(max(start, span.first), min(start + 4 * LANES, span.last)):
                job.output[element] = spare[element - start]
