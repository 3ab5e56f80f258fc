"""Recording: the one door that every operation goes through, and the tape behind it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from dlcore.backends.base import Backend, Buffer
from dlcore.ir import build
from dlcore.ir.dtypes import INT64
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.rewrite import copy_ops
from dlcore.program.compile import Compiled
from dlcore.program.guard import Guard
from dlcore.program.plan import Plan, PlanCache
from dlcore.program.routine import Check, Routine, verdicts
from dlcore.program.storage import Live, Number, Storage, next_stamp, values_of


class Holder(Protocol):
    """A tensor, as the tape sees it."""

    _storage: Storage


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
    the block without `finish` changes nothing.
    """

    def __init__(
        self,
        backend: Backend,
        plans: PlanCache,
        *,
        guard: Guard | None = None,
        inference: bool = False,
        describe: Callable[[Any], tuple[str, str]] = lambda owner: ("", ""),
    ) -> None:
        self.backend, self.plans, self.guard, self.inference = backend, plans, guard, inference
        self.describe = describe
        self.owner: Any = None  # the module that is running
        self.born = next_stamp()
        self.writes: dict[Holder, Storage] = {}  # each changed tensor's original storage
        # What gradients flow to. `repeatable` is false if that cannot be told from the calls and these.
        self.leaves: list[Any] = []
        self.repeatable = True
        self._clear()

    def _clear(self) -> None:
        self.calls: list[tuple[Any, ...]] = []  # a routine, then the slots of its inputs
        self.owners: list[Any] = []
        self.inputs: dict[Storage, int] = {}
        self.numbers: list[Number] = []
        self.promised: list[Storage] = []
        self.holders: list[weakref.ref[Holder]] = []

    def __enter__(self) -> Tape:
        self._outer, recording.tape = recording.tape, self
        return self

    def __exit__(self, *exception: object) -> None:
        recording.tape = self._outer
        for holder, original in self.writes.items():
            holder._storage = original
        self._deliver((), ())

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
        self.owners.append(self.owner)
        self.numbers += numbers
        backend, promised = self.backend, self.promised
        first = len(promised)
        for spec in routine.specs:
            promised.append(Storage(backend, spec, None, self, len(promised)))
        return promised[first:]

    def assign(self, holder: Holder, new: Storage, is_state: bool) -> bool:
        """Notes that `holder` is about to take `new`. True if the change will be written back in place."""
        self.holders.append(weakref.ref(holder))
        old = self.writes.get(holder, holder._storage)
        fits = old.spec == new.spec and old.backend is new.backend is self.backend
        if is_state and fits and old.stamp < self.born:
            self.writes[holder] = old
            return True
        self.writes.pop(holder, None)
        return False

    def flush(self) -> None:
        """Runs what has been recorded so far, because someone wants to read a value."""
        self.repeatable = False
        slots = tuple(range(len(self.promised)))
        key = self._key("part")
        plan = self.plans.get(key) or self._compile(key, slots, (), len(self.inputs), len(self.numbers), None)
        self._deliver(slots, plan.run(list(self.inputs), self.numbers))

    def finish(self, tail: Callable[[], None] | None = None, tail_key: Hashable = None) -> Plan:
        """Runs the program, and fills in the tensors that someone still holds.

        `tail` records the rest of the step. It is skipped when its calls follow from the ones before it
        and from `tail_key`, and a plan for those exists.
        """
        if tail is not None and not self.repeatable:
            tail()
            tail = None
        kept, writes = self._kept(), self._write_slots()
        key = self._key((kept, writes, tail_key, *map(id, self.leaves if tail else ())))
        inputs, numbers = list(self.inputs), list(self.numbers)
        plan = self.plans.get(key)
        if plan is None:
            if tail is not None:
                tail()
            plan = self._compile(key, kept, self._write_slots(), len(inputs), len(numbers), self.guard)
        self.arguments = inputs, numbers
        self.kept = kept
        self._deliver(kept, plan.run(inputs, numbers))
        return plan

    def _key(self, extra: Hashable) -> Hashable:
        return self.backend, self.guard, tuple(self.calls), tuple(s.spec for s in self.inputs), extra

    def _kept(self) -> tuple[int, ...]:
        holders = [holder for ref in self.holders if (holder := ref()) is not None]
        return tuple(
            {h._storage.slot: 0 for h in holders if h._storage.tape is self and h not in self.writes}
        )

    def _write_slots(self) -> tuple[tuple[int, int], ...]:
        return tuple(
            (self.slot_of(old), self.slot_of(holder._storage)) for holder, old in self.writes.items()
        )

    def _deliver(self, slots: Sequence[int], buffers: Sequence[Buffer]) -> None:
        for slot, buffer in zip(slots, buffers, strict=False):
            self.promised[slot].buffer = buffer
        for storage in self.promised:
            storage.tape = None
        self._clear()

    def _compile(
        self,
        key: Hashable,
        kept: Sequence[int],
        write_slots: Sequence[tuple[int, int]],
        inputs_given: int,
        numbers_given: int,
        guard: Guard | None,
    ) -> Plan:
        record = [self.slot_of(storage) for storage in guard.record] if guard else []
        inputs = [Value(storage.spec) for storage in self.inputs]
        values, numbers, checks = self._splice(inputs)
        writes = {values[target]: values[new] for target, new in write_slots}
        if guard:
            self.numbers.append(guard.step)
            numbers.append(Value(Spec((), INT64)))
            writes, checks = guard.gate(writes, checks, [values[slot] for slot in record], numbers[-1]), []
        steady: set[Value] = set()
        if self.inference:
            steady.update(v for v, s in zip(inputs, self.inputs, strict=True) if s.stamp < self.born)
            steady.update(v for v, n in zip(numbers, self.numbers, strict=True) if not isinstance(n, Live))
        program = Program(inputs, numbers, [*(values[slot] for slot in kept), *verdicts(checks)], writes)
        plan = Plan(
            self.backend,
            Compiled(program, self.backend, steady - writes.keys()),
            checks,
            written=[position for position, value in enumerate(inputs) if value in writes],
            more_inputs=list(self.inputs)[inputs_given:],
            more_numbers=self.numbers[numbers_given:],
            keep_alive=list(self.leaves),
        )
        self.plans.add(key, plan)
        return plan

    def _splice(self, inputs: list[Value]) -> tuple[dict[int, Value], list[Value], list[Check]]:
        """Joins the routines into one graph: the value in each slot, the numbers, and the checks."""
        values = {~position: value for position, value in enumerate(inputs)}
        numbers: list[Value] = []
        checks: list[Check] = []
        for (routine, *slots), owner in zip(self.calls, self.owners, strict=True):
            program, layer = routine.program, self.describe(owner)
            mapping = {
                v: build.view(values[slot], v.shape) for v, slot in zip(program.inputs, slots, strict=True)
            }
            mapping |= {number: Value(number.spec) for number in program.numbers}
            numbers += [mapping[number] for number in program.numbers]
            copy_ops(program.ops, mapping, origin=layer[0])
            for output in routine.outputs:
                values[len(values) - len(inputs)] = mapping.get(output, output)
            checks += [
                check._replace(
                    failed=mapping[check.failed], detail=mapping.get(check.detail, check.detail), layer=layer
                )
                for check in routine.checks
            ]
        return values, numbers, checks
