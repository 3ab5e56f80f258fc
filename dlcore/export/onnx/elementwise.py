"""Exports elementwise ops. A bias or a batch norm takes a form that runtimes fold into a Conv or a Gemm."""

from dataclasses import replace
from functools import cache

from dlcore.export.onnx.formulas import needed_inputs, translate_formula
from dlcore.export.onnx.nodes import Builder, Wire
from dlcore.ir import build
from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.formula import Formula
from dlcore.ir.graph import Op, Spec, Value
from dlcore.ir.primitives import Elementwise
from dlcore.ops.rules import normalization

_SUM = Formula.trace(lambda a, b: a + b, [FLOAT32] * 2)


def translate_elementwise(primitive: Elementwise, op: Op, graph: Builder) -> None:
    if (whole := _with_bias(op, graph) or _batch_norm(op, graph)) is not None:
        graph.put(op.outputs[0], whole)
        return
    operands = [graph.broadcastable(value) for value in op.inputs]
    results = translate_formula(graph, primitive.formula, [wire for wire, _ in operands])
    for value, wire, needed in zip(op.outputs, results, needed_inputs(primitive.formula), strict=True):
        shape = build.broadcast_shape(*(operands[position][1] for position in needed))
        if (1,) * (len(primitive.shape) - len(shape)) + shape != primitive.shape:
            wire, shape = graph.add("Expand", wire, primitive.shape), primitive.shape
        if primitive.sum_axes:
            summed = graph.add("ReduceSum", graph.reshape(wire, primitive.shape), primitive.sum_axes)
            wire, shape = summed, value.shape
        graph.put(value, wire, shape)


def _is_per_channel(value: Value, x: Value) -> bool:
    return x.ndim >= 2 and value.shape == (1, x.shape[1], *(1,) * (x.ndim - 2))


def _with_bias(op: Op, graph: Builder) -> Wire | None:
    if op.primitive.formula != _SUM or op.outputs[0].shape != op.inputs[0].shape:
        return None
    x, bias = op.inputs
    (node, _), shape = graph.find(x)
    is_bare = node.kind in ("Conv", "Gemm") and len(node.inputs) == 2 and shape == x.shape
    if not (is_bare and graph.uses(x) == 1 and _is_per_channel(bias, x)):
        return None
    return Wire(replace(node, inputs=[*node.inputs, graph.get(bias, (bias.size,))]))


@cache
def _batch_norm_formulas() -> tuple[Formula, Formula]:
    """Returns batch norm's own formulas: of (x, mean, scale, shift), and of (variance, eps, gain)."""
    x, *channels = (Value(Spec(shape, FLOAT32)) for shape in [(2, 3), *[(3,)] * 4])
    momentum, eps = (Value(Spec((), FLOAT32)) for _ in range(2))
    mean, variance, weight, bias = channels
    last = normalization.batch_norm(
        x, mean, variance, weight, bias, momentum, eps, None, False
    ).output.producer
    assert last is not None and last.inputs[2].producer is not None
    return last.primitive.formula, last.inputs[2].producer.primitive.formula


def _batch_norm(op: Op, graph: Builder) -> Wire | None:
    normalizing, scaling = _batch_norm_formulas()
    if op.primitive.formula != normalizing or op.outputs[0].shape != op.inputs[0].shape:
        return None
    x, mean, scale, shift = op.inputs
    maker = scale.producer
    if maker is None or getattr(maker.primitive, "formula", None) != scaling or scale is not maker.outputs[1]:
        return None
    variance, eps, gain = maker.inputs
    operands, epsilon = (gain, shift, mean, variance), graph.number(eps)
    if epsilon is None or not all(_is_per_channel(value, x) or not value.shape for value in operands):
        return None
    channels = x.shape[1:2]
    wires = (graph.get(v, channels) if v.shape else graph.add("Expand", v, channels) for v in operands)
    return graph.add("BatchNormalization", x, *wires, epsilon=epsilon)
