"""Translates each primitive of a forward pass to ONNX operators."""

from functools import singledispatch

import numpy as np

from dlcore.backends.base import is_registered
from dlcore.errors import UsageError
from dlcore.export.onnx.elementwise import translate_elementwise
from dlcore.export.onnx.nodes import Builder, Wire, constant
from dlcore.export.onnx.pooling import translate_avg_pool, translate_max_pool
from dlcore.ir import layout
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from dlcore.ir.graph import Op, Primitive, Value, View
from dlcore.ir.indexing import Argsort, Scatter
from dlcore.ir.recurrent import GATES, Lstm
from dlcore.ir.scan import Scan

_FAR = np.iinfo(np.int64).max


@singledispatch
def translate(primitive: Primitive, op: Op, graph: Builder) -> None:
    """Puts the outputs of `op` into the graph."""
    raise UsageError(
        f"cannot export {type(primitive).__name__} to ONNX: it has no translation or decomposition"
    )


def has_translation(primitive: Primitive) -> bool:
    """Whether `translate` takes a primitive. Any other is exported through its decomposition."""
    return primitive.kind == "sum" if isinstance(primitive, Scan) else is_registered(translate, primitive)


translate.register(p.Elementwise, translate_elementwise)
translate.register(p.MaxPool, translate_max_pool)
translate.register(p.AvgPool, translate_avg_pool)


@translate.register
def _reshape(primitive: p.Reshape, op: Op, graph: Builder) -> None:
    graph.put(op.outputs[0], *graph.find(op.inputs[0]))


@translate.register
def _view(primitive: View, op: Op, graph: Builder) -> None:
    """A view keeps the order in memory, which is not the logical one where a side lies channels-last."""
    (x,), (y,) = op.inputs, op.outputs
    wire, shape = graph.find(x)
    if not (x.ndim == y.ndim == 4 and x.shape[:2] == y.shape[:2]):
        order = layout.memory_order(4)
        if not layout.is_row_major(x.shape):
            wire, shape = graph.add("Transpose", x, perm=order), tuple(x.shape[axis] for axis in order)
        if not layout.is_row_major(y.shape):
            in_memory = graph.reshape(wire, tuple(y.shape[axis] for axis in order))
            wire, shape = graph.add("Transpose", in_memory, perm=(0, 3, 1, 2)), y.shape
    graph.put(y, wire, shape)


@translate.register
def _permute(primitive: p.Permute, op: Op, graph: Builder) -> None:
    graph.put(op.outputs[0], graph.add("Transpose", *op.inputs, perm=primitive.order))


@translate.register
def _slice(primitive: p.Slice, op: Op, graph: Builder) -> None:
    (x,) = op.inputs
    stops = [
        # A negative stop would count from the end.
        stop if (stop := start + step * size) >= 0 else -_FAR
        for start, step, size in zip(primitive.starts, primitive.steps, primitive.shape, strict=True)
    ]
    stops = [_FAR if stop >= size else stop for stop, size in zip(stops, x.shape, strict=True)]
    graph.put(op.outputs[0], graph.add("Slice", x, primitive.starts, stops, range(x.ndim), primitive.steps))


@translate.register
def _pad(primitive: p.Pad, op: Op, graph: Builder) -> None:
    (x,) = op.inputs
    wire, before, after = graph.get(x), [0] * x.ndim, [0] * x.ndim
    for axis, (start, step, size) in enumerate(zip(primitive.starts, primitive.steps, x.shape, strict=True)):
        if step == 1:
            before[axis], after[axis] = start, primitive.shape[axis] - start - size
        else:  # Each place takes its element, or a zero that is put after them.
            sources = np.full(primitive.shape[axis], size)
            sources[start + step * np.arange(size)] = np.arange(size)
            # Not by Pad's `axes`, which ONNX Runtime's transpose optimizer leaves unpermuted.
            padded = graph.add("Pad", wire, [0] * x.ndim + [int(a == axis) for a in range(x.ndim)])
            wire = graph.add("Gather", padded, constant(sources), axis=axis)
    graph.put(op.outputs[0], graph.add("Pad", wire, before + after))


@translate.register
def _concat(primitive: p.Concat, op: Op, graph: Builder) -> None:
    graph.put(op.outputs[0], graph.add("Concat", *op.inputs, axis=primitive.axis))


def _or_spare_row(index: Value, rows: int, graph: Builder) -> Wire:
    """Sends each index that is out of range to a row after the table's last."""
    spare = constant(rows, INT64)
    return graph.add(
        "Where", graph.add("Less", index, constant(0, INT64)), spare, graph.add("Min", index, spare)
    )


@translate.register
def _gather(primitive: p.Gather, op: Op, graph: Builder) -> None:
    table, index = op.inputs
    padded = graph.add("Pad", table, [0, 0, 1, 0])
    graph.put(op.outputs[0], graph.add("Gather", padded, _or_spare_row(index, table.shape[0], graph)))


@translate.register
def _scatter(primitive: Scatter, op: Op, graph: Builder) -> None:
    """ONNX leaves open which of equal indices is written last. ONNX Runtime's CPU kernel goes in order."""
    tables, source, index = op.inputs
    places = graph.add("Unsqueeze", _or_spare_row(index, tables.shape[1], graph), [2])
    result = graph.add(
        "ScatterElements",
        *(graph.add("Pad", tables, [0, 0, 0, 0, 1, 0]), graph.add("Expand", places, source.shape), source),
        axis=1,
        reduction={"set": "none", "add": "add", "multiply": "mul"}[primitive.kind],
    )
    graph.put(op.outputs[0], graph.add("Slice", result, [0], [-1], [1]))


