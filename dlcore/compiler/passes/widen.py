"""Moves arithmetic on float16 and bfloat16 to float32, so that a backend needs only casts and copies."""

from collections.abc import Sequence
from functools import cache

from dlcore.backends.base import Backend
from dlcore.ir import build, casts
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import NARROW_FLOATS, compute_dtype
from dlcore.ir.graph import Op, Program, Value, View
from dlcore.ir.rewrite import rewrite


def widen(program: Program, backend: Backend) -> Program:
    """Returns a program whose operations on narrow floats widen their inputs and round their results.

    Operations that only move elements stay as they are, as do those that `backend.takes_narrow`.
    """
    values = (value for op in program.ops for value in (*op.inputs, *op.outputs))
    if not any(value.dtype in NARROW_FLOATS for value in values):
        return program
    widened = cache(casts.widened)

    def in_float32(op: Op, inputs: list[Value]) -> Sequence[Value] | None:
        primitive, dtypes = op.primitive, [y.dtype for y in op.outputs]
        if isinstance(primitive, p.Elementwise):  # A formula widens by itself, but its sums do not.
            if not primitive.sum_axes:
                return None
            results = casts.retyped(primitive, inputs, list(map(compute_dtype, dtypes)))
        elif isinstance(primitive, View | p.Copy | p.Gather) or backend.takes_narrow(op):
            return None
        else:
            results = Op(primitive, map(widened, inputs)).outputs
        return list(map(build.cast, results, dtypes))

    return rewrite(program, in_float32)
