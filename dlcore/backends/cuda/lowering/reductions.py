"""Sums, maxima and moments. A long line is split between blocks, and their results are reduced in turn."""

from collections.abc import Iterable, Sequence

from dlcore.backends.cuda.kernel import Kernel, arguments_for, expanded, file_source, load_kernel
from dlcore.backends.cuda.lowering.lines import MOST_EACH, Lines, channel_lanes, lanes_of
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.printing import Printed, Stored
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.lowering.sweeps import BFLOAT16_LANES, LARGEST_GROUP, Sweep, is_large, widest_lanes
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT32, FLOAT64
from dlcore.ir.formula import Formula
from dlcore.ir.graph import Op, Value

Arrays = Sequence[Value | Slot]

_LOADS_IN_FLIGHT, _SHORT_FORMULA = 8, 24
_PARTS_EACH = 8  # for a thread to add up, where there are enough lines to keep all threads busy


def _targets(lines: Lines, outputs: Arrays) -> Arrays:
    """Returns where a pass over `lines` puts its results: the outputs, unless another pass must follow."""
    return outputs if lines.splits == 1 else [Slot(lines.results.size, y.dtype) for y in outputs]


def _in_flight(printed: Printed, count: int) -> int:
    """Returns how many places of a line a thread reads at once.

    A group, or a long formula, is enough alone.
    """
    is_grouped = printed.sweep is not None and printed.sweep.group > 1
    is_plain = len(printed.outputs) == count and printed.formula.cost <= _SHORT_FORMULA and not printed.calls
    arrays = max(printed.loads, count)
    return max(1, _LOADS_IN_FLIGHT // max(arrays, 2)) if is_plain and not is_grouped else 1


def _sum_kernel(printed: Printed, lines: Lines, count: int) -> Kernel:
    """Sums the formula's first `count` results, which have one type, and stores the others."""
    (dtype,) = set(printed.formula.result_dtypes[:count])
    constants = printed.sweep.constants if printed.sweep else {"LANES": lines.lanes}
    source = file_source("sum.cu", dtype, FOLDED=lines.folded, **constants)
    fields, passed = arguments_for(source, ["Lines lines", "int this_block"])
    totals = ", ".join(total.name for total in printed.outputs[:count])
    adding = "".join(f"add_to(sums[{k}], y{k});\n" for k in range(count))
    series = f"[=](int i, Terms* sums) {{\n{printed.storing(count, adding)}\n}}"
    body = f"sum_lines<{count}, {_in_flight(printed, count)}>({', '.join(passed)}, {{{totals}}}, {series});"
    if printed.sweep:
        source += expanded("sweep.cuh")
        body = f"const int channel = my_share({', '.join(passed)}).inner * LANES;\n{printed.setup}\n{body}"
    return printed.kernel("sum", source, [*fields, *printed.outputs], body, cooperative=True)


def as_they_are(inputs: Arrays, lanes: int, is_sized: bool = False) -> Printed:
    identity = Formula.trace(lambda *terms: terms, [x.dtype for x in inputs])
    shape = (MOST_EACH,)  # Nothing is broadcast, so any size prints the same.
    return Printed(identity, shape, lanes, [Stored(x, shape) for x in inputs], is_sized=is_sized)


def sum_formula(
    plan: Plan,
    printed: Printed,
    lines: Lines,
    outputs: Arrays,
    local: Iterable[Value | Slot],
    stored: Arrays = (),
) -> None:
    """Sums a formula that has a result for each of `outputs`, and then one for each of `stored`."""
    totals = _targets(lines, outputs)
    kernel, arguments = _sum_kernel(printed, lines, len(totals)), printed.arguments_with([*totals, *stored])
    if printed.sweep:
        plan.launch(kernel, lines.grid, lines=lines, **arguments)
    else:
        plan.task(kernel, lines, local, lines=lines, **arguments)
    rest = lines.results
    if lines.splits > 1:
        sum_stored(plan, rest.split(MOST_EACH), totals, outputs)
    else:  # A larger batch would need it.
        plan.task_kernels.add(_sum_kernel(as_they_are(totals, rest.lanes), rest, len(totals)))


def sum_stored(plan: Plan, lines: Lines, inputs: Arrays, outputs: Arrays) -> None:
    """Sums arrays along their lines, in as many passes as the splits need."""
    sum_formula(plan, as_they_are(inputs, lines.lanes), lines, outputs, [*inputs, *outputs])


def sum_arrays(plan: Plan, lines: Lines, inputs: Arrays, outputs: Arrays) -> None:
    """Adds up the partial results of another kernel's blocks. The lines are not split."""
    assert lines.splits == 1, "one launch has no room for the splits' results"
    if not is_large((lines.size,)):
        sum_stored(plan, lines, inputs, outputs)
        return
    # Alone, the kernel has few registers, and so many more blocks run at once.
    printed, lines = as_they_are(inputs, lines.lanes), lines._replace(each=_PARTS_EACH)
    kernel = _sum_kernel(printed, lines, len(outputs))
    plan.launch(kernel, lines.grid, lines=lines, **printed.arguments_with(outputs))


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
        sum_stored(plan, lines.split(), [x], [output])
    elif primitive.kind == "max":
        _max(plan, lines.split(), x, output)
    else:
        plan.task(load_kernel("reduce.cu", "argmax_lines", x.dtype), lines, x=x, lines=lines, places=output)


@schedule.register
def _moments(primitive: p.Moments, plan: Plan, op: Op) -> None:
    (x,), (means, variances) = op.inputs, op.outputs
    samples, channels = x.size // means.size, means.size
    sweep = Sweep(samples, channels, channel_lanes(x.shape))
    if is_large(x.shape) and sweep.lanes > 1 and widest_lanes(x.shape, channels, [x]) == BFLOAT16_LANES:
        sweep = sweep._replace(lanes=BFLOAT16_LANES).in_runs(LARGEST_GROUP)
    lines, results = sweep.lines, sweep.lines.results
    arrays: dict[str, Value | Slot] = {name: Slot(results.size, FLOAT64) for name in ("sums", "squares")}
    arrays["origins"] = Slot(channels, FLOAT32)
    kernel = load_kernel("norm.cu", "partial_moments", x.dtype, LANES=lines.lanes, GROUP=sweep.group)
    if lines.lanes == BFLOAT16_LANES:
        plan.launch(kernel, lines.grid, x=x, lines=lines, **arrays)
    else:
        plan.task(kernel, lines, [x, *arrays.values()], x=x, lines=lines, **arrays)
    finish_moments(plan, results, list(arrays.values()), samples, [means, variances])


def finish_moments(plan: Plan, lines: Lines, partial: Arrays, samples: int, moments: Arrays) -> None:
    """Gives the means and variances, from the partial sums, squares and origins of `kernels/norm.cu`."""
    arrays = dict(
        zip(("sums", "squares", "origins", "means", "variances"), (*partial, *moments), strict=True)
    )
    kernel = load_kernel("norm.cu", "finish_moments", LANES=lines.lanes, GROUP=1)
    plan.task(kernel, lines, arrays.values(), lines=lines, samples=samples, **arrays)
