"""Holds Ctrl-C, SIGTERM and the errors of callbacks back until a step is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interruptions:
    def __init__(self) -> None:
        self._waiting: BaseException | None = None
        self._delivered: BaseException | None = None
        self._had_ctrl_c = False

    def hold(self, error: BaseException) -> None:
        if self._waiting is None:
            self._waiting = error

    def deliver(self) -> None:
        """Raises what is waiting. Call it where training can stop."""
        if self._waiting is not None:
            self._delivered, self._waiting = self._waiting, None
            raise self._delivered

    def has_delivered(self, error: BaseException) -> bool:
        return error is self._delivered

    def on_ctrl_c(self, *_: Any) -> None:
        if self._had_ctrl_c:
            raise KeyboardInterrupt
        self._had_ctrl_c = True
        self.hold(KeyboardInterrupt())

    def on_termination(self, number: int, _: Any) -> None:
        self.hold(SystemExit(128 + number))  # the status that shells report for the signal


@contextmanager
def deferred_signals(with_termination: bool) -> Iterator[Interruptions]:
    """Whatever is still waiting is raised at the end. A second Ctrl-C does not wait."""
    interruptions = Interruptions()
    wanted: list[tuple[signal.Signals, Any, Any]] = [
        (signal.SIGINT, signal.default_int_handler, interruptions.on_ctrl_c)
    ]
    if with_termination:
        wanted.append((signal.SIGTERM, signal.SIG_DFL, interruptions.on_termination))
    # Only the main thread gets signals, and a handler of the user's own is theirs to keep.
    is_main = threading.current_thread() is threading.main_thread()
    taken = [entry for entry in wanted if is_main and signal.getsignal(entry[0]) is entry[1]]
    try:
        for number, _, handler in taken:
            signal.signal(number, handler)
        yield interruptions
    finally:
        for number, default, _ in taken:
            signal.signal(number, default)
    interruptions.deliver()
