"""Provides a fair readers-writer lock on sets of tensors.

A thread claims all of a model's tensors for a whole call. Conflicting claims are served first come, first
served, so neither side starves. It uses a queue and no mutex, since models may share some of their tensors,
and since an interrupt cannot leave a queue entry held.
"""

import os
import time
from collections.abc import Callable, Iterable
from functools import cache
from threading import get_ident
from typing import Any

_SHORTEST_WAIT, _LONGEST_WAIT = 2e-5, 1e-3  # seconds

# Each claim's (thread, writes, tensors_of, owner), oldest first.
_queue: dict[object, tuple[int, bool, Callable[[Any], Iterable[Any]], Any]] = {}
_waits_for: dict[int, int] = {}  # by thread


def with_claim[T](
    writes: bool,
    tensors_of: Callable[[Any], Iterable[Any]],
    owner: Any,
    work: Callable[..., T],
    *arguments: Any,
) -> T:
    """Calls `work` with a claim on `tensors_of(owner)`: exclusive if `writes`, and otherwise shared."""
    _watch_forks()
    ticket = object()
    try:
        _queue[ticket] = get_ident(), writes, tensors_of, owner
        if len(_queue) > 1:
            _wait_for_turn(ticket)
        return work(*arguments)
    finally:
        _queue.pop(ticket, None)


def _wait_for_turn(ticket: object) -> None:
    queue = _queue.copy()
    thread, writes, tensors_of, owner = queue[ticket]
    is_nested = sum(claim[0] == thread for claim in queue.values()) > 1
    own: set[int] | None = None
    for earlier, (other_thread, other_writes, others_of, other) in queue.items():
        if earlier is ticket:
            return
        if other_thread != thread and (writes or other_writes):
            own = set(map(id, tensors_of(owner))) if own is None else own
            if not own.isdisjoint(map(id, others_of(other))):
                _wait_until_released(earlier, other_thread, is_nested)


def _wait_until_released(ticket: object, holder: int, is_nested: bool) -> None:
    """Waits for `ticket`. To avoid deadlock, a nested claim overtakes a thread that waits for this one."""
    thread, seconds = get_ident(), _SHORTEST_WAIT
    try:
        _waits_for[thread] = holder
        while ticket in _queue and not (is_nested and _is_waiting_for(holder, thread)):
            time.sleep(seconds)
            seconds = min(2 * seconds, _LONGEST_WAIT)
    finally:
        _waits_for.pop(thread, None)


def _is_waiting_for(waiter: int, thread: int) -> bool:
    waits_for = _waits_for.copy()
    while waiter in waits_for and waiter != thread:
        waiter = waits_for.pop(waiter)
    return waiter == thread


def _forget_other_threads() -> None:
    for ticket, (thread, *_) in list(_queue.items()):
        if thread != get_ident():
            del _queue[ticket]
    _waits_for.clear()


@cache
def _watch_forks() -> None:
    """Registers the fork handler, once."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_other_threads)
