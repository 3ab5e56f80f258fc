"""Sums, maxima and moments. A long line is split between blocks, and their results are reduced in turn."""

from collections.abc import Sequence

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.plan import Plan, Slot
from dlcore.backends.cuda.printing import Indexing, broadcast_indexing, operands, sum_kernel
from dlcore.backends.cuda.rules.lines import Lines
from dlcore.backends.cuda.rules.registry import schedule
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT64
from dlcore.ir.formula import Formula
from dlcore.ir.graph import Op, Value

Arrays = Sequence[Value | Slot]

# Enough blocks to fill a GPU. Moments are summed in double precision, so their shares may be long.
_MOST_MOMENT_SPLITS = 1024


def _targets(lines: Lines, outputs: Arrays) -> Arrays:
    """Where a pass over `lines` puts its results: in the outputs, unless another pass must follow."""
    return outputs if lines.splits == 1 else [Slot(lines.results.size, y.dtype) for y in outputs]


def sum_formula(
    plan: Plan, formula: Formula, indexing: Indexing, lines: Lines, inputs: Arrays, outputs: Arrays
) -> None:
    lines = lines.split()
    totals = _targets(lines, outputs)
    plan.launch(sum_kernel(formula, indexing), lines.grid, lines=lines, **operands(inputs, totals, indexing))
    if lines.splits > 1:
        _sum(plan, lines.results, totals, outputs)


def _sum(plan: Plan, lines: Lines, inputs: Arrays, outputs: Arrays) -> None:
    identity = Formula.trace(lambda *terms: terms, [x.dtype for x in inputs])
    indexing = broadcast_indexing((lines.size,), [(lines.size,)] * len(inputs))
    sum_formula(plan, identity, indexing, lines, inputs, outputs)


def _max(plan: Plan, lines: Lines, x: Value | Slot, output: Value) -> None:
    lines = lines.split()
    (maxima,) = _targets(lines, [output])
    plan.launch(load_kernel("reduce.cu", "max_lines", x.dtype), lines.grid, x=x, lines=lines, maxima=maxima)
    if lines.splits > 1:
        _max(plan, lines.results, maxima, output)


@schedule.register
def _reduce(primitive: p.Reduce, plan: Plan, op: Op) -> None:
    (x,), (output,) = op.inputs, op.outputs
    lines = Lines.through(x.shape, primitive.axes)
    if primitive.kind == "sum":
        _sum(plan, lines, [x], [output])
    elif primitive.kind == "max":
        _max(plan, lines, x, output)
    else:
        plan.launch(
            load_kernel("reduce.cu", "argmax_lines", x.dtype), lines.grid, x=x, lines=lines, places=output
        )


@schedule.register
def _moments(primitive: p.Moments, plan: Plan, op: Op) -> None:
    (x,), (means, variances) = op.inputs, op.outputs
    lines = Lines(1, x.size // means.size, means.size).split(_MOST_MOMENT_SPLITS)
    partial = {name: Slot(lines.results.size, FLOAT64) for name in ("sums", "squares")}
    plan.launch(load_kernel("norm.cu", "partial_moments"), lines.grid, x=x, lines=lines, **partial)
    plan.launch(
        load_kernel("norm.cu", "finish_moments"),
        lines.results.grid,
        x=x,
        **partial,
        lines=lines.results,
        samples=lines.along,
        means=means,
        variances=variances,
    )
