"""Defines `autograd.Function`, an operation whose forward and backward passes a user writes."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from dlcore.compiler.storage import Storage
from dlcore.context import context
from dlcore.errors import GradientError
from dlcore.ir import build
from dlcore.ir.dtypes import FLOATS
from dlcore.ir.graph import Spec, Value
from dlcore.ops.autograd import edge_of, tensor_with_history, zeros
from dlcore.ops.core import apply
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.nodes import Node, python_node
from dlcore.ops.rules import Result, expect
from dlcore.ops.tensor import Tensor


class FunctionCtx:
    """Carries what `forward` leaves for `backward`: saved tensors, and any attributes."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: Sequence[Tensor | None] = ()
        self._dirty: Sequence[Tensor] = ()
        self._non_differentiable: Sequence[Tensor] = ()
        self._materializes = True
        self._saved: tuple[Tensor | None, ...] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors for `saved_tensors`. Only those kept this way take part in second derivatives."""
        for x in tensors:
            expect(isinstance(x, Tensor | None), "tensors or None to save", type(x).__name__)
        self._to_save = tensors

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        """The tensors that `save_for_backward` was given."""
        if self._saved is None:
            raise GradientError("saved_tensors can be read only in backward")
        return self._saved

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declares inputs that `forward` has changed in place, and returns."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declares outputs that have no gradient."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Chooses whether `backward` gets zeros, the default, or None for an output that was not used."""
        self._materializes = value


class Function:
    """Defines an operation with a custom gradient. Subclass it with two static methods, and call `apply`.

    `forward(ctx, *inputs)` runs with gradients off. `backward(ctx, *grad_outputs)` returns a gradient or
    None for each input. With a `setup_context(ctx, inputs, output)` method, `forward` takes no `ctx`.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function needs a static forward method")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("a Function needs a static backward method to have a gradient")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise GradientError(f"call {type(self).__name__}.apply(...), and not an instance of it")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Calls `forward`, and links its results to `backward`."""
        needs = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        ctx = FunctionCtx(needs)
        parents = [edge_of(x) for x, is_needed in zip(args, needs, strict=True) if is_needed]
        with no_grad():
            if cls.setup_context is Function.setup_context:
                returned = cls.forward(ctx, *args)
            else:
                cls.setup_context(ctx, args, returned := cls.forward(*args))
        if not (parents and context.grad_enabled):
            return returned
        outputs = _FunctionCall(cls, ctx, args).linked(
            returned if isinstance(returned, tuple) else (returned,), parents
        )
        return outputs if isinstance(returned, tuple) else outputs[0]


def _is_among(x: Any, tensors: Sequence[Any]) -> bool:
    return any(x is other for other in tensors)


def _place(x: Any) -> tuple[Spec, Any] | None:
    return (x._held.spec, x._held.backend) if isinstance(x, Tensor) else None


