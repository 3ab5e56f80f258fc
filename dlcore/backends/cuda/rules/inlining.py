"""Finds the values that cost less to compute inside the kernels that read them than to store."""

from functools import singledispatch
from math import inf

from dlcore.backends.cuda.plan import Plan
from dlcore.backends.cuda.printing import Computed, Printed, Stored
from dlcore.ir import primitives as p
from dlcore.ir.graph import Op, Primitive, Program, Value
from dlcore.ir.windows import Windows

_MOST_READERS = 3
# A cell is computed for each window that holds it. These allow 3 x 3 windows in steps of 2.
_MOST_OVERLAP, _CHEAP_FORMULA = 1.5, 24


@singledispatch
def can_return(primitive: Primitive, op: Op) -> bool:
    """Whether `returning` has a kernel for the operation, with the lanes that a formula would have."""
    return False


@singledispatch
def returning(primitive: Primitive, plan: Plan, op: Op) -> Computed:
    """The operation as a kernel that returns each pack of its only output."""
    raise NotImplementedError(type(primitive).__name__)


def overlaps_little(pool: p.Pool) -> bool:
    def visits(axis: Windows) -> int:
        return sum(len(axis.cells(output)) for output in range(axis.out))

    return all(visits(axis) <= _MOST_OVERLAP * axis.size for axis in (pool.rows, pool.columns))


def _is_only_pooled(op: Op, readers: list[Op]) -> bool:
    formula, pool = op.primitive, readers[0].primitive
    return (
        isinstance(formula, p.Map)
        and isinstance(pool, p.MaxPool)
        and len(readers) == 1
        and not formula.sum_axes
        and formula.formula.cost <= _CHEAP_FORMULA
        and formula.shape[1] > 1
        and overlaps_little(pool)
    )


def _is_read_by_formulas(op: Op, readers: list[Op]) -> bool:
    shape = op.outputs[0].shape
    in_formulas = all(isinstance(r.primitive, p.Map) and r.primitive.shape == shape for r in readers)
    return in_formulas and len(readers) <= _MOST_READERS and can_return(op.primitive, op)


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
        last = max(runs_at[reader] for reader in readers)
        keeps_inputs = all(overwritten.get(x.root, inf) > last for x in op.inputs)
        if keeps_inputs and (_is_only_pooled(op, readers) or _is_read_by_formulas(op, readers)):
            inlined.add(value)
            runs_at[op] = last
    return inlined


def printed_map(plan: Plan, op: Op, lanes: int) -> Printed:
    """The formula of a `Map`, with the code of any inputs that are inlined."""
    inputs = [
        returning(x.producer.primitive, plan, x.producer)
        if x.producer and x in plan.inlined
        else Stored(x, x.shape)
        for x in op.inputs
    ]
    return Printed(op.primitive.formula, op.primitive.shape, lanes, inputs)
