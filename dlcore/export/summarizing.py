"""Counts each layer's output shape, parameters and FLOPs from the recorded program."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from math import prod
from typing import Any

import numpy as np

from dlcore.compiler.op_graph import OpGraph
from dlcore.compiler.storage import Scalar, Storage
from dlcore.export.dry_run import DryRunTracer, Samples, tensors_in
from dlcore.ir.graph import Op, Value, ops_behind
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Conv, MatMul
from dlcore.ir.recurrent import Lstm
from dlcore.nn.inspecting import leaving_unchanged
from dlcore.nn.module import Module
from dlcore.nn.normalization import Standardize
from dlcore.text import aligned

_BATCH = 2  # A batch of 1 is special to `squeeze` and to batch norm.


@dataclass
class LayerSummary:
    """Holds one row of a summary. What the module's children hold and compute is in their own rows."""

    name: str
    kind: str
    # None stands for the batch. Several outputs give a tuple of shapes, and a module never called None.
    output_shape: Any
    parameters: int = 0
    flops: int = 0
    calls: int = 0


@dataclass(repr=False)
class Summary:
    """FLOPs are for one sample: two for each multiply-add in products, convolutions and LSTMs."""

    layers: list[LayerSummary]
    parameters: int
    trainable_parameters: int
    flops: int

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        rows = [("Layer", "Kind", "Output shape", "Parameters", "FLOPs")]
        for layer in self.layers:
            kind = layer.kind + (f" x{layer.calls}" if layer.calls > 1 else "")
            shape = str(layer.output_shape).replace("None", "N") if layer.calls else "not called"
            rows.append((layer.name or "(model)", kind, shape, f"{layer.parameters:,}", f"{layer.flops:,}"))
        rows.append(("Total", "", "", f"{self.parameters:,}", f"{self.flops:,}"))
        head, *body, total = aligned(rows, "<<<>>")
        note = f"{self.trainable_parameters:,} parameters are trainable. FLOPs are for one sample."
        return "\n".join([head, "-" * len(head), *body, "-" * len(head), total, note])


def _flops(op: Op) -> int:
    primitive = op.primitive
    if isinstance(primitive, Conv):
        return 2 * op.outputs[0].size * prod(primitive.conv.weight[1:])
    if isinstance(primitive, MatMul):
        return 2 * op.outputs[0].size * op.inputs[0].shape[-2 if primitive.transpose_a else -1]
    if isinstance(primitive, Lstm):
        x, input_weight, hidden_weight = op.inputs[:3]
        return 2 * prod(x.shape[:2]) * (input_weight.size + hidden_weight.size)
    outputs = primitive.decompose(*(Value(x.spec) for x in op.inputs))
    return sum(map(_flops, ops_behind(outputs or ())))


class _CountingTracer(DryRunTracer):
    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self._flops = Counter[Module]()  # of the calls that have not returned yet
        self.returns: list[tuple[Module, list[Shape], int]] = []

    def record(self, *arguments: Any) -> Any:
        """An empty `Standardize` gets statistics, which the tracer takes back at its end."""
        with ExitStack() as hooks:
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_hook(self._note))
                if isinstance(module, Standardize) and not module.is_fitted:
                    hooks.enter_context(module.register_forward_pre_hook(lambda x, _: x.set_statistics(0, 1)))
            super().record(*arguments)
        return self.returns

    def append(self, op_graph: OpGraph, inputs: list[Storage], scalars: list[Scalar]) -> list[Storage]:
        self._flops[self.owner] += sum(map(_flops, op_graph.program.ops))
        return super().append(op_graph, inputs, scalars)

    def _note(self, module: Module, args: Any, output: Any) -> None:
        shapes = [tuple(tensor.shape) for tensor in tensors_in(output).values()]
        self.returns.append((module, shapes, self._flops.pop(module, 0)))

    def flush(self) -> None:
        """Runs what is pending, since `forward` reads a value. Inputs are ones, which suit indices too."""
        for storage in self.given:
            if storage.tracer is self:
                storage.buffer = self.backend.upload(np.ones(storage.spec.size, storage.spec.dtype))
        super().flush()
        for storage in self.given:
            storage.tracer = None


def summary(model: Module, input_shape: Any = None, *, dtypes: Any = None) -> Summary:
    """Describes what `forward` does in evaluation mode, layer by layer. It changes nothing.

    `input_shape` leaves out the batch; several inputs take a list of shapes. It defaults to that of the
    model's preparation. Inputs are floats, or integers where the model needs those, unless `dtypes` says.
    """
    samples = Samples.parse("summary", model, input_shape, dtypes)
    with leaving_unchanged(model):
        specs, returns = samples.first_that_fits(lambda: _CountingTracer(model), _BATCH, lambda *_: None)
    with leaving_unchanged(model):
        larger = _CountingTracer(model).record(specs, _BATCH + 1, lambda _: None)
    paths = {module: path for path, module in model.named_modules()}
    rows = _rows(returns, larger, paths)
    called = {module for module, _ in rows}
    rows += [(m, LayerSummary(path, type(m).__name__, None)) for m, path in paths.items() if m not in called]
    uncounted = set(model.parameters())
    for module, layer in rows:
        own = uncounted.intersection(module.parameters(recurse=False))
        uncounted -= own
        layer.parameters = sum(parameter.numel() for parameter in own)
    layers = [
        layer
        for module, layer in rows
        if layer.parameters or layer.flops or (layer.calls and next(module.children(), None) is None)
    ]
    return Summary(
        layers,
        sum(layer.parameters for layer in layers),
        sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        sum(layer.flops for layer in layers),
    )


def _rows(
    returns: list[Any], larger: list[Any], paths: dict[Module, str]
) -> list[tuple[Module, LayerSummary]]:
    """Makes a row for each module and output shape. The larger batch shows which sizes are the batch."""
    others = defaultdict(list)
    for module, shapes, _ in reversed(larger):
        others[module].append(shapes)
    rows: dict[tuple[Module, Any], LayerSummary] = {}
    for module, shapes, flops in returns:
        grown = others[module].pop() if others[module] else shapes
        free = [
            tuple(a if a == b else None for a, b in zip(*pair, strict=False))
            for pair in zip(shapes, grown, strict=False)
        ]
        shape = free[0] if len(free) == 1 else tuple(free)
        layer = rows.setdefault(
            (module, shape), LayerSummary(paths.get(module, "?"), type(module).__name__, shape)
        )
        layer.calls += 1
        layer.flops += flops // _BATCH
    return [(module, layer) for (module, _), layer in rows.items()]
