"""Implements `precision="bfloat16"`: makes a program round in the same places on every device.

The factors of matrix products and convolutions are rounded, and their sums are float32. Images from a
convolution on are rounded too, where PyTorch's autocast would hold them as bfloat16. The program's inputs,
outputs and state keep their dtypes. Formulas are fused later, so a value is the same whether it is stored or
computed again.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from dlcore import ranks
from dlcore.backends.base import Backend
from dlcore.context import context
from dlcore.ir import build, casts
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.formula import REAL, Formula
from dlcore.ir.graph import Op, Program, Value, View
from dlcore.ir.rewrite import rewrite
from dlcore.ir.windows import ConvShape

# Batch norm is one formula of the image, a mean, a scale and a shift. No pointwise operation has so many.
_BATCH_NORM_OPERANDS = 4


@cache
def confirm_precision(precision: str, backend: Backend) -> bool:
    """Returns whether the backend has arithmetic of that precision. If not, says so once in a process."""
    is_present = precision in backend.precisions
    if not is_present and sys.stderr is not None and not context.is_quiet and ranks.is_first():
        print(f'the device "{backend.name}" has no {precision}, so it computes in float32', file=sys.stderr)
    return is_present


def autocast(program: Program, backend: Backend | None = None) -> Program:
    """Returns the program with the roundings that its `precision` asks for written out as casts.

    A `backend` that lacks the precision would gain nothing from them, and gets the program as it is.
    """
    if backend is not None and not confirm_precision(program.precision, backend):
        return replace(program, precision=FLOAT32)
    if program.precision != BFLOAT16:
        return program
    to_round = _rounded_values(program)

    @cache
    def rounded(x: Value) -> Value:
        """Returns `x` as bfloat16. Views of one array share one rounded copy."""
        if x.producer is not None and isinstance(x.producer.primitive, View):
            return x.producer.primitive(rounded(x.producer.inputs[0]))
        return casts.narrow_source(x, BFLOAT16) or build.cast(x, BFLOAT16)

    def with_casts(op: Op, inputs: list[Value]) -> Sequence[Value] | None:
        primitive = op.primitive
        if isinstance(primitive, casts.PRODUCTS) and op.outputs[0].dtype == FLOAT32:
            if isinstance(primitive, p.Conv | p.ConvInputGrad):
                return [casts.widened(primitive(*map(rounded, inputs)))]
            return [primitive(*(casts.widened(rounded(x)) for x in inputs))]
        if to_round.isdisjoint(op.outputs):
            return None
        results = casts.retyped(
            primitive, inputs, [BFLOAT16 if y in to_round else y.dtype for y in op.outputs]
        )
        return [build.cast(new, old.dtype) for new, old in zip(results, op.outputs, strict=True)]

    return replace(rewrite(program, with_casts), precision=FLOAT32)


def _rounded_values(program: Program) -> set[Value]:
    """Returns the elementwise results to round. What only passes between two formulas stays float32."""
    users, results = program.users(), set(program.results)
    return {
        value
        for value in _bfloat16_under_autocast(program) - results
        if value.producer and isinstance(value.producer.primitive, p.Elementwise)
        if all(map(_can_read_bfloat16, users[value]))
        if len(users[value]) > 1 or not all(map(_is_formula, users[value]))
    }


def _is_formula(op: Op) -> bool:
    primitive = op.primitive
    return isinstance(primitive, p.Elementwise) or (
        isinstance(primitive, p.Reduce) and primitive.kind == "sum"
    )


def _can_read_bfloat16(op: Op) -> bool:
    kinds = p.Conv | p.ConvInputGrad | p.ConvWeightGrad | p.Pool | p.Moments
    return _is_formula(op) or isinstance(op.primitive, kinds)


def _bfloat16_under_autocast(program: Program) -> set[Value]:
    narrow: set[Value] = set()
    # A gradient has its value's dtype: if a convolution reads float32, its input gradient stays float32.
    wide_passes: set[tuple[bool, ConvShape, Value]] = set()
    for op in program.ops:
        primitive = op.primitive
        if isinstance(primitive, p.Conv | p.ConvInputGrad):
            (x, weight), is_conv = op.inputs, isinstance(primitive, p.Conv)
            is_narrow = (is_conv, primitive.conv, weight.root) not in wide_passes
            if x not in narrow:
                wide_passes.add((not is_conv, primitive.conv, weight.root))
        elif isinstance(primitive, p.Pool):
            is_narrow = op.inputs[0] in narrow
        else:
            is_narrow = isinstance(primitive, p.Elementwise) and _keeps_bfloat16(op, narrow)
        if is_narrow:
            narrow.update(y for y in op.outputs if y.dtype == FLOAT32)
    return narrow


def _keeps_bfloat16(op: Op, narrow: set[Value]) -> bool:
    """Returns whether PyTorch's autocast would keep this elementwise result in bfloat16.

    A float32 operand promotes it, unless that is part of batch norm or a scalar that is not added.
    An offset may dwarf the image, as in `conv(x).float() + 1000`, and a program does not show `.float()`.
    """
    formula = op.primitive.formula
    if op.primitive.sum_axes or narrow.isdisjoint(op.inputs) or _needs_float32(formula):
        return False
    wide = {x.shape for x in op.inputs if x.dtype == FLOAT32 and x.shape and x not in narrow}
    if wide == {p.reduced(op.primitive.shape, (0, 2, 3))}:
        return len(op.inputs) >= _BATCH_NORM_OPERANDS
    return not wide and not _adds_offset(formula, [x in narrow for x in op.inputs])


def _needs_float32(formula: Formula) -> bool:
    """Returns whether the formula uses `exp`, `log`, a power or the like, which autocast runs in float32."""
    return any(step.op in REAL or (step.op == "mul" and len(set(step.args)) == 1) for step in formula.steps)


def _adds_offset(formula: Formula, is_image: list[bool]) -> bool:
    """Returns whether the formula adds or subtracts a term that derives from no bfloat16 operand."""
    derives: list[bool] = []
    for step in formula.steps:
        terms = [derives[arg] for arg in step.args]
        if step.op in ("add", "sub") and any(terms) and not all(terms):
            return True
        derives.append(is_image[step.value] if step.op == "input" else any(terms))
    return False
