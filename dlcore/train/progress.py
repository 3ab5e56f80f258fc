"""Progress on standard error: a bar in a terminal, and one line an epoch everywhere."""

import sys
import time
from collections.abc import Callable
from typing import Any

_SECONDS_BETWEEN_DRAWS = 0.2


def announce(line: str) -> None:
    if sys.stderr is not None:
        print(line, file=sys.stderr, flush=True)


def _shown(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value}"
        for name, value in metrics.items()
        if name not in ("lr", "seconds")
    )


class Progress:
    def __init__(self, epoch: int, epochs: int, batches: int) -> None:
        self.label = f"epoch {epoch}/{epochs}"
        self._bar: Any = None
        self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
        if sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(total=batches, desc=self.label, unit="batch", leave=False, dynamic_ncols=True)

    def update(self, done: int, metrics: Callable[[], dict[str, float]]) -> None:
        if self._bar is not None and time.monotonic() >= self._next_draw:
            self._bar.set_postfix_str(_shown(metrics()), refresh=False)
            self._bar.update(done - self._bar.n)
            self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def report(self, row: dict[str, float]) -> None:
        announce(f"{self.label}  {_shown(row)}  {row['seconds']:.1f} s")
