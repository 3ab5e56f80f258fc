"""Convolution with no workspace: every pass of a depthwise layer, and the forward pass of a first layer."""

from collections.abc import Sequence
from math import prod
from typing import Any

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.lines import LANES, Lines
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.reductions import sum_arrays
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.memory import ceil_div
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.graph import Op, Spec, Value
from dlcore.ir.windows import ConvShape

# Past this many weights in a filter, arithmetic outweighs the patches' memory, and cuBLAS does it better.
_LONGEST_FILTER = 32
_RUN = 4  # as in depthwise.cu


def _is_depthwise(conv: ConvShape) -> bool:
    return conv.groups == conv.in_channels > 1


def _takes_runs(conv: ConvShape) -> bool:
    """Returns whether it is a common depthwise layer, which is worth kernels of its own."""
    axis, has_packs = conv.columns, conv.in_channels == conv.out_channels and conv.in_channels % LANES == 0
    is_common = axis.kernel_size in (3, 5, 7) and axis.stride <= 2 and axis.dilation == 1
    return _is_depthwise(conv) and has_packs and is_common and 0 <= axis.pad < axis.kernel_size


class DirectConv(Algorithm):
    """Convolves with no GEMM. Weights, and their gradient, are (weight in the filter, filter) matrices."""

    @staticmethod
    def suits(op: Any) -> bool:
        is_first = (
            isinstance(op, p.Conv) and op.conv.groups == 1 and prod(op.conv.weight[1:]) <= _LONGEST_FILTER
        )
        return is_first or _is_depthwise(op.conv)

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        filters, *rest = self.op.conv.weight
        is_weight_grad = isinstance(self.op, p.ConvWeightGrad)
        return [Spec((prod(rest), filters), self.dtype)] if is_weight_grad else super().specs(*inputs)

    def applied(self, a: Value, b: Value) -> Value:
        shape = self.op.conv.weight
        if isinstance(self.op, p.ConvWeightGrad):
            return build.view(build.permute(self(a, b), (1, 0)), shape)
        return self(a, build.permute(build.view(b, (shape[0], prod(shape[1:]))), (1, 0)))


def _by_runs(how: DirectConv, plan: Plan, op: Op) -> None:
    (a, b), (result,), conv = op.inputs, op.outputs, how.op.conv
    rows, columns, packs = conv.rows, conv.columns, conv.in_channels // LANES

    def launch(function: str, extent: Any, **arguments: Any) -> None:
        constants = {"LANES": LANES, "TAPS": columns.kernel_size, "STRIDE": columns.stride}
        kernel = load_kernel("depthwise.cu", function, a.dtype, "", **constants)
        plan.launch(kernel, extent, rows=rows, columns=columns, channels=conv.in_channels, **arguments)

    if isinstance(how.op, p.Conv):
        runs = ceil_div(columns.out, _RUN)
        launch("depthwise_runs", conv.batch * rows.out * runs * packs, x=a, weights=b, runs=runs, y=result)
    elif isinstance(how.op, p.ConvInputGrad):
        runs = ceil_div(columns.pad + columns.size, _RUN)
        threads = conv.batch * rows.size * runs * packs
        launch("depthwise_runs_input_grad", threads, grad=a, weights=b, runs=runs, x_grad=result)
    else:
        lines = Lines(1, conv.batch * rows.out, rows.kernel_size * packs, lanes=LANES).split(fewest_each=1)
        parts = lines.results._replace(inner=result.size // LANES)
        sums = Slot(parts.size, FLOAT32)
        launch("depthwise_runs_weight_grad", lines.grid, x=a, grad=b, lines=lines, sums=sums)
        sum_arrays(plan, parts, [sums], [result])


@schedule.register
def _directly(how: DirectConv, plan: Plan, op: Op) -> None:
    if _takes_runs(how.op.conv):
        _by_runs(how, plan, op)
        return
    (a, b), (result,), conv = op.inputs, op.outputs, how.op.conv
    is_mixed = _is_depthwise(conv) and conv.out_channels != conv.in_channels
    lanes = 1 if is_mixed or conv.out_channels % LANES else LANES
    sizes = {"rows": conv.rows, "columns": conv.columns, "channels": conv.in_channels}
    sizes["filters"] = conv.out_channels

    def launch(function: str, extent: Any, **arguments: Any) -> None:
        plan.launch(load_kernel("direct.cu", function, a.dtype, LANES=lanes), extent, **sizes, **arguments)

    if isinstance(how.op, p.Conv):
        function = "depthwise" if _is_depthwise(conv) else "first_layer"
        launch(function, result.size // lanes, x=a, weights=b, y=result)
    elif isinstance(how.op, p.ConvInputGrad):
        launch("depthwise_input_grad", result.size // lanes, grad=a, weights=b, x_grad=result)
    else:
        lines = Lines(1, conv.batch * conv.rows.out, result.size // lanes, lanes=lanes).split(fewest_each=1)
        sums = Slot(lines.results.size, FLOAT32)
        launch("depthwise_weight_grad", lines.grid, x=a, grad=b, lines=lines, sums=sums)
        sum_arrays(plan, lines.results, [sums], [result])