class _FunctionCall:
    """Serves as the backward function of one `Function` call. Once linked, it holds no tensor but leaves."""

    def __init__(self, function: type[Function], ctx: FunctionCtx, args: tuple[Any, ...]) -> None:
        self._function, self._ctx, self._args = function, ctx, args
        self._inputs = list(map(_place, args))

    def linked(self, outputs: tuple[Any, ...], parents: list[Any]) -> tuple[Any, ...]:
        """Returns the outputs, with this call as their history."""
        ctx, args = self._ctx, self._args
        for x in ctx._dirty:
            expect(
                _is_among(x, args) and _is_among(x, outputs), "a dirty tensor to be an input and an output", x
            )
        is_tracked = [
            isinstance(y, Tensor)
            and y._held.spec.dtype in FLOATS
            and not _is_among(y, ctx._non_differentiable)
            for y in outputs
        ]
        self._outputs = list(map(_place, outputs))
        # Where each saved tensor's gradient goes: to an edge, or to the output at a place.
        own = {id(y): place for place, y in enumerate(outputs) if is_tracked[place]}
        own = {
            key: place for key, place in own.items() if key not in map(id, args) or key in map(id, ctx._dirty)
        }
        self._edges = [
            own[id(x)] if id(x) in own else edge_of(x) if x is not None and x.requires_grad else None
            for x in ctx._to_save
        ]
        self._is_present = [x is not None for x in ctx._to_save]
        saved = [x._storage for x in ctx._to_save if x is not None]
        for storage in saved:
            storage.is_saved = True
        node = python_node(self, parents, saved)
        node.output_count = len(outputs)
        linked = tuple(
            self._with_history(y, node.output_node(place) if is_tracked[place] else None)
            if isinstance(y, Tensor)
            else y
            for place, y in enumerate(outputs)
        )
        self._args = ctx._to_save = ctx._dirty = ctx._non_differentiable = ()
        return linked

    def _with_history(self, y: Tensor, node: Node | None) -> Tensor:
        if _is_among(y, self._ctx._dirty):
            return y._write(Tensor(y._storage, node))
        if y._view is not None or y._requires_grad or _is_among(y, self._args):
            y = y.detach()
        y._node, y._requires_grad = node, node is not None
        return y

    def __call__(self, node: Node, arriving: Any) -> list[Tensor | None]:
        ctx, name = self._ctx, self._function.__name__
        grads = [
            zeros(*place) if grad is None and place and ctx._materializes else grad
            for grad, place in zip(
                arriving if type(arriving) is list else [arriving], self._outputs, strict=True
            )
        ]
        storages = iter(node.saved or ())
        ctx._saved = tuple(
            _saved_tensor(next(storages), node.output_node(edge) if type(edge) is int else edge)
            if is_present
            else None
            for edge, is_present in zip(self._edges, self._is_present, strict=True)
        )
        try:
            returned = self._function.backward(ctx, *grads)
        finally:
            ctx._saved = None
        found, count = returned if isinstance(returned, tuple) else (returned,), len(self._inputs)
        if len(found) < count or any(grad is not None for grad in found[count:]):
            raise GradientError(f"expected {name}.backward to return {count} gradients, got {len(found)}")
        rows = zip(found, self._inputs, ctx.needs_input_grad, strict=False)
        return [_fitted(grad, place, name) for grad, place, is_needed in rows if is_needed]


def _saved_tensor(storage: Storage, edge: Any) -> Tensor:
    return (
        edge if isinstance(edge, Tensor) and edge._storage is storage else tensor_with_history(storage, edge)
    )


def _fitted(grad: Any, place: Any, name: str) -> Tensor | None:
    """Casts a gradient to its input's dtype, and sums it over broadcast axes, as PyTorch does."""
    if grad is None:
        return None
    expect(isinstance(grad, Tensor), f"{name}.backward to return tensors or None", type(grad).__name__)
    spec = place[0]
    if grad._held.spec == spec:
        return grad.clone()  # `backward` may keep it, or return it twice.
    pairs = zip(spec.shape[::-1], grad.shape[::-1], strict=False)
    if grad.ndim < len(spec.shape) or any(own not in (1, given) for own, given in pairs):
        raise GradientError(f"expected {name}.backward to return shape {spec.shape}, got shape {grad.shape}")
    return apply(_summed_to, (grad,), (spec,))


def _summed_to(grad: Value, spec: Spec) -> Result:
    return Result(build.sum_to(build.cast(grad, spec.dtype), spec.shape))


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a `backward` method that cannot be differentiated, so that a second derivative raises."""

    def refuse(node: Node, grad: Any) -> Any:
        raise GradientError("a Function whose backward is once_differentiable has no second derivative")

    @wraps(backward)
    def untracked(ctx: FunctionCtx, *grads: Any) -> Any:
        with no_grad():
            returned = backward(ctx, *grads)
        sources = [x for x in (*grads, *ctx.saved_tensors) if isinstance(x, Tensor) and x.requires_grad]
        if not (context.grad_enabled and sources):
            return returned
        node = python_node(refuse, list(map(edge_of, sources)))
        found = returned if isinstance(returned, tuple) else (returned,)
        return tuple(Tensor(x._storage, node) if isinstance(x, Tensor) else x for x in found)

    return untracked
