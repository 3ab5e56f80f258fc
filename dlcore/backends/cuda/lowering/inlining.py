"""Finds the values that cost less to compute inside the kernels that read them than to store."""

from dataclasses import replace
from functools import singledispatch
from math import inf
from typing import NamedTuple

from dlcore.backends.cuda.lowering.interleaving import can_read_planes, is_interleaving
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.printing import Computed, Printed, Stored
from dlcore.backends.cuda.lowering.sweeps import Sweep, is_large
from dlcore.ir import primitives as p
from dlcore.ir.formula import Expr, Formula
from dlcore.ir.graph import Op, Primitive, Program, Value
from dlcore.ir.windows import Windows

_MOST_READERS = 3
# A cell is computed for each window that holds it. These allow 3 x 3 windows in steps of 2.
_MOST_OVERLAP, _CHEAP_FORMULA = 1.5, 24
_MOST_OPERANDS = 12  # of a sum that also stores one


@singledispatch
def can_return(primitive: Primitive, op: Op) -> bool:
    """Whether `returning` has a kernel for the operation, with the lanes that a formula would have."""
    return False


@singledispatch
def returning(primitive: Primitive, plan: Plan, op: Op, lanes: int, sweep: Sweep | None) -> Computed:
    """Returns the operation as a kernel that returns each pack of its only output."""
    raise NotImplementedError(type(primitive).__name__)


def overlaps_little(pool: p.Pool) -> bool:
    def visits(axis: Windows) -> int:
        return sum(len(axis.cells(output)) for output in range(axis.out))

    return all(visits(axis) <= _MOST_OVERLAP * axis.size for axis in (pool.rows, pool.columns))


class Halving(NamedTuple):
    """Describes pooling windows of stride 2 along one axis: see `kernels/pool.cu`."""

    size: int
    out: int
    kernel_size: int
    pad: int


def halving(axis: Windows) -> Halving | None:
    for kernel_size, pad in (2, 0), (2, 1), (3, 0), (3, 1):
        starts = range(-pad, 2 * axis.out - pad, 2)
        cells = [range(max(start, 0), min(start + kernel_size, axis.size)) for start in starts]
        if axis.size % 2 == 0 and cells == list(map(axis.cells, range(axis.out))):
            return Halving(axis.size, axis.out, kernel_size, pad)
    return None


def is_halving(primitive: Primitive) -> bool:
    """Whether it is a max pool's gradient that is cheaper for 2 x 2 cells at a time."""
    return isinstance(primitive, p.MaxPoolGrad) and all(map(halving, (primitive.rows, primitive.columns)))


def _is_only_pooled(op: Op, readers: list[Op]) -> bool:
    formula, pool = op.primitive, readers[0].primitive
    return (
        isinstance(formula, p.Elementwise)
        and isinstance(pool, p.MaxPool)
        and len(readers) == 1
        and not formula.sum_axes
        and formula.formula.cost <= _CHEAP_FORMULA
        and formula.shape[1] > 1
        and overlaps_little(pool)
    )


def _is_read_by_formulas(op: Op, readers: list[Op]) -> bool:
    shape = op.outputs[0].shape
    in_formulas = all(isinstance(r.primitive, p.Elementwise) and r.primitive.shape == shape for r in readers)
    return in_formulas and len(readers) <= _MOST_READERS and can_return(op.primitive, op)


def _is_only_interleaved(op: Op, readers: list[Op]) -> bool:
    return is_interleaving(op) and len(readers) == 1 and can_read_planes(readers[0], op.outputs[0])


def _is_summed_first(op: Op, reader: Op) -> bool:
    """Whether a large formula's first reader is a sum, which can store the result as it goes."""
    formula, summing = op.primitive, reader.primitive
    return (
        isinstance(formula, p.Elementwise)
        and isinstance(summing, p.Elementwise)
        and bool(summing.sum_axes) > bool(formula.sum_axes)
        and formula.shape == summing.shape
        and is_large(formula.shape)
        and formula.formula.cost <= _CHEAP_FORMULA
        and len({*op.inputs, *reader.inputs}) <= _MOST_OPERANDS
    )


def inlined_values(program: Program) -> set[Value]:
    users, results = program.users(), set(program.results)
    overwritten = {target: new.producer.serial for target, new in program.writes.items() if new.producer}
    inlined: set[Value] = set()
    # A reader that is itself inlined runs when its own reader does.
    runs_at = {op: op.serial for op in program.ops}
    for op in reversed(program.ops):
        value, readers = op.outputs[0], users[op.outputs[0]]
        if len(op.outputs) > 1 or value in results or not value.size:
            continue
        is_interleaved = _is_only_interleaved(op, readers) and inlined.isdisjoint(readers[0].outputs)
        if is_interleaved or _is_only_pooled(op, readers) or _is_read_by_formulas(op, readers):
            last = max(runs_at[reader] for reader in readers)
        elif _is_summed_first(op, readers[0]) and not _stored_by(readers[0], inlined):
            last = readers[0].serial
        else:
            continue
        if all(overwritten.get(x.root, inf) > last for x in op.inputs):
            inlined.add(value)
            runs_at[op] = last
    return inlined


def _stored_by(summing: Op, inlined: set[Value]) -> list[Op]:
    producers = (x.producer for x in summing.inputs if x.producer and x in inlined)
    return [op for op in producers if isinstance(op.primitive, p.Elementwise)]


def with_stored_operand(plan: Plan, summing: Op) -> tuple[Op, list[Value]]:
    """Gives a sum the formula inlined in it, if any, as a last result. Also returns where to store that."""
    if not (found := _stored_by(summing, plan.inlined)):
        return summing, []
    op, value = found[0], found[0].outputs[0]
    plan.inlined.remove(value)  # Later readers find it in memory.
    inputs = [x for x in dict.fromkeys([*op.inputs, *summing.inputs]) if x is not value]

    def both(*operands: Expr) -> list[Expr]:
        known = dict(zip(inputs, operands, strict=True))
        (known[value],) = op.primitive.formula(*map(known.get, op.inputs))
        return [*summing.primitive.formula(*map(known.get, summing.inputs)), known[value]]

    formula = Formula.trace(both, [x.dtype for x in inputs])
    return Op(replace(summing.primitive, formula=formula), inputs), [value]


def printed_map(
    plan: Plan, op: Op, lanes: int, sweep: Sweep | None = None, is_sized: bool = False
) -> Printed:
    """Returns the formula of an `Elementwise`, with the code of any inputs that are inlined."""
    inputs = [
        returning(x.producer.primitive, plan, x.producer, lanes, sweep)
        if x.producer and x in plan.inlined
        else Stored(x, x.shape)
        for x in op.inputs
    ]
    return Printed(op.primitive.formula, op.primitive.shape, lanes, inputs, sweep, is_sized)
