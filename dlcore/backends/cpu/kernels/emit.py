"""Prints the steps of a formula as LLVM vector instructions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from dlcore.backends.cpu.kernels import elementary, narrow_floats
from dlcore.backends.cpu.target import HAS_MASKS, LANES
from dlcore.ir.dtypes import BOOL, FLOAT32, INT32, INT64, ITEMSIZE, NARROW_FLOATS, UINT8
from dlcore.ir.formula import Formula

I1, I8, I32, I64, F32 = ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_IN_REGISTERS = {BOOL: I1, UINT8: I8, INT32: I32, INT64: I64, FLOAT32: F32}
_IN_REGISTERS |= dict.fromkeys(NARROW_FLOATS, ir.IntType(16))
_IN_MEMORY = _IN_REGISTERS | {BOOL: I8}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER_OPS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "quot": "sdiv",
    "and": "and_",
    "or": "or_",
    "shl": "shl",
    "shr": "ashr",
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LLVM_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}


def vector_type(dtype: str) -> ir.VectorType:
    return ir.VectorType(_IN_REGISTERS[dtype], LANES)


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{'f32' if kind.element == F32 else kind.element}"


class Emitter:
    """Emits vector operations on an LLVM builder. Types are named as formulas name them."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def call(self, name: str, returns: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), arguments
        )

    @contextmanager
    def loop(self, stop: Any, step: int = 1) -> Iterator[Any]:
        """Counts up from 0. LLVM may not unroll it: that would spill the registers that its body fills."""
        builder, module = self.builder, self.builder.module
        with cgutils.for_range_slice(builder, I64(0), stop, I64(step)) as (index, _):
            yield index
            last_block = builder.block
        # A loop's metadata must begin with itself.
        hints = ir.MDValue(module, [], name=str(len(module.metadata)))
        hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
        last_block.terminator.set_metadata("llvm.loop", hints)

    def constant(self, number: Any, dtype: str) -> Any:
        return vector_type(dtype)([_IN_REGISTERS[dtype](number)] * LANES)

    def splat(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
        return self.shuffle(self.builder.insert_element(empty, scalar, I32(0)), empty, [0] * LANES)

    def shuffle(self, a: Any, b: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))

    def first_lanes(self, count: Any) -> Any:
        """Returns the mask of the lanes below an int64 `count`."""
        capped = self.builder.trunc(self.call("llvm.smin.i64", I64, count, I64(LANES)), I32)
        return self.builder.icmp_signed("<", vector_type(INT32)(list(range(LANES))), self.splat(capped))

    def at(self, pointer: Any, offset: Any) -> Any:
        return self.builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])

    def _from_memory(self, vector: Any, dtype: str) -> Any:
        return self.builder.icmp_unsigned("!=", vector, self.constant(0, UINT8)) if dtype == BOOL else vector

    def load(self, pointer: Any, dtype: str = FLOAT32) -> Any:
        address = self.builder.bitcast(pointer, ir.VectorType(_IN_MEMORY[dtype], LANES).as_pointer())
        return self._from_memory(self.builder.load(address, align=1), dtype)

    def broadcast(self, pointer: Any, dtype: str = FLOAT32) -> Any:
        scalar = self.builder.load(self.builder.bitcast(pointer, _IN_MEMORY[dtype].as_pointer()), align=1)
        return self._from_memory(self.splat(scalar), dtype)

    def store(self, pointer: Any, vector: Any, dtype: str = FLOAT32, count: Any = None) -> None:
        """Stores the whole vector, or its first `count` lanes."""
        builder = self.builder
        vector = builder.zext(vector, vector_type(UINT8)) if dtype == BOOL else vector
        address = builder.bitcast(pointer, vector.type.as_pointer())

        def store_part() -> None:
            name = f"llvm.masked.store.{_suffix(vector.type)}.p0"
            self.call(name, ir.VoidType(), vector, address, I32(ITEMSIZE[dtype]), self.first_lanes(count))

        if count is None:
            builder.store(vector, address, align=1)
        elif HAS_MASKS:
            store_part()
        else:
            with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
                with whole:
                    builder.store(vector, address, align=1)
                with part:
                    store_part()

    def prefetch(self, pointer: Any) -> None:
        address = self.builder.bitcast(pointer, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fmuladd.{_suffix(a.type)}", a.type, a, b, c)

    def fold_lanes(self, vector: Any, join: Callable[[Any, Any], Any]) -> Any:
        """Reduces the lanes in a fixed order, and leaves the result in every lane."""
        distance = LANES // 2
        while distance:
            swapped = self.shuffle(vector, vector, [lane ^ distance for lane in range(LANES)])
            vector, distance = join(vector, swapped), distance // 2
        return vector

    def transposed(self, rows: list[Any]) -> list[Any]:
        """Interleaves the first half of the vectors with the second, once for each bit of the width."""
        half = LANES // 2
        low = [lane // 2 + LANES * (lane % 2) for lane in range(LANES)]
        high = [lane + half for lane in low]
        for _ in range(half.bit_length()):
            rows = [
                self.shuffle(rows[i], rows[i + half], lanes) for i in range(half) for lanes in (low, high)
            ]
        return rows

    def streamed_formula(
        self, formula: Formula, read: Callable[[int], Any], write: Callable[[int, Any], None]
    ) -> None:
        """Reads each input late and writes each result early, to spare registers."""
        values: list[Any] = []
        for number, step in enumerate(formula.steps):
            arguments = [values[arg] for arg in step.args]
            if step.op == "input":
                values.append(read(step.value))
            elif step.op == "constant":
                values.append(self.constant(step.value, step.dtype))
            elif step.op == "cast":
                values.append(self.cast(arguments[0], formula.steps[step.args[0]].dtype, step.dtype))
            else:
                values.append(self.operation(step.op, formula.steps[step.args[-1]].dtype, *arguments))
            for position, result in enumerate(formula.results):
                if result == number:
                    write(position, values[-1])

    def formula(self, formula: Formula, inputs: Sequence[Any]) -> list[Any]:
        results: list[Any] = [None] * len(formula.results)
        self.streamed_formula(formula, inputs.__getitem__, results.__setitem__)
        return results

    def operation(self, op: str, dtype: str, *arguments: Any) -> Any:
        builder, x = self.builder, arguments[0]
        if op == "where":
            return builder.select(*arguments)
        if op == "reinterpret":
            return builder.bitcast(x, vector_type(INT32 if dtype == FLOAT32 else FLOAT32))
        if op in _COMPARISONS:
            if dtype == FLOAT32:
                compare = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
            else:
                compare = builder.icmp_unsigned if dtype in (BOOL, UINT8) else builder.icmp_signed
            return compare(_COMPARISONS[op], *arguments)
        if dtype != FLOAT32:
            return self._integer_operation(op, dtype, *arguments)
        if op in _FLOAT_OPS:
            return getattr(builder, _FLOAT_OPS[op])(*arguments, flags=["contract"])
        if op == "rem":
            return self._remainder(*arguments)
        if op in _LLVM_FUNCTIONS:
            return self.call(f"llvm.{_LLVM_FUNCTIONS[op]}.{_suffix(x.type)}", x.type, *arguments)
        return builder.fneg(x) if op == "neg" else self.formula(elementary.FORMULAS[op], arguments)[0]

    def _remainder(self, a: Any, b: Any) -> Any:
        """Computes fmod in float64, exact for quotients of up to 24 bits.

        LLVM's own takes one lane at a time.
        """
        builder, doubles = self.builder, ir.VectorType(ir.DoubleType(), LANES)
        top, bottom = (builder.fpext(x, doubles) for x in (a, b))
        whole = self.call(f"llvm.trunc.v{LANES}f64", doubles, builder.fdiv(top, bottom))
        left = builder.fptrunc(builder.fsub(top, builder.fmul(whole, bottom)), a.type)
        result = cgutils.alloca_once_value(
            builder, self.call(f"llvm.copysign.{_suffix(a.type)}", a.type, left, a)
        )
        size = self.operation("abs", FLOAT32, builder.fptrunc(whole, a.type))
        is_small = builder.fcmp_ordered("<", size, self.constant(2**24, FLOAT32))
        is_exact = builder.and_(is_small, builder.fcmp_ordered("==", left, left))
        with builder.if_then(
            builder.not_(self.call(f"llvm.vector.reduce.and.v{LANES}i1", I1, is_exact)), False
        ):
            builder.store(builder.frem(a, b), result)
        return builder.load(result)

    def _integer_operation(self, op: str, dtype: str, x: Any, *others: Any) -> Any:
        if op == "not":
            return self.builder.xor(x, self.constant(True, BOOL))
        if op == "neg":
            return self.builder.sub(self.constant(0, dtype), x)
        if op == "abs":
            return x if dtype == UINT8 else self.call(f"llvm.abs.{_suffix(x.type)}", x.type, x, I1(0))
        return getattr(self.builder, _INTEGER_OPS[op])(x, *others)

    def cast(self, x: Any, source: str, dtype: str) -> Any:
        builder, kind, is_unsigned = self.builder, vector_type(dtype), source in (BOOL, UINT8)
        if source in NARROW_FLOATS:
            return narrow_floats.widened(builder, x, source)
        if dtype in NARROW_FLOATS:
            return narrow_floats.rounded(builder, x, dtype)
        if dtype == BOOL:
            return self.operation("ne", source, x, self.constant(0, source))
        if dtype == FLOAT32:
            return builder.uitofp(x, kind) if is_unsigned else builder.sitofp(x, kind)
        if source == FLOAT32:  # Out of range, LLVM's result is undefined: freezing makes it just some number.
            whole = builder.fptosi(x, vector_type(INT64 if dtype == INT64 else INT32))
            frozen = ir.Instruction(builder.block, whole.type, "freeze", [whole])
            builder._insert(frozen)
            return builder.trunc(frozen, kind) if dtype == UINT8 else frozen
        if ITEMSIZE[dtype] < ITEMSIZE[source]:
            return builder.trunc(x, kind)
        return builder.zext(x, kind) if is_unsigned else builder.sext(x, kind)
