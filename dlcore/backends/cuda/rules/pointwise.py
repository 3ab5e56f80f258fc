"""Formulas at every element, with or without a sum."""

from dlcore.backends.cuda.lines import Lines, fastest_axis, lanes_of
from dlcore.backends.cuda.plan import Plan, Slot
from dlcore.backends.cuda.printing import Printed, map_kernel
from dlcore.backends.cuda.rules.inlining import printed_map
from dlcore.backends.cuda.rules.reductions import sum_formula
from dlcore.backends.cuda.rules.registry import schedule
from dlcore.ir import primitives as p
from dlcore.ir.formula import Formula, constant
from dlcore.ir.graph import Op, Value

# The most rows that a thread takes in turn so that its block can keep a strip of channels to itself.
_MOST_ROWS_EACH = 8


def _local(plan: Plan, op: Op, printed: Printed, lines: Lines) -> set[Slot]:
    """The arrays that have the columns of `lines`, however the operation views them."""
    shape = op.primitive.shape
    if fastest_axis(shape) != 1 or lines.inner * lines.lanes != shape[1]:
        return set()
    return {plan.slot(x) for x in (*printed.varying, *op.outputs)} - set(map(plan.slot, printed.others))


def _lines_of_map(op: Op, lanes: int) -> Lines:
    """A short array with values for each channel goes in strips, as do the sums that make those values."""
    shape, size = op.primitive.shape, op.outputs[0].size
    if fastest_axis(shape) == 1 and any(x.size == shape[1] for x in (*op.inputs, *op.outputs)):
        lines = Lines(1, size // shape[1], shape[1] // lanes, lanes=lanes)
        if lines.along <= _MOST_ROWS_EACH * lines.down:
            return lines
    return Lines.flat(size // lanes)


@schedule.register
def _map(primitive: p.Map, plan: Plan, op: Op) -> None:
    lanes = lanes_of(primitive.shape)
    if primitive.sum_axes:
        lines = Lines.through(primitive.shape, primitive.sum_axes, lanes).split()
        printed = printed_map(plan, op, lines.lanes)
        sum_formula(plan, printed, lines, op.outputs, _local(plan, op, printed, lines))
    else:
        lines, printed = _lines_of_map(op, lanes), printed_map(plan, op, lanes)
        local = _local(plan, op, printed, lines)
        plan.task(map_kernel(printed), lines, local, **printed.arguments_with(op.outputs))


def fill_with_zeros(plan: Plan, target: Value | Slot) -> None:
    printed = Printed(Formula.trace(lambda: constant(0, target.dtype), []), (target.size,), 1, [])
    plan.task(map_kernel(printed), target.size, **printed.arguments_with([target]))
