"""Decides which recordings are worth compiling. The others run call by call, as eager code does.

Fused and unfused kernels round differently. So the decision rests on counts, never on time or on what a cache
holds, and a checkpoint keeps the counts: a rerun or a resume decides alike.
"""

from collections.abc import Callable, Mapping
from typing import Any

# Sizes and work are in operations of the IR, each of which stands for the time that it adds to an eager run.
FREE_SIZE = 16_384  # compiled at first sight, in all
CAPACITY = 40_000  # of all that is admitted, which then fits in a `ProgramCache`
RUNS_PER_COMPILATION = 64  # Compiling takes about as long as this many eager runs on small tensors.
RUNS_PER_EVICTION = 1024  # More, or programs that do not all fit would keep displacing each other.
BYTES_PER_OP = 4096  # Moving these takes about as long as an operation's Python.
_MOST_CANDIDATES = 4096


class Admission:
    """Admits a function's first recordings at once, and a later one when it has cost what compiling would."""

    def __init__(self, on_eviction: Callable[[], object]) -> None:
        self._on_eviction = on_eviction
        self._free = FREE_SIZE
        # Both by fingerprint, oldest first.
        self._sizes: dict[int, int] = {}  # of what is admitted
        self._work: dict[int, int] = {}  # done so far without compiling

    def admits(self, fingerprint: int, measure: Callable[[], tuple[int, int]]) -> bool:
        """Counts one run. `measure` gives the recording's size, and the work of running it."""
        if fingerprint in self._sizes:
            return True
        size, work = measure()
        work += self._work.pop(fingerprint, 0)
        sizes = self._sizes.copy()  # Threads may share a model.
        excess = sum(sizes.values()) + size - CAPACITY
        if work < size * (RUNS_PER_EVICTION if excess > 0 else RUNS_PER_COMPILATION):
            if excess > 0 or size > self._free:
                self._work[fingerprint] = work
                if len(self._work) > _MOST_CANDIDATES:
                    self._work = dict(list(self._work.items())[_MOST_CANDIDATES // 2 :])
                return False
            self._free -= size
        for oldest, freed in sizes.items():
            if excess <= 0:
                break
            self._sizes.pop(oldest, None)
            excess -= freed
            self._on_eviction()
        self._sizes[fingerprint] = size
        return True

    def state(self) -> dict[str, Any]:
        return {"free": self._free, "sizes": list(self._sizes.items()), "work": list(self._work.items())}

    def load(self, state: Mapping[str, Any]) -> None:
        """Takes a `state`, or an empty mapping to start afresh."""
        self._free = state.get("free", FREE_SIZE)
        self._sizes, self._work = dict(state.get("sizes", ())), dict(state.get("work", ()))
        self._on_eviction()
