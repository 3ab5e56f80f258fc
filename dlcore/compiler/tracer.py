"""Recording: the one door that every operation goes through, and the tracer behind it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial, reduce
from itertools import islice
from operator import or_
from typing import Any, NamedTuple, Protocol

from dlcore.backends.base import Backend, Buffer
from dlcore.compiler import unfused
from dlcore.compiler.admission import BYTES_PER_OP, Admission
from dlcore.compiler.bind import Compiled
from dlcore.compiler.failure_flag import FailureFlag
from dlcore.compiler.finite_check import StateName
from dlcore.compiler.footprint import check_fits
from dlcore.compiler.inline import Describe, Recording, inline
from dlcore.compiler.op_graph import OpGraph, verdicts
from dlcore.compiler.plan import Plan, PlanCache
from dlcore.compiler.step_log import DebugInfo, Executed, StateSlots, state_writes
from dlcore.compiler.storage import RuntimeScalar, Scalar, Storage, next_version, values_of
from dlcore.context import context
from dlcore.errors import UsageError
from dlcore.ir.dtypes import INT64
from dlcore.ir.graph import Program, Spec, Value

_STEP_PER_FORWARD = 4  # A forward pass's backward pass and update have about three times its operations.


class Holder(Protocol):
    """A tensor, as the tracer sees it."""

    _held: Storage  # what it last read, which for a view may be outdated

    @property
    def _storage(self) -> Storage: ...

    def _rewind(self, storage: Storage, since: int) -> None:
        """Takes `storage` back, and forgets any history that is younger than the version `since`."""


class Run(NamedTuple):
    """What a tracer ran, with all that it takes to run it again."""

    plan: Plan
    inputs: list[Storage]
    scalars: list[Scalar]
    kept: tuple[int, ...]  # the slot of each output


class _Extent(NamedTuple):
    """How much of a program is recorded anew for each run."""

    calls: int
    inputs: int
    scalars: int


def call(op_graph: OpGraph, backend: Backend, inputs: list[Storage], scalars: list[Scalar]) -> list[Storage]:
    """Runs a op graph now or, if this thread is recording, promises its results."""
    tracer = context.tracer
    if tracer is not None and tracer.backend is backend:
        return tracer.append(op_graph, inputs, scalars)
    return op_graph.run(backend, inputs, values_of(scalars) if scalars else ())


class Tracer:
    """Collects calls inside a `with` block; `finish` runs them as one program.

    Each value has a slot: results count up from 0, and inputs from outside count down from -1.
    Changes to tensors that are older than the tracer are held back until the program's end, so leaving
    the block with an exception changes nothing.
    """

    def __init__(
        self,
        backend: Backend,
        plans: PlanCache,
        *,
        failure_flag: FailureFlag | None = None,
        admission: Admission | None = None,
        inference: bool = False,
        samples: int = 0,
        precision: str = "float32",
        describe: Describe = lambda owners: [("", "")] * len(owners),
    ) -> None:
        self.backend, self.plans, self.failure_flag, self.inference = backend, plans, failure_flag, inference
        self._step_log = failure_flag.step_log if failure_flag and not inference else None
        self.admission = admission  # Without it, every recording is compiled.
        self.describe, self.precision = describe, precision
        self.samples = samples  # in the batch, if it records one
        self.owner: Any = None  # the module that is running
        self.born = next_version()
        self.writes: dict[Holder, Storage] = {}  # each changed tensor's original storage
        self.must_be_finite: dict[Holder, StateName] = {}  # Under a guard, an overflow here fails the step.
        # Where gradients flow, which the calls do not show. `repeatable` is false if even this does not.
        self.gradient_graph: list[Hashable] = []  # numbers and parameters
        self.parameters: Sequence[Any] = ()  # those that the tail may update
        self.node_numbers: dict[int, int] = {}  # by the version of each node of that graph
        self.repeatable = True
        self.undo: list[Callable[[], object]] = []  # for changes that cannot be held back
        # Bit masks by a storage's version, which tell what a value was computed from: see `propagate_taints`.
        self.taints: dict[int, int] = {}
        self.on_quotient: Callable[[Any, Any], Any] | None = (
            None  # (quotient, divisor) -> the quotient to use
        )
        self._outer, self._thread = context.tracer, threading.get_ident()
        # The part that has not run yet.
        self.calls: list[tuple[Any, ...]] = []  # a op graph, then the slots of its inputs
        self.details: list[tuple[list[Scalar], Any]] = []  # each call's numbers and module
        self.inputs: dict[Storage, int] = {}
        self.scalars: list[Scalar] = []
        self.promised: list[Storage] = []
        self.holders: list[Callable[[], Holder | None]] = []  # mostly weak references
        # The calls from here on are compiled, though the others are not.
        self.update_start: int | None = None

    def __enter__(self) -> Tracer:
        self._outer, context.tracer = context.tracer, self
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        context.tracer = self._outer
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
        if storage.tracer is self:
            return storage.slot
        slot = self.inputs.get(storage)
        if slot is None:
            storage.ready()
            slot = self.inputs[storage] = ~len(self.inputs)
        return slot

    def append(self, op_graph: OpGraph, inputs: list[Storage], scalars: list[Scalar]) -> list[Storage]:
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
        """Notes that `holder` is about to take `new`. False if it gives up storage that a replay may read."""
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

    def producer_of(self, storage: Storage) -> tuple[OpGraph, list[Storage]] | None:
        """The pending call that gives `storage`, with its inputs. None for a value that exists already."""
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
        self._deliver(slots, plan.run(list(self.inputs), self.scalars))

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
            self._step_log = None  # It has the whole step already.
            self.run_compiled(None, tail_key)
        return None

    def run_compiled(self, tail: Callable[[], None] | None = None, tail_key: Hashable = None) -> Run:
        """Finishes as one program, whether or not that pays."""
        kept, writes = self._kept(), self._write_slots()
        key = self._key((kept, writes, tail_key, *(self.gradient_graph if tail else ())))
        inputs, scalars = list(self.inputs), list(self.scalars)
        plan = self.plans.get(key)
        if plan is None:
            given = _Extent(len(self.calls), len(inputs), len(scalars))
            if tail is not None:
                tail()
            plan = self._compile(key, kept, self._write_slots(), self.failure_flag, given)
        self._deliver(kept, plan.run(inputs, scalars))
        return Run(plan, inputs, scalars, kept)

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

        @cache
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
        return self.backend, self.failure_flag, tuple(self.calls), tuple(s.spec for s in self.inputs), extra

    def _kept(self) -> tuple[int, ...]:
        holders = [holder for ref in self.holders if (holder := ref()) is not None]
        return tuple({h._held.slot: 0 for h in holders if h._held.tracer is self and h not in self.writes})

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
            storage.tracer = None
        self.calls, self.details, self.scalars, self.promised, self.holders = [], [], [], [], []
        self.inputs, self.update_start = {}, None

    def _compile(
        self,
        key: Hashable,
        kept: Sequence[int],
        write_slots: Sequence[tuple[int, int]],
        failure_flag: FailureFlag | None,
        given: _Extent | None = None,
    ) -> Plan:
        given = given or _Extent(len(self.calls), len(self.inputs), len(self.scalars))
        record = [self.slot_of(storage) for storage in failure_flag.record] if failure_flag else []
        inputs = [Value(storage.spec) for storage in self.inputs]
        values, scalars, checks, _ = graph = inline(inputs, self.pending(), given.calls)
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
        invariant: set[Value] = set()
        if self.inference:
            invariant.update(v for v, s in zip(inputs, self.inputs, strict=True) if s.version < self.born)
            invariant.update(
                value for value, number in scalars.items() if not isinstance(number, RuntimeScalar)
            )
        outputs = [*(values[slot] for slot in kept), *verdicts(checks)]
        program = Program(inputs, list(scalars), outputs, writes, self.precision)
        compiled = Compiled(program, self.backend, invariant - writes.keys())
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
            more_scalars=list(scalars.values())[given.scalars :],
            debug_info=DebugInfo.of(program, graph, state),
            step_log=self._step_log,
        )
        self.plans.add(key, plan)
        return plan
