"""Defers signal handlers until a call has ended."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps this in enums, which take 20 times as long.
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

# The signals that ask a program to stop, save or report. Profiling signals are not deferred.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK"
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]


def uninterrupted[T](work: Callable[..., T], *arguments: Any) -> T:
    """Calls `work`, then the handlers of the signals that came meanwhile. A second Ctrl-C does not wait."""
    if threading.get_ident() != threading.main_thread().ident:
        return work(*arguments)
    present = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True)
    handlers = {number: handler for number, handler in present if type(handler) is not int and handler}
    # Pending signals. Their frames are not kept: those would keep tensors alive, and so change fusion.
    held: dict[int, None] = {}
    is_holding = True

    def hold(number: int, frame: Any) -> None:
        if is_holding:
            if number != _signal.SIGINT or number not in held:
                held[number] = None
                return
            del held[number]
            handlers[number](number, frame)
        handlers[number](number, frame)

    try:
        try:
            for number in handlers:
                _signal.signal(number, hold)
        except ValueError:  # Where Python is embedded, `threading` may take another thread for the main one.
            pass
        return work(*arguments)
    finally:
        try:
            for number in reversed(handlers):  # Ctrl-C last, so that it cannot cut this short.
                if _signal.getsignal(number) is hold:
                    _signal.signal(number, handlers[number])
        finally:
            is_holding = False
            if held:
                with ExitStack() as stack:  # Every handler runs, even if one raises.
                    for number in reversed(held):
                        stack.callback(handlers[number], number, sys._getframe(1))
