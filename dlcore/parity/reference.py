"""Computes the expected results: the NumPy backend's definition of each operation, in float64."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from dlcore.backends.base import is_registered
from dlcore.backends.numpy.arrays import Array, Arrays, compute, run_step
from dlcore.ir.dtypes import NARROW_FLOATS, is_float
from dlcore.ir.formula import Instruction
from dlcore.ir.graph import Op, Value, ops_behind
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Elementwise

_BLOCK = 2**14  # Keeps a formula's temporaries in cache.


def widened(array: Array) -> Array:
    """Returns floats as float64, and other arrays as they are."""
    return array.astype(np.float64, copy=False) if is_float(array) else array


def rounded(array: Array, dtype: str) -> Array:
    """Returns float64 numbers rounded to `dtype` if that is a narrow float, as a device stores them."""
    return widened(array.astype(np.float32).astype(dtype)) if dtype in NARROW_FLOATS else array


def as_tf32(array: Array) -> Array:
    """Returns float32 numbers without the 13 low bits of their fraction, which tensor cores do not read."""
    cut = (array.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return np.where(np.isnan(array), array, cut)


def wide_step(step: Instruction, *arguments: Array) -> Array:
    """Constants and casts round to their own dtype first, because that rounding is part of their meaning."""
    return widened(run_step(step, *arguments))


def _in_blocks(op: Elementwise, inputs: Arrays) -> Arrays:
    def terms(inputs: Arrays, shape: Shape) -> Arrays:
        return [np.broadcast_to(term, shape) for term in op.formula.evaluate(inputs, wide_step)]

    if prod(op.shape) <= _BLOCK:
        return terms(inputs, op.shape)
    rows, *rest = op.shape
    step = max(1, _BLOCK // prod(rest))
    blocks = (
        terms(
            [x[start : start + step] if x.shape[:1] == (rows,) else x for x in inputs],
            (min(step, rows - start), *rest),
        )
        for start in range(0, rows, step)
    )
    return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]


def _by_decomposition(op: Op, inputs: Arrays) -> Arrays:
    given = {Value(value.spec): array for value, array in zip(op.inputs, inputs, strict=True)}
    outputs = op.primitive.decompose(*given)
    parts = ops_behind(outputs)
    given |= {x: x.constant for part in parts for x in part.inputs if x.constant is not None}
    values = given | evaluate(parts, given)
    return [values[value] for value in outputs]


def unrounded_results(op: Op, inputs: Arrays) -> Arrays:
    """Returns the results of `op` in float64, before any is stored as a narrow float."""
    primitive = op.primitive
    if not is_registered(compute, primitive):
        return _by_decomposition(op, inputs)
    if not isinstance(primitive, Elementwise):
        return [widened(np.asarray(result)) for result in compute(primitive, *inputs)]
    terms = _in_blocks(primitive, inputs)
    return [term.sum(primitive.sum_axes, keepdims=True) for term in terms] if primitive.sum_axes else terms


def evaluate(ops: Sequence[Op], given: Mapping[Value, Array]) -> dict[Value, Array]:
    """Every value that `ops` read or make, computed from those in `given`."""
    made = {value for op in ops for value in op.outputs}
    values = {value: widened(given[value]) for value in {v for op in ops for v in op.inputs} - made}
    for op in ops:
        results = unrounded_results(op, [values[v] for v in op.inputs])
        values |= {y: rounded(result, y.dtype) for y, result in zip(op.outputs, results, strict=True)}
    return values
