"""Translates a model's forward pass, at one batch size, to ONNX nodes."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dlcore.compiler.op_graph import Check
from dlcore.compiler.passes.decompose import expand
from dlcore.compiler.storage import RuntimeScalar, values_of
from dlcore.errors import Error, UsageError
from dlcore.export.dry_run import DryRunTracer, tensors_in
from dlcore.export.onnx.nodes import INPUT, WEIGHT, Builder, OnnxNode, Wire, constant
from dlcore.export.onnx.primitives import has_translation, translate
from dlcore.ir.dtypes import FLOAT32, INT64
from dlcore.ir.formula import Formula
from dlcore.ir.graph import Op, Program, Spec, Value, View, ops_behind
from dlcore.ir.primitives import Copy, Elementwise, Permute, Reduce, Reshape
from dlcore.nn.module import Module
from dlcore.nn.tree import saved_tensors
from dlcore.ops.rules import expect

_TO_INTEGERS = Formula.trace(lambda x: x.to(INT64), [FLOAT32])


class ExportTracer(DryRunTracer):
    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self.keys = {tensor._storage: key for key, _, tensor in reversed(list(saved_tensors(model)))}

    def flush(self) -> NoReturn:
        raise UsageError(
            "cannot export a forward that reads a tensor's value (by if, item(), float(), numpy(), print or "
            "a bool mask), since the graph would hold one outcome only: use tensor operations such as "
            "dlcore.where"
        )


class Translation(NamedTuple):
    batch: int
    outputs: dict[str, Wire]
    specs: list[Spec]  # of the outputs
    values: list[Spec]  # of everything that is computed
    # What it computes, leaving out the moves and sums that an axis of size 1 does without.
    outline: list[Hashable]
    scalars: list[Any]
    whole_inputs: set[int]  # floating inputs that are only valid as whole numbers, such as indices


def translate_recording(tracer: ExportTracer, output: Any) -> Translation:
    tensors = tensors_in(output)
    expect(tensors, "forward to return a tensor, or a tuple or dict of tensors", type(output).__name__)
    slots = [tracer.slot_of(tensor._storage) for tensor in tensors.values()]
    inputs, (values, scalars, checks, layers) = tracer.graph()
    results = [values[slot] for slot in slots]
    program = Program(list(inputs), list(scalars), [*results, *(check.failed for check in checks)])
    graph = Builder()
    graph.note_uses(program.ops, program.outputs)
    weights = []
    for value, storage in inputs.items():
        if storage in tracer.given:
            graph.put(value, Wire(OnnxNode(INPUT, data=tracer.given.index(storage))))
        elif storage in tracer.changed and graph.uses(value):
            state = repr(tracer.keys[storage]) if storage in tracer.keys else "a tensor"
            raise UsageError(
                f"cannot export a forward that changes {state} and reads it: ONNX keeps no state"
            )
        elif storage.version < tracer.born:
            graph.put(value, Wire(OnnxNode(WEIGHT, data=storage, layer=(tracer.keys.get(storage, ""), ""))))
            weights.append(storage)
        else:
            graph.put(value, constant(storage.to_array()))
    with np.errstate(over="ignore"):
        for value, number in zip(scalars, values_of(list(scalars.values())), strict=True):
            graph.put(value, constant(number, value.dtype))
    ops: list[Op] = []
    for op in program.ops:
        graph.layer = layers.get(op, graph.layer)
        try:
            ops += _translate_or_decompose(op, graph)
        except Error as error:
            error.layer_path, error.layer = graph.layer
            raise
    graph.layer = "", ""
    wires = [graph.get(value) for value in results]
    for check in checks:
        wires = _failing_with(check, wires, graph)
    return Translation(
        tracer.given[0].spec.shape[0],
        dict(zip(tensors, wires, strict=True)),
        [value.spec for value in results],
        [*(value.spec for value in inputs), *(value.spec for op in ops for value in op.outputs)],
        [*weights, *filter(None, map(_work, ops))],
        [n for value, n in scalars.items() if graph.uses(value) and not isinstance(n, RuntimeScalar)],
        {
            tracer.given.index(inputs[x])
            for x in _checked_as_integers(checks)
            if inputs.get(x) in tracer.given
        },
    )


def _translate_or_decompose(op: Op, graph: Builder) -> list[Op]:
    """Puts the outputs of `op` into the graph. Returns the ops that were translated for it."""
    outputs = expand(op.primitive, op.inputs, has_translation)
    if outputs is None:
        translate(op.primitive, op, graph)
        return [op]
    parts = ops_behind(outputs, [*op.inputs, *(value.root for value in op.inputs)])
    graph.note_uses(parts, outputs)
    for part in parts:
        translate(part.primitive, part, graph)
    for value, computed in zip(op.outputs, outputs, strict=True):
        graph.put(value, *graph.find(computed))
    return parts


def _checked_as_integers(checks: list[Check]) -> Iterator[Value]:
    for op in ops_behind(check.failed for check in checks):
        if isinstance(op.primitive, Elementwise) and op.primitive.formula == _TO_INTEGERS:
            (value,) = op.inputs
            while value.producer and isinstance(value.producer.primitive, View | Reshape | Permute):
                (value,) = value.producer.inputs
            yield value


def _work(op: Op) -> Hashable:
    if isinstance(op.primitive, Elementwise):
        return op.primitive.formula if op.primitive.formula.cost else None
    return None if isinstance(op.primitive, View | Copy | Reduce) else type(op.primitive).__name__


def _failing_with(check: Check, wires: list[Wire], graph: Builder) -> list[Wire]:
    """Makes a failed check read out of bounds, in a node named by its message. ONNX has no assert."""
    zero = graph.add("Gather", [0], graph.cast(graph.get(check.failed), INT64))
    zero.node.layer = f"{check.layer[0]}: {check.message.format('?')}", check.layer[1]
    return [
        graph.add("Reshape", w, graph.add("Add", graph.add("Shape", w), zero), allowzero=1) for w in wires
    ]
