"""Progress on standard error: a bar in a terminal or a notebook, and plain lines in a log."""

import sys
import time
from collections.abc import Callable
from typing import Any

from dlcore import ranks
from dlcore.context import context
from dlcore.text import number, printable_lines

_SECONDS_BETWEEN_DRAWS, _SECONDS_BETWEEN_LINES = 0.2, 30.0
# Of more epochs than this, each over within a second, only about ten get a line.
_MOST_QUICK_LINES = 20


def _is_shown() -> bool:
    return sys.stderr is not None and not context.is_quiet and ranks.is_first()


def _can_redraw() -> bool:
    """A notebook's stream is no terminal, but it does go back to the start of a line."""
    return _is_shown() and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel."))


def announce(line: str) -> None:
    if _is_shown():
        print(printable_lines(line), file=sys.stderr, flush=True)


def _shown(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {number(value) if isinstance(value, float) else value}"
        for name, value in metrics.items()
        if name not in ("lr", "seconds")
    )


class Meter:
    """Shows how far a stretch of work has come, once it has gone on for long enough to wonder."""

    def __init__(self, label: str, total: int, unit: str) -> None:
        self.label, self._total, self._unit = label, total, unit
        self._has_bar = _can_redraw()
        self._bar: Any = None
        self._pause = _SECONDS_BETWEEN_DRAWS if self._has_bar else _SECONDS_BETWEEN_LINES
        self._next_time = time.monotonic() + self._pause
        # The pace counts from the first update, which may follow a resume or the compiling of kernels.
        self._first: tuple[int, float] | None = None

    def update(self, done: int, metrics: Callable[[], dict[str, float]] = dict) -> None:
        """`metrics` is called only when they are shown, since it may wait for the device."""
        now = time.monotonic()
        if self._first is None:
            self._first = done, now
        elif now >= self._next_time:
            if self._has_bar:
                self._draw(done, _shown(metrics()))
            else:
                left = (self._total - done) * (now - self._first[1]) / (done - self._first[0])
                parts = self.label, f"{self._unit} {done:,}/{self._total:,}", _shown(metrics())
                announce("  ".join([*filter(None, parts), f"{left:,.0f} s left"]))
            self._next_time = time.monotonic() + self._pause

    def _draw(self, done: int, figures: str) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self.label,
                total=self._total,
                initial=done,
                unit=self._unit,
                postfix=figures,
                leave=False,
                dynamic_ncols=True,
            )
        else:
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Progress(Meter):
    """One epoch."""

    def __init__(self, epoch: int, epochs: int, batches: int) -> None:
        super().__init__(f"epoch {epoch}/{epochs}", batches, "batch")
        self._is_milestone = (
            epochs <= _MOST_QUICK_LINES or epoch in (1, epochs) or epoch % (epochs // 10) == 0
        )

    def report(self, row: dict[str, float]) -> None:
        if self._is_milestone or row["seconds"] >= 1:
            announce(f"{self.label}  {_shown(row)}  {row['seconds']:.{1 if row['seconds'] >= 1 else 2}f} s")
