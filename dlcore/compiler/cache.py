"""Caches compiled programs by their trace."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from dlcore.backends.base import AllocationError, Backend, Buffer
from dlcore.compiler.bind import Compiled
from dlcore.compiler.cache_size import CACHE_BYTES, TABLE_BYTES
from dlcore.compiler.op_graph import Check, raise_failed
from dlcore.compiler.step_log import DebugInfo, Executed, StepLog
from dlcore.compiler.storage import Scalar, Storage, prepare_all_for_write, values_of
from dlcore.ir.graph import Spec


@dataclass
class CachedProgram:
    """Runs a compiled trace.

    It holds the inputs and scalars of the deferred work, which is not traced again.
    """

    backend: Backend
    compiled: Compiled
    checks: list[Check]
    written: list[int]  # positions among the inputs
    more_inputs: list[Storage]
    more_scalars: list[Scalar]
    debug_info: DebugInfo
    step_log: StepLog | None  # gets an entry for each run
    output_slots: Sequence[int]
    # For each `grad` that deferred work sets: (tensor, output index, spec). A spec of None clears the `grad`.
    grads: Sequence[tuple[Any, int, Spec | None]]
    fingerprint: int | None  # its key in `Admission`

    def run(self, inputs: list[Storage], scalars: list[Scalar]) -> list[Buffer]:
        inputs = inputs + self.more_inputs
        if self.written:
            prepare_all_for_write([inputs[position] for position in self.written])
        values = values_of(scalars + self.more_scalars)
        try:
            outputs = self.compiled(inputs, values)
        except AllocationError as error:
            error.state_bytes = sum(inputs[position].spec.nbytes for position in self.written)
            raise
        if self.step_log is not None:
            self.step_log.append(Executed(lambda: self.debug_info, inputs, values, outputs))
        if self.checks:
            raise_failed(self.checks, outputs, self.backend)
        return outputs

    def held_bytes(self) -> dict[Hashable, int]:
        """Returns the size of each buffer that it keeps alive: folded weights, and optimizer state."""
        state: dict[Hashable, int] = {storage: storage.spec.nbytes for storage in self.more_inputs}
        return state | (self.compiled.kept.sizes if self.compiled.kept else {})


class ProgramCache:
    """Keeps programs in an LRU cache that is bounded in bytes. A copy or a pickle of it is empty."""

    def __init__(self, limit: int = CACHE_BYTES) -> None:
        self._plans: OrderedDict[Hashable, CachedProgram] = OrderedDict()
        self._lock = threading.RLock()  # A signal handler may come here again.
        self.limit, self.table_limit = limit, TABLE_BYTES

    def get(self, key: Hashable) -> CachedProgram | None:
        with self._lock:
            cached = self._plans.get(key)
            if cached is not None:
                self._plans.move_to_end(key)
            return cached

    def add(self, key: Hashable, cached: CachedProgram) -> None:
        with self._lock:
            self._plans[key] = cached
            self._plans.move_to_end(key)
            counted: set[Hashable] = set(cached.more_inputs)
            nbytes = tables = 0
            for older_key, older in reversed(list(self._plans.items())):
                held = older.held_bytes()
                nbytes += older.compiled.nbytes + sum(held[name] for name in held.keys() - counted)
                counted.update(held)
                tables += older.compiled.table_bytes
                if (nbytes > self.limit or tables > self.table_limit) and older is not cached:
                    del self._plans[older_key]

    def __len__(self) -> int:
        return len(self._plans)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCache, (self.limit,)
