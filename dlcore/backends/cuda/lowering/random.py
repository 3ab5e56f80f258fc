"""Random draws."""

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.memory import ceil_div
from dlcore.ir import primitives as p
from dlcore.ir.graph import Op


@schedule.register
def _random(primitive: p.Random, plan: Plan, op: Op) -> None:
    (seed, step, ordinal), (draws,), first = op.inputs, op.outputs, primitive.first
    blocks = ceil_div(first % 4 + draws.size, 4)
    arguments = {"seed": seed, "step": step, "ordinal": ordinal, "first": first, "count": draws.size}
    if primitive.transfer is None:
        plan.task(load_kernel("random.cu", "uniform"), blocks, **arguments, draws=draws)
        return
    sizes, strides, _ = zip(*primitive.transfer.reversed().loops(), strict=True)
    places = {"modes": plan.table(sizes, strides), "depth": len(sizes)}
    plan.task(load_kernel("random.cu", "permuted_uniform"), blocks, **arguments, **places, draws=draws)
