"""Sums, maxima and moments. A long line is split between blocks, and their results are reduced in turn."""

from collections.abc import Iterable, Sequence

from dlcore.backends.cuda.kernel import Kernel, arguments_for, file_source, load_kernel
from dlcore.backends.cuda.lines import MOST_EACH, Lines, channel_lanes, lanes_of
from dlcore.backends.cuda.plan import Plan, Slot
from dlcore.backends.cuda.printing import Printed, Stored
from dlcore.backends.cuda.rules.registry import schedule
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT64
from dlcore.ir.formula import Formula
from dlcore.ir.graph import Op, Value

Arrays = Sequence[Value | Slot]


def _targets(lines: Lines, outputs: Arrays) -> Arrays:
    """Where a pass over `lines` puts its results: in the outputs, unless another pass must follow."""
    return outputs if lines.splits == 1 else [Slot(lines.results.size, y.dtype) for y in outputs]


def _sum_kernel(printed: Printed, lines: Lines) -> Kernel:
    """Sums the formula's results, which have one type."""
    (dtype,) = set(printed.formula.result_dtypes)
    source = file_source("sum.cu", dtype, LANES=lines.lanes, FOLDED=lines.folded)
    fields, passed = arguments_for(source, ["Lines lines", "int this_block"])
    totals = [total.name for total in printed.outputs]
    terms = "".join(f"terms[{k}] = y{k};\n" for k in range(len(totals)))
    series = f"[=](int element, Terms* terms) {{\n{printed.code}\n{terms}}}"
    body = f"sum_lines<{len(totals)}>({', '.join(passed)}, {{{', '.join(totals)}}}, {series});"
    return printed.kernel("sum", source, [*fields, *printed.outputs], body, cooperative=True)


def as_they_are(inputs: Arrays, lanes: int) -> Printed:
    identity = Formula.trace(lambda *terms: terms, [x.dtype for x in inputs])
    shape = (MOST_EACH,)  # Nothing is broadcast, so any size prints the same.
    return Printed(identity, shape, lanes, [Stored(x, shape) for x in inputs])


def sum_formula(
    plan: Plan, printed: Printed, lines: Lines, outputs: Arrays, local: Iterable[Value | Slot]
) -> None:
    totals = _targets(lines, outputs)
    plan.task(_sum_kernel(printed, lines), lines, local, lines=lines, **printed.arguments_with(totals))
    rest = lines.results
    if lines.splits > 1:
        sum_arrays(plan, rest.split(MOST_EACH), totals, outputs)
    else:  # A larger batch would need it.
        plan.task_kernels.add(_sum_kernel(as_they_are(totals, rest.lanes), rest))


def sum_arrays(plan: Plan, lines: Lines, inputs: Arrays, outputs: Arrays) -> None:
    sum_formula(plan, as_they_are(inputs, lines.lanes), lines, outputs, [*inputs, *outputs])


def _max(plan: Plan, lines: Lines, x: Value | Slot, output: Value) -> None:
    (maxima,) = _targets(lines, [output])
    plan.task(load_kernel("reduce.cu", "max_lines", x.dtype), lines, x=x, lines=lines, maxima=maxima)
    if lines.splits > 1:
        _max(plan, lines.results.split(MOST_EACH), maxima, output)


@schedule.register
def _reduce(primitive: p.Reduce, plan: Plan, op: Op) -> None:
    (x,), (output,) = op.inputs, op.outputs
    lines = Lines.through(x.shape, primitive.axes, lanes_of(x.shape) if primitive.kind == "sum" else 1)
    if primitive.kind == "sum":
        sum_arrays(plan, lines.split(), [x], [output])
    elif primitive.kind == "max":
        _max(plan, lines.split(), x, output)
    else:
        plan.task(load_kernel("reduce.cu", "argmax_lines", x.dtype), lines, x=x, lines=lines, places=output)


@schedule.register
def _moments(primitive: p.Moments, plan: Plan, op: Op) -> None:
    (x,), (means, variances) = op.inputs, op.outputs
    samples, lanes = x.size // means.size, channel_lanes(x.shape)
    lines = Lines(1, samples, means.size // lanes, lanes=lanes).split()
    arrays: dict[str, Value | Slot] = {
        name: Slot(lines.results.size, FLOAT64) for name in ("sums", "squares")
    }
    arrays["x"] = x
    kernel = load_kernel("norm.cu", "partial_moments", x.dtype, LANES=lanes)
    plan.task(kernel, lines, arrays.values(), lines=lines, **arrays)
    arrays |= {"means": means, "variances": variances}
    kernel = load_kernel("norm.cu", "finish_moments", x.dtype, LANES=lanes)
    plan.task(kernel, lines.results, arrays.values(), lines=lines.results, samples=samples, **arrays)
