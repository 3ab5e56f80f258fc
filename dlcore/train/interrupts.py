"""Holds Ctrl-C back until a step is whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Gives a function that raises a waiting `KeyboardInterrupt`. A second Ctrl-C does not wait."""
    waiting = False

    def note(*_: Any) -> None:
        nonlocal waiting
        deliver()
        waiting = True

    def deliver() -> None:
        nonlocal waiting
        if waiting:
            waiting = False
            raise KeyboardInterrupt

    # Only the main thread gets signals, and a handler of the user's own is theirs to keep.
    is_ours = threading.current_thread() is threading.main_thread()
    if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield deliver
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    deliver()
