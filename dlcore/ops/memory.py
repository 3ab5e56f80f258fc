"""Tracks the memory that aliases share, and where each of them lies in it."""

from __future__ import annotations

import weakref
from typing import Any

from dlcore.compiler.storage import ContentsTag, Storage, next_version
from dlcore.compiler.tracer import Tracer
from dlcore.context import context
from dlcore.errors import UsageError
from dlcore.ops.views import Chain

_UNKNOWN = (
    "dlcore cannot tell which tensors share memory in PyTorch after reshape, flatten or contiguous of a "
    "result of a permuted tensor, or after a traced step has assigned a view or state to a buffer or to "
    ".data. Add clone() there, or use view() for an alias"
)


def assign(holder: Any, storage: Storage) -> None:
    """Gives new contents to a tensor or a `Memory`. Under a tracer, older ones are written when it ends."""
    tracer, old = context.tracer, holder._held
    is_held_back = tracer is not None and tracer.assign(holder, storage)
    holder._hold(storage)
    if is_held_back and (old.tag is None or old.tracer is None):
        old.tag = old.tag or ContentsTag()
        old.tag.is_state = True


class ViewState:
    """Records where an alias lies in its memory, and what its value and history were last read from.

    `base` is the tensor whose history it follows, as `_base` in PyTorch; `detach()` and `.data` have none.
    `base_path` leads from the memory to the base, and `chain` from there to the view.
    """

    __slots__ = ("base", "base_node", "base_path", "chain", "is_tracked", "version")

    def __init__(self, base: Any, base_path: Chain, chain: Chain, is_tracked: bool, version: int) -> None:
        self.base, self.base_path, self.chain = base, base_path, chain
        self.is_tracked = is_tracked  # false if `no_grad` cut it off from the base's history
        self.version, self.base_node = version, None if base is None else base._node


class Memory:
    """Holds the contents that a tensor shares with its aliases. It is made with the first alias.

    Its `owner` is a tensor that covers all of it and holds the same storage, so that reading that tensor
    costs nothing extra. Aliases hold the memory and not the owner, whose autograd graph can then be freed.
    """

    _held: Storage
    has_data_alias = False  # whether `.data` was used; PyTorch's autograd misses such writes
    suspects: Suspects | None = None
    is_copy = False  # whether it is a copy among `suspects`, and not their original

    def __init__(self, owner: Any) -> None:
        self.owner: weakref.ref[Any] | None = weakref.ref(owner)
        self.is_permuted: bool = owner._is_permuted
        self._held = storage = owner._held
        if storage.tracer is not None:
            self._keep(storage.tracer, owner)

    def live_owner(self) -> Any:
        return self.owner and self.owner()

    def disown(self) -> None:
        """Makes the owner, if there is one, an ordinary alias."""
        if (owner := self.live_owner()) is not None:
            owner._view = ViewState(None, (), (), False, -1)
        self.owner = None

    def holder(self) -> Any:
        """Returns the key for this memory in `Tracer.writes`: its owner, or else itself."""
        owner, tracer = self.live_owner(), context.tracer
        return self if owner is None or (tracer is not None and self in tracer.writes) else owner

    def _keep(self, tracer: Any, holder: Any) -> None:
        """Makes the contents an output of the trace, since aliases may outlive the owner."""
        if holder not in tracer.writes:
            tracer.holders.append(weakref.ref(self))

    def is_older_than(self, tracer: Tracer) -> bool:
        return self._held.version < tracer.born or self.holder() in tracer.writes

    def tag(self) -> ContentsTag:
        """Returns the tag that the present contents share with every view's copy of them."""
        storage = self._held
        if storage.tag is None:
            storage.tag = ContentsTag()
        return storage.tag

    def invalidate_saved(self, after: int = -1, before: int | None = None) -> None:
        """Makes the backward pass fail at those nodes, between two versions, that saved these contents."""
        if context.tracer is not None:
            context.tracer.run_deferred()
        self.tag().invalid_for = range(after + 1, next_version() if before is None else before)

    # As a holder of storage, it has the methods that a tracer calls on a tensor.

    @property
    def _storage(self) -> Storage:
        return self._held

    def _hold(self, storage: Storage) -> None:
        self._held = storage
        if (owner := self.live_owner()) is not None:
            owner._held = storage
        if storage.tracer is not None:
            self._keep(storage.tracer, self.holder())

    def _store(self, storage: Storage) -> None:
        assign(self, storage)

    def _rewind(self, storage: Storage, since: int) -> None:
        self._hold(storage)

    # Memory that PyTorch may share with another

    def suspect_copy(self, copy: Memory, by_versions: bool) -> None:
        """Notes that PyTorch may hold `copy` in this memory, so that no write to either goes unnoticed."""
        suspects = self.suspects
        if suspects is None or suspects.has_changed():
            suspects = self.suspects = Suspects(self, by_versions)
        suspects.add(copy)
        copy.suspects, copy.is_copy = suspects, True

    def check_read(self) -> None:
        if self.is_copy and self.suspects is not None and self.suspects.has_changed():
            raise UsageError(f"cannot read a tensor that an in-place write may have changed: {_UNKNOWN}")

    def check_write(self) -> None:
        """Raises on a write to a copy that may have a live alias.

        A write to the original invalidates its copies.
        """
        if self.suspects is not None:
            self.check_read()
            if self.is_copy and len(self.suspects.alive()) > 1:
                raise UsageError(f"cannot write in place to a tensor that may have an alias: {_UNKNOWN}")
            self.suspects.is_written = True
            self.clear_suspicion()

    def clear_suspicion(self) -> None:
        self.suspects, self.is_copy = None, False


class Suspects:
    """Groups memories that may alias in PyTorch, each with its contents' version when it joined."""

    def __init__(self, original: Memory, by_versions: bool) -> None:
        self.members = [(weakref.ref(original), original._held.version)]
        self.is_written, self.by_versions = False, by_versions

    def alive(self) -> list[tuple[weakref.ref[Memory], int]]:
        return [member for member in self.members if member[0]() is not None]

    def add(self, memory: Memory) -> None:
        self.members = [*self.alive(), (weakref.ref(memory), memory._held.version)]

    def has_changed(self) -> bool:
        """Returns whether a member was written.

        A replay calls no tensor, so only the versions show its writes.
        """
        for reference, version in self.members if self.by_versions else ():
            if (memory := reference()) is not None and memory._held.version != version:
                return True
        return self.is_written
