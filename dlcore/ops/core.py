"""Defines a tensor's state, and `apply`, which runs a rule on tensors and links it into autograd."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from dlcore.backends import get_backend
from dlcore.backends.base import Backend
from dlcore.compiler.storage import RuntimeScalar, Storage
from dlcore.compiler.tracer import call
from dlcore.context import context
from dlcore.errors import DeviceError, GradientError, UsageError
from dlcore.ir.dtypes import FLOAT32, FLOATS, INT64, compute_dtype
from dlcore.ops import attributes, conversion
from dlcore.ops.attributes import DTYPES, Size, device_named
from dlcore.ops.autocast import policy_on
from dlcore.ops.conversion import as_array, check_range
from dlcore.ops.hooks import AfterAccumulation, RemovableHandle
from dlcore.ops.nodes import Node
from dlcore.ops.rules import Result, expect, linalg, pointwise, reductions
from dlcore.ops.tracing import trace

type Device = str | Backend | None

# In PyTorch these give contiguous results. Those of other rules may follow the strides of their operands.
_CONTIGUOUS_RULES = linalg.matmul, linalg.linear, reductions.softmax


def choose_backend(device: Device) -> Backend:
    """Returns the backend for a new tensor. In a `Trainer` step or `predict`, the default is the model's."""
    tracer = context.tracer
    return tracer.backend if device is None and tracer and not tracer.is_transparent else get_backend(device)


