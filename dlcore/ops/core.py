"""What a tensor is: storage, a place in the autograd graph, and the way an operation is applied to it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from dlcore.backends import get_backend
from dlcore.backends.base import Backend
from dlcore.errors import DeviceError, GradientError, UsageError
from dlcore.ir.dtypes import FLOAT32, FLOATS, INT64
from dlcore.ops import autograd
from dlcore.ops.autograd import Node
from dlcore.ops.conversion import as_array, check_range
from dlcore.ops.grad_mode import mode
from dlcore.ops.rules import Result, expect, pointwise
from dlcore.ops.share import SHARE
from dlcore.ops.tracing import trace
from dlcore.program.replay import changes
from dlcore.program.storage import Live, Storage
from dlcore.program.tape import call, recording

type Device = str | Backend | None


def choose_backend(device: Device) -> Backend:
    """While a step is being recorded, new tensors are on its device unless they ask for another."""
    return recording.tape.backend if device is None and recording.tape else get_backend(device)


class TensorCore:
    """The state of a `Tensor`, and everything about it that is not an operation."""

    __slots__ = ("__weakref__", "_base", "_grad", "_node", "_requires_grad", "_storage")
    plain_type: ClassVar[Any]  # `Tensor`: what operations return, whatever subclass they are given
    is_parameter = False

    def __init__(self, storage: Storage, node: Node | None = None) -> None:
        if type(storage) is not Storage:
            raise UsageError("make a tensor with dlcore.tensor(array), not by calling the class")
        self._storage, self._node, self._requires_grad = storage, node, node is not None
        self._grad: Any = None
        # The tensor that this one is a view of in PyTorch; if writes go through to it, also its stamp.
        self._base: tuple[weakref.ref[TensorCore], int | None] | None = None
        if storage.tape is not None:
            storage.tape.holders.append(weakref.ref(self))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._storage.spec.shape

    @property
    def ndim(self) -> int:
        return len(self._storage.spec.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._storage.spec.dtype)

    @property
    def device(self) -> str:
        return self._storage.backend.name

    def numpy(self) -> np.ndarray:
        """A copy on the host, in logical order."""
        return self._storage.to_array()

    def item(self) -> Any:
        if self._storage.spec.size != 1:
            raise UsageError(f"expected a tensor with one element, got shape {self.shape}")
        return self.numpy().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        values = np.array2string(self.numpy(), separator=", ", prefix="tensor(", precision=4)
        dtype = "" if self._storage.spec.dtype in (FLOAT32, INT64) else f", dtype={self.dtype}"
        return (
            f"tensor({values}{dtype}, device={self.device!r}{', requires_grad=True' * self._requires_grad})"
        )

    def __getstate__(self) -> tuple[Storage, bool]:
        return self._storage, self._requires_grad

    def __setstate__(self, state: tuple[Storage, bool]) -> None:
        storage, requires_grad = state
        TensorCore.__init__(self, storage.alias(storage.spec))  # `copy.copy` hands over the original's own.
        self._requires_grad = requires_grad

    # Gradients

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if self._node is not None and not wanted:
            raise GradientError("only a leaf can stop requiring gradients: use detach()")
        dtype = self._storage.spec.dtype
        expect(not wanted or dtype in FLOATS, "a floating tensor to require gradients", dtype)
        self._requires_grad = bool(wanted)
        changes.note()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        return self._node is None

    @property
    def grad(self) -> Any:
        return self._grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        if grad is not None:
            expect(isinstance(grad, TensorCore), "a tensor or None as the gradient", type(grad).__name__)
            if grad._storage.spec != self._storage.spec:
                expected, got = (f"{t.dtype} of shape {t.shape}" for t in (self, grad))
                raise UsageError(f"expected a gradient of {expected}, got {got}")
        self._grad = grad

    def retain_grad(self) -> None:
        """Fills in `grad` on the backward pass, although this tensor is no leaf."""
        if not self._requires_grad:
            raise GradientError("retain_grad() needs a tensor that requires gradients")
        if self._node is not None:
            self._node.watcher = weakref.ref(self)
        if recording.tape is not None:
            recording.tape.repeatable = False

    def backward(self, grad: Any = None, retain_graph: bool = False) -> None:
        """Adds this tensor's gradient to the `grad` of every leaf that it was computed from."""
        for leaf, storage in self._leaf_grads(grad, retain_graph).items():
            leaf._add_grad(storage)

    def _leaf_grads(self, grad: Any = None, retain_graph: bool = False) -> dict[Any, Storage]:
        if not self._requires_grad:
            raise GradientError("this tensor does not depend on any tensor that requires gradients")
        if grad is None:
            if self._storage.spec.size != 1:
                raise UsageError(f"expected a gradient argument, or a single value, got shape {self.shape}")
            seed = apply(pointwise.ones_like, (self,))._storage
        else:
            seed = self._like(grad)._storage
            expect(seed.spec.shape == self.shape, f"a gradient of shape {self.shape}", seed.spec.shape)
        return autograd.backward(self._node or self, seed, retain_graph)

    def _add_grad(self, grad: Storage) -> None:
        if self._grad is not None:
            grad = autograd.add(self._grad._storage, grad)
        self._grad = self.plain_type(grad)

    def _like(self, data: Any) -> Any:
        """`data` as a new tensor of this one's dtype and device."""
        dtype, backend = self._storage.spec.dtype, self._storage.backend
        if isinstance(data, TensorCore) and data._storage.backend is backend:
            return apply(pointwise.cast, (data,), (dtype,))
        return self.plain_type(Storage.from_array(as_array(data, dtype), backend))

    # Writes. A tensor is a value, so a write gives it new storage and leaves the old to whoever saved it.

    def _view(self, view: Any, writes_through: bool = False) -> Any:
        """Marks `view` as something that PyTorch would keep connected to this tensor."""
        base = self._base
        if base is not None and base[0]() is not None:
            view._base = base[0], base[1] if writes_through else None
        else:
            view._base = weakref.ref(self), self._storage.stamp if writes_through else None
        return view

    def _write(self, new: TensorCore) -> Self:
        """Takes over the value and history of a fresh tensor, for an in-place operation."""
        if mode.grad_enabled and self._requires_grad and self._node is None:
            raise GradientError("a leaf that requires gradients can be changed in place only under no_grad()")
        if new._storage.spec != self._storage.spec:
            expect(new.shape == self.shape, f"an in-place result of shape {self.shape}", new.shape)
            fits = np.can_cast(new.dtype, self.dtype, "same_kind") or new.dtype.kind + self.dtype.kind == "iu"
            expect(fits, f"an in-place result that fits {self.dtype}", new.dtype)
            new = self._like(new)
        if self._base is not None and (base := self._base[0]()) is not None:
            self._base = self._base[0], base._write_through(new, self._base[1])
        self._store(new._storage)
        if mode.grad_enabled:
            if self._node is not None and new._node is not None:
                new._node.watcher, self._node.watcher = self._node.watcher, None
            self._node, self._requires_grad = new._node, new._node is not None
        return self

    def _write_through(self, new: TensorCore, stamp: int | None) -> int:
        """Takes a write to a view that was made when this tensor had `stamp`. Returns its new stamp."""
        if stamp is None:
            raise UsageError(
                "tensors are values, so a write to a slice or a view would not reach the tensor that it "
                "came from: assign with `tensor[index] = ...`, or clone() first"
            )
        if stamp != self._storage.stamp:
            raise UsageError(
                "tensors are values, and the one that this was detached from has changed since, so a write "
                "would undo that change: detach() again, or clone() first"
            )
        self._store(apply(pointwise.detach, (new,))._storage)
        return self._storage.stamp

    def _store(self, storage: Storage) -> None:
        tape = recording.tape
        is_held_back = tape is not None and tape.assign(self, storage)
        self._storage = storage
        if not is_held_back:  # Last, or another thread could record the old storage under the new version.
            changes.note()

    def _rewind(self, storage: Storage, since: int) -> None:
        self._storage = storage
        if self._node is not None and self._node.stamp > since:
            self._node, self._requires_grad = None, False


