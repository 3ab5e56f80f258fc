"""Max and average pooling, and their gradients."""

from collections.abc import Sequence
from typing import Any

from dlcore.backends.cuda.kernel import KernelParameter, arguments_for, file_source, load_kernel
from dlcore.backends.cuda.lowering.inlining import (
    can_return,
    halving,
    is_halving,
    overlaps_little,
    printed_map,
    returning,
)
from dlcore.backends.cuda.lowering.lines import channel_lanes, lanes_of
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.printing import Computed
from dlcore.backends.cuda.lowering.reductions import as_they_are
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.lowering.sweeps import Sweep, is_large, widest_lanes
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, INT32, UINT8
from dlcore.ir.graph import Op, Spec, Value

_MAX_POOL_PARAMETERS = (
    *("Axis rows", "Axis columns", "int channels", "int kernel_height", "int kernel_width"),
    *("const Window* row_windows", "const Window* column_windows"),
)
_UNROLLED_CELLS = 4  # along each axis, in a large launch
_WIDEST_FOR_A_BYTE = 16  # four bits for the row, and four for the column


class CompactMaxPool(p.MaxPool):
    """Max-pools with indices of one byte, which only its own gradient can read."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        maxima, indices = super().specs(*inputs)
        return [maxima, indices._replace(dtype=UINT8)]


class RoundingMaxPool(CompactMaxPool):
    """Finds the maxima among floats, and stores them as bfloat16."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        maxima, indices = super().specs(*inputs)
        return [maxima._replace(dtype=BFLOAT16), indices]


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


def _kernel_size(pool: p.Pool) -> dict[str, int]:
    axes = {"kernel_height": pool.rows, "kernel_width": pool.columns}
    return {name: max(len(axis.cells(output)) for output in range(axis.out)) for name, axis in axes.items()}


@schedule.register
def _max_pool(pool: p.MaxPool, plan: Plan, op: Op) -> None:
    (x,), (y, indices) = op.inputs, op.outputs
    lanes, channels = channel_lanes(x.shape), x.shape[1]
    is_sized = is_large(x.shape) and channels > 1
    lanes = widest_lanes(x.shape, channels, [x]) if is_sized else lanes
    if x.producer and x in plan.inlined:
        cells = printed_map(plan, x.producer, lanes, is_sized=is_sized)
    else:
        cells = as_they_are([x], lanes, is_sized)
    source = file_source("pool.cu", x.dtype, LANES=lanes, Argmax=indices.dtype)
    parameters, passed = arguments_for(source, _MAX_POOL_PARAMETERS)
    sizes = cells.declare(parameters, _geometry(op) | _kernel_size(pool) | _windows(plan, pool))
    setup = [*sizes, "const int channel = unsigned(i) * LANES % channels;", cells.setup] if is_sized else []
    passed = ["int(i)", *passed, "&y[0]", "&indices[0]", cells.function]
    body = "\n".join([*setup, f"max_pool<{_UNROLLED_CELLS if is_sized else 1}>({', '.join(passed)});"])
    outputs = [KernelParameter("y", y.dtype, "output"), KernelParameter("indices", indices.dtype, "output")]
    kernel, start = cells.kernel("max_pool", source, outputs, body), plan.launch if is_sized else plan.task
    start(kernel, y.size // lanes, **cells.arguments, y=y, indices=indices)


def _computed(function: str, op: Op, lanes: int, **arguments: Any) -> Computed:
    argmax = arguments["indices"].dtype if "indices" in arguments else INT32
    kernel = load_kernel("pool.cu", function, op.inputs[0].dtype, LANES=lanes, Argmax=argmax)
    return Computed(kernel, _geometry(op) | arguments)


@returning.register
def _max_pool_grad(pool: p.MaxPoolGrad, plan: Plan, op: Op, lanes: int, sweep: Sweep | None) -> Computed:
    grad, indices = op.inputs
    if sweep and sweep.rows > 1 and is_halving(pool):
        axes = {"rows": halving(pool.rows), "columns": halving(pool.columns)}
        return _computed("halving_max_pool_grad", op, lanes, grad=grad, indices=indices, **axes)
    return _computed("max_pool_grad", op, lanes, grad=grad, indices=indices, **_covers(plan, pool))


@returning.register
def _avg_pool(pool: p.AvgPool, plan: Plan, op: Op, lanes: int, sweep: Sweep | None) -> Computed:
    return _computed("avg_pool", op, lanes, x=op.inputs[0], **_windows(plan, pool))


@returning.register
def _avg_pool_grad(pool: p.AvgPoolGrad, plan: Plan, op: Op, lanes: int, sweep: Sweep | None) -> Computed:
    tables = _windows(plan, pool) | _covers(plan, pool)
    return _computed("avg_pool_grad", op, lanes, grad=op.inputs[0], **tables)


@can_return.register
def _is_cheap(pool: p.MaxPoolGrad | p.AvgPoolGrad, op: Op) -> bool:
    shape = op.outputs[0].shape
    return overlaps_little(pool) and channel_lanes(shape) == lanes_of(shape)


@schedule.register
def _stored(pool: p.MaxPoolGrad | p.AvgPool | p.AvgPoolGrad, plan: Plan, op: Op) -> None:
    (output,), lanes = op.outputs, channel_lanes(op.outputs[0].shape)
    kernel, arguments = returning(pool, plan, op, lanes, None)
    plan.task(kernel, output.size // lanes, **arguments, out=output)
