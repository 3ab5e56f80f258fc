"""Formulas at every element, with or without a sum."""

from math import gcd, prod

from dlcore.backends.cuda.lowering.inlining import is_halving, printed_map, with_stored_operand
from dlcore.backends.cuda.lowering.interleaving import interleave, is_interleaving
from dlcore.backends.cuda.lowering.lines import Lines, fastest_axis, lanes_of
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.printing import Printed, map_kernel
from dlcore.backends.cuda.lowering.reductions import sum_formula
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.lowering.sweeps import BFLOAT16_LANES, LARGEST_GROUP, Sweep, is_large, widest_lanes
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, ITEMSIZE
from dlcore.ir.formula import Formula, constant
from dlcore.ir.graph import Op, Value

# The most rows that a thread takes in turn so that its block can keep a strip of channels to itself.
_MOST_ROWS_EACH = 8
# Where nothing depends on the channel, any width will do. A warp takes one pixel of this many channels.
_FLAT_CHANNELS = 256
# Of a thread's 128 registers, those that may hold operands and results. The rest are for the arithmetic.
_OPERAND_BYTES = 80 * 4


def _local(plan: Plan, op: Op, printed: Printed, lines: Lines) -> set[Slot]:
    """Returns the arrays that have the columns of `lines`, however the operation views them."""
    shape = op.primitive.shape
    if fastest_axis(shape) != 1 or lines.inner * lines.lanes != shape[1]:
        return set()
    return {plan.slot(x) for x in (*printed.varying, *op.outputs)} - set(map(plan.slot, printed.others))


def _lines_of_map(op: Op, lanes: int) -> Lines:
    """Shares out a formula.

    A short array with per-channel operands goes in strips, like the sums that make those.
    """
    shape, size = op.primitive.shape, op.outputs[0].size
    if fastest_axis(shape) == 1 and any(x.size == shape[1] for x in (*op.inputs, *op.outputs)):
        lines = Lines(1, size // shape[1], shape[1] // lanes, lanes=lanes)
        if lines.along <= _MOST_ROWS_EACH * lines.down:
            return lines
    return Lines.flat(size // lanes)


def _sweep_of(plan: Plan, op: Op, results: list[Value]) -> Sweep | None:
    """Returns a sweep for a large formula that would divide for an index or load few bytes."""
    shape, size, axis = op.primitive.shape, prod(op.primitive.shape), fastest_axis(op.primitive.shape)
    if not axis or not is_large(shape):
        return None
    is_summed = bool(op.primitive.sum_axes)
    if is_summed and not results[0].size == results[0].shape[axis] == shape[axis]:
        return None
    pools = [x.producer for x in op.inputs if x.producer and x in plan.inlined]
    arrays = [*op.inputs, *(pool.inputs[0] for pool in pools)]
    is_flat = not (is_summed or pools) and all(x.size in (1, size) for x in op.inputs)
    if is_flat and all(x.dtype != BFLOAT16 for x in arrays):  # Such as an update, which may be merged.
        return None
    channels = gcd(size, _FLAT_CHANNELS) if is_flat else shape[axis]
    sweep = Sweep(size // channels, channels, widest_lanes(shape, channels, arrays))

    def lane_bytes(x: Value) -> int:
        is_pooled = x.producer and x in plan.inlined and isinstance(x.producer.primitive, p.Pool)
        return sweep.lanes * ITEMSIZE[BFLOAT16 if is_pooled else x.dtype]

    spare = _OPERAND_BYTES - sum(lane_bytes(x) for x in (*op.inputs, *results) if 1 < x.size < size)
    group = spare // max(sum(lane_bytes(x) for x in (*op.inputs, *results) if x.size == size), 1)
    if group < 1:
        return None
    if is_summed and sweep.lanes != BFLOAT16_LANES:  # A float32 sum keeps the order that a small one has.
        return sweep
    if axis == 1 and any(is_halving(pool.primitive) for pool in pools) and group >= LARGEST_GROUP // 2:
        return sweep.in_quads(shape[3])
    return sweep.in_runs(min(LARGEST_GROUP, 1 << group.bit_length() - 1))


def _summed(plan: Plan, op: Op) -> None:
    totals, (op, stored) = op.outputs, with_stored_operand(plan, op)
    shape, axes = op.primitive.shape, op.primitive.sum_axes
    sweep = _sweep_of(plan, op, [*totals, *stored])
    lines = sweep.lines if sweep else Lines.through(shape, axes, lanes_of(shape)).split()
    printed = printed_map(plan, op, lines.lanes, sweep)
    sum_formula(plan, printed, lines, totals, _local(plan, op, printed, lines), stored)


@schedule.register
def _elementwise(primitive: p.Elementwise, plan: Plan, op: Op) -> None:
    if primitive.sum_axes:
        _summed(plan, op)
    elif any(x.producer and x in plan.inlined and is_interleaving(x.producer) for x in op.inputs):
        interleave(plan, op)
    elif sweep := _sweep_of(plan, op, list(op.outputs)):
        printed = printed_map(plan, op, sweep.lanes, sweep)
        plan.launch(map_kernel(printed), sweep.lines.packs, **printed.arguments_with(op.outputs))
    else:
        lanes = lanes_of(primitive.shape)
        lines, printed = _lines_of_map(op, lanes), printed_map(plan, op, lanes)
        local = _local(plan, op, printed, lines)
        plan.task(map_kernel(printed), lines, local, **printed.arguments_with(op.outputs))


def fill_with_zeros(plan: Plan, target: Value | Slot) -> None:
    printed = Printed(Formula.trace(lambda: constant(0, target.dtype), []), (target.size,), 1, [])
    plan.task(map_kernel(printed), target.size, **printed.arguments_with([target]))
