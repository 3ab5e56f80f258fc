"""Strided copies, gathering rows and adding them back."""

from math import prod

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.plan import Plan, Slot
from dlcore.backends.cuda.rules.interleaving import interleave, is_interleaving
from dlcore.backends.cuda.rules.pointwise import fill_with_zeros
from dlcore.backends.cuda.rules.registry import schedule
from dlcore.ir import layout
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BOOL, INT32
from dlcore.ir.graph import Op


@schedule.register
def _copy(primitive: p.Copy, plan: Plan, op: Op) -> None:
    (output,) = op.outputs
    if is_interleaving(op):
        interleave(plan, op)
        return
    if not primitive.fills_output:
        fill_with_zeros(plan, output)
    transfers = primitive.transfers([x.shape for x in op.inputs], output.shape)
    for x, (shape, source, target) in zip(op.inputs, transfers, strict=True):
        sizes, (source_strides, target_strides) = layout.collapse(shape, [source.strides, target.strides])
        plan.task(
            load_kernel("copy.cu", "strided_copy", x.dtype),
            prod(shape),
            source=x,
            source_offset=source.offset,
            target_offset=target.offset,
            loops=plan.table(sizes[::-1], source_strides[::-1], target_strides[::-1]),
            depth=len(sizes),
            target=output,
        )


@schedule.register
def _gather(primitive: p.Gather, plan: Plan, op: Op) -> None:
    (table, index), (picked,) = op.inputs, op.outputs
    kernel, (rows, width) = load_kernel("gather.cu", "gather_rows", table.dtype), table.shape
    plan.task(kernel, picked.size, table=table, index=index, rows=rows, width=width, picked=picked)


@schedule.register
def _scatter_add(primitive: p.ScatterAdd, plan: Plan, op: Op) -> None:
    (addends, index), (table,) = op.inputs, op.outputs
    rows, width = table.shape
    chains = {"index": index, "next": Slot(index.size, INT32), "is_head": Slot(index.size, BOOL)}
    fill_with_zeros(plan, table)
    plan.launch(load_kernel("gather.cu", "link_repeats"), index.size, count=index.size, **chains)
    kernel = load_kernel("gather.cu", "add_chains", table.dtype)
    plan.launch(kernel, addends.size, addends=addends, rows=rows, width=width, table=table, **chains)
