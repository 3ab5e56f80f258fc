"""Defines the autograd graph, with a node for each tracked operation. Nodes hold no tensor but leaves."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dlcore.compiler.storage import Scalar, Storage, next_version
from dlcore.compiler.tracer import Tracer
from dlcore.context import context
from dlcore.errors import GradientError
from dlcore.ops.tracing import Traced

# From a node and its output's gradient, or a list of them, to a gradient or None for each parent.
type BackwardFunction = Callable[[Node, Any], Sequence[Any]]


class Node:
    """Records how a tensor was made, as `grad_fn` does in PyTorch.

    `rule` is a traced rule, or a Python function that computes the backward pass. Each of `parents` is a
    node or a leaf tensor. An operation with several outputs has a further node for each: see `output_node`.
    """

    hooks: dict[int, Callable[..., Any]] | None = None
    retainer: weakref.ref[Any] | None = None  # the tensor that retains its gradient
    inputs: list[Storage] | None = None  # only where a second derivative recomputes from them
    output_count = 1

    def __init__(
        self,
        rule: Traced | BackwardFunction,
        parents: list[Any],
        saved: Sequence[Storage] = (),
        scalars: Sequence[Scalar] = (),
    ) -> None:
        self.rule: Any = rule
        self.parents, self.scalars = parents, scalars
        self.saved: Sequence[Storage] | None = saved  # None once a backward pass has released them
        self.version = next_version()
        self.owner = None  # the module that made it, under a tracer
        if (tracer := context.tracer) is not None:
            self.owner = tracer.owner
            tracer.node_numbers[self.version] = len(tracer.node_numbers)
            if saved and tracer.is_transparent:
                tracer.nodes.append(weakref.ref(self))
            note_edges(tracer, parents)

    def checked(self, storages: Sequence[Storage] | None) -> Sequence[Storage]:
        """Returns what the node has saved, or raises if that is gone or has been overwritten."""
        if storages is None:
            raise GradientError(
                "backward has already run through this graph: pass retain_graph=True the first time, "
                "or detach() what is carried over"
            )
        for storage in storages:
            if storage.version > self.version:
                raise GradientError("a weight that this gradient needs was updated after the forward pass")
            if storage.tag is not None and self.version in storage.tag.invalid_for:
                raise GradientError(
                    "a tensor that this gradient needs was changed after the forward pass, and .data hides "
                    "such a change from PyTorch, which may use either value: change it after backward(), "
                    "or use a clone() in the forward pass"
                )
        return storages

    def release(self) -> None:
        if self.saved:
            self.saved = self.inputs = None

    def output_node(self, place: int) -> Node:
        """Returns the node of one output. It is younger than this one, so its backward pass comes first."""
        if self.output_count == 1:
            return self
        known = vars(self).setdefault("_outputs", weakref.WeakValueDictionary())
        if (node := known.get(place)) is None:
            slots = range(self.output_count)
            node = known[place] = Node(
                lambda _, grad: [[grad if i == place else None for i in slots]], [self]
            )
        return node


def pass_through(node: Node, grad: Any) -> list[Any]:
    """Passes the gradient on unchanged, as the backward function of the identity."""
    return [grad]


def python_node(function: BackwardFunction, parents: list[Any], saved: Sequence[Storage] = ()) -> Node:
    """Makes a node whose backward pass is arbitrary Python, and so is never deferred or skipped."""
    if context.tracer is not None:
        context.tracer.stop_deferring()
    return Node(function, parents, saved)


def note_edges(tracer: Tracer, parents: list[Any]) -> None:
    """Adds a node's edges to the tracer's `gradient_graph`.

    An edge to a node from outside the trace, to a leaf that is no parameter or to one with hooks stops the
    backward pass from being deferred.
    """
    graph = tracer.gradient_graph
    graph.append(~len(tracer.calls))  # Negative, so that it also separates the nodes.
    for parent in parents:
        if type(parent) is Node:
            number = tracer.node_numbers.get(parent.version)
            graph.append(number)
            if number is None:
                tracer.repeatable = False
        else:
            graph.append(parent)
            if not parent.is_parameter or parent._hooks:
                tracer.repeatable = False


def graph_behind(roots: Sequence[Any]) -> tuple[list[Node], list[Any]]:
    """Returns the nodes and the leaves that a backward pass from `roots` would reach."""
    found = dict.fromkeys(roots)
    pending = [root for root in found if type(root) is Node]
    for node in pending:
        for parent in node.parents:
            if parent not in found:
                found[parent] = None
                if type(parent) is Node:
                    pending.append(parent)
    return pending, [leaf for leaf in found if type(leaf) is not Node]
