"""Provides `grad`, `backward` and `Function`, as `torch.autograd` does."""

from collections.abc import Iterable
from typing import Any

from dlcore.errors import GradientError
from dlcore.ops import autograd as _engine
from dlcore.ops import function
from dlcore.ops.function import Function
from dlcore.ops.functions import zeros_like
from dlcore.ops.grad_mode import enable_grad, no_grad, set_grad_enabled
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor

__all__ = ["Function", "backward", "enable_grad", "function", "grad", "no_grad", "set_grad_enabled"]

type Tensors = Tensor | Iterable[Tensor]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else [given]


def _paired(outputs: Tensors, grads: Any) -> tuple[list[Tensor], list[Any]]:
    listed = _listed(outputs)
    for output in listed:
        expect(isinstance(output, Tensor), "tensors as the outputs to differentiate", type(output).__name__)
    given = [None] * len(listed) if grads is None else _listed(grads)
    expect(len(given) == len(listed), f"a gradient for each of {len(listed)} outputs", len(given))
    return listed, given


def backward(
    tensors: Tensors,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Runs `Tensor.backward` for several tensors in one pass. `grad_tensors` has an entry for each."""
    targets = None if inputs is None else _listed(inputs)
    _engine.backward(*_paired(tensors, grad_tensors), retain_graph, create_graph, targets)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Returns the gradient of the sum of `outputs` for each of `inputs`. No leaf's `grad` changes.

    Args:
        outputs: a tensor, or several.
        inputs: tensors that require gradients, leaves or not. Each result has its input's shape.
        grad_outputs: a weight of each output's shape. A single value needs none.
        retain_graph: whether to keep the graph for another pass. The default is `create_graph`.
        create_graph: whether the results can be differentiated in their turn.
        only_inputs: must be true.
        allow_unused: whether an input that the outputs do not depend on gets None, and not an error.
        is_grads_batched: must be false.
        materialize_grads: whether such an input gets zeros.
    """
    expect(only_inputs, "only_inputs=True: use backward() to accumulate into other leaves", only_inputs)
    expect(not is_grads_batched, "is_grads_batched=False: call grad once for each row", is_grads_batched)
    expect(not materialize_grads or allow_unused is not False, "allow_unused with materialize_grads", False)
    roots, given = _paired(outputs, grad_outputs)
    targets = _listed(inputs)
    edges = _engine.input_edges(targets)
    seeds = [_engine.seed_for(root, seed, create_graph) for root, seed in zip(roots, given, strict=True)]
    retain_graph = create_graph if retain_graph is None else retain_graph
    found = _engine.run_backward(roots, seeds, edges, retain_graph, create_graph)

    def result(place: int, x: Tensor) -> Tensor | None:
        if (gradient := found.get(_engine.edge_of(x))) is not None:
            with set_grad_enabled(create_graph):
                gradient = gradient.clone()  # Several inputs may have been given one tensor.
            gradient._is_permuted = x._is_permuted
            return gradient
        if materialize_grads:
            return zeros_like(x).requires_grad_(create_graph)
        if not allow_unused:
            raise GradientError(
                f"the outputs do not depend on input {place}: pass allow_unused=True for None"
            )
        return None

    return tuple(result(place, x) for place, x in enumerate(targets))
