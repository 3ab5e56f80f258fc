"""Decides which recordings are worth compiling. The others run call by call, as eager code does.

Fused and unfused kernels round differently. So the decision rests on counts, never on time or on what a cache
holds, and a checkpoint keeps the counts: a rerun or a resume decides alike.
"""

from collections.abc import Callable, Mapping
from typing import Any

# Sizes and work are measured in IR operations. One unit is the Python overhead of one eager operation.
FREE_SIZE = 16_384  # the total size of the traces that are compiled on their first run
CAPACITY = 40_000  # the total size of admitted traces, chosen to fit in a `ProgramCache`
RUNS_PER_COMPILATION = 64  # Compiling takes about as long as this many eager runs on small tensors.
RUNS_PER_EVICTION = 1024  # Higher, so that programs which do not all fit do not thrash.
BYTES_PER_OP = 4096  # Moving this many bytes costs about one unit of work.
_MOST_CANDIDATES = 4096


class Admission:
    """Compiles the first traces at once, and a later one once its eager runs have cost a compilation."""

    def __init__(self, on_eviction: Callable[[], object]) -> None:
        self._on_eviction = on_eviction
        self._free = FREE_SIZE
        # Both by fingerprint, oldest first.
        self._sizes: dict[int, int] = {}  # the size of each admitted trace
        self._work: dict[int, int] = {}  # the eager work spent so far on each other trace

    def admits(self, fingerprint: int, measure: Callable[[], tuple[int, int]]) -> bool:
        """Counts one run, and returns whether to compile.

        `measure` returns the trace's size and one run's work.
        """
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
        """Restores what `state` returned. An empty mapping resets the counts."""
        self._free = state.get("free", FREE_SIZE)
        self._sizes, self._work = dict(state.get("sizes", ())), dict(state.get("work", ()))
        self._on_eviction()