class TensorBase:
    """Holds the state of a `Tensor`, and its methods that are not operations."""

    __slots__ = (
        "__weakref__",
        "_grad",
        "_held",
        "_hooks",
        "_is_permuted",
        "_memory",
        "_node",
        "_requires_grad",
        "_view",
    )
    plain_type: ClassVar[Any]  # `Tensor`: what operations return, whatever subclass they are given
    is_parameter = False

    def __init__(self, storage: Storage, node: Node | None = None) -> None:
        if type(storage) is not Storage:
            raise UsageError("make a tensor with dlcore.tensor(array), not by calling the class")
        self._held, self._node, self._requires_grad = storage, node, node is not None
        self._grad: Any = None
        self._hooks: dict[int, Any] | None = None  # of a leaf; those of other tensors are on their nodes
        self._memory: Any = None  # what it shares with its aliases
        self._view: Any = None  # its `ViewState`, unless it owns that memory
        self._is_permuted = False  # whether PyTorch might hold it with permuted strides
        if storage.tracer is not None:
            storage.tracer.holders.append(weakref.ref(self))

    @property
    def _storage(self) -> Storage:
        """Returns the present contents. It also brings a view's `_node` and `_requires_grad` up to date."""
        if (tracer := context.tracer) is not None and tracer.deferred is not None:
            self._await_deferred(tracer)
        return self._held if self._view is None else self._refresh()

    def _await_deferred(self, tracer: Any) -> None:
        """Runs the tracer's deferred work, if that reads or writes this tensor."""
        holder = self if self._memory is None else self._memory.holder()
        if tracer.deferred is not None and holder in tracer.deferred.state:
            tracer.run_deferred()

    def _refresh(self) -> Storage:
        raise NotImplementedError

    def _store(self, storage: Storage) -> None:
        raise NotImplementedError

    def _leave_base(self) -> None:
        raise NotImplementedError

    @property
    def shape(self) -> Size:
        return Size(self._held.spec.shape)

    @property
    def ndim(self) -> int:
        return len(self._held.spec.shape)

    @property
    def dtype(self) -> attributes.dtype:
        return DTYPES[self._held.spec.dtype]

    @property
    def device(self) -> attributes.device:
        return device_named(self._held.backend.name)

    def numpy(self) -> np.ndarray:
        """Returns a copy as a NumPy array."""
        return self._storage.to_array()

    def _read_only_array(self) -> np.ndarray:
        """Returns a read-only copy for a `state_dict`, so that a write raises and is not silently lost."""
        array = self.numpy()
        array.flags.writeable = False
        return array

    def item(self) -> Any:
        if self._held.spec.size != 1:
            raise UsageError(f"expected a tensor with one element, got shape {self.shape}")
        return self.numpy().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        values = np.array2string(
            np.asarray(self, compute_dtype(self.dtype.name)), separator=", ", prefix="tensor(", precision=4
        )
        dtype = "" if self._held.spec.dtype in (FLOAT32, INT64) else f", dtype={self.dtype}"
        return (
            f"tensor({values}{dtype}, device={self.device!r}{', requires_grad=True' * self._requires_grad})"
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return self._storage, self._requires_grad, self._is_permuted

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        storage, requires_grad, *is_permuted = state
        TensorBase.__init__(self, storage.alias(storage.spec))  # `copy.copy` hands over the original's own.
        self._requires_grad, self._is_permuted = requires_grad, any(is_permuted)

    # Gradients

    @property
    def requires_grad(self) -> bool:
        if self._view is not None:
            self._refresh()
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not self.is_leaf and not wanted:
            raise GradientError("only a leaf can stop requiring gradients: use detach()")
        dtype = self._held.spec.dtype
        expect(not wanted or dtype in FLOATS, "a floating tensor to require gradients", dtype)
        _run_deferred()
        if wanted and self._view is not None and self._node is None:
            self._leave_base()
        self._requires_grad = bool(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        return not self.requires_grad or self._node is None

    @property
    def grad(self) -> Any:
        _run_deferred()
        return self._grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        if grad is not None:
            expect(isinstance(grad, TensorBase), "a tensor or None as the gradient", type(grad).__name__)
            if grad._held.spec != self._held.spec:
                expected, got = (f"{t.dtype} of shape {t.shape}" for t in (self, grad))
                raise UsageError(f"expected a gradient of {expected}, got {got}")
        _run_deferred()
        self._grad = grad

    def _set_grad(self, storage: Storage | None) -> None:
        self._grad = None if storage is None else self.plain_type(storage)
        if storage is not None:
            self._grad._is_permuted = self._is_permuted

    @property
    def grad_fn(self) -> Node | None:
        """The node of the operation that made this tensor. None for a leaf."""
        return None if self.is_leaf else self._node

    def retain_grad(self) -> None:
        """Makes the backward pass fill in `grad`, although this tensor is not a leaf."""
        self._before_watching("retain_grad()")
        if self._node is not None:
            self._node.retainer = weakref.ref(self)

    def register_hook(self, hook: Callable[[Any], Any]) -> RemovableHandle:
        """Registers `hook(grad)` for each backward pass. A result other than None replaces the gradient."""
        self._before_watching("register_hook()")
        if self._node is None:
            self._hooks = hooks = {} if self._hooks is None else self._hooks
        else:
            self._node.hooks = hooks = {} if self._node.hooks is None else self._node.hooks
        return RemovableHandle(hooks, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> RemovableHandle:
        """Registers `hook(self)`, which each `backward` calls once it has updated this leaf's `grad`."""
        if not self.is_leaf:
            raise GradientError("register_post_accumulate_grad_hook() needs a leaf tensor")
        return self.register_hook(AfterAccumulation(hook))  # type: ignore[arg-type]

    def _before_watching(self, method: str) -> None:
        if not self.requires_grad:
            raise GradientError(f"{method} needs a tensor that requires gradients")
        if context.tracer is not None:
            context.tracer.stop_deferring()

    def _like(self, data: Any) -> Any:
        """Returns `data` as a new tensor of this one's dtype and device."""
        dtype, backend = self._held.spec.dtype, self._held.backend
        if isinstance(data, TensorBase) and data._held.backend is backend:
            return apply(pointwise.cast, (data,), (dtype,))
        return self.plain_type(Storage.from_array(as_array(data, dtype), backend))


def _run_deferred() -> None:
    if (tracer := context.tracer) is not None and tracer.is_transparent:
        tracer.run_deferred()


class StandIn:
    """Takes a tensor's place in a function that is being traced, and receives the rules applied to it."""

    def take(self, rule: Any, operands: Sequence[Any]) -> Any:
        raise NotImplementedError


def apply(rule: Callable[..., Result], operands: Sequence[Any], settings: tuple[Hashable, ...] = ()) -> Any:
    """Applies a rule to tensors, numbers and arrays. Returns a tensor, or a list if the rule has extras."""
    signature: list[Any] = []
    storages: list[Storage] = []
    scalars: list[Any] = []
    tensor = TensorBase.plain_type
    backend, tracking, is_permuted, tracer = None, context.grad_enabled, False, context.tracer
    if tracer is not None and tracer.deferred is not None:
        for operand in operands:
            if isinstance(operand, TensorBase):
                operand._await_deferred(tracer)
    for operand in operands:
        kind = type(operand)
        if kind is tensor or isinstance(operand, TensorBase):
            storage = operand._held if operand._view is None else operand._refresh()
            is_permuted = is_permuted or operand._is_permuted
            if storage.backend is not backend:
                if backend is not None:
                    raise DeviceError(
                        f'expected tensors on one device, got "{backend.name}" and "{operand.device}"'
                    )
                backend = storage.backend
            signature.append((storage.spec, tracking and operand._requires_grad))
            storages.append(storage)
        elif operand is None:
            signature.append(None)
        elif kind is float or kind is int or kind is bool:
            signature.append(kind)
            scalars.append(operand)
        elif kind is RuntimeScalar:
            signature.append(float if type(operand.value) is float else INT64)
            scalars.append(operand)
        elif isinstance(operand, StandIn):
            return operand.take(rule, operands)
        else:
            return apply(rule, _from_numpy(operands), settings)
    if backend is None:
        backend = choose_backend(None)
    traced = trace(rule, tuple(signature), settings, context.shard, context.autocast and policy_on(backend))
    for place, dtype in traced.bounded:
        if type(scalars[place]) is not RuntimeScalar:
            check_range(scalars[place], dtype)
    outputs, results = call(traced.forward, backend, storages, scalars), traced.results
    node = None
    if traced.backward is not None:
        known = storages + outputs
        parents = [operands[place]._node or operands[place] for place in traced.differentiated]
        saved = [known[place] for place in traced.saved]
        for storage in saved:
            storage.is_saved = True
        node = Node(traced, parents, saved, scalars)
        if traced.recomputes:
            node.inputs = storages
    if results == 1:
        result = tensor(outputs[0], node)
    elif node is None:
        result = list(map(tensor, outputs[:results]))
    else:
        node.output_count = count = traced.with_gradient
        result = [
            *map(tensor, outputs, map(node.output_node, range(count))),
            *map(tensor, outputs[count:results]),
        ]
    if is_permuted and rule not in _CONTIGUOUS_RULES:
        for output in (result,) if results == 1 else result:
            output._is_permuted = len(output._held.spec.shape) > 1
    return result


def from_array(array: np.ndarray, backend: Backend) -> Any:
    """Copies an array, which must have one of the tensor dtypes, to a new tensor."""
    result = TensorBase.plain_type(Storage.from_array(array, backend))
    result._is_permuted = conversion.is_permuted(array)
    return result


def _from_numpy(operands: Sequence[Any]) -> list[Any]:
    """Converts arrays and lists to tensors on the other operands' device, and NumPy scalars to numbers."""
    beside = next((operand._storage for operand in operands if isinstance(operand, TensorBase)), None)
    backend = beside.backend if beside else choose_backend(None)
    floats = beside.spec.dtype if beside and beside.spec.dtype in FLOATS else FLOAT32

    def converted(operand: Any) -> Any:
        if operand is None or isinstance(operand, TensorBase | RuntimeScalar | StandIn):
            return operand
        if type(operand) is int:
            return operand
        if isinstance(operand, np.generic | int | float):
            return as_array(operand, floats="float64").item()
        return from_array(as_array(operand, floats=floats), backend)

    return [converted(operand) for operand in operands]
