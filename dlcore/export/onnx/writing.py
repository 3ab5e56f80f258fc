"""Names the nodes, and turns them into an ONNX model."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from dlcore.errors import UsageError
from dlcore.export.onnx.nodes import CONSTANT, INPUT, WEIGHT, OnnxNode, Wire, nodes_behind

OPSET = 20
_MOST_BYTES = 2**31 - 2**24  # Protocol buffers end at 2 GiB, and the nodes need some room.

# The dtype and dimensions of each input or output, by name.
type Ports = Mapping[str, tuple[str, Sequence[int | str | None]]]


class _Names:
    def __init__(self, reserved: list[str]) -> None:
        self._taken, self._tries = set(reserved), Counter[str]()

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name


def build_model(onnx: Any, inputs: Ports, outputs: Ports, results: list[Wire]) -> Any:
    helper, names = onnx.helper, _Names([*inputs, *outputs])

    def type_of(dtype: Any) -> int:
        return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    named: dict[Wire | None, str] = {None: ""}
    ends = []
    for name, wire in zip(outputs, results, strict=True):
        if wire in named or wire.node.kind in (INPUT, WEIGHT, CONSTANT):
            wire = Wire(OnnxNode("Identity", [wire]))
        named[wire] = name
        ends.append(wire)
    nodes = nodes_behind(ends)
    if (nbytes := sum(node.data.spec.nbytes for node in nodes if node.kind == WEIGHT)) > _MOST_BYTES:
        raise UsageError(
            f"expected weights of at most {_MOST_BYTES:,} bytes for an ONNX file, got {nbytes:,}"
        )

    ports = (
        [helper.make_tensor_value_info(name, type_of(dtype), dims) for name, (dtype, dims) in side.items()]
        for side in (inputs, outputs)
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        helper.make_graph([], "model", *ports),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
    )
    stored: dict[Hashable, str] = {}
    for node in nodes:
        if node.kind == INPUT:
            named[Wire(node)] = list(inputs)[node.data]
        elif node.kind in (WEIGHT, CONSTANT):
            array = node.data.to_array() if node.kind == WEIGHT else node.data
            key = node.data if node.kind == WEIGHT else (array.dtype, array.shape, array.tobytes())
            if key not in stored:
                stored[key] = names.new(node.layer[0] or CONSTANT)
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, stored[key]))
            named[Wire(node)] = stored[key]
        else:
            name = f"{node.layer[0]}/{node.kind}".lstrip("/")
            made = [Wire(node, place) for place in range(node.outputs)]
            named |= {wire: names.new(name) for wire in made if wire not in named}
            attributes = {k: type_of(v) if isinstance(v, np.dtype) else v for k, v in node.attributes.items()}
            reads, writes = ([named[wire] for wire in wires] for wires in (node.inputs, made))
            model.graph.node.append(helper.make_node(node.kind, reads, writes, writes[0], **attributes))
    return model
