"""Formulas at every element, with or without a sum."""

from dlcore.backends.cuda.plan import Plan
from dlcore.backends.cuda.printing import broadcast_indexing, map_kernel, operands
from dlcore.backends.cuda.rules.lines import Lines
from dlcore.backends.cuda.rules.reductions import sum_formula
from dlcore.backends.cuda.rules.registry import schedule
from dlcore.ir import primitives as p
from dlcore.ir.formula import Formula, constant
from dlcore.ir.graph import Op, Value


@schedule.register
def _map(primitive: p.Map, plan: Plan, op: Op) -> None:
    indexing = broadcast_indexing(primitive.shape, [x.shape for x in op.inputs])
    if primitive.sum_axes:
        lines = Lines.through(primitive.shape, primitive.sum_axes)
        sum_formula(plan, primitive.formula, indexing, lines, op.inputs, op.outputs)
    else:
        kernel = map_kernel(primitive.formula, indexing)
        plan.launch(kernel, op.outputs[0].size, **operands(op.inputs, op.outputs, indexing))


def fill_with_zeros(plan: Plan, target: Value) -> None:
    zero, indexing = (
        Formula.trace(lambda: constant(0, target.dtype), []),
        broadcast_indexing(target.shape, []),
    )
    plan.launch(map_kernel(zero, indexing), target.size, **operands([], [target], indexing))
