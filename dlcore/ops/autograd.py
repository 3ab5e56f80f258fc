"""Runs the autograd graph backwards, and hands the gradients to leaves or to the caller."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import Any

from dlcore.compiler.op_graph import OpGraph
from dlcore.compiler.storage import Storage
from dlcore.compiler.tracer import Tracer, call
from dlcore.context import context
from dlcore.errors import GradientError, UsageError
from dlcore.ir import build
from dlcore.ir.graph import Spec
from dlcore.ops.core import TensorBase, apply
from dlcore.ops.grad_mode import set_grad_enabled
from dlcore.ops.hooks import AfterAccumulation
from dlcore.ops.nodes import Node, graph_behind, note_edges, pass_through, python_node
from dlcore.ops.rules import expect, pointwise


def edge_of(x: Any) -> Any:
    """Returns where a tensor's gradient arrives: at its node or, for a leaf, at the tensor itself."""
    return x._node or x


def tensor_with_history(storage: Storage, edge: Any) -> Any:
    """Makes a tensor whose gradient goes to `edge`, which is a node, a leaf or None."""
    node = edge if edge is None or type(edge) is Node else Node(pass_through, [edge])
    return TensorBase.plain_type(storage, node)


def device_copy_node(source: Any) -> Node:
    """Makes the node of a copy of `source` on another device."""
    device = source._held.backend
    return python_node(lambda node, grad: [grad.to(device)], [edge_of(source)])


# One node


@lru_cache(maxsize=256)
def _zeros_graph(spec: Spec) -> OpGraph:
    return OpGraph([], [], [build.full(spec.shape, 0, spec.dtype)])


def zeros(spec: Spec, backend: Any) -> Any:
    return TensorBase.plain_type(call(_zeros_graph(spec), backend, [], [])[0])


def node_backward(node: Node, grad: Any, wanted: tuple[bool, ...] | None = None) -> Sequence[Any]:
    """Returns a gradient or None for each of a node's parents. They are tracked if grad mode is on.

    `grad` is a tensor or, for a node with several outputs, a list. `wanted` may rule out some parents.
    """
    saved, traced = node.checked(node.saved), node.rule
    if context.tracer is not None:
        context.tracer.owner = node.owner
    if callable(traced):
        return traced(node, grad)
    if type(grad) is list:
        backend = next(part for part in grad if part is not None)._held.backend
        pairs = zip(grad, traced.backward.program.inputs[len(saved) :], strict=True)
        grads = [zeros(value.spec, backend) if part is None else part for part, value in pairs]
    else:
        grads = [grad]
    if context.grad_enabled:
        found = _tracked_backward(node, grads, wanted or (True,) * len(node.parents))
    else:
        op_graph = traced.backward if wanted is None else traced.pruned_backward(wanted)
        given = [*saved, *[part._held if part._view is None else part._storage for part in grads]]
        storages = call(op_graph, given[-1].backend, given, node.scalars)  # type: ignore[arg-type]
        found = list(map(TensorBase.plain_type, storages))
    return found if wanted is None else [found.pop(0) if is_wanted else None for is_wanted in wanted]


def _tracked_backward(node: Node, grads: list[Any], wanted: tuple[bool, ...]) -> list[Any]:
    """Runs a node's backward pass as a differentiable operation, for `create_graph`."""
    traced = node.rule
    if not wanted:
        return []
    parents = dict(zip(traced.differentiated, node.parents, strict=True))
    edges = [parents.get(place) for place in traced.tensor_places]

    def edge_at(place: int) -> Any:
        output = place - len(edges)
        return (
            edges[place] if output < 0 else node.output_node(output) if output < node.output_count else None
        )

    if traced.recomputes:
        known = list(map(tensor_with_history, node.checked(node.inputs), edges))
    else:
        known = list(map(tensor_with_history, node.checked(node.saved), map(edge_at, traced.saved)))
    found = apply(traced.backward_rule, (*known, *grads, *node.scalars), (wanted,))
    return found if type(found) is list else [found]


