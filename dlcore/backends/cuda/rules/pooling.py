"""Max and average pooling, and their gradients."""

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.plan import Plan, Slot
from dlcore.backends.cuda.rules.registry import schedule
from dlcore.ir import primitives as p
from dlcore.ir.graph import Op, Value


def _windows(plan: Plan, pool: p.Pool) -> dict[str, Slot]:
    axes = {"row_windows": pool.rows, "column_windows": pool.columns}
    return {name: plan.table(axis.starts, axis.stops, axis.divisors) for name, axis in axes.items()}


def _covers(plan: Plan, pool: p.Pool) -> dict[str, Slot]:
    axes = {"row_covers": pool.rows, "column_covers": pool.columns}
    return {name: plan.table(*axis.covering()) for name, axis in axes.items()}


def _launch(plan: Plan, function: str, op: Op, **arrays: Value | Slot) -> None:
    """One thread for each element of the output."""
    pool, output = op.primitive, op.outputs[0]
    kernel = load_kernel("pool.cu", function)
    plan.launch(kernel, output.size, rows=pool.rows, columns=pool.columns, channels=output.shape[1], **arrays)


@schedule.register
def _max_pool(pool: p.MaxPool, plan: Plan, op: Op) -> None:
    y, winners = op.outputs
    _launch(plan, "max_pool", op, x=op.inputs[0], **_windows(plan, pool), y=y, winners=winners)


@schedule.register
def _max_pool_grad(pool: p.MaxPoolGrad, plan: Plan, op: Op) -> None:
    grad, winners = op.inputs
    _launch(
        plan, "max_pool_grad", op, grad=grad, winners=winners, **_covers(plan, pool), x_grad=op.outputs[0]
    )


@schedule.register
def _avg_pool(pool: p.AvgPool, plan: Plan, op: Op) -> None:
    _launch(plan, "avg_pool", op, x=op.inputs[0], **_windows(plan, pool), y=op.outputs[0])


@schedule.register
def _avg_pool_grad(pool: p.AvgPoolGrad, plan: Plan, op: Op) -> None:
    tables = _windows(plan, pool) | _covers(plan, pool)
    _launch(plan, "avg_pool_grad", op, grad=op.inputs[0], **tables, x_grad=op.outputs[0])
