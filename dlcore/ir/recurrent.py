"""Defines an LSTM over whole sequences, and its cell as formulas that every backend runs.

Sequences are (samples, steps, features). The four gates lie side by side in PyTorch's order: input, forget,
candidate, output. Step `t` of a sample is active if `t < length`; any other step passes the state on as it
is, and has zeros for its output, its gates and their gradients. So a reversed pass starts, in effect, at
each sample's own end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, lt

from dlcore.ir import build
from dlcore.ir.dtypes import BOOL, FLOAT32, INT64
from dlcore.ir.formula import Expr, Formula, exp, tanh, where
from dlcore.ir.graph import Primitive, Spec, Value
from dlcore.ir.primitives import Concat, MatMul, Slice

GATES = 4


@dataclass(frozen=True)
class Recurrence(Primitive):
    reverse: bool

    def order(self, steps: int) -> range:
        """Returns the time steps in the order of the forward pass."""
        return range(steps)[:: -1 if self.reverse else 1]


@dataclass(frozen=True)
class Lstm(Recurrence):
    """Runs one LSTM layer in one direction, over at least one time step.

    (x[N, T, I], input weight[4H, I], hidden weight[4H, H], bias[4H], h[N, H], c[N, H], lengths[N] int64)
    -> (output[N, T, H], last h, last c, gates[N, T, 4H], each step's incoming h[N, T, H], and its c).
    Only the gradient reads the last three.
    """

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        x, _, weight, _, h, c, _ = inputs
        gates, states = (Spec((*x.shape[:2], width), x.dtype) for width in weight.shape)
        return [states, h.spec, c.spec, gates, states, states]

    def decompose(self, *inputs: Value) -> Sequence[Value]:
        x, input_weight, weight, bias, h, c, lengths = inputs
        biases, by_step = _gates_of(build.view(bias, (1, bias.size))), {}
        for t in self.order(x.shape[1]):
            products = (
                MatMul(transpose_b=True)(*pair) for pair in ((_step_of(x, t), input_weight), (h, weight))
            )
            sums = _gates_of(build.elementwise(add, *products))
            new_h, new_c, output, *gates = build.elementwise_multi(
                cell, _is_active(lengths, t), h, c, *sums, *biases
            )
            by_step[t], h, c = (output, Concat(1)(*gates), h, c), new_h, new_c
        output, *kept = map(_sequence_of, zip(*(by_step[t] for t in sorted(by_step)), strict=True))
        return [output, h, c, *kept]


@dataclass(frozen=True)
class LstmGrad(Recurrence):
    """Runs the backward pass of `Lstm` through time.

    (gradients of the output, last h and last c; hidden weight, gates, each step's incoming c, lengths) ->
    gradients of (the gates before their activations, the first h, the first c).
    """

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        _, h_grad, c_grad, _, gates, _, _ = inputs
        return [gates.spec, h_grad.spec, c_grad.spec]

    def decompose(self, *inputs: Value) -> Sequence[Value]:
        grad, h_grad, c_grad, weight, gates, all_c, lengths = inputs
        by_step = {}
        for t in self.order(grad.shape[1])[::-1]:
            state = _is_active(lengths, t), h_grad, c_grad, _step_of(grad, t), _step_of(all_c, t)
            passed_on, c_grad, *sums = build.elementwise_multi(
                cell_grad, *state, *_gates_of(_step_of(gates, t))
            )
            by_step[t] = Concat(1)(*sums)
            h_grad = build.elementwise(add, passed_on, MatMul()(by_step[t], weight))
        return [_sequence_of([by_step[t] for t in sorted(by_step)]), h_grad, c_grad]


def _step_of(sequences: Value, t: int) -> Value:
    samples, _, width = sequences.shape
    return build.view(Slice((0, t, 0), (1, 1, 1), (samples, 1, width))(sequences), (samples, width))


def _sequence_of(steps: Sequence[Value]) -> Value:
    return Concat(1)(*(build.view(x, (x.shape[0], 1, x.shape[1])) for x in steps))


def _gates_of(rows: Value) -> list[Value]:
    shape = rows.shape[0], rows.shape[1] // GATES
    return [Slice((0, gate * shape[1]), (1, 1), shape)(rows) for gate in range(GATES)]


def _is_active(lengths: Value, t: int) -> Value:
    return build.elementwise(lt, build.scalar(t, INT64), build.view(lengths, (lengths.size, 1)))


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def cell(active: Expr, h: Expr, c: Expr, *terms: Expr) -> list[Expr]:
    """Maps the state, four sums of products and four biases to (h, c, output, *gates)."""
    i, f, g, o = (total + bias for total, bias in zip(terms[:GATES], terms[GATES:], strict=True))
    i, f, g, o = _sigmoid(i), _sigmoid(f), tanh(g), _sigmoid(o)
    new_c = f * c + i * g
    new_h = o * tanh(new_c)
    kept = [where(active, value, 0.0) for value in (new_h, i, f, g, o)]
    return [where(active, new_h, h), where(active, new_c, c), *kept]


def cell_grad(active: Expr, h_grad: Expr, c_grad: Expr, grad: Expr, c: Expr, *gates: Expr) -> list[Expr]:
    """Maps the gradients of `cell`'s h, c and output to those of its h, c and four sums.

    The gradient of h still lacks what reaches it through the hidden weight.
    """
    i, f, g, o = gates
    squashed, by_h = tanh(f * c + i * g), h_grad + grad
    by_c = c_grad + by_h * o * (1 - squashed * squashed)
    sums = (
        by_c * g * i * (1 - i),
        by_c * c * f * (1 - f),
        by_c * i * (1 - g * g),
        by_h * squashed * o * (1 - o),
    )
    return [
        where(active, 0.0, h_grad),
        where(active, by_c * f, c_grad),
        *(where(active, s, 0.0) for s in sums),
    ]


# No step depends on the floating type, so the reference evaluates these in float64 too.
CELL = Formula.trace(cell, [BOOL] + [FLOAT32] * (2 + 2 * GATES))
CELL_GRAD = Formula.trace(cell_grad, [BOOL] + [FLOAT32] * (4 + GATES))