@translate.register
def _argsort(primitive: Argsort, op: Op, graph: Builder) -> None:
    """TopK is stable, but leaves NaN open. So infinity becomes the largest float64, and NaN infinity."""
    (x,) = op.inputs
    if not primitive.count:  # TopK refuses it.
        graph.put(op.outputs[0], graph.add("Expand", constant(0, INT64), op.outputs[0].shape))
        return
    keys = graph.get(x)
    if x.dtype != INT64:
        wide = graph.cast(keys, FLOAT64)
        finite = graph.add("Min", wide, constant(np.finfo(FLOAT64).max))
        keys = graph.add("Where", graph.add("IsNaN", wide), constant(np.inf), finite)
    top = graph.add("TopK", keys, [primitive.count], largest=int(primitive.descending))
    top.node.outputs = 2
    graph.put(op.outputs[0], Wire(top.node, 1))


@translate.register
def _scan(primitive: Scan, op: Op, graph: Builder) -> None:
    graph.put(
        op.outputs[0], graph.add("CumSum", *op.inputs, constant(1, INT64), reverse=int(primitive.reverse))
    )


@translate.register
def _reduce(primitive: p.Reduce, op: Op, graph: Builder) -> None:
    if primitive.kind == "argmax":
        result = graph.add("ArgMax", *op.inputs, axis=primitive.axes[0])
    else:
        result = graph.add(f"Reduce{primitive.kind.title()}", *op.inputs, primitive.axes)
    graph.put(op.outputs[0], result)


@translate.register
def _matmul(primitive: p.MatMul, op: Op, graph: Builder) -> None:
    flips = primitive.transpose_a, primitive.transpose_b
    if op.inputs[0].ndim == 2:
        result = graph.add("Gemm", *op.inputs, transA=int(flips[0]), transB=int(flips[1]))
    else:
        pairs = zip(op.inputs, flips, strict=True)
        result = graph.add(
            "MatMul", *(graph.add("Transpose", x, perm=(0, 2, 1)) if f else x for x, f in pairs)
        )
    graph.put(op.outputs[0], result)


@translate.register
def _conv(primitive: p.Conv, op: Op, graph: Builder) -> None:
    axes = primitive.conv.rows, primitive.conv.columns
    result = graph.add(
        "Conv",
        *op.inputs,
        kernel_shape=[axis.kernel_size for axis in axes],
        strides=[axis.stride for axis in axes],
        dilations=[axis.dilation for axis in axes],
        # Where padding at the end can mirror that at the start, it does: some runtimes take no other.
        pads=[
            *(axis.pad for axis in axes),
            *(
                axis.pad
                if 0 <= axis.size + 2 * axis.pad - axis.reach < axis.stride
                else max(axis.reach - axis.size - axis.pad, 0)
                for axis in axes
            ),
        ],
        group=primitive.conv.groups,
    )
    graph.put(op.outputs[0], result)


@translate.register
def _moments(primitive: p.Moments, op: Op, graph: Builder) -> None:
    (x,) = op.inputs
    axes = 0, *range(2, x.ndim)
    mean = graph.add("ReduceMean", x, axes)
    centred = graph.add("Sub", x, mean)
    graph.put(op.outputs[0], mean)
    graph.put(op.outputs[1], graph.add("ReduceMean", graph.add("Mul", centred, centred), axes))


@translate.register
def _softmax(primitive: p.Softmax, op: Op, graph: Builder) -> None:
    kind = "LogSoftmax" if primitive.log else "Softmax"
    graph.put(op.outputs[0], graph.add(kind, *op.inputs, axis=primitive.axis))


@translate.register
def _lstm(primitive: Lstm, op: Op, graph: Builder) -> None:
    x, input_weight, hidden_weight, bias, h, c, lengths = op.inputs
    samples, _, hidden = op.outputs[0].shape

    def by_gate(value: Value) -> Wire:
        """ONNX has the gates in the order input, output, forget, candidate."""
        gates = graph.add("Gather", graph.get(value, (GATES, hidden, *value.shape[1:])), [0, 3, 1, 2])
        return graph.reshape(gates, (1, *value.shape))

    output = graph.add(
        "LSTM",
        graph.add("Transpose", x, perm=(1, 0, 2)),
        by_gate(input_weight),
        by_gate(hidden_weight),
        graph.add("Pad", by_gate(bias), [0, 0, 0, bias.size]),  # The second bias is zero.
        graph.cast(graph.get(lengths), INT32),
        *(graph.get(state, (1, samples, hidden)) for state in (h, c)),
        hidden_size=hidden,
        direction="reverse" if primitive.reverse else "forward",
    )
    output.node.outputs = 3
    graph.put(op.outputs[0], graph.add("Transpose", graph.add("Squeeze", output, [1]), perm=(1, 0, 2)))
    for place in (1, 2):
        graph.put(op.outputs[place], Wire(output.node, place), (1, samples, hidden))


@translate.register
def _random(primitive: p.Random, op: Op, graph: Builder) -> None:
    """The runtime makes its own draws, from the same distribution."""
    like = graph.add("Expand", constant(0, FLOAT32), primitive.shape)
    graph.put(op.outputs[0], graph.add("RandomUniformLike", like))
