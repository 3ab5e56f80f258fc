"""Recording: the one door that every operation goes through, and the tape behind it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial, reduce
from itertools import islice
from operator import or_
from typing import Any, NamedTuple, Protocol

from dlcore.backends.base import Backend, Buffer
from dlcore.errors import UsageError
from dlcore.ir.dtypes import INT64
from dlcore.ir.graph import Program, Spec, Value
from dlcore.program import unfused
from dlcore.program.admission import BYTES_PER_OP, Admission
from dlcore.program.compile import Compiled
from dlcore.program.finite_check import StateName
from dlcore.program.footprint import check_fits
from dlcore.program.guard import Guard
from dlcore.program.journal import Anatomy, Executed, StateSlots, state_writes
from dlcore.program.plan import Plan, PlanCache
from dlcore.program.routine import Routine, verdicts
from dlcore.program.splice import Describe, Recording, splice
from dlcore.program.storage import Live, Number, Storage, next_stamp, values_of

_STEP_PER_FORWARD = 4  # A forward pass's backward pass and update have about three times its operations.


class Holder(Protocol):
    """A tensor, as the tape sees it."""

    _held: Storage  # what it last read, which for a view may be outdated

    @property
    def _storage(self) -> Storage: ...

    def _rewind(self, storage: Storage, since: int) -> None:
        """Takes `storage` back, and forgets any history that is younger than the stamp `since`."""


class Run(NamedTuple):
    """What a tape ran, with all that it takes to run it again."""

    plan: Plan
    inputs: list[Storage]
    numbers: list[Number]
    kept: tuple[int, ...]  # the slot of each output


class _Extent(NamedTuple):
    """How much of a program is recorded anew for each run."""

    calls: int
    inputs: int
    numbers: int


class _Recording(threading.local):
    tape: Tape | None = None


recording = _Recording()


def call(routine: Routine, backend: Backend, inputs: list[Storage], numbers: list[Number]) -> list[Storage]:
    """Runs a routine now or, if this thread is recording, promises its results."""
    tape = recording.tape
    if tape is not None and tape.backend is backend:
        return tape.append(routine, inputs, numbers)
    return routine.run(backend, inputs, values_of(numbers) if numbers else ())


class Tape:
    """Collects calls inside a `with` block; `finish` runs them as one program.

    Each value has a slot: results count up from 0, and inputs from outside count down from -1.
    Changes to tensors that are older than the tape are held back until the program's end, so leaving
    the block with an exception changes nothing.
    """

    def __init__(
        self,
        backend: Backend,
        plans: PlanCache,
        *,
        guard: Guard | None = None,
        admission: Admission | None = None,
        inference: bool = False,
        samples: int = 0,
        precision: str = "float32",
        describe: Describe = lambda owners: [("", "")] * len(owners),
    ) -> None:
        self.backend, self.plans, self.guard, self.inference = backend, plans, guard, inference
        self._journal = guard.journal if guard and not inference else None
        self.admission = admission  # Without it, every recording is compiled.
        self.describe, self.precision = describe, precision
        self.samples = samples  # in the batch, if it records one
        self.owner: Any = None  # the module that is running
        self.born = next_stamp()
        self.writes: dict[Holder, Storage] = {}  # each changed tensor's original storage
        self.must_be_finite: dict[Holder, StateName] = {}  # Under a guard, an overflow here fails the step.
        # Where gradients flow, which the calls do not show. `repeatable` is false if even this does not.
        self.gradient_graph: list[Hashable] = []  # numbers and parameters
        self.parameters: Sequence[Any] = ()  # those that the tail may update
        self.node_numbers: dict[int, int] = {}  # by the stamp of each node of that graph
        self.repeatable = True
        self.undo: list[Callable[[], object]] = []  # for changes that cannot be held back
        # Bit masks by a storage's stamp, which tell what a value was computed from: see `propagate_taints`.
        self.taints: dict[int, int] = {}
        self.on_quotient: Callable[[Any, Any], Any] | None = (
            None  # (quotient, divisor) -> the quotient to use
        )
        self._outer, self._thread = recording.tape, threading.get_ident()
        # The part that has not run yet.
        self.calls: list[tuple[Any, ...]] = []  # a routine, then the slots of its inputs
        self.details: list[tuple[list[Number], Any]] = []  # each call's numbers and module
        self.inputs: dict[Storage, int] = {}
        self.numbers: list[Number] = []
        self.promised: list[Storage] = []
        self.holders: list[Callable[[], Holder | None]] = []  # mostly weak references
        # The calls from here on are compiled, though the others are not.
        self.update_start: int | None = None

    def __enter__(self) -> Tape:
        self._outer, recording.tape = recording.tape, self
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        recording.tape = self._outer
        for holder, original in self.writes.items():
            holder._rewind(original, self.born)
        for undo in reversed(self.undo) if failure else ():
            undo()
        self._deliver((), ())

    def run[T](self, record: Callable[[], T]) -> T:
        """Calls `record` inside the block. If an interrupt cuts the block's end short, that is repeated."""
        try:
            with self:
                return record()
        except BaseException as error:
            self.__exit__(type(error))
            raise

    def slot_of(self, storage: Storage) -> int:
        if storage.tape is self:
            return storage.slot
        slot = self.inputs.get(storage)
        if slot is None:
            storage.ready()
            slot = self.inputs[storage] = ~len(self.inputs)
        return slot

    def append(self, routine: Routine, inputs: list[Storage], numbers: list[Number]) -> list[Storage]:
        self.calls.append((routine, *map(self.slot_of, inputs)))
        self.details.append((numbers, self.owner))
        self.numbers += numbers
        backend, promised = self.backend, self.promised
        first = len(promised)
        for spec in routine.specs:
            promised.append(Storage(backend, spec, None, self, len(promised)))
        return promised[first:]

    def adopt(self, holder: Holder) -> None:
        """Treats a tensor that was made just now as older than the tape, so that it is updated in place."""
        self.writes[holder] = holder._held

    def assign(self, holder: Holder, new: Storage) -> bool:
        """Notes that `holder` is about to take `new`. False if it gives up storage that a replay may read."""
        self.holders.append(weakref.ref(holder))
        old = self.writes.get(holder, holder._held)
        if old.tape is self:
            return True
        is_older = old.stamp < self.born or holder in self.writes
        if is_older and old.spec == new.spec and old.backend is new.backend is self.backend:
            self.writes[holder] = old
            return True
        self.writes.pop(holder, None)
        self.undo.append(partial(holder._rewind, old, self.born))
        return False

    def producer_of(self, storage: Storage) -> tuple[Routine, list[Storage]] | None:
        """The pending call that gives `storage`, with its inputs. None for a value that exists already."""
        end, by_slot = len(self.promised), [*self.promised, *reversed(self.inputs)]
        for routine, *slots in reversed(self.calls) if storage.tape is self else ():
            end -= len(routine.specs)
            if end <= storage.slot:
                return routine, [by_slot[slot] for slot in slots]
        return None

    def propagate_taints(self) -> None:
        """Gives each pending result the union of its inputs' `taints`."""
        taints, results = self.taints, iter(self.promised)
        by_slot = [*self.promised, *reversed(self.inputs)]
        for routine, *slots in self.calls if taints else ():
            inherited = reduce(or_, (taints.get(by_slot[slot].stamp, 0) for slot in slots), 0)
            for result in islice(results, len(routine.specs)):
                taints.setdefault(result.stamp, inherited)

    def compute(self, storage: Storage) -> None:
        """Fills in a promised `storage`, unless another thread asks for state that is not written yet."""
        if threading.get_ident() != self._thread and any(h._held is storage for h in list(self.writes)):
            raise UsageError(
                "another thread is in the middle of a step that writes this tensor: read the model with "
                "predict() or state_dict(), which wait for the step"
            )
        self.flush()

    def flush(self) -> None:
        """Runs what has been recorded so far, because someone wants to read a value."""
        self.repeatable = False
        self.propagate_taints()
        slots = tuple(range(len(self.promised)))
        if not self._is_admitted(has_tail=False):
            self._run_unfused(len(self.calls), slots)
            return
        key = self._key("part")
        plan = self.plans.get(key) or self._compile(key, slots, (), None)
        self._deliver(slots, plan.run(list(self.inputs), self.numbers))

    def finish(self, tail: Callable[[], None] | None = None, tail_key: Hashable = None) -> Run | None:
        """Runs the program, and fills in the tensors that someone still holds. None if it ran unfused.

        `tail` records the rest of the step. It is skipped when its calls follow from the ones before it,
        `gradient_graph` and `tail_key`, and a plan for those exists.
        """
        if tail is not None and not self.repeatable:
            tail()
            tail = None
        if self._is_admitted(has_tail=tail is not None):
            return self.run_compiled(tail, tail_key)
        if tail is not None:
            tail()
        self._run_unfused(
            len(self.calls) if self.update_start is None else self.update_start, (), self._state_slots()
        )
        if self.calls or self.writes:
            self._journal = None  # It has the whole step already.
            self.run_compiled(None, tail_key)
        return None

    def run_compiled(self, tail: Callable[[], None] | None = None, tail_key: Hashable = None) -> Run:
        """Finishes as one program, whether or not that pays."""
        kept, writes = self._kept(), self._write_slots()
        key = self._key((kept, writes, tail_key, *(self.gradient_graph if tail else ())))
        inputs, numbers = list(self.inputs), list(self.numbers)
        plan = self.plans.get(key)
        if plan is None:
            given = _Extent(len(self.calls), len(inputs), len(numbers))
            if tail is not None:
                tail()
            plan = self._compile(key, kept, self._write_slots(), self.guard, given)
        self._deliver(kept, plan.run(inputs, numbers))
        return Run(plan, inputs, numbers, kept)

    def pending(self) -> Recording:
        return Recording(self.calls, self.details, self.describe)

    def _is_admitted(self, has_tail: bool) -> bool:
        def measure() -> tuple[int, int]:
            size = len(self.inputs) + sum(1 + len(call[0].program.ops) for call in self.calls)
            moved = sum(s.spec.nbytes for s in self.inputs) + sum(sum(c[0].result_bytes) for c in self.calls)
            scale = _STEP_PER_FORWARD if has_tail else 1
            return scale * size, scale * (size + moved // BYTES_PER_OP)

        if self.admission is None:
            return True
        # Of whole numbers alone, which hash alike in every process.
        outline: list[Hashable] = [(call[0].fingerprint, call[1:]) for call in self.calls]
        if has_tail:
            places = {parameter: place for place, parameter in enumerate(self.parameters)}
            outline += [x if type(x) is int else places.get(x, -1) for x in self.gradient_graph]
        return self.admission.admits(hash(tuple(outline)), measure)

    def _run_unfused(self, stop: int, kept: Sequence[int], state: Sequence[StateSlots] = ()) -> None:
        """Runs the first `stop` calls one by one, and leaves the others pending."""
        pending, holders = self.pending(), self.holders
        inputs, numbers, outputs = (
            list(self.inputs),
            values_of(self.numbers),
            [self.promised[s] for s in kept],
        )
        by_slot, uses = [*self.promised, *reversed(inputs)], unfused.last_uses(pending, stop)
        if self.samples:
            check_fits(self.backend, unfused.peak_bytes(pending, uses), 0, self.samples)
        self._deliver((), ())
        unfused.run_calls(pending, by_slot, uses, self.backend, self.precision)
        self.holders, made = holders, sum(len(call[0].specs) for call in pending.calls[:stop])
        for (routine, *slots), details in zip(pending.calls[stop:], pending.details[stop:], strict=True):
            self.calls.append((routine, *(self.slot_of(by_slot[slot]) for slot in slots)))
            self.details.append(details)
            self.numbers += details[0]
            for storage in by_slot[made : (made := made + len(routine.specs))]:
                storage.tape, storage.slot = self, len(self.promised)
                self.promised.append(storage)
        specs = [storage.spec for storage in inputs]

        @cache
        def anatomy() -> Anatomy:
            given = list(map(Value, specs))
            graph = splice(given, pending, len(pending.calls))
            return Anatomy.of(
                Program(given, list(graph.numbers), [graph.values[s] for s in kept]), graph, state
            )

        if self._journal is not None:
            self._journal.append(Executed(anatomy, inputs, numbers, [storage.buffer for storage in outputs]))

    def _key(self, extra: Hashable) -> Hashable:
        return self.backend, self.guard, tuple(self.calls), tuple(s.spec for s in self.inputs), extra

    def _kept(self) -> tuple[int, ...]:
        holders = [holder for ref in self.holders if (holder := ref()) is not None]
        return tuple({h._held.slot: 0 for h in holders if h._held.tape is self and h not in self.writes})

    def _write_slots(self) -> tuple[tuple[int, int], ...]:
        return tuple((self.slot_of(old), self.slot_of(holder._held)) for holder, old in self.writes.items())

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
            storage.tape = None
        self.calls, self.details, self.numbers, self.promised, self.holders = [], [], [], [], []
        self.inputs, self.update_start = {}, None

    def _compile(
        self,
        key: Hashable,
        kept: Sequence[int],
        write_slots: Sequence[tuple[int, int]],
        guard: Guard | None,
        given: _Extent | None = None,
    ) -> Plan:
        given = given or _Extent(len(self.calls), len(self.inputs), len(self.numbers))
        record = [self.slot_of(storage) for storage in guard.record] if guard else []
        inputs = [Value(storage.spec) for storage in self.inputs]
        values, numbers, checks, _ = graph = splice(inputs, self.pending(), given.calls)
        writes = {values[target]: values[new] for target, new in write_slots}
        state = self._state_slots() if write_slots else []
        if guard:
            step = Value(Spec((), INT64))
            numbers[step] = guard.step
            finite = state_writes(graph, state)
            writes, checks = guard.gate(writes, checks, finite, [values[slot] for slot in record], step), []
        steady: set[Value] = set()
        if self.inference:
            steady.update(v for v, s in zip(inputs, self.inputs, strict=True) if s.stamp < self.born)
            steady.update(value for value, number in numbers.items() if not isinstance(number, Live))
        outputs = [*(values[slot] for slot in kept), *verdicts(checks)]
        program = Program(inputs, list(numbers), outputs, writes, self.precision)
        compiled = Compiled(program, self.backend, steady - writes.keys())
        if self.samples:
            state_bytes = sum(target.spec.nbytes for target in writes)
            fetched = sum(self.backend.bytes_to_fetch(storage.buffer) for storage in self.inputs)
            check_fits(self.backend, compiled.working_bytes + fetched, state_bytes, self.samples)
        plan = Plan(
            self.backend,
            compiled,
            checks,
            written=[position for position, value in enumerate(inputs) if value in writes],
            more_inputs=list(self.inputs)[given.inputs :],
            more_numbers=list(numbers.values())[given.numbers :],
            anatomy=Anatomy.of(program, graph, state),
            journal=self._journal,
        )
        self.plans.add(key, plan)
        return plan
