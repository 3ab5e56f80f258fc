"""Random draws."""

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.lowering.inlining import can_return, returning
from dlcore.backends.cuda.lowering.lines import LANES, lanes_of
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.printing import Computed
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.lowering.sweeps import Sweep
from dlcore.backends.memory import ceil_div
from dlcore.ir import primitives as p
from dlcore.ir.graph import Op


@schedule.register
def _random(primitive: p.Random, plan: Plan, op: Op) -> None:
    (seed, step, ordinal), (draws,), first = op.inputs, op.outputs, primitive.first
    blocks = ceil_div(first % 4 + draws.size, 4)
    arguments = {"seed": seed, "step": step, "ordinal": ordinal, "first": first, "count": draws.size}
    if primitive.transfer is None:
        plan.task(load_kernel("random.cu", "uniform", LANES=LANES), blocks, **arguments, draws=draws)
        return
    sizes, strides, _ = zip(*primitive.transfer.reversed().loops(), strict=True)
    places = {"modes": plan.table(sizes, strides), "depth": len(sizes)}
    kernel = load_kernel("random.cu", "permuted_uniform", LANES=LANES)
    plan.task(kernel, blocks, **arguments, **places, draws=draws)


@can_return.register
def _is_whole_blocks(primitive: p.Random, op: Op) -> bool:
    """Drawing a block again takes less time than storing it and loading it, if all of it is used."""
    shape = op.outputs[0].shape
    return (
        primitive.transfer is None and primitive.first % 4 == 0 and len(shape) != 4 and lanes_of(shape) == 4
    )


@returning.register
def _draw(primitive: p.Random, plan: Plan, op: Op, lanes: int, sweep: Sweep | None) -> Computed:
    assert lanes % 4 == 0, "a pack is whole blocks"
    arguments = dict(zip(("seed", "step", "ordinal"), op.inputs, strict=True))
    kernel = load_kernel("random.cu", "uniform_pack", LANES=lanes)
    return Computed(kernel, arguments | {"first_block": primitive.first // 4})
