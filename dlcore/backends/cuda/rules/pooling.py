"""Max and average pooling, and their gradients."""

from collections.abc import Sequence
from typing import Any

from dlcore.backends.cuda.kernel import Kernel, arguments_for, file_source, load_kernel
from dlcore.backends.cuda.lines import channel_lanes, lanes_of
from dlcore.backends.cuda.plan import Plan, Slot
from dlcore.backends.cuda.printing import Computed, Printed
from dlcore.backends.cuda.rules.inlining import can_return, overlaps_little, printed_map, returning
from dlcore.backends.cuda.rules.reductions import as_they_are
from dlcore.backends.cuda.rules.registry import schedule
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import INT32, UINT8
from dlcore.ir.graph import Op, Spec, Value

_MAX_POOL_PARAMETERS = (
    *("Axis rows", "Axis columns", "int channels"),
    *("const Window* row_windows", "const Window* column_windows", "T* y", "Winner* winners"),
)
_WIDEST_FOR_A_BYTE = 16  # four bits for the row, and four for the column


class CompactMaxPool(p.MaxPool):
    """A max pool whose winners are bytes, which only its own gradient can read."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        maxima, winners = super().specs(*inputs)
        return [maxima, winners._replace(dtype=UINT8)]


def fits_a_byte(pool: p.Pool) -> bool:
    """Whether a byte tells the cells of each window apart."""
    windows = (
        window for axis in (pool.rows, pool.columns) for window in zip(axis.starts, axis.stops, strict=True)
    )
    return all(stop - start <= _WIDEST_FOR_A_BYTE for start, stop in windows)


def _windows(plan: Plan, pool: p.Pool) -> dict[str, Slot]:
    axes = {"row_windows": pool.rows, "column_windows": pool.columns}
    return {name: plan.table(axis.starts, axis.stops, axis.divisors) for name, axis in axes.items()}


def _covers(plan: Plan, pool: p.Pool) -> dict[str, Slot]:
    axes = {"row_covers": pool.rows, "column_covers": pool.columns}
    return {name: plan.table(*axis.covering()) for name, axis in axes.items()}


def _geometry(op: Op) -> dict[str, Any]:
    return {"rows": op.primitive.rows, "columns": op.primitive.columns, "channels": op.inputs[0].shape[1]}


def _max_pool_kernel(cells: Printed, y: Value, winners: Value) -> Kernel:
    source = file_source("pool.cu", y.dtype, LANES=cells.lanes, Winner=winners.dtype)
    parameters, passed = arguments_for(source, _MAX_POOL_PARAMETERS, {"T": y.dtype, "Winner": winners.dtype})
    body = f"max_pool(int(i), {', '.join(passed)}, [&](int element) {{\n{cells.code}\nreturn y0;\n}});"
    return cells.kernel("max_pool", source, parameters, body)


@schedule.register
def _max_pool(pool: p.MaxPool, plan: Plan, op: Op) -> None:
    (x,), (y, winners) = op.inputs, op.outputs
    lanes = channel_lanes(x.shape)
    cells = (
        printed_map(plan, x.producer, lanes) if x.producer and x in plan.inlined else as_they_are([x], lanes)
    )
    arguments = cells.arguments | _geometry(op) | _windows(plan, pool)
    plan.task(_max_pool_kernel(cells, y, winners), y.size // lanes, **arguments, y=y, winners=winners)


def _computed(function: str, op: Op, **arrays: Any) -> Computed:
    lanes, winner = (
        channel_lanes(op.outputs[0].shape),
        arrays["winners"].dtype if "winners" in arrays else INT32,
    )
    kernel = load_kernel("pool.cu", function, op.inputs[0].dtype, LANES=lanes, Winner=winner)
    return Computed(kernel, _geometry(op) | arrays)


@returning.register
def _max_pool_grad(pool: p.MaxPoolGrad, plan: Plan, op: Op) -> Computed:
    grad, winners = op.inputs
    return _computed("max_pool_grad", op, grad=grad, winners=winners, **_covers(plan, pool))


@returning.register
def _avg_pool(pool: p.AvgPool, plan: Plan, op: Op) -> Computed:
    return _computed("avg_pool", op, x=op.inputs[0], **_windows(plan, pool))


@returning.register
def _avg_pool_grad(pool: p.AvgPoolGrad, plan: Plan, op: Op) -> Computed:
    return _computed("avg_pool_grad", op, grad=op.inputs[0], **_windows(plan, pool), **_covers(plan, pool))


@can_return.register
def _is_cheap(pool: p.MaxPoolGrad | p.AvgPoolGrad, op: Op) -> bool:
    shape = op.outputs[0].shape
    return overlaps_little(pool) and channel_lanes(shape) == lanes_of(shape)


@schedule.register
def _stored(pool: p.MaxPoolGrad | p.AvgPool | p.AvgPoolGrad, plan: Plan, op: Op) -> None:
    (kernel, arguments), (output,) = returning(pool, plan, op), op.outputs
    plan.task(kernel, output.size // channel_lanes(output.shape), **arguments, out=output)
