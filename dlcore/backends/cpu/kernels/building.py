"""Compiles a kernel with Numba into an object file that stands alone."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from itertools import count
from typing import Any, get_args, get_type_hints

import llvmlite.binding as llvm
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from dlcore.backends.cpu import target
from dlcore.backends.cpu.lowering.jobs import KernelRef, Span

WORDS = types.CPointer(types.int64)

# With no reference counts, exceptions or wrappers, the code needs nothing from Numba or Python to run.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def compiled(function: Callable[..., Any]) -> Any:
    """Marks a function that kernels call."""
    return njit(**_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    return njit(**_OPTIONS, forceinline=True)(function)


def _numba_type(annotation: Any) -> Any:
    if hasattr(annotation, "_fields"):
        fields = get_type_hints(annotation, include_extras=True).values()
        return types.BaseTuple.from_types([_numba_type(field) for field in fields], annotation)
    kind = get_args(annotation)[1] if get_args(annotation) else annotation
    return types.int64 if kind is int else WORDS if kind is list else types.CPointer(getattr(types, kind))


@cache
def reader(struct: Any) -> Any:
    """Returns a function that reads the named tuple `struct` from consecutive words."""

    def read(context: Any, builder: Any, words: Any, annotation: Any, places: Iterator[int]) -> Any:
        kind = _numba_type(annotation)
        if hasattr(annotation, "_fields"):
            fields = get_type_hints(annotation, include_extras=True).values()
            return context.make_tuple(
                builder, kind, [read(context, builder, words, f, places) for f in fields]
            )
        address = builder.gep(words, [ir.IntType(64)(next(places))])
        if list in get_args(annotation):
            return address
        word = builder.load(address)
        return word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))

    @intrinsic
    def read_struct(typing: Any, words: Any) -> Any:
        return _numba_type(struct)(WORDS), lambda context, builder, _, args: read(
            context, builder, args[0], struct, count()
        )

    return read_struct


def _entry(kernel: KernelRef) -> tuple[Any, tuple[Any, ...]]:
    module, name = kernel.name.split(".")
    function = getattr(import_module(f"{__package__}.{module}"), name)
    if kernel.arguments is tuple:  # The driver, which is called from Python.
        return compiled(function), (WORDS, WORDS, types.int64)
    function = function(*kernel.settings) if kernel.settings else function
    read_span, read_arguments, span_words = reader(Span), reader(kernel.arguments), len(Span._fields)

    if kernel.is_callback:
        return compiled(lambda words: function(read_arguments(words))), (WORDS,)
    body = inlined(function)
    return compiled(lambda words: body(read_span(words), read_arguments(words + span_words))), (WORDS,)


def build(kernel: KernelRef, symbol: str) -> bytes:
    """Compiles `symbol`, in Numba's calling convention: (result, exception, *arguments)."""
    function, signature = _entry(kernel)
    function.compile(signature)
    module = llvm.parse_assembly(function.inspect_llvm(signature))
    entry_name = function.overloads[signature].fndesc.mangled_name
    for item in (*module.functions, *module.global_variables):
        if item.name == entry_name:
            item.name, item.linkage = symbol, "external"
        elif not item.is_declaration:
            item.linkage = "internal"
    return target.machine().emit_object(module)
