"""Binds a plan to memory, and runs it: as a flat list of launches over the arena, or as a CUDA graph."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial, singledispatch
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.base import AllocationError
from dlcore.backends.cuda.lowering.plan import AllReduceCall, CudnnCall, GemmCall, Launch, Plan, Slot
from dlcore.backends.cuda.runtime.arena import ALIGNMENT, ArenaLayout
from dlcore.backends.cuda.runtime.device import Array, Device
from dlcore.backends.cuda.runtime.graphs import CapturePolicy, Graph, GraphOutput, MovingInput, Segment
from dlcore.backends.cuda.runtime.queue import Queue
from dlcore.backends.cuda.runtime.staging import InputStaging, Part, split_batch
from dlcore.backends.memory import Lifetime, NumberPacker, plan_arena
from dlcore.backends.rows import Rows
from dlcore.errors import DeviceError
from dlcore.ir.graph import Program

_MAX_ROUTES = 4
# A replay copies each output and each input that keeps moving, which pays if it saves this many launches.
_LAUNCHES_PER_COPY = 2


@singledispatch
def caller(step: Any, device: Device) -> Callable[[list[Any]], None]:
    """Returns the function that queues a step of a plan, given the values of its `arguments`.

    Steps other than launches and library calls may involve other processes. So they stay outside graphs
    and are skipped when a graph is verified, which means that they must work in place.
    """
    raise NotImplementedError(type(step).__name__)


@caller.register
def _launch(step: Launch, device: Device) -> Callable[[list[Any]], None]:
    return partial(device.launch, step.kernel, step.extent)


@caller.register
def _product(step: GemmCall, device: Device) -> Callable[[list[Any]], None]:
    return lambda arrays: device.gemm(step.gemm, *arrays)


@caller.register
def _convolution(step: CudnnCall, device: Device) -> Callable[[list[Any]], None]:
    return lambda arrays: device.convolve(step.engine, *arrays)


@caller.register
def _sum_over_ranks(step: AllReduceCall, device: Device) -> Callable[[list[Any]], None]:
    return lambda arrays: device.all_reduce(*arrays)


class _Call(NamedTuple):
    function: Callable[[list[Any]], None]
    arguments: list[Slot | np.generic]
    can_capture: bool

    def on(self, arrays: dict[Slot, Array]) -> Segment:
        values = [arrays[given] if isinstance(given, Slot) else given for given in self.arguments]
        return Segment(partial(self.function, values), self.can_capture)


def _calls(steps: Sequence[Any], device: Device) -> list[_Call]:
    return [
        _Call(caller(step, device), step.arguments, isinstance(step, Launch | GemmCall | CudnnCall))
        for step in steps
    ]


class _Variant:
    """A program specialised to where its batch comes from: the host, or given datasets on the device."""

    def __init__(
        self, layout: ArenaLayout, staging: InputStaging, calls: list[_Call], resident: list[Slot]
    ) -> None:
        self.layout, self.staging, self.calls = layout, staging, calls
        self.resident = resident  # the inputs that are on the device already
        self.policy = CapturePolicy()


class BoundProgram:
    """A runnable program. It launches kernel by kernel, and one that keeps being repeated becomes a graph."""

    def __init__(self, program: Program, plan: Plan, queue: Queue) -> None:
        self._queue, self._packer = queue, NumberPacker(program.scalars)
        self._inputs, self._scalars, self._outputs = (
            [plan.slot(value) for value in values]
            for values in (program.inputs, program.scalars, program.outputs)
        )
        self._written = {plan.slot(value) for value in program.writes}
        self._layout = _lay_out(plan, {*self._inputs, *self._scalars, *self._outputs, *plan.tables})
        self._constants = {slot: queue.upload(table) for slot, table in plan.tables.items()}
        self.table_bytes = sum(slot.nbytes for slot in plan.tables)
        self._calls = _calls(plan.steps, queue.device)
        self._variants: dict[Hashable, _Variant] = {}
        self.is_repeated = False  # A program that takes a batch from the host always counts as such.
        self._last_outputs: dict[Slot, weakref.ref[Array]] = {}  # of one that `is_repeated`

    @property
    def bytes_needed(self) -> int:
        return self._layout.nbytes + sum(slot.nbytes for slot in self._outputs)

    def __call__(self, inputs: Sequence[Any], scalars: Sequence[float]) -> list[Array]:
        return self._queue.run(self._run, inputs, self._packer.pack(*scalars))

    def _run(self, inputs: Sequence[Any], scalars: bytes) -> list[Array]:
        """Runs once. It allocates before the first launch, so running out of memory changes no input."""
        device, arena = self._queue.device, self._queue.arena
        batch, resident = split_batch(inputs)
        variant = self._variant(batch)
        try:
            if batch or self.is_repeated:
                addresses, graph = device.addresses(resident), arena.graphs.get(variant)
                if graph is not None and graph.fits(addresses):
                    variant.policy.note_replay()
                    return graph.run(scalars, batch, resident)
                moving = variant.policy.note_eager_run(addresses)
                if moving is not None and (graph := self._capture(variant, moving, scalars, batch, resident)):
                    return graph.run(scalars, batch, resident)
            arrays = self._arrays(variant, variant.layout, batch, resident)
            outputs = [device.allocate(slot.size, slot.dtype) for slot in self._outputs]
            variant.staging.send(device, arrays, scalars, batch)
        except AllocationError as error:
            error.needed = variant.layout.nbytes + sum(slot.nbytes for slot in self._outputs)
            error.needed += sum(
                device.bytes_to_send(part.nbytes) for part in batch if isinstance(part, np.ndarray)
            )
            raise
        arrays.update(zip(self._outputs, outputs, strict=True))
        if self.is_repeated:
            self._last_outputs = dict(zip(self._outputs, map(weakref.ref, outputs), strict=True))
        for function, arguments, _ in variant.calls:
            function([arrays[given] if type(given) is Slot else given for given in arguments])
        return outputs

    def _variant(self, batch: list[Part]) -> _Variant:
        device = self._queue.device
        key = tuple(
            (*device.addresses([part.table.buffer]), part.table.nbytes, len(part))
            if type(part) is Rows
            else None
            for part in batch
        )
        if key not in self._variants:
            if len(self._variants) >= _MAX_ROUTES:
                del self._variants[next(iter(self._variants))]
            layout = self._layout.copy()
            staging = InputStaging(layout, self._scalars, self._inputs, batch)
            calls = _calls(staging.steps, device) + self._calls
            self._variants[key] = _Variant(layout, staging, calls, self._inputs[len(batch) :])
        return self._variants[key]

    def _arrays(
        self, variant: _Variant, layout: ArenaLayout, batch: list[Part], resident: Sequence[Array]
    ) -> dict[Slot, Array]:
        scratch = self._queue.arena.arrays(layout)  # First: it may fail, and tables must then be free to go.
        tables = (part.table.buffer for part in batch if isinstance(part, Rows))
        given = dict(zip([*variant.staging.tables, *variant.resident], [*tables, *resident], strict=True))
        return given | self._constants | scratch

    def _capture(
        self,
        variant: _Variant,
        moving: list[int],
        scalars: bytes,
        batch: list[Part],
        resident: Sequence[Array],
    ) -> Graph | None:
        """Captures and verifies a graph, with the outputs and the `moving` inputs staged in the arena."""
        queue, layout = self._queue, variant.layout.copy()
        # What the caller has dropped by the next run, as `zero_grad` does gradients, needs no copy.
        direct = {slot for slot, output in self._last_outputs.items() if output() is None and slot.size}
        copied = [slot for slot in self._outputs if slot not in direct]
        if _LAUNCHES_PER_COPY * (len(moving) + len(copied)) > len(variant.calls):
            return None
        for slot in (*copied, *(variant.resident[index] for index in moving)):
            layout.append(slot)
        whole = layout.span(0)
        try:
            with suppress(AllocationError):  # Eager launches need less.
                arrays = self._arrays(variant, layout, batch, resident)
                scratch = queue.arena.arrays(layout)
                moving_inputs = [
                    MovingInput(
                        index, arrays[variant.resident[index]], variant.resident[index] in self._written
                    )
                    for index in moving
                ]
                arrays |= {slot: queue.device.allocate(slot.size, slot.dtype) for slot in direct}
                outputs = [GraphOutput(slot, arrays[slot], slot in direct) for slot in self._outputs]
                send = partial(variant.staging.send, queue.device, scratch)
                graph = Graph(queue.device, queue.device.addresses(resident), send, moving_inputs, outputs)
                state = [
                    array
                    for slot, array in zip(variant.resident, resident, strict=True)
                    if slot in self._written
                ]
                segments = [call.on(arrays) for call in variant.calls]
                graph.capture(segments, (scalars, batch, resident), state, scratch[whole])
                queue.arena.keep_graph(variant, graph)
                return graph
        except DeviceError as error:
            variant.policy.give_up()
            queue.report_lost_graph(error)
        return None


def _lay_out(plan: Plan, placed: set[Slot]) -> ArenaLayout:
    """Gives an offset in the arena to every slot that is not already `placed`."""
    lifetimes: dict[Slot, Lifetime] = {}
    for now, step in enumerate(plan.steps):
        for slot in step.arguments:
            if isinstance(slot, Slot) and slot not in placed:
                born = lifetimes[slot].first if slot in lifetimes else now
                lifetimes[slot] = Lifetime(slot.nbytes, born, now)
    return ArenaLayout(*plan_arena(lifetimes, ALIGNMENT))