class StandIn:
    """Takes a tensor's place in a function that is being traced, and receives the rules applied to it."""

    def take(self, rule: Any, operands: Sequence[Any]) -> Any:
        raise NotImplementedError


def apply(rule: Callable[..., Result], operands: Sequence[Any], settings: tuple[Hashable, ...] = ()) -> Any:
    """Applies a rule to tensors, numbers and arrays. Returns a tensor, or a list if the rule has extras."""
    signature: list[Any] = []
    storages: list[Storage] = []
    numbers: list[Any] = []
    backend, tracking = None, mode.grad_enabled
    for operand in operands:
        kind = type(operand)
        if isinstance(operand, TensorCore):
            storage = operand._storage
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
            numbers.append(operand)
        elif kind is Live:
            signature.append(float if type(operand.value) is float else INT64)
            numbers.append(operand)
        elif isinstance(operand, StandIn):
            return operand.take(rule, operands)
        else:
            return apply(rule, _from_numpy(operands), settings)
    if backend is None:
        backend = choose_backend(None)
    traced = trace(rule, tuple(signature), settings, SHARE.get())
    forward, results, backward, saved, differentiated, with_gradient, bounded = traced
    for place, dtype in bounded:
        if type(numbers[place]) is not Live:
            check_range(numbers[place], dtype)
    outputs = call(forward, backend, storages, numbers)
    node = None
    if backward is not None:
        known, tape = storages + outputs, recording.tape
        parents = [operands[place]._node or operands[place] for place in differentiated]
        node = Node(backward, [known[place] for place in saved], numbers, parents, tape and tape.owner)
    tensor = TensorCore.plain_type
    if results == 1:
        return tensor(outputs[0], node)
    nodes = [node] if node is None or with_gradient == 1 else autograd.branches(node, with_gradient)
    return [*map(tensor, outputs, nodes), *map(tensor, outputs[len(nodes) : results])]


def _from_numpy(operands: Sequence[Any]) -> list[Any]:
    """Arrays and lists become tensors beside the other operands, and NumPy scalars become numbers."""
    beside = next((operand._storage for operand in operands if isinstance(operand, TensorCore)), None)
    backend = beside.backend if beside else choose_backend(None)
    floats = beside.spec.dtype if beside and beside.spec.dtype in FLOATS else FLOAT32

    def converted(operand: Any) -> Any:
        if operand is None or isinstance(operand, TensorCore | Live | StandIn):
            return operand
        if type(operand) is int:
            return operand
        if isinstance(operand, np.generic | int | float):
            return as_array(operand, floats="float64").item()
        return TensorCore.plain_type(Storage.from_array(as_array(operand, floats=floats), backend))

    return [converted(operand) for operand in operands]