def add(a: Any, b: Any) -> Any:
    """Adds two gradients, or two lists of them. None stands for zeros."""
    if a is None or b is None:
        return b if a is None else a
    return list(map(add, a, b)) if type(a) is list else apply(pointwise.add, (a, b))


def _after_hooks(grad: Any, hooks: dict[int, Any]) -> Any:
    for hook in list(hooks.values()):
        if type(hook) is not AfterAccumulation and (new := hook(grad)) is not None:
            expect(isinstance(new, TensorBase), "a hook to return a tensor or None", type(new).__name__)
            expected = f"a hook to return a gradient of {grad.dtype} and shape {grad.shape}"
            expect(new._held.spec == grad._held.spec, expected, f"{new.dtype} and shape {new.shape}")
            grad = new
    return grad.clone()  # A hook may keep it.


# The whole graph


def run_backward(
    outputs: Sequence[Any],
    seeds: Sequence[Any],
    inputs: Collection[Any] | None = None,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> dict[Any, Any]:
    """Returns the gradient at each edge in `inputs` that is reached, or by default at each leaf."""
    tracer, was_enabled = context.tracer, context.grad_enabled
    if tracer is not None:
        tracer.run_deferred()
        owner = tracer.owner
    try:
        context.grad_enabled = create_graph
        grads: dict[Any, Any] = {}
        for edge, seed in zip(map(edge_of, outputs), seeds, strict=True):
            grads[edge] = add(grads.get(edge), seed)
        found = _propagate(grads, inputs, retain_graph)
        for edge, grad in found.items():
            if type(edge) is not Node and edge._hooks:
                found[edge] = _after_hooks(grad, edge._hooks)
        return found
    finally:
        context.grad_enabled = was_enabled
        if tracer is not None:
            tracer.owner = owner


def _propagate(grads: dict[Any, Any], inputs: Collection[Any] | None, retain_graph: bool) -> dict[Any, Any]:
    """Runs the nodes latest first, which is a topological order and needs no recursion."""
    useful = None if inputs is None else _leading_to(inputs, list(grads))
    waiting = [(-edge.version, edge) for edge in grads if type(edge) is Node]
    waiting.sort()
    captured, wanted = {}, None
    while waiting:
        _, node = heapq.heappop(waiting)
        grad = grads.pop(node)
        if useful is not None and node not in useful:
            continue
        if node.hooks:
            grad = _after_hooks(grad, node.hooks)
        if inputs is not None and node in inputs:
            captured[node] = grad
        elif node.retainer is not None and (retainer := node.retainer()) is not None:
            accumulate(retainer, grad.clone())
        if useful is not None and not any(wanted := tuple(parent in useful for parent in node.parents)):
            continue
        parts = node_backward(node, grad, None if wanted is None or all(wanted) else wanted)
        if not retain_graph:
            node.release()
        for parent, part in zip(node.parents, parts, strict=True):
            if part is not None:
                if parent in grads:
                    part = add(grads[parent], part)
                elif type(parent) is Node:
                    heapq.heappush(waiting, (-parent.version, parent))
                grads[parent] = part
    return grads if inputs is None else {leaf: g for leaf, g in grads.items() if leaf in inputs} | captured


def _leading_to(inputs: Collection[Any], roots: list[Any]) -> set[Any]:
    """Returns `inputs`, and the nodes behind `roots` through which a gradient reaches one of them."""
    useful = set(inputs)
    for node in sorted(graph_behind(roots)[0], key=lambda node: node.version):
        if not useful.isdisjoint(node.parents):
            useful.add(node)
    return useful


def seed_for(output: Any, grad: Any, create_graph: bool = False) -> Any:
    """Returns the gradient that a backward pass starts from at `output`: `grad`, or 1 for a single value."""
    if not output.requires_grad:
        raise GradientError("this tensor does not depend on any tensor that requires gradients")
    if grad is None:
        if output._held.spec.size != 1:
            raise UsageError(f"expected a gradient argument, or a single value, got shape {output.shape}")
        return apply(pointwise.ones_like, (output,))
    with set_grad_enabled(create_graph):
        seed = output._like(grad)
    expect(seed.shape == output.shape, f"a gradient of shape {output.shape}", seed.shape)
    return seed


def leaf_grads(loss: Any, retain_graph: bool = False) -> dict[Any, Any]:
    """Returns the gradient of a single value at each leaf, and leaves their `grad` alone."""
    return run_backward([loss], [seed_for(loss, None)], None, retain_graph)


def accumulate(x: Any, grad: Any) -> None:
    """Adds to a tensor's `grad`. A leaf's is updated in place, as in PyTorch, so its aliases change too."""
    old = x._grad
    if old is not None and x._node is None and not context.grad_enabled:
        old._store(add(old, grad)._storage)
        return
    x._grad = add(old, grad)
    x._grad._is_permuted = x._is_permuted
    if context.tracer is not None:
        context.tracer.undo.append(partial(setattr, x, "_grad", old))


def backward(
    outputs: Sequence[Any],
    grads: Sequence[Any],
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Sequence[Any] | None,
) -> None:
    """Adds the outputs' gradients to the `grad` of each of `inputs`, or by default of every leaf."""
    seeds = [seed_for(output, grad, create_graph) for output, grad in zip(outputs, grads, strict=True)]
    targets = None if inputs is None else input_edges(inputs)
    retain_graph = create_graph if retain_graph is None else retain_graph
    found = run_backward(outputs, seeds, targets, retain_graph, create_graph)
    with set_grad_enabled(create_graph):
        for edge, grad in found.items():
            x = edge if targets is None else targets[edge]
            if not x._requires_grad:  # It has been frozen since the forward pass.
                continue
            accumulate(x, grad)
            for hook in list(x._hooks.values()) if x._hooks else ():
                if type(hook) is AfterAccumulation:
                    hook.hook(x)


def input_edges(inputs: Sequence[Any]) -> dict[Any, Any]:
    """Returns the tensors to differentiate by, under their edges."""
    expect(inputs, "at least one tensor in inputs", "none")
    for place, x in enumerate(inputs):
        expect(isinstance(x, TensorBase), "tensors as inputs", type(x).__name__)
        if not x.requires_grad:
            raise GradientError(
                f"input {place} does not require gradients: call requires_grad_() on it first"
            )
    return {edge_of(x): x for x in inputs}


def tensor_backward(
    self: Any,
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
    *,
    grad: Any = None,
) -> None:
    """Adds this tensor's gradient to the `grad` of every leaf that it was computed from.

    `gradient`, also called `grad`, has this tensor's shape, and may be left out for a single value.
    `retain_graph` keeps the graph for another pass. `create_graph` makes the gradients differentiable, and
    retains the graph by default. `inputs` names the only tensors to accumulate into.
    """
    gradient, tracer = grad if gradient is None else gradient, context.tracer
    is_plain = gradient is None and inputs is None and not retain_graph and not create_graph
    if not (is_plain and tracer is not None and tracer.is_transparent and _deferred(self, tracer)):
        inputs = [inputs] if isinstance(inputs, TensorBase) else None if inputs is None else list(inputs)
        backward([self], [gradient], retain_graph, create_graph, inputs)


def _deferred(loss: Any, tracer: Tracer) -> bool:
    """Defers a backward pass, which the tracer skips on a cache hit.

    Returns false if it cannot be deferred.
    """
    if not loss.requires_grad or loss._node is None or loss._held.spec.size != 1:
        return False
    note_edges(tracer, [loss._node])
    if not tracer.repeatable:
        return False
    nodes, leaves = graph_behind([loss._node])
    is_spent = tracer.deferred is not None and not tracer.deferred.spent_nodes.isdisjoint(nodes)
    if is_spent or any(leaf._grad is not None or not leaf._requires_grad for leaf in leaves):
        return False
    for node in nodes:
        node.checked(node.saved)
    root = TensorBase.plain_type(loss._storage, loss._node)  # `loss` may yet be changed in place.
    deferred = tracer.defer(partial(backward, [root], [None], False, False, None), "backward")
    deferred.grad_owners += leaves
    deferred.spent_nodes.update(nodes)
    return True
