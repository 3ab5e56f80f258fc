"""Running one function on batch after batch, recording it no more often than correctness needs."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.base import AllocationError, Backend
from dlcore.compiler.admission import Admission
from dlcore.compiler.footprint import too_large
from dlcore.compiler.plan import Plan, PlanCache
from dlcore.compiler.storage import DTYPE_NAMES, Scalar, Storage, next_version
from dlcore.compiler.tracer import Holder, Run, Tracer
from dlcore.context import context
from dlcore.errors import OutOfMemoryError
from dlcore.ir.graph import Spec, check_size


class _Changes:
    """Counts changes to modules and tensors. While the count stands, built-in layers record the same."""

    version = 0

    def note(self) -> None:
        self.version = next_version()


changes = _Changes()


class Guards(NamedTuple):
    """Attributes, with the values that they had when a function was recorded.

    They cover what `changes` never hears of: patched code, and edits that go round `__setattr__`.
    """

    owners: list[Any]
    names: list[str]
    values: list[Any]

    def hold(self) -> bool:
        owners, names, values = self
        try:
            return list(map(getattr, owners, names)) == values
        except Exception:  # An attribute has gone, or has become something that compares by element.
            return False


# A function's results, and whatever it gave as their `structure`.
type Results = tuple[list[Storage], Any]


class Recorded(NamedTuple):
    results: Sequence[Holder]  # none of them state that the step writes
    tail: Callable[[], None] | None = None  # see `Tracer.finish`
    structure: Any = None


class _Shortcut(NamedTuple):
    plan: Plan
    batch_specs: list[Spec]
    other_inputs: list[Storage]
    scalars: list[Scalar]
    results: list[tuple[int, Spec]]  # each one's place among the plan's outputs
    structure: Any


_shape_and_dtype = attrgetter("shape", "dtype")


def _signature(batch: Sequence[np.ndarray], key: Hashable) -> Hashable:
    return key, context.autocast, *map(_shape_and_dtype, batch)


def _with_advice(
    shortage: AllocationError, backend: Backend, batch: Sequence[np.ndarray]
) -> OutOfMemoryError:
    """No batch size helps where it was not a run that failed, but making the optimizer's state, say."""
    if shortage.needed is None:
        return shortage
    return too_large(backend, shortage.needed, shortage.state_bytes, len(batch[0]))


class Repeater:
    """Runs calls that only write to state. While their key stays the same, they are recorded once."""

    def __init__(self) -> None:
        self._plans = PlanCache()
        self._last: tuple[object, Run, list[int]] | None = None

    def run(self, backend: Backend, record: Callable[[], None], key: object, given: list[Storage]) -> None:
        """`key` settles what `record` does and reads, but for `given`, whose shapes and types it settles."""
        if self._last is not None and self._last[0] == key and all(s.backend is backend for s in given):
            _, (plan, others, scalars, _), places = self._last
            inputs = others.copy()
            for place, storage in zip(places, given, strict=True):
                storage.ready()
                inputs[place] = storage
            plan.run(inputs, scalars)
            return
        tracer = Tracer(backend, self._plans)

        def record_and_run() -> Run:
            record()
            return tracer.run_compiled()

        run = tracer.run(record_and_run)
        found = {storage: place for place, storage in enumerate(run.inputs)}
        places = [found.pop(storage, -1) for storage in given]
        fixed: list[Any] = [s if s in found else None for s in run.inputs]  # `given` is not kept alive.
        is_plain = -1 not in places and set(places).isdisjoint(run.plan.written)
        self._last = (key, run._replace(inputs=fixed), places) if is_plain else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Repeater, ()


class Replayer:
    """Records a function of a batch, and runs it. A function that is known to be fixed is recorded once."""

    MAX_SHORTCUTS = 8

    def __init__(self) -> None:
        self.plans = PlanCache()
        # Apart, so that evaluating has no effect on training. A shortcut must not outlast an eviction.
        self.admissions = {use: Admission(changes.note) for use in ("training", "inference")}
        self._shortcuts: tuple[int, Guards, dict[Hashable, _Shortcut]] = (-1, Guards([], [], []), {})

    def replay(self, batch: Sequence[np.ndarray], key: Hashable) -> Results | None:
        """The results, if nothing has changed since `record` saw such a batch and key."""
        version, guards, shortcuts = self._shortcuts
        if version != changes.version or not guards.hold():
            return None
        shortcut = shortcuts.get(_signature(batch, key))
        if shortcut is None:
            return None
        plan, specs, others, scalars, results, structure = shortcut
        backend = plan.backend
        inputs = [Storage(backend, spec, backend.borrow(batch[place])) for place, spec in enumerate(specs)]
        try:
            outputs = plan.run(inputs + others, scalars)
        except AllocationError as shortage:
            raise _with_advice(shortage, backend, batch) from None
        return [Storage(backend, spec, outputs[place]) for place, spec in results], structure

    def record(
        self,
        tracer: Tracer,
        function: Callable[[list[Storage]], Recorded],
        batch: Sequence[np.ndarray],
        key: Hashable,
        guards: Guards | None,
    ) -> Results:
        """Calls `function` on the flat buffers of C-contiguous arrays, and runs what it records.

        With `guards`, the function is fixed: it would record the same for as long as they hold.
        """
        backend, version = tracer.backend, changes.version
        for array in batch:
            check_size(array.shape)
        specs = [Spec((array.size,), DTYPE_NAMES[array.dtype]) for array in batch]

        def record_and_run() -> tuple[Results, Run | None]:
            inputs = [
                Storage(backend, s, backend.borrow(array)) for s, array in zip(specs, batch, strict=True)
            ]
            for storage in inputs:
                tracer.slot_of(storage)
            results, tail, structure = function(inputs)
            storages = [result._storage for result in results]
            is_repeatable = tracer.repeatable and all(storage.tracer is tracer for storage in storages)
            run = tracer.finish(tail, key)
            return (storages, structure), run if is_repeatable else None

        try:
            (storages, structure), run = tracer.run(record_and_run)
        except AllocationError as shortage:
            raise _with_advice(shortage, backend, batch) from None
        if guards is not None and run is not None:
            known_at, known_guards, shortcuts = self._shortcuts
            # Shortcuts keep their plans alive, so their tables must fit in the cache too.
            plans = [run.plan, *(known.plan for known in list(shortcuts.values()))]
            tables = sum(plan.compiled.table_bytes for plan in plans)
            is_full = len(shortcuts) >= self.MAX_SHORTCUTS or tables > self.plans.table_limit
            if known_at != version or is_full or not known_guards.hold():
                shortcuts = {}
                self._shortcuts = version, guards, shortcuts
            places = [(run.kept.index(storage.slot), storage.spec) for storage in storages]
            shortcut = _Shortcut(run.plan, specs, run.inputs[len(batch) :], run.scalars, places, structure)
            shortcuts[_signature(batch, key)] = shortcut
        return storages, structure

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, ()
