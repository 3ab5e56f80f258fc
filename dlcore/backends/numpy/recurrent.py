"""Reference definitions of the LSTM and its gradient: a loop over the steps."""

import numpy as np

from dlcore.backends.numpy.arrays import Array, Arrays, compute, run_step
from dlcore.ir.recurrent import CELL, CELL_GRAD, GATES, Lstm, LstmGrad


@compute.register
def _lstm(
    op: Lstm, x: Array, input_weight: Array, weight: Array, bias: Array, h: Array, c: Array, lengths: Array
) -> Arrays:
    gates = np.tensordot(x, input_weight.T, 1)
    output, all_h, all_c = np.empty((3, *x.shape[:2], h.shape[1]), x.dtype)
    for t in op.order(x.shape[1]):
        all_h[:, t], all_c[:, t] = h, c
        terms = *np.split(gates[:, t] + h @ weight.T, GATES, 1), *np.split(bias, GATES)
        h, c, output[:, t], *activated = CELL.evaluate([t < lengths[:, None], h, c, *terms], run_step)
        gates[:, t] = np.concatenate(activated, 1)
    return [output, h, c, gates, all_h, all_c]


@compute.register
def _lstm_grad(
    op: LstmGrad,
    grad: Array,
    h_grad: Array,
    c_grad: Array,
    weight: Array,
    gates: Array,
    all_c: Array,
    lengths: Array,
) -> Arrays:
    gates_grad = np.empty_like(gates)
    for t in reversed(op.order(grad.shape[1])):
        operands = [t < lengths[:, None], h_grad, c_grad, grad[:, t], all_c[:, t]]
        h_grad, c_grad, *sums = CELL_GRAD.evaluate([*operands, *np.split(gates[:, t], GATES, 1)], run_step)
        gates_grad[:, t] = np.concatenate(sums, 1)
        h_grad = h_grad + gates_grad[:, t] @ weight
    return [gates_grad, h_grad, c_grad]
