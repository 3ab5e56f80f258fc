"""Reverse-mode differentiation. Nodes hold storage, never tensors, apart from the leaves."""

from __future__ import annotations

import heapq
import weakref
from functools import lru_cache
from typing import Any

from dlcore.errors import GradientError
from dlcore.ir import build
from dlcore.ir.graph import Spec
from dlcore.ops.rules import pointwise
from dlcore.ops.tracing import trace
from dlcore.program.routine import Routine
from dlcore.program.storage import Number, Storage, next_stamp
from dlcore.program.tape import Tape, call, recording


class Node:
    """How a tensor was made. Each parent is a node, or a leaf tensor."""

    __slots__ = ("numbers", "owner", "parents", "routine", "saved", "stamp", "watcher")

    def __init__(
        self, routine: Any, saved: list[Storage], numbers: list[Number], parents: list[Any], owner: Any
    ) -> None:
        self.routine, self.numbers, self.parents, self.owner = routine, numbers, parents, owner
        self.saved: list[Storage] | None = saved
        self.watcher: weakref.ref[Any] | None = None  # the tensor that retains its gradient
        self.stamp = next_stamp()
        if (tape := recording.tape) is not None:
            tape.node_numbers[self.stamp] = len(tape.node_numbers)
            note_edges(tape, parents)

    def backward(self, grad: Any, retain: bool) -> list[Any]:
        """`grad` is a storage or, if the node has `branches`, a list with a place for each of them."""
        saved = self.saved
        if saved is None:
            raise GradientError(
                "backward has already run through this graph: pass retain_graph=True the first time, "
                "or detach() what is carried over"
            )
        for storage in saved:
            if storage.stamp > self.stamp:
                raise GradientError("a weight that this gradient needs was updated after the forward pass")
            if storage.version is not None and self.stamp in storage.version.invalid_for:
                raise GradientError(
                    "a tensor that this gradient needs was changed after the forward pass, and .data hides "
                    "such a change from PyTorch, which may use either value: change it after backward(), "
                    "or use a clone() in the forward pass"
                )
        if saved and not retain:
            self.saved = None
        if recording.tape is not None:
            recording.tape.owner = self.owner
        if type(grad) is not list:
            return call(self.routine, grad.backend, [*saved, grad], self.numbers)
        backend = next(filter(None, grad)).backend
        wanted = zip(grad, self.routine.program.inputs[len(saved) :], strict=True)
        grads = [given or call(_zeros(value.spec), backend, [], [])[0] for given, value in wanted]
        return call(self.routine, backend, saved + grads, self.numbers)


def note_edges(tape: Tape, parents: list[Any]) -> None:
    """Adds to the tape's `gradient_graph`, which must stay on the tape and end at parameters."""
    graph = tape.gradient_graph
    graph.append(~len(tape.calls))  # Negative, so that it also separates the nodes.
    for parent in parents:
        if isinstance(parent, Node):
            graph.append(tape.node_numbers.get(parent.stamp))
            tape.repeatable &= graph[-1] is not None
        else:
            graph.append(parent)
            tape.repeatable &= parent.is_parameter


@lru_cache(maxsize=256)
def _zeros(spec: Spec) -> Routine:
    return Routine([], [], [build.full(spec.shape, 0, spec.dtype)])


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
        if recording.tape is not None:  # Its backward pass is no call on the tape.
            recording.tape.repeatable = False

    def backward(self, grad: Storage, retain: bool) -> list[Storage]:
        return [Storage.from_array(grad.to_array(), self.source)]


def add(a: Any, b: Any) -> Any:
    if type(a) is list:  # Each branch fills its own place.
        return [mine or theirs for mine, theirs in zip(a, b, strict=True)]
    routine = trace(pointwise.add, ((a.spec, False), (b.spec, False)), ()).forward
    return call(routine, a.backend, [a, b], [])[0]


def backward(root: Any, grad: Storage, retain: bool = False) -> dict[Any, Storage]:
    """The gradient at each leaf behind `root`. Nodes run latest first, which needs no recursion."""
    grads: dict[Any, Storage] = {root: grad}
    waiting = [(-root.stamp, root)] if isinstance(root, Node) else []
    while waiting:
        _, node = heapq.heappop(waiting)
        grad = grads.pop(node)
        if node.watcher is not None and (retainer := node.watcher()) is not None:
            retainer._add_grad(grad)
        for parent, part in zip(node.parents, node.backward(grad, retain), strict=True):
            if parent in grads:
                part = add(grads[parent], part)
            elif isinstance(parent, Node):
                heapq.heappush(waiting, (-parent.stamp, parent))
            grads[parent] = part
    if recording.tape is not None:
        recording.tape.owner = None
    return grads
