"""Builds an ONNX graph as plain objects, and maps a program's values to its outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from dlcore.ir.graph import Op, Value
from dlcore.ir.layout import Shape

# Kinds of node that are no operator. Their `data` is a position, a `Storage` and an array.
INPUT, WEIGHT, CONSTANT = "input", "weight", "constant"


@dataclass(eq=False)
class OnnxNode:
    kind: str
    inputs: list[Wire | None] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    data: Any = None
    layer: tuple[str, str] = ("", "")  # path and description; for a weight, its key
    outputs: int = 1


class Wire(NamedTuple):
    """One output of a node."""

    node: OnnxNode
    place: int = 0


def constant(data: Any, dtype: Any = None) -> Wire:
    return Wire(OnnxNode(CONSTANT, data=np.asarray(data, dtype)))


def nodes_behind(wires: Sequence[Wire]) -> list[OnnxNode]:
    """Returns the nodes that `wires` need, in a topological order that depends on the edges alone."""
    done: dict[OnnxNode, None] = {}
    pending = [wire.node for wire in reversed(wires)]
    while pending:
        missing = [wire.node for wire in pending[-1].inputs if wire and wire.node not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def _without_leading_ones(shape: Shape) -> Shape:
    return tuple(dropwhile(lambda size: size == 1, shape))


class Builder:
    """Maps values to wires. A wire holds a value's elements in row-major order, under any shape.

    So a reshape costs no node until something needs the new shape.
    """

    def __init__(self) -> None:
        self._uses = Counter[Value]()
        self.held: dict[Value, tuple[Wire, Shape]] = {}
        self.layer = "", ""
        self._reshaped: dict[tuple[Wire, Shape], Wire] = {}

    def note_uses(self, ops: Sequence[Op], outputs: Sequence[Value]) -> None:
        """Counts the readers of each value, before `ops` are translated."""
        self._uses.update([*outputs, *(value for op in ops for value in set(op.inputs))])

    def uses(self, value: Value) -> int:
        return self._uses[value]

    def add(self, kind: str, *inputs: Wire | Value | Sequence[int] | None, **attributes: Any) -> Wire:
        """Adds a node. A value among the inputs has its own shape, and a list becomes int64."""
        wires = [
            x
            if isinstance(x, Wire | None)
            else self.get(x)
            if isinstance(x, Value)
            else constant(x, np.int64)
            for x in inputs
        ]
        return Wire(OnnxNode(kind, wires, attributes, layer=self.layer))

    def cast(self, wire: Wire, dtype: str) -> Wire:
        return self.add("Cast", wire, to=np.dtype(dtype))

    def reshape(self, wire: Wire, shape: Shape) -> Wire:
        if (wire, shape) not in self._reshaped:
            literal = {"allowzero": 1} if 0 in shape else {}
            self._reshaped[wire, shape] = self.add("Reshape", wire, shape, **literal)
        return self._reshaped[wire, shape]

    def put(self, value: Value, wire: Wire, shape: Shape | None = None) -> None:
        self.held[value] = wire, value.shape if shape is None else shape

    def find(self, value: Value) -> tuple[Wire, Shape]:
        if value not in self.held:
            assert value.constant is not None
            self.put(value, constant(value.constant))
        return self.held[value]

    def get(self, value: Value, shape: Shape | None = None) -> Wire:
        """Returns the value under its own shape, or reshaped to another."""
        shape = value.shape if shape is None else shape
        wire, has = self.find(value)
        return wire if has == shape else self.reshape(wire, shape)

    def broadcastable(self, value: Value) -> tuple[Wire, Shape]:
        """Returns the value with its own shape, or with fewer leading ones."""
        wire, has = self.find(value)
        fits = len(has) <= value.ndim and _without_leading_ones(has) == _without_leading_ones(value.shape)
        return (wire, has) if fits else (self.get(value), value.shape)

    def number(self, value: Value) -> float | None:
        """Returns a scalar's value if it is a constant, and otherwise None."""
        node = self.find(value)[0].node
        return node.data.item() if node.kind == CONSTANT and value.size == 1 else None
