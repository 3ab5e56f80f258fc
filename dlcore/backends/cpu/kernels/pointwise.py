"""A formula over broadcast operands, and random draws."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from dlcore.backends.cpu.jobs import Span
from dlcore.backends.cpu.kernels.emit import I8, I64, Emitter, vector_type
from dlcore.backends.cpu.kernels.vectors import instruction, pointer_cast, stack_array
from dlcore.backends.cpu.plans.pointwise import Access, Draw, Loops
from dlcore.backends.cpu.target import LANES
from dlcore.ir import philox
from dlcore.ir.dtypes import FLOAT32, INT32, INT64
from dlcore.ir.formula import Formula

as_floats = pointer_cast(types.float32)


def _strip(formula: Formula, accesses: tuple[Access, ...], sums: bool) -> Any:
    """The innermost loop: `count` steps of one vector, `width` lanes of which count."""
    dtypes, inputs = formula.input_dtypes + formula.result_dtypes, len(formula.input_dtypes)

    @instruction()
    def strip(emit: Emitter, addresses: Any, steps: Any, count: Any, width: Any) -> None:
        builder, operands = emit.builder, range(len(accesses))
        starts = [builder.inttoptr(builder.load(emit.at(addresses, i)), I8.as_pointer()) for i in operands]
        strides = [builder.load(emit.at(steps, i)) for i in operands]

        def read(i: int, pointer: Any) -> Any:
            return (emit.load if accesses[i].is_wide else emit.broadcast)(pointer, dtypes[i])

        fixed = {i: read(i, starts[i]) for i in range(inputs) if not accesses[i].moves}
        zero = emit.constant(0, FLOAT32)
        totals = [cgutils.alloca_once_value(builder, zero) for _ in formula.results] if sums else []
        with emit.loop(count) as step:
            pointers = [emit.at(starts[i], builder.mul(step, strides[i])) for i in operands]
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

    return strip


def apply_formula(
    formula: Formula, accesses: tuple[Access, ...], sums: bool
) -> Callable[[Span, Loops], None]:
    strip, operands, inputs = _strip(formula, accesses, sums), len(accesses), len(formula.input_dtypes)
    new_addresses = stack_array(types.int64, 2 * operands)

    def kernel(span: Span, job: Loops) -> None:
        row_starts = new_addresses()
        addresses = row_starts + operands
        if sums:
            for i in range(inputs, operands):
                job.addresses[i] += span.piece * job.sum_count * 4
                for place in range(job.sum_count if span.opens else 0):
                    as_floats(job.addresses[i])[place] = 0
        unit = span.first
        while unit < span.last:
            # One block: `count` rows that follow each other, or in a flat loop `count` vectors.
            count, columns, rest = span.last - unit, job.columns, unit
            for i in range(operands):
                row_starts[i] = job.addresses[i]
            for loop in range(job.depth):
                rest, index = divmod(rest, job.sizes[loop])
                if loop == 0:
                    count = min(count, job.sizes[0] - index, job.block)
                for i in range(operands):
                    row_starts[i] += index * job.strides[loop * operands + i]
            if columns:
                unit += count
            else:  # Whole vectors first; what is left becomes a block of one short vector.
                columns = min(count, LANES)
                count //= columns
                unit += count * columns
            for column in range(0, columns, LANES):
                for i in range(operands):
                    addresses[i] = row_starts[i] + column * job.column_strides[i]
                strip(addresses, job.steps, count, columns - column)

    return kernel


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
    for start in range(span.first - span.first % 4, span.last, 4 * LANES):
        is_whole = span.first <= start and start + 4 * LANES <= span.last
        draw_blocks(
            job.output + start if is_whole else spare, start // 4, job.seed[0], job.step[0], job.ordinal[0]
        )
        if not is_whole:
            for element in range(max(start, span.first), min(start + 4 * LANES, span.last)):
                job.output[element] = spare[element - start]
