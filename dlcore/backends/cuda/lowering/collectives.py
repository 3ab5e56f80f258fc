"""Sums over ranks."""

from dlcore.backends.cuda.lowering.plan import AllReduceCall, Plan
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.ir.graph import Op
from dlcore.ir.primitives import AllReduce, Permute


@schedule.register
def _all_reduce(primitive: AllReduce, plan: Plan, op: Op) -> None:
    """This rank's term, which the sum then replaces: a graph's trial runs leave the sum out."""
    (total,) = op.outputs
    schedule(Permute(tuple(range(total.ndim))), plan, op)
    plan.steps.append(AllReduceCall([plan.slot(total)]))
