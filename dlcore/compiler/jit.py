"""Traces a function, compiles the trace, and caches the program for later calls.

`dlcore.compile`, `Trainer`, `predict` and the optimizers each run their functions through a `Jit`.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from dlcore.backends.base import Backend, Buffer
from dlcore.compiler.admission import Admission
from dlcore.compiler.cache import CachedProgram, ProgramCache
from dlcore.compiler.claims import with_claim
from dlcore.compiler.signals import uninterrupted
from dlcore.compiler.storage import Scalar, Storage
from dlcore.compiler.tracer import Tracer
from dlcore.context import context
from dlcore.ir.graph import Spec

# What a traced function returns: the storage of its results, and metadata such as their nesting.
type Results = tuple[list[Storage], Any]
# Tells whether all that a function read, apart from its arguments, is still as it was.
type Guards = Callable[[], bool]

_MOST_REPLAYS = 8
# A program with deferred work serves only one set of parameters and optimizers. A function that keeps
# getting new ones may compile a few such programs at once, and then one in so many calls.
_FREE_SPECIALISATIONS, _CALLS_PER_SPECIALISATION = 8, 1024


class Replay(NamedTuple):
    """Reruns a cached program with no tracing. It holds all the program's inputs but the arguments."""

    cached: CachedProgram
    guards: Guards
    argument_specs: list[Spec]
    other_inputs: list[Storage]
    scalars: list[Scalar]
    results: list[tuple[int, Spec]]  # each result's index among the program's outputs
    description: Any

    def __call__(self, arguments: list[Storage]) -> Results:
        outputs: Sequence[Buffer] = self.cached.run(arguments + self.other_inputs, self.scalars)
        backend = self.cached.backend
        return [Storage(backend, spec, outputs[place]) for place, spec in self.results], self.description


class Jit:
    """Caches one client's compiled programs and replays. A copy or a pickle of it is empty."""

    def __init__(self, owner: object = None) -> None:
        # The owning module. A shallow copy of that module shares this object, and must not use it.
        self.owner: Callable[[], Any] = (lambda: None) if owner is None else weakref.ref(owner)
        self.cache = ProgramCache()
        self._replays: dict[Hashable, Replay] = {}
        # Inference is counted apart, so that evaluating does not affect training. An eviction drops all
        # replays.
        self.admissions = {use: Admission(self._replays.clear) for use in ("training", "inference")}
        # From earlier calls: the device to trace for (None for the first operation's), and the tensors
        # written.
        self._backend: Backend | None = None
        self._credit = _FREE_SPECIALISATIONS * _CALLS_PER_SPECIALISATION
        self._written: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def tracer(self, backend: Backend | None, always_compiles: bool = False, **options: Any) -> Tracer:
        """Makes a tracer that shares these programs. `options` are those of `Tracer`."""
        admission = self.admissions["inference" if options.get("inference") else "training"]
        return Tracer(backend, self.cache, admission=None if always_compiles else admission, **options)

    def call[T](self, function: Callable[[], T]) -> T:
        """Traces a user's function and runs it, with the results and side effects that it has eagerly."""
        if context.tracer is not None:  # It becomes part of the caller's program.
            return function()
        tracer = self.tracer(self._backend, is_transparent=True, written=self._written)
        tracer.compiles_deferred = self._credit >= _CALLS_PER_SPECIALISATION
        try:
            return with_claim(True, _state_of, tracer, tracer.run, partial(_finished, function, tracer))
        finally:
            self._credit += 1 - _CALLS_PER_SPECIALISATION * tracer.is_finishing
            if tracer.bypassed > tracer.recorded:  # A tracer records for one device: take the busier one.
                self._backend = tracer.other_backend

    def replay(self, key: Hashable) -> Replay | None:
        """Returns the replay that `run` has kept under `key`, if its guards still hold."""
        replay = self._replays.get(key)
        # Under a tracer, guards may see tensors whose writes are deferred or held back.
        return replay if replay is not None and context.tracer is None and replay.guards() else None

    def forget_replays(self) -> None:
        self._replays.clear()

    def run(
        self,
        tracer: Tracer,
        function: Callable[[], Results],
        arguments: Sequence[Storage] = (),
        key: Hashable = None,
        guards: Guards | None = None,
        is_keyed: bool = True,
    ) -> Results:
        """Traces `function`, and runs the trace.

        `key` covers whatever the program depends on beyond the recorded calls. Passing `guards` promises
        that, while they hold, the same key and argument shapes give the same trace, so a replay is kept. If
        `is_keyed` is false, `key` identifies only the replay, and not the cached program.
        """

        guards = guards if context.tracer is None else None

        def traced() -> Results:
            slots = list(map(tracer.slot_of, arguments))
            storages, description = function()
            is_fixed = tracer.repeatable and slots == [~place for place in range(len(slots))]
            is_fixed = is_fixed and all(storage.tracer is tracer for storage in storages)
            launch = tracer.finish(key if is_keyed else None)
            if guards is not None and launch is not None and is_fixed:
                cached, inputs, scalars, kept = launch
                if min(cached.written, default=len(slots)) >= len(slots):
                    specs, others = [storage.spec for storage in arguments], inputs[len(slots) :]
                    results = [(kept.index(storage.slot), storage.spec) for storage in storages]
                    self._keep(key, Replay(cached, guards, specs, others, scalars, results, description))
            return storages, description

        return tracer.run(traced)

    def _keep(self, key: Hashable, replay: Replay) -> None:
        """Stores a replay.

        Replays pin programs and inputs, so it drops stale ones, and all if over budget.
        """
        for known_key, known in list(self._replays.items()):
            if not known.guards():
                self._replays.pop(known_key, None)
        cache = [replay.cached, *(known.cached for known in list(self._replays.values()))]
        if len(cache) > _MOST_REPLAYS or sum(p.compiled.table_bytes for p in cache) > self.cache.table_limit:
            self._replays.clear()
        self._replays[key] = replay

    def __reduce__(self) -> tuple[Any, ...]:
        return Jit, ()


def _state_of(tracer: Tracer) -> list[Any]:
    """Returns the tensors that this call has written so far, and those that earlier calls wrote."""
    return [*tracer.writes.copy(), *tracer.written.values()]


def _finished[T](function: Callable[[], T], tracer: Tracer) -> T:
    try:
        result = function()
    except (Exception, SystemExit):
        uninterrupted(tracer.finish)  # What came before the error takes effect, as it does eagerly.
        raise
    uninterrupted(tracer.finish)
    return result
