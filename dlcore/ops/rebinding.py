"""Moves a tensor to other memory, as assigning to `.data` does, in a way that a failed step can undo."""

import weakref
from collections.abc import Callable
from typing import Any

from dlcore.compiler.storage import Storage, next_version
from dlcore.compiler.tracer import Tracer
from dlcore.context import context
from dlcore.ops.memory import assign


def rebind(x: Any, value: Any) -> None:
    """Makes `x` an alias of `value`. Its earlier aliases keep the memory that it leaves."""
    if context.tracer is not None and context.tracer.is_transparent:
        context.tracer.run_deferred()
    own, storage, memory, tracer = x._held, value._storage, value._shared_memory(), context.tracer
    if x._memory is memory and x._path() == value._path():
        return
    if tracer is not None and x._shared_memory().is_older_than(tracer):
        x._holder()  # The last alias of a memory becomes its owner.
        _drop_unshared_memory(x)
        tracer.undo.append(checkpoint(x))
        fits = storage.spec == own.spec and storage.backend is own.backend is tracer.backend
        if fits and not memory.is_older_than(tracer):
            _rebind_state(x, value, tracer)
            return
        tracer.repeatable = False  # Where the update of `x` goes no longer follows from the calls.
    _leave_memory(x)
    if tracer is not None:
        tracer.writes.pop(x, None)
        tracer.holders.append(weakref.ref(x))
    x._alias(value)


def _rebind_state(x: Any, value: Any, tracer: Tracer) -> None:
    """Rebinds `x`, which is older than the trace, by a write in place, which a failed step skips."""
    if x._memory is not None:
        before = x._storage if x._path() else tracer.writes.get(x._holder(), x._held)
        _leave_memory(x)
        tracer.repeatable = False
        if before.tracer is None:
            x._held = before.alias(before.spec)
            tracer.adopt(x)
    if _is_whole(value):
        memory = value._memory
        assign(x, value._storage)
        memory.disown()
        x._memory, memory.owner, x._is_permuted = memory, weakref.ref(x), value._is_permuted
    else:
        assign(x, value._snapshot()._held)
        _stand_in_for(x, value, tracer)


def as_state(x: Any, before: Storage, tracer: Tracer) -> Any:
    """Returns `x`, or a copy, set up so that a successful step writes it into the buffer of `before`."""
    if _is_whole(x) and not x._shared_memory().is_older_than(tracer):
        tracer.writes[x._holder()] = before
        if x._held.spec.size == 1:  # It may be the loss too, which the step must return.
            loss = x.plain_type(x._storage)
            tracer.holders.append(lambda: loss)
        return x
    successor = x.plain_type(before)
    tracer.adopt(successor)
    _stand_in_for(successor._write(x._like(x)), x, tracer)
    return successor


def _is_whole(x: Any) -> bool:
    return not x._path() and not x._shared_memory().is_copy


def _stand_in_for(x: Any, value: Any, tracer: Tracer) -> None:
    """Notes that `x` holds a copy of `value` where PyTorch has an alias, so that writes are checked."""
    x._is_permuted = value._is_permuted or not value._is_contiguous()
    value._shared_memory().disown()
    tracer.undo.append(value._memory.clear_suspicion)
    # Any write in place changes the version, so it is watched only for parameters, which replays update.
    x._shared_memory().suspect_copy(value._memory, by_versions=x.is_parameter)


def _drop_unshared_memory(x: Any) -> None:
    """Frees the memory of an owner whose aliases are all gone, so that it need not be kept for them."""
    if x._view is None:
        reference, x._memory = weakref.ref(x._memory), None
        x._memory = reference()


def _leave_memory(x: Any) -> None:
    memory, tracer = x._memory, context.tracer
    if memory is not None:
        if memory.live_owner() is x:
            memory.owner = None
        if tracer is not None and x in tracer.writes:
            tracer.writes[memory] = tracer.writes.pop(x)
    x._memory = x._view = None


def checkpoint(x: Any) -> Callable[[], None]:
    """Returns a function that undoes later writes and moves of `x`, and the present tracer's writes."""
    holder, tracer, since = x._holder(), context.tracer, next_version()
    contents = holder._held if tracer is None else tracer.writes.get(holder, holder._held)
    contents.is_saved = True
    path, place = x._path(), (x._held, x._memory, x._view, x._is_permuted)

    def restore() -> None:
        memory = place[1]
        is_in_place = memory in (None, x._memory) and x._path() == path
        if is_in_place and x._holder()._held is contents:
            return
        _leave_memory(x)
        x._held, x._memory, x._view, x._is_permuted = place
        if x._view is not None:
            x._view.version = -1
        elif memory is not None:
            memory.disown()
            memory.owner = weakref.ref(x)
        x._rewind(contents, since)

    return restore
