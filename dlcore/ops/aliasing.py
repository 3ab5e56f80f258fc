"""Gives tensors PyTorch's aliasing: makes views, keeps them current, and sends a write where it belongs.

Aliases share a `Memory`. A view holds a copy of its part, and reads that again when the memory has changed.
A write gives the memory new contents and, if autograd tracks it, gives the view's base a new history.
"""

from __future__ import annotations

import weakref
from typing import Any, Self

from dlcore.compiler.storage import Storage
from dlcore.context import context
from dlcore.errors import GradientError
from dlcore.ir.dtypes import can_cast
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ops import views
from dlcore.ops.core import TensorBase, apply
from dlcore.ops.grad_mode import set_grad_enabled
from dlcore.ops.memory import Memory, ViewState, assign
from dlcore.ops.rebinding import rebind
from dlcore.ops.rules import Result, expect
from dlcore.ops.views import Chain, Strides, ViewOp

_LONGEST_CHAIN = 16  # Longer chains are collapsed, or `rest = rest[1:]` in a loop would grow one forever.
_BASE_HAS_MOVED = (
    "this view was made before its base was given other memory, by .data or to(), so gradients cannot follow "
    "an in-place change to either: make the view again"
)


class Aliasing(TensorBase):
    """Implements the part of `Tensor` that makes aliases and writes in place."""

    __slots__ = ()

    # Making aliases

    def _shared_memory(self) -> Memory:
        if self._memory is None:
            self._memory = Memory(self)
        return self._memory

    def _path(self) -> Chain:
        """Returns the view operations that lead from the memory to this tensor."""
        view = self._view
        return () if view is None else view.base_path + view.chain

    def _as_view(self, result: Any, op: ViewOp) -> Any:
        """Marks `result`, which `op` has just read from this tensor, as a view of it."""
        view, memory = self._view, self._memory
        if memory is None:
            memory = self._memory = Memory(self)
        source, is_tracked = memory._held, context.grad_enabled
        if view is None or view.base is None:
            base_path = () if view is None else view.base_path
            result._view = ViewState(
                self, base_path, (op,), is_tracked or not self._requires_grad, source.version
            )
        else:
            chain = (*view.chain, op)
            if len(chain) > _LONGEST_CHAIN:
                chain = _collapsed(memory, view.base_path, chain)
            is_tracked = view.is_tracked and (is_tracked or not self._requires_grad)
            result._view = ViewState(view.base, view.base_path, chain, is_tracked, source.version)
        result._memory, result._held.tag = memory, source.tag or memory.tag()
        return result

    def _alias(self, other: Aliasing) -> None:
        """Makes this tensor an alias of `other`. It keeps its own autograd history."""
        self._held, memory, path = other._storage, other._shared_memory(), other._path()
        if len(path) > _LONGEST_CHAIN:
            path = _collapsed(memory, (), path)
        self._memory, self._is_permuted = memory, other._is_permuted
        self._view = ViewState(None, path, (), False, memory._held.version)

    def _as_possible_view(self, result: Any) -> Any:
        """Notes that `result` is a copy here, but may be an alias of this tensor in PyTorch."""
        memory = result._shared_memory()
        self._shared_memory().suspect_copy(memory, by_versions=True)
        memory.disown()
        return result

    def _as_reshaped(self, result: Any) -> Any:
        """Links the result of a reshape to this tensor, unless PyTorch would have copied."""
        shape, new_shape = self._held.spec.shape, result._held.spec.shape
        is_plain = self._view is None and not self._is_permuted
        if not is_plain and views.merges_axes(shape, new_shape):
            strides = self._strides()
            if strides is None:
                return self._as_possible_view(result)
            if views.reshaped_strides(shape, strides, new_shape) is None:
                result._is_permuted = False
                return result
        return self._as_view(result, views.ReshapeView(new_shape))

    def _has_view(self, other: Any, chain: Chain) -> bool:
        """Returns whether `other` is this tensor's view along `chain`, for autograd too."""
        view, own = other._view, self._view
        if view is None or not view.is_tracked or other._memory is not self._memory:
            return False
        base = self if own is None or own.base is None else own.base
        return view.base is base and other._path() == self._path() + chain

    def _strides(self) -> Strides:
        """Returns the strides that this tensor would have in PyTorch, or None if they are unknown."""
        return _strides_after(self._shared_memory(), self._path())

    def _is_contiguous(self) -> bool | None:
        """Returns whether this tensor would be contiguous in PyTorch, or None if that is unknown."""
        strides = self._strides()
        return None if strides is None else views.is_contiguous(self.shape, strides)

    def _snapshot(self) -> Any:
        """Returns a detached copy, which later writes leave alone."""
        return apply(_stop_gradient, (self,))

    # Staying current

    def _refresh(self) -> Storage:
        view, memory = self._view, self._memory
        source, held = memory._held, self._held
        if memory.is_copy:
            memory.check_read()
        if not view.chain and not view.base_path:
            if not memory.is_copy and memory.live_owner() is None:
                memory.owner, self._view = weakref.ref(self), None
            self._held = source
            return source
        base, tracer, tag = view.base, context.tracer, source.tag or memory.tag()
        if view.version == source.version and (base is None or base._node is view.base_node):
            if held.buffer is None:
                if tracer is not None and held.tracer is tracer:
                    return held
            elif tracer is None or not tag.is_state or held.version > tracer.born:
                return held  # Under a tracer, state is read again: a replay would find this copy stale.
        follows_base = base is not None and view.is_tracked
        if follows_base and self._is_on_base():
            with set_grad_enabled(True):
                new = views.read(base, view.chain)
            self._take_history(new)
        elif follows_base and base._node is not view.base_node:
            raise GradientError(_BASE_HAS_MOVED)
        else:
            new = views.read(self.plain_type(source), self._path())
        if tracer is not None and source.tracer is None and not tag.is_state:
            tracer.holders.append(weakref.ref(self))  # Later steps can use this copy.
        self._held, new._held.tag = new._held, tag
        view.version, view.base_node = source.version, None if base is None else base._node
        return new._held

    def _is_on_base(self) -> bool:
        """Returns whether this view's base still has the same memory.

        Assigning to its `.data` changes that.
        """
        view = self._view
        return view.base._memory is self._memory and view.base._path() == view.base_path

    def _leave_base(self) -> None:
        view = self._view
        self._view = ViewState(None, self._path(), (), False, view.version)

    def _take_history(self, new: TensorBase) -> None:
        if self._node is not None and new._node is not None:
            new._node.retainer, self._node.retainer = self._node.retainer, None
        self._node, self._requires_grad = new._node, new._node is not None

    # Writes

    def _write(self, new: Any, chain: Chain = ()) -> Self:
        """Writes `new`, with its autograd history, over this tensor or over the part that `chain` selects."""
        if not chain and new._held.spec != self._held.spec:
            expect(new.shape == self.shape, f"an in-place result of shape {self.shape}", new.shape)
            fits = can_cast(new.dtype.name, self.dtype.name)
            expect(fits, f"an in-place result that fits {self.dtype}", new.dtype)
            new = self._like(new)
        storage, memory, tracked = new._held, self._memory, self
        if memory is not None and memory.has_data_alias:
            memory.invalidate_saved(before=new._node and new._node.version)
        if self._view is not None and self._view.base is not None:
            tracked = self._view.base
        if not (context.grad_enabled and (new._requires_grad or tracked._requires_grad)):
            self._store(storage, chain)
            return self
        if tracked._requires_grad and tracked._node is None:
            what = "a leaf" if tracked is self else "a view of a leaf"
            raise GradientError(
                f"{what} that requires gradients can be changed in place only under no_grad()"
            )
        if tracked is not self:
            if not self._view.is_tracked:
                raise GradientError(
                    "a view that was made under no_grad() cannot be changed in place while gradients are "
                    "tracked: make the view and the change both inside no_grad(), or both outside"
                )
            if not self._is_on_base():
                raise GradientError(_BASE_HAS_MOVED)
            chain = self._view.chain + chain
        if chain:
            new = views.scatter(tracked, chain, new)
        tracked._store(new._storage)
        tracked._take_history(new)
        if memory is not None:
            storage.tag = memory.tag()  # The operation may have saved its result.
        return self

    def _store(self, storage: Storage, chain: Chain = ()) -> None:
        """Writes contents, and leaves autograd alone. Another shape, dtype or device rebinds the tensor."""
        if (tracer := context.tracer) is not None and tracer.deferred is not None:
            self._await_deferred(tracer)
        held, memory = self._held, self._memory
        if memory is None and not chain:
            assign(self, storage)
        elif not chain and (storage.spec != held.spec or storage.backend is not held.backend):
            moved = self.plain_type(storage)
            moved._is_permuted = self._is_permuted
            rebind(self, moved)
        else:
            if memory is not None:
                memory.check_write()
            holder, path = self._holder(), self._path() + chain
            if not path:
                assign(holder, storage)
            elif context.tracer is not None or not views.scatter_in_place(holder._held, path, storage):
                whole, part = self.plain_type(holder._held), self.plain_type(storage)
                assign(holder, views.scatter(whole, path, part)._held)

    def _holder(self) -> Any:
        """Returns the key for this tensor in `Tracer.writes`: itself, its memory's owner, or its `Memory`."""
        if self._memory is None:
            return self
        if self._view is not None and not self._path() and not self._memory.is_copy:
            self._refresh()  # It may become the owner.
        return self._memory.holder()

    def _hold(self, storage: Storage) -> None:
        if self._memory is None:
            self._held = storage
        else:
            self._memory._hold(storage)

    def _rewind(self, storage: Storage, since: int) -> None:
        self._hold(storage)
        if self._node is not None and self._node.version > since:
            self._node, self._requires_grad = None, False


def _stop_gradient(x: Value) -> Result:
    return Result(x, None)


def _strides_after(memory: Memory, path: Chain) -> Strides:
    shape: Shape = memory._held.spec.shape
    if memory.is_permuted and len(shape) - shape.count(1) > 1:
        return None
    strides: Strides = views.row_major_strides(shape)
    for op in path:
        if strides is None:
            break
        shape, strides = op.shape, op.strides(shape, strides)
    return strides


def _collapsed(memory: Memory, before: Chain, chain: Chain) -> Chain:
    """Collapses `chain`, which follows `before`, into one gather."""
    places = views.positions(before[-1].shape if before else memory._held.spec.shape, chain)
    return (views.GatherView(places.shape, places, _strides_after(memory, before + chain)),)
