"""Softmax and its gradient."""

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.lowering.lines import Lines
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.ir import primitives as p
from dlcore.ir.graph import Op, Value

# A wider line would keep one thread busy for too long, so a block shares it.
_WIDEST_FOR_ONE_THREAD = 32


def _launch(plan: Plan, function: str, primitive: p.Softmax | p.SoftmaxGrad, **arrays: Value) -> None:
    lines = Lines.through(arrays["y"].shape, (primitive.axis,))
    if lines.along > _WIDEST_FOR_ONE_THREAD:
        kernel = load_kernel("softmax.cu", f"wide_{function}")
        plan.task(kernel, lines, lines=lines, logarithm=primitive.log, **arrays)
    else:
        kernel, count = load_kernel("softmax.cu", function), lines.outer * lines.inner
        plan.task(kernel, count, along=lines.along, inner=lines.inner, logarithm=primitive.log, **arrays)


@schedule.register
def _softmax(primitive: p.Softmax, plan: Plan, op: Op) -> None:
    _launch(plan, "softmax", primitive, x=op.inputs[0], y=op.outputs[0])


@schedule.register
def _softmax_grad(primitive: p.SoftmaxGrad, plan: Plan, op: Op) -> None:
    grad, y = op.inputs
    _launch(plan, "softmax_grad", primitive, grad=grad, y=y, x_grad=op.outputs[0])
