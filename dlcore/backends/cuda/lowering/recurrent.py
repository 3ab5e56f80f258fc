"""The LSTM and its gradient: for each step, one matrix product and one kernel for the cells."""

from typing import NamedTuple

from dlcore.backends.cuda.kernel import Kernel, load_kernel, make_kernel
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.printing import function_source
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.target import Gemm, Matrix
from dlcore.ir.graph import Op, Value
from dlcore.ir.recurrent import CELL, CELL_GRAD, Lstm, LstmGrad


class _Moment(NamedTuple):
    step: int
    steps: int
    hidden: int


def _kernel(function: str) -> Kernel:
    kernel = load_kernel("recurrent.cu", function)
    source = "\n".join(
        [kernel.preamble, function_source("cell", CELL), function_source("cell_grad", CELL_GRAD)]
    )
    return make_kernel(function, kernel.parameters, source, kernel.body, cooperative=False)


def _rows(x: Value, transposed: bool = False) -> Matrix:
    return Matrix(x.shape[-1], 0, transposed=transposed)


def _at_step(sequences: Value, step: int) -> Matrix:
    _, steps, width = sequences.shape
    return Matrix(steps * width, 0, offset=step * width)


@schedule.register
def _lstm(primitive: Lstm, plan: Plan, op: Op) -> None:
    x, input_weight, weight, bias, h, c, lengths = op.inputs
    output, last_h, last_c, gates, all_h, all_c = op.outputs
    (samples, steps, width), (columns, hidden), kernel = x.shape, weight.shape, _kernel("lstm_step")
    projection = Gemm(1, samples * steps, width, columns, _rows(x), _rows(input_weight, True), _rows(gates))
    plan.gemm(projection, x, input_weight, gates)
    given = {
        "bias": bias,
        "lengths": lengths,
        "gates": gates,
        "output": output,
        "all_h": all_h,
        "all_c": all_c,
    }
    for step in primitive.order(steps):
        matrices = _rows(h), _rows(weight, True), _at_step(gates, step)
        plan.gemm(Gemm(1, samples, hidden, columns, *matrices, accumulate=True), h, weight, gates)
        now = _Moment(step, steps, hidden)
        plan.launch(kernel, h.size, h=h, c=c, now=now, next_h=last_h, next_c=last_c, **given)
        h, c = last_h, last_c


@schedule.register
def _lstm_grad(primitive: LstmGrad, plan: Plan, op: Op) -> None:
    grad, h_grad, c_grad, weight, gates, all_c, lengths = op.inputs
    gates_grad, first_h_grad, first_c_grad = op.outputs
    (samples, steps, hidden), kernel = grad.shape, _kernel("lstm_step_grad")
    given = {"grad": grad, "all_c": all_c, "gates": gates, "lengths": lengths, "gates_grad": gates_grad}
    given |= {"next_h_grad": first_h_grad, "next_c_grad": first_c_grad}
    for step in reversed(primitive.order(steps)):
        plan.launch(
            kernel, h_grad.size, h_grad=h_grad, c_grad=c_grad, now=_Moment(step, steps, hidden), **given
        )
        h_grad, c_grad = first_h_grad, first_c_grad
        matrices = _at_step(gates_grad, step), _rows(weight), _rows(h_grad)
        gemm = Gemm(1, samples, weight.shape[0], hidden, *matrices, accumulate=True)
        plan.gemm(gemm, gates_grad, weight, h_grad)
