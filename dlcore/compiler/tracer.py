"""Defines the tracer, which records operations to run later, and `call`, which dispatches each one."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial, reduce
from itertools import islice
from operator import or_
from typing import Any, Protocol

from dlcore.backends.base import Backend, Buffer
from dlcore.compiler import unfused
from dlcore.compiler.admission import BYTES_PER_OP, Admission
from dlcore.compiler.bind import Compiled
from dlcore.compiler.cache import CachedProgram, ProgramCache
from dlcore.compiler.failure_flag import FailureFlag, unless_failed
from dlcore.compiler.finite_check import StateName
from dlcore.compiler.footprint import check_fits
from dlcore.compiler.inline import Describe, Recording, inline
from dlcore.compiler.op_graph import OpGraph, verdicts
from dlcore.compiler.step_log import DebugInfo, Executed, StateSlots, StepLog, state_writes
from dlcore.compiler.storage import RuntimeScalar, Scalar, Storage, next_version, values_of
from dlcore.context import context
from dlcore.errors import Error, UsageError
from dlcore.ir.dtypes import INT64
from dlcore.ir.graph import Program, Spec, Value

_STEP_PER_FORWARD = 4  # A forward pass's backward pass and update have about three times its operations.


class Holder(Protocol):
    """Describes what a tracer needs from a tensor or a `Memory`."""

    _held: Storage  # what it last read, which for a view may be outdated

    @property
    def _storage(self) -> Storage: ...

    def _rewind(self, storage: Storage, since: int) -> None:
        """Restores `storage`, and drops any autograd history that is newer than the version `since`."""


# What a tracer ran: the program, its inputs and scalars, and the slot of each output.
type Launch = tuple[CachedProgram, list[Storage], list[Scalar], tuple[int, ...]]


def call(op_graph: OpGraph, backend: Backend, inputs: list[Storage], scalars: list[Scalar]) -> list[Storage]:
    """Runs an op graph eagerly or, under a tracer, records it and returns promises of its results."""
    tracer = context.tracer
    if tracer is not None and (tracer.backend is backend or tracer.takes_device(backend)):
        return tracer.append(op_graph, inputs, scalars)
    return op_graph.run(backend, inputs, values_of(scalars) if scalars else ())


@dataclass(slots=True)
class DeferredWork:
    """Holds work that a tracer has put off, and skips if a program is cached under the same `key`."""

    functions: list[Callable[[], object]] = field(default_factory=list)
    key: list[Hashable] = field(default_factory=list)
    state: set[Any] = field(default_factory=set)  # what it reads or writes; any use of these forces it
    grad_owners: list[Any] = field(default_factory=list)  # the tensors whose `grad` it sets
    spent_nodes: set[Any] = field(default_factory=set)  # the autograd nodes that it releases


@dataclass(slots=True, eq=False, repr=False)
class Tracer:
    """Records calls inside a `with` block; `finish` runs them as one program.

    Each value has a slot: results count up from 0, and inputs from outside count down from -1. Writes to
    tensors that are older than the tracer are held back until the program's end, so leaving the block with an
    exception changes nothing.

    Work that follows from the calls so far, such as a backward pass or an optimizer's update, can be
    deferred. It is recorded only if something needs its effects, or if no cached program includes it.
    """

    backend: Any  # None until the first operation decides
    cache: ProgramCache
    _: KW_ONLY
    failure_flag: FailureFlag | None = None
    admission: Admission | None = None  # Without it, every trace is compiled.
    inference: bool = False
    samples: int = 0  # the batch size, for the memory check; 0 skips that
    precision: str = "float32"
    describe: Describe = lambda owners: [("", "")] * len(owners)
    # True under `dl.compile`: the code must behave as it does eagerly, so graphs and `grad`s outlive it.
    is_transparent: bool = False
    compiles_deferred: bool = True  # If not, deferred work that has no program yet is recorded as usual.
    written: MutableMapping[int, Any] = field(default_factory=dict)  # what new programs write, by id

    born: int = field(default_factory=next_version)
    owner: Any = None  # the module that is running
    writes: dict[Holder, Storage] = field(default_factory=dict)  # each changed tensor's original storage
    undo: list[Callable[[], object]] = field(default_factory=list)  # for changes that cannot be held back
    must_be_finite: dict[Holder, StateName] = field(default_factory=dict)  # or the failure flag is set
    recorded: int = 0  # calls so far
    bypassed: int = 0  # calls that ran eagerly, since they were on `other_backend`
    other_backend: Backend | None = None
    has_read_values: bool = False

    # The autograd graph's edges, as node numbers and parameters. It is part of the cache key.
    gradient_graph: list[Hashable] = field(default_factory=list)
    repeatable: bool = True  # whether the calls and that graph determine the backward pass
    node_numbers: dict[int, int] = field(default_factory=dict)  # by each node's version
    nodes: list[Callable[[], Any]] = field(default_factory=list)  # weak: the nodes with saved values
    parameters: Sequence[Any] = ()  # those that a trainer's deferred work may update
    deferred: DeferredWork | None = None
    is_finishing: bool = False  # whether deferred work is being recorded, which later calls skip

    # For a trainer's loss: bit masks of what each value was computed from, by its storage's version, and a
    # function from (quotient, divisor) to the quotient to use.
    taints: dict[int, int] = field(default_factory=dict)
    on_quotient: Callable[[Any, Any], Any] | None = None

    # The part that has not run yet.
    calls: list[tuple[Any, ...]] = field(default_factory=list)  # an op graph, then the slots of its inputs
    details: list[tuple[list[Scalar], Any]] = field(default_factory=list)  # each call's scalars and module
    inputs: dict[Storage, int] = field(default_factory=dict)
    scalars: list[Scalar] = field(default_factory=list)
    promised: list[Storage] = field(default_factory=list)
    holders: list[Callable[[], Holder | None]] = field(default_factory=list)  # mostly weak references
    update_start: int | None = None  # The calls from here on are compiled, even if the others are not.
    _fingerprint: int | None = None  # the calls' key in `admission`
    _wanted: Storage | None = None  # the value whose read caused the flush

    _is_logged: bool = False  # whether the step log has the whole step already
    _failure: Error | None = None  # of a flush
    _lock: threading.RLock = field(default_factory=threading.RLock)  # Another thread may read a value.
    _outer: Tracer | None = None
    _thread: int = field(default_factory=threading.get_ident)

    @property
    def _step_log(self) -> StepLog | None:
        is_wanted = not self.inference and not self._is_logged
        return self.failure_flag.step_log if self.failure_flag and is_wanted else None

    def __enter__(self) -> Tracer:
        outer = context.tracer
        if (
            outer is not None
            and (outer.calls or outer.deferred)
            and (outer.is_transparent or not self.inference)
        ):
            outer.flush()  # Its pending calls must read state before this tracer overwrites any.
        self._outer, context.tracer = outer, self
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        context.tracer = self._outer
        for holder, original in self.writes.items():
            holder._rewind(original, self.born)
        for undo in reversed(self.undo) if failure else ():
            undo()
        self._failure = None  # Its traceback holds this tracer.
        if self.promised or self.inputs:
            self._deliver((), ())

    def run[T](self, record: Callable[[], T]) -> T:
        """Calls `record` inside the block. If an interrupt cuts `__exit__` short, that runs again."""
        self._outer = context.tracer
        try:
            with self:
                return record()
        except BaseException as error:
            self.__exit__(type(error))
            raise

    def takes_device(self, backend: Backend) -> bool:
        """Adopts `backend` if the tracer has none, and returns whether it did.

        If not, counts an eager call.
        """
        if self.backend is None:
            self.backend = backend
            return True
        self.bypassed, self.other_backend = self.bypassed + 1, backend
        return False

    def slot_of(self, storage: Storage) -> int:
        if storage.tracer is self:
            return storage.slot
        slot = self.inputs.get(storage)
        if slot is None:
            if storage.buffer is None:
                storage.ready()
            slot = self.inputs[storage] = ~len(self.inputs)
        return slot

    def append(self, op_graph: OpGraph, inputs: list[Storage], scalars: list[Scalar]) -> list[Storage]:
        with self._lock:
            self.calls.append((op_graph, *map(self.slot_of, inputs)))
            self.details.append((scalars, self.owner))
            self.scalars += scalars
            backend, promised = self.backend, self.promised
            first = len(promised)
            for spec in op_graph.specs:
                promised.append(Storage(backend, spec, None, self, len(promised)))
            return promised[first:]

    def adopt(self, holder: Holder) -> None:
        """Treats a tensor that was made just now as older than the tracer, so that it is updated in place."""
        self.writes[holder] = holder._held

    def assign(self, holder: Holder, new: Storage) -> bool:
        """Notes that `holder` is about to take `new`. Returns false if the write cannot be held back."""
        self.holders.append(weakref.ref(holder))
        old = self.writes.get(holder, holder._held)
        if old.tracer is self:
            return True
        is_older = old.version < self.born or holder in self.writes
        if is_older and old.spec == new.spec and old.backend is new.backend is self.backend:
            self.writes[holder] = old
            return True
        self.writes.pop(holder, None)
        self.undo.append(partial(holder._rewind, old, self.born))
        return False

    def defer(self, work: Callable[[], object], key: Hashable) -> DeferredWork:
        """Puts off `work`, whose calls must follow from those so far, from `gradient_graph` and from `key`.

        The caller lists what the work touches in the returned object. Under `dl.compile`, using any tensor's
        `grad` forces the work too.
        """
        deferred = self.deferred = self.deferred or DeferredWork()
        deferred.functions.append(work)
        deferred.key.append(key)
        return deferred

    def are_state(self, tensors: Sequence[Any]) -> bool:
        """Returns whether writes to these tensors would be made in place at the end, as deferring needs."""
        born, writes = self.born, self.writes
        return not [x for x in tensors if x._view is not None or (x._held.version > born and x not in writes)]

    def run_deferred(self) -> None:
        if (deferred := self.deferred) is not None:
            owner, self.deferred, self.owner = self.owner, None, None
            for work in deferred.functions:
                work()
            self.owner = owner

    def stop_deferring(self) -> None:
        """Notes that the gradient graph no longer shows all that a backward pass will do."""
        self.run_deferred()
        self.repeatable = False

    def producer_of(self, storage: Storage) -> tuple[OpGraph, list[Storage]] | None:
        """Returns the pending call that produces `storage`, with its inputs, or None if there is none."""
        end, by_slot = len(self.promised), [*self.promised, *reversed(self.inputs)]
        for op_graph, *slots in reversed(self.calls) if storage.tracer is self else ():
            end -= len(op_graph.specs)
            if end <= storage.slot:
                return op_graph, [by_slot[slot] for slot in slots]
        return None

    def propagate_taints(self) -> None:
        """Gives each pending result the union of its inputs' `taints`."""
        taints, results = self.taints, iter(self.promised)
        by_slot = [*self.promised, *reversed(self.inputs)]
        for op_graph, *slots in self.calls if taints else ():
            inherited = reduce(or_, (taints.get(by_slot[slot].version, 0) for slot in slots), 0)
            for result in islice(results, len(op_graph.specs)):
                taints.setdefault(result.version, inherited)

    def compute(self, storage: Storage) -> None:
        """Fills in a promised `storage`, unless another thread asks for state that is not written yet."""
        with self._lock:
            if storage.tracer is not self:  # Its thread has run it meanwhile.
                return
            if threading.get_ident() != self._thread and any(h._held is storage for h in list(self.writes)):
                raise UsageError(
                    "another thread is in the middle of a step that writes this tensor: read the model with "
                    "predict() or state_dict(), which wait for the step"
                )
            self._wanted = storage
            self.flush()

    def flush(self) -> None:
        """Runs the pending calls, because a value is being read.

        Tracing goes on afterwards (a graph break).
        """
        self.repeatable, self.has_read_values = False, True
        # Another thread cannot tell what this one is in the middle of, so it keeps every result.
        if self.is_transparent and threading.get_ident() == self._thread:
            self.run_deferred()
            needed = [self._wanted, *(holder._held for holder in self.writes)]
            slots = self._kept([storage for storage in needed if storage is not None])
        else:
            self.propagate_taints()
            slots = tuple(range(len(self.promised)))
        key = self._key(("part", slots))
        cached = self.cache.get(key)
        try:
            if self._is_admitted(cached):
                cached = cached or self._compile(key, slots, (), None)
                self._deliver(slots, cached.run(list(self.inputs), self.scalars))
            else:
                self._run_unfused(len(self.calls), slots)
        except Error as error:
            self._failure = error
            raise

    def finish(self, key: Hashable = None) -> Launch | None:
        """Runs the trace, and fills in the results that are still referenced. Returns None if it ran unfused.

        `key` covers whatever else the program depends on, such as `must_be_finite`.
        """
        with self._lock:
            if self._failure is not None:  # What was recorded beside the call that failed is lost.
                raise self._failure
            if not self.repeatable:
                self.run_deferred()
            if not self.is_transparent:
                return self._run_pending(key)
            self.must_be_finite.clear()
            self._keep_needed_contents()
            launch = self._run_pending(key) if self.calls or self.writes or self.deferred else None
            self.undo.clear()  # The call has taken effect, even if it goes on to raise.
            return launch

    def _run_pending(self, key: Hashable) -> Launch | None:
        launch = self._run_compiled(key, self._is_admitted)
        if launch is None:
            self.run_deferred()
            stop = len(self.calls) if self.update_start is None else self.update_start
            self._run_unfused(stop, (), self._state_slots())
            if self.calls or self.writes:
                self._is_logged, self._fingerprint = True, None
                self._run_compiled(key, lambda cached: True)
        return launch

    def _run_compiled(
        self, extra: Hashable, is_admitted: Callable[[CachedProgram | None], bool]
    ) -> Launch | None:
        kept, writes = self._kept(), self._write_slots()
        deferred = (*self.deferred.key, *self.gradient_graph) if self.deferred else ()
        key = self._key((kept, writes, extra, deferred))
        cached = self.cache.get(key)
        if cached is None and self.deferred and not self.compiles_deferred:
            self.run_deferred()
            return self._run_compiled(extra, is_admitted)
        if not is_admitted(cached):
            return None
        inputs, scalars = list(self.inputs), list(self.scalars)
        if cached is None:
            cached = self._compile_with_deferred(key, kept)
            self._deliver(cached.output_slots, cached.run(inputs, scalars))
        else:
            outputs = cached.run(inputs, scalars)
            for tensor, place, spec in cached.grads:
                tensor._set_grad(None if spec is None else Storage(self.backend, spec, outputs[place]))
            for node in self.deferred.spent_nodes if self.deferred else ():
                node.release()
            self._deliver(kept, outputs)
        return cached, inputs, scalars, kept

    def _compile_with_deferred(self, key: Hashable, kept: tuple[int, ...]) -> CachedProgram:
        given = len(self.calls), len(self.inputs), len(self.scalars)
        before = {tensor: tensor._grad for tensor in (self.deferred.grad_owners if self.deferred else ())}
        self.is_finishing = self.deferred is not None
        self.run_deferred()
        grads = []
        for tensor, old in before.items():
            if tensor._grad is None:
                grads.append((tensor, 0, None))
            elif tensor._grad is not old:
                grads.append((tensor, len(kept), tensor._grad._held.spec))
                kept += (self.slot_of(tensor._grad._held),)
        self.written.update({id(holder): holder for holder in self.writes})
        return self._compile(key, kept, self._write_slots(), self.failure_flag, given, grads)

    def pending(self) -> Recording:
        return Recording(self.calls, self.details, self.describe)

    def _is_admitted(self, cached: CachedProgram | None) -> bool:
        """Counts one run of the pending calls, and returns whether to compile them.

        `cached` is any cached program.
        """

        def measure() -> tuple[int, int]:
            size = len(self.inputs) + sum(1 + len(call[0].program.ops) for call in self.calls)
            moved = sum(s.spec.nbytes for s in self.inputs) + sum(sum(c[0].result_bytes) for c in self.calls)
            scale = _STEP_PER_FORWARD if self.deferred else 1
            return scale * size, scale * (size + moved // BYTES_PER_OP)

        if self.admission is None:
            return True
        self._fingerprint = None if cached is None else cached.fingerprint
        if self._fingerprint is None:
            # It holds only integers, which hash alike in every process.
            outline: list[Hashable] = [(call[0].fingerprint, call[1:]) for call in self.calls]
            if self.deferred:
                places = {parameter: place for place, parameter in enumerate(self.parameters)}
                outline += [x if type(x) is int else places.get(x, -1) for x in self.gradient_graph]
            self._fingerprint = hash(tuple(outline))
        return self.admission.admits(self._fingerprint, measure)

    def _run_unfused(self, stop: int, kept: Sequence[int], state: Sequence[StateSlots] = ()) -> None:
        """Runs the first `stop` calls one by one, and leaves the others pending."""
        pending, holders = self.pending(), self.holders
        inputs, scalars, outputs = (
            list(self.inputs),
            values_of(self.scalars),
            [self.promised[s] for s in kept],
        )
        by_slot, uses = [*self.promised, *reversed(inputs)], unfused.last_uses(pending, stop)
        if self.samples:
            check_fits(self.backend, unfused.peak_bytes(pending, uses), 0, self.samples)
        self._deliver((), ())
        unfused.run_calls(pending, by_slot, uses, self.backend, self.precision)
        self.holders, made = holders, sum(len(call[0].specs) for call in pending.calls[:stop])
        for (op_graph, *slots), details in zip(pending.calls[stop:], pending.details[stop:], strict=True):
            self.calls.append((op_graph, *(self.slot_of(by_slot[slot]) for slot in slots)))
            self.details.append(details)
            self.scalars += details[0]
            for storage in by_slot[made : (made := made + len(op_graph.specs))]:
                storage.tracer, storage.slot = self, len(self.promised)
                self.promised.append(storage)
        specs = [storage.spec for storage in inputs]

        @functools.cache
        def debug_info() -> DebugInfo:
            given = list(map(Value, specs))
            graph = inline(given, pending, len(pending.calls))
            return DebugInfo.of(
                Program(given, list(graph.scalars), [graph.values[s] for s in kept]), graph, state
            )

        if self._step_log is not None:
            self._step_log.append(
                Executed(debug_info, inputs, scalars, [storage.buffer for storage in outputs])
            )

    def _key(self, extra: Hashable) -> Hashable:
        specs = tuple([storage.spec for storage in self.inputs])
        return self.backend, self.failure_flag, self.precision, tuple(self.calls), specs, extra

    def _saved_for_later(self) -> list[Storage]:
        """Returns the values saved by the autograd nodes that outlive the pending calls."""
        spent = self.deferred.spent_nodes if self.deferred else ()
        nodes = [node for ref in self.nodes if (node := ref()) is not None and node not in spent]
        return [storage for node in nodes for storage in (*(node.saved or ()), *(node.inputs or ()))]

    def _kept(self, also: Sequence[Storage] = ()) -> tuple[int, ...]:
        """Returns the slots of the results that are still referenced, which become the program's outputs."""
        writes = self.writes
        held = [h._held for ref in self.holders if (h := ref()) is not None and h not in writes]
        held += self._saved_for_later() if self.nodes else ()
        return tuple({s.slot: 0 for s in (*held, *also) if s.tracer is self})

    def _keep_needed_contents(self) -> None:
        """Gives a written tensor a new buffer, if autograd needs its old contents or tracks the new."""
        saved = set(self._saved_for_later())
        for holder, old in list(self.writes.items()):
            node = getattr(holder, "_node", None)
            if old in saved or (node is not None and node.version > self.born):
                self.run_deferred()
                del self.writes[holder]
                self.undo.append(partial(holder._rewind, old, self.born))
                self.holders.append(weakref.ref(holder))

    def _write_slots(self) -> tuple[tuple[int, int], ...]:
        return tuple([(self.slot_of(old), self.slot_of(holder._held)) for holder, old in self.writes.items()])

    def _state_slots(self) -> list[StateSlots]:
        return [
            (self.must_be_finite[holder], self.slot_of(old), self.slot_of(holder._held))
            for holder, old in self.writes.items()
            if holder in self.must_be_finite
        ]

    def _deliver(self, slots: Sequence[int], buffers: Sequence[Buffer]) -> None:
        for slot, buffer in zip(slots, buffers, strict=False):
            self.promised[slot].buffer = buffer
        for storage in self.promised:
            storage.tracer = None
        self.recorded += len(self.calls)
        self.calls, self.details, self.scalars, self.promised, self.holders = [], [], [], [], []
        self.inputs, self.update_start, self._wanted = {}, None, None

    def _compile(
        self,
        key: Hashable,
        kept: Sequence[int],
        write_slots: Sequence[tuple[int, int]],
        failure_flag: FailureFlag | None,
        given: tuple[int, int, int] | None = None,
        grads: Sequence[tuple[Any, int, Spec | None]] = (),
    ) -> CachedProgram:
        """Compiles and caches the pending calls.

        `given` counts the calls, inputs and scalars not deferred.
        """
        calls_given, inputs_given, scalars_given = given or (
            len(self.calls),
            len(self.inputs),
            len(self.scalars),
        )
        record = [self.slot_of(storage) for storage in failure_flag.record] if failure_flag else []
        inputs = [Value(storage.spec) for storage in self.inputs]
        values, scalars, checks, _ = graph = inline(inputs, self.pending(), calls_given)
        writes = {values[target]: values[new] for target, new in write_slots}
        state = self._state_slots() if write_slots else []
        if failure_flag:
            step = Value(Spec((), INT64))
            scalars[step] = failure_flag.step
            finite = state_writes(graph, state)
            writes, checks = (
                failure_flag.gate(writes, checks, finite, [values[slot] for slot in record], step),
                [],
            )
        elif checks and writes:
            writes = unless_failed(writes, checks)
        invariant: set[Value] = set()
        if self.inference:
            invariant.update(v for v, s in zip(inputs, self.inputs, strict=True) if s.version < self.born)
            invariant.update(
                value for value, number in scalars.items() if not isinstance(number, RuntimeScalar)
            )
        outputs = [*(values[slot] for slot in kept), *verdicts(checks)]
        program = Program(inputs, list(scalars), outputs, writes, self.precision)
        compiled = Compiled(program, self.backend, invariant - writes.keys(), self.is_transparent)
        if self.samples:
            state_bytes = sum(target.spec.nbytes for target in writes)
            fetched = sum(self.backend.bytes_to_fetch(storage.buffer) for storage in self.inputs)
            check_fits(self.backend, compiled.working_bytes + fetched, state_bytes, self.samples)
        cached = CachedProgram(
            self.backend,
            compiled,
            checks,
            written=[position for position, value in enumerate(inputs) if value in writes],
            more_inputs=list(self.inputs)[inputs_given:],
            more_scalars=list(scalars.values())[scalars_given:],
            debug_info=DebugInfo.of(program, graph, state),
            step_log=self._step_log,
            output_slots=kept,
            grads=grads,
            fingerprint=self._fingerprint,
        )
        self.cache.add(key, cached)
        return cached
