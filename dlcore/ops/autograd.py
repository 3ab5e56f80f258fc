"""Reverse-mode differentiation. Nodes hold storage, never tensors, apart from the leaves."""

from __future__ import annotations

import heapq
import weakref
from functools import lru_cache
from typing import Any

from dlcore.compiler.op_graph import OpGraph
from dlcore.compiler.storage import Scalar, Storage, next_version
from dlcore.compiler.tracer import Tracer, call
from dlcore.context import context
from dlcore.errors import GradientError
from dlcore.ir import build
from dlcore.ir.graph import Spec
from dlcore.ops.rules import pointwise
from dlcore.ops.tracing import trace


class Node:
    """How a tensor was made. Each parent is a node, or a leaf tensor."""

    __slots__ = ("op_graph", "owner", "parents", "saved", "scalars", "version", "watcher")

    def __init__(
        self, op_graph: Any, saved: list[Storage], scalars: list[Scalar], parents: list[Any], owner: Any
    ) -> None:
        self.op_graph, self.scalars, self.parents, self.owner = op_graph, scalars, parents, owner
        self.saved: list[Storage] | None = saved
        self.watcher: weakref.ref[Any] | None = None  # the tensor that retains its gradient
        self.version = next_version()
        if (tracer := context.tracer) is not None:
            tracer.node_numbers[self.version] = len(tracer.node_numbers)
            note_edges(tracer, parents)

    def backward(self, grad: Any, retain: bool) -> list[Any]:
        """`grad` is a storage or, if the node has `branches`, a list with a place for each of them."""
        saved = self.saved
        if saved is None:
            raise GradientError(
                "backward has already run through this graph: pass retain_graph=True the first time, "
                "or detach() what is carried over"
            )
        for storage in saved:
            if storage.version > self.version:
                raise GradientError("a weight that this gradient needs was updated after the forward pass")
            if storage.tag is not None and self.version in storage.tag.invalid_for:
                raise GradientError(
                    "a tensor that this gradient needs was changed after the forward pass, and .data hides "
                    "such a change from PyTorch, which may use either value: change it after backward(), "
                    "or use a clone() in the forward pass"
                )
        if saved and not retain:
            self.saved = None
        if context.tracer is not None:
            context.tracer.owner = self.owner
        if type(grad) is not list:
            return call(self.op_graph, grad.backend, [*saved, grad], self.scalars)
        backend = next(filter(None, grad)).backend
        wanted = zip(grad, self.op_graph.program.inputs[len(saved) :], strict=True)
        grads = [given or call(_zeros(value.spec), backend, [], [])[0] for given, value in wanted]
        return call(self.op_graph, backend, saved + grads, self.scalars)


def note_edges(tracer: Tracer, parents: list[Any]) -> None:
    """Adds to the tracer's `gradient_graph`, which must stay on the tracer and end at parameters."""
    graph = tracer.gradient_graph
    graph.append(~len(tracer.calls))  # Negative, so that it also separates the nodes.
    for parent in parents:
        if isinstance(parent, Node):
            graph.append(tracer.node_numbers.get(parent.version))
            tracer.repeatable &= graph[-1] is not None
        else:
            graph.append(parent)
            tracer.repeatable &= parent.is_parameter


@lru_cache(maxsize=256)
def _zeros(spec: Spec) -> OpGraph:
    return OpGraph([], [], [build.full(spec.shape, 0, spec.dtype)])


class _Branch(Node):
    """One of several outputs of its parent, which is older and so runs after them all."""

    __slots__ = ("count", "place")

    def __init__(self, parent: Node, place: int, count: int) -> None:
        super().__init__(None, [], [], [parent], parent.owner)
        self.place, self.count = place, count

    def backward(self, grad: Storage, retain: bool) -> list[Any]:
        return [[grad if place == self.place else None for place in range(self.count)]]


def branches(node: Node, count: int) -> list[Any]:
    """A node for each output of an operation whose first `count` outputs have gradients."""
    return [_Branch(node, place, count) for place in range(count)]


class Transfer(Node):
    """A move between devices."""

    __slots__ = ("source",)

    def __init__(self, parent: Any, source: Storage) -> None:
        super().__init__(None, [], [], [parent], None)
        self.source = source.backend
        if context.tracer is not None:  # Its backward pass is no call on the tracer.
            context.tracer.repeatable = False

    def backward(self, grad: Storage, retain: bool) -> list[Storage]:
        return [Storage.from_array(grad.to_array(), self.source)]


def add(a: Any, b: Any) -> Any:
    if type(a) is list:  # Each branch fills its own place.
        return [mine or theirs for mine, theirs in zip(a, b, strict=True)]
    op_graph = trace(pointwise.add, ((a.spec, False), (b.spec, False)), ()).forward
    return call(op_graph, a.backend, [a, b], [])[0]


def backward(root: Any, grad: Storage, retain: bool = False) -> dict[Any, Storage]:
    """The gradient at each leaf behind `root`. Nodes run latest first, which needs no recursion."""
    grads: dict[Any, Storage] = {root: grad}
    waiting = [(-root.version, root)] if isinstance(root, Node) else []
    while waiting:
        _, node = heapq.heappop(waiting)
        grad = grads.pop(node)
        if node.watcher is not None and (retainer := node.watcher()) is not None:
            retainer._add_grad(grad)
        for parent, part in zip(node.parents, node.backward(grad, retain), strict=True):
            if parent in grads:
                part = add(grads[parent], part)
            elif isinstance(parent, Node):
                heapq.heappush(waiting, (-parent.version, parent))
            grads[parent] = part
    if context.tracer is not None:
        context.tracer.owner = None
    return grads
