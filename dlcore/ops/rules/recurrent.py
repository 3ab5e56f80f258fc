"""One layer of an LSTM, in one direction or both."""

from itertools import batched
from typing import NamedTuple

from dlcore.compiler.op_graph import Check
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.dtypes import INT64
from dlcore.ir.formula import where
from dlcore.ir.graph import Op, Value
from dlcore.ir.primitives import Concat, MatMul, Slice
from dlcore.ir.recurrent import GATES, Lstm, LstmGrad
from dlcore.ops.rules import Result, expect, expect_floats
from dlcore.ops.rules.embedding import whole_numbers


class _Weights(NamedTuple):
    input: Value
    hidden: Value
    input_bias: Value | None
    hidden_bias: Value | None

    def check(self, x: Value, hidden: int) -> None:
        expect_floats(input=x, weight=self.input, **{"hidden weight": self.hidden})
        rows = GATES * hidden
        for value, shape in zip(self, [(rows, x.shape[2]), (rows, hidden), (rows,), (rows,)], strict=True):
            if value is not None:
                expect(value.shape == shape, f"a parameter of shape {shape}", f"shape {value.shape}")
                expect_floats(input=x, bias=value)

    def bias(self) -> Value:
        if self.input_bias is None or self.hidden_bias is None:
            return (
                self.input_bias or self.hidden_bias or build.full(self.input.shape[:1], 0, self.input.dtype)
            )
        return build.elementwise(lambda a, b: a + b, self.input_bias, self.hidden_bias)


def _joined(parts: list[Value], axis: int) -> Value:
    return Concat(axis)(*parts) if len(parts) > 1 else parts[0]


def _split(whole: Value, axis: int, count: int) -> list[Value]:
    if count == 1:
        return [whole]
    shape = tuple(size // count if place == axis else size for place, size in enumerate(whole.shape))
    starts = ([part * shape[axis] * (place == axis) for place in range(3)] for part in range(count))
    return [Slice(tuple(start), (1, 1, 1), shape)(whole) for start in starts]


def _stacked(states: list[Value]) -> Value:
    return _joined([build.view(state, (1, *state.shape)) for state in states], 0)


def _unstacked(states: Value) -> list[Value]:
    return [build.view(state, states.shape[1:]) for state in _split(states, 0, states.shape[0])]


def _rows(sequences: Value) -> Value:
    samples, steps, width = sequences.shape
    return build.view(sequences, (samples * steps, width))


def _without_padding(x: Value, lengths: Value | None) -> tuple[Value, Value, list[Check]]:
    """The sequences with zeros for padding, which may have held NaN; their lengths; and checks of those."""
    samples, steps, _ = x.shape
    if lengths is None:
        return x, build.expand(build.scalar(steps, INT64), (samples,)), []
    expect(lengths.shape == (samples,), f"a length for each of {samples} sequences", f"shape {lengths.shape}")
    message = f"expected lengths from 1 to {steps}, the number of steps, got {{}}"
    lengths, checks = whole_numbers(lengths, "lengths", range(1, steps + 1), UsageError, message)
    places, ends = build.positions(x.shape, 1), build.view(lengths, (samples, 1, 1))
    return build.elementwise(lambda x, t, end: where(t < end, x, 0.0), x, places, ends), lengths, checks


def lstm(x: Value, lengths: Value | None, h: Value | None, c: Value | None, *parameters: Value) -> Result:
    """`x` is (N, T, I), the states are (directions, N, H), and each direction has four parameters."""
    directions = [_Weights(*four) for four in batched(parameters, 4)]
    hidden = directions[0].hidden.shape[-1]
    for weights in directions:
        weights.check(x, hidden)
    expect_floats(input=x, h_0=h, c_0=c)
    x, lengths, checks = _without_padding(x, lengths)
    zeros = [build.full((x.shape[0], hidden), 0, x.dtype)] * len(directions)
    first_states = zip(*(zeros if state is None else _unstacked(state) for state in (h, c)), strict=True)
    passes = [
        Op(Lstm(reverse=place == 1), [x, weights.input, weights.hidden, weights.bias(), *state, lengths])
        for place, (weights, state) in enumerate(zip(directions, first_states, strict=True))
    ]

    def backward(grad: Value, h_grad: Value, c_grad: Value) -> list[Value | None]:
        arriving = zip(_split(grad, 2, len(passes)), _unstacked(h_grad), _unstacked(c_grad), strict=True)
        found = [_gradients(op, *grads) for op, grads in zip(passes, arriving, strict=True)]
        x_grads, h_grads, c_grads = ([grads[place] for grads in found] for place in range(3))
        x_grad = build.elementwise(lambda a, b: a + b, *x_grads) if len(passes) > 1 else x_grads[0]
        return [
            x_grad,
            None,
            _stacked(h_grads),
            _stacked(c_grads),
            *(g for grads in found for g in grads[3:]),
        ]

    outputs, last_h, last_c = ([op.outputs[place] for op in passes] for place in range(3))
    return Result(
        _joined(outputs, 2), backward, [_stacked(last_h), _stacked(last_c)], checks, with_gradient=3
    )


def _gradients(forward: Op, *grads: Value) -> list[Value]:
    """Those of the input, the first h and c, and the four parameters."""
    (x, input_weight, weight, *_, lengths), (*_, gates, all_h, all_c) = forward.inputs, forward.outputs
    op = Op(LstmGrad(forward.primitive.reverse), [*grads, weight, gates, all_c, lengths])
    sums_grad = _rows(op.outputs[0])
    weight_grads = [MatMul(transpose_a=True)(sums_grad, _rows(operand)) for operand in (x, all_h)]
    bias_grad = build.sum_to(op.outputs[0], weight.shape[:1])
    x_grad = build.view(MatMul()(sums_grad, input_weight), x.shape)
    return [x_grad, *op.outputs[1:], *weight_grads, bias_grad, bias_grad]
