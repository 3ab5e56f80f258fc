"""Explicit vectors and pointer arithmetic for Numba, whose auto-vectoriser cannot be relied on."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dlcore.backends.cpu.kernels.emit import I32, I64, Emitter, vector_type
from dlcore.backends.cpu.target import LANES
from dlcore.ir.dtypes import BOOL, FLOAT32


class Vector(types.Type):
    def __init__(self, dtype: str) -> None:
        self.element = dtype
        super().__init__(f"vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, vector_type(kind.element))


def instruction(returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Makes a Numba intrinsic from `function(emitter, *LLVM values)`.

    `returns` is a Numba type, or a plain function from the arguments' types to one. Integers arrive as int64.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result = function(Emitter(builder), *arguments)
            return context.get_dummy_value() if result is None else result

        def typer(typing: Any, *kinds: Any) -> Any:
            kinds = tuple(types.int64 if isinstance(k, types.Integer | types.Boolean) else k for k in kinds)
            return (returns if isinstance(returns, types.Type) else returns(*kinds))(*kinds), generate

        typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        typer.__name__ = function.__name__
        return intrinsic(typer)

    return decorate


def _dtype(llvm_type: Any) -> str:
    return (
        FLOAT32
        if isinstance(llvm_type, ir.FloatType)
        else {8: "uint8", 16: "float16", 32: "int32", 64: "int64"}[llvm_type.width]
    )


@instruction(lambda pointer: Vector("float16" if pointer.dtype == types.int16 else pointer.dtype.name))
def load(emit: Emitter, pointer: Any) -> Any:
    return emit.load(pointer, _dtype(pointer.type.pointee))


@instruction()
def store(emit: Emitter, pointer: Any, vector: Any) -> None:
    emit.store(pointer, vector, _dtype(vector.type.element))


@instruction()
def store_part(emit: Emitter, pointer: Any, vector: Any, count: Any) -> None:
    """Stores the first `count` lanes, or all if there are no more than that."""
    emit.store(pointer, vector, _dtype(vector.type.element), count)


@instruction(Vector(FLOAT32))
def splat(emit: Emitter, number: Any) -> Any:
    is_double = isinstance(number.type, ir.DoubleType)
    return emit.splat(emit.builder.fptrunc(number, ir.FloatType()) if is_double else number)


@instruction(Vector("int32"))
def splat_int(emit: Emitter, number: Any) -> Any:
    return emit.splat(emit.builder.trunc(number, I32))


@instruction(lambda mask, a, b: a)
def where(emit: Emitter, mask: Any, a: Any, b: Any) -> Any:
    return emit.builder.select(mask, a, b)


@instruction(Vector(FLOAT32))
def load_part(emit: Emitter, pointer: Any, count: Any, others: Any) -> Any:
    """Returns the first `count` floats, and `others` in the remaining lanes."""
    return emit.builder.select(emit.first_lanes(count), emit.load(pointer), others)


@instruction(lambda vector: vector)
def reversed_lanes(emit: Emitter, vector: Any) -> Any:
    return emit.shuffle(vector, vector, range(LANES)[::-1])


@instruction(types.float32)
def sum_of_lanes(emit: Emitter, vector: Any) -> Any:
    return emit.builder.extract_element(emit.fold_lanes(vector, emit.builder.fadd), I32(0))


@instruction(types.float32)
def max_of_lanes(emit: Emitter, vector: Any) -> Any:
    """Returns the largest lane. No lane may be NaN."""
    builder = emit.builder
    folded = emit.fold_lanes(vector, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
    return builder.extract_element(folded, I32(0))


@instruction(types.int64)
def address_of(emit: Emitter, pointer: Any) -> Any:
    return emit.builder.ptrtoint(pointer, I64)


def _emit_call(emit: Emitter, function: Any, words: Any) -> None:
    builder = emit.builder
    result = cgutils.alloca_once(builder, I64, 2)
    builder.call(
        builder.inttoptr(function, ir.FunctionType(I32, [words.type] * 3).as_pointer()),
        [result, result, words],
    )


call_kernel = instruction()(_emit_call)


@instruction()
def call_back(emit: Emitter, function: Any, arguments: Any) -> None:
    """Calls a kernel that `is_callback`, with a tuple of integers and pointers."""
    builder, fields = emit.builder, cgutils.unpack_tuple(emit.builder, arguments)
    words = cgutils.alloca_once(builder, I64, len(fields))
    for place, field in enumerate(fields):
        builder.store(field if field.type == I64 else builder.ptrtoint(field, I64), emit.at(words, place))
    _emit_call(emit, function, words)


@instruction()
def prefetch(emit: Emitter, pointer: Any) -> None:
    emit.prefetch(pointer)


@instruction()
def transpose(
    emit: Emitter, source: Any, source_stride: Any, rows: Any, target: Any, stride: Any, columns: Any
) -> None:
    """Transposes a block of floats: `rows` by `columns`, each taken as a vector's width at most."""
    builder = emit.builder
    last_row = builder.sub(rows, I64(1))
    offsets = [
        builder.mul(emit.call("llvm.smin.i64", I64, I64(i), last_row), source_stride) for i in range(LANES)
    ]
    for column, vector in enumerate(
        emit.transposed([emit.load(emit.at(source, offset)) for offset in offsets])
    ):
        with builder.if_then(builder.icmp_signed("<", I64(column), columns), likely=True):
            emit.store(emit.at(target, builder.mul(I64(column), stride)), vector, count=rows)


def stack_array(dtype: Any, size: int) -> Any:
    """Returns a function that gives a pointer to `size` elements in its caller's stack frame."""

    @intrinsic
    def allocate(typing: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = cgutils.alloca_once(builder, context.get_value_type(dtype), size)
            pointer.align = 64
            return pointer

        return types.CPointer(dtype)(), generate

    return allocate


def pointer_cast(dtype: Any) -> Any:
    """Returns a function from an address, or any pointer, to a pointer to `dtype`."""

    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
            return convert(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(dtype)(address), generate

    return cast


def _define_operator(function: Any, op: str, is_comparison: bool = False) -> None:
    @type_callable(function)
    def typer(context: Any) -> Any:
        return lambda a, b: (
            (Vector(BOOL) if is_comparison else a) if isinstance(a, Vector) and a == b else None
        )

    @lower_builtin(function, Vector, Vector)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return Emitter(builder).operation(op, signature.args[0].element, *arguments)


for _name in ("add", "sub", "mul"):
    _define_operator(getattr(operator, _name), _name)
    _define_operator(getattr(operator, f"i{_name}"), _name)
for _name in ("lt", "eq", "ne"):
    _define_operator(getattr(operator, _name), _name, is_comparison=True)
_define_operator(operator.or_, "or")


@type_callable(operator.add)
def _type_pointer_sum(context: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _pointer_sum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [arguments[1]])
