"""A plan with its memory laid out: a flat list of ready launches over one shared arena."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial, singledispatch
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.base import AllocationError
from dlcore.backends.cuda.lowering.plan import Launch, Plan, Product, Slot, SumOverRanks
from dlcore.backends.cuda.runtime.arena import ALIGNMENT, Layout
from dlcore.backends.cuda.runtime.device import Array, Device
from dlcore.backends.cuda.runtime.graphs import CapturePolicy, Graph, Piece, Transit
from dlcore.backends.cuda.runtime.queue import Queue
from dlcore.backends.cuda.runtime.staging import InputStaging, Part, split_batch
from dlcore.backends.memory import Lifetime, NumberPacker, plan_arena
from dlcore.backends.rows import Rows
from dlcore.errors import DeviceError
from dlcore.ir.graph import Program

_MOST_ROUTES = 4
# A replay copies each output and each input that keeps moving, which pays if it saves this many launches.
_LAUNCHES_PER_COPY = 2


@singledispatch
def caller(step: Any, device: Device) -> Callable[[list[Any]], None]:
    """What queues a kind of step, given the values of its `arguments`.

    Kinds other than launches and products may involve other processes. So they stay outside graphs and are
    left out when a graph is checked, which means that they must work in place.
    """
    raise NotImplementedError(type(step).__name__)


@caller.register
def _launch(step: Launch, device: Device) -> Callable[[list[Any]], None]:
    return partial(device.launch, step.kernel, step.extent)


@caller.register
def _product(step: Product, device: Device) -> Callable[[list[Any]], None]:
    return lambda arrays: device.gemm(step.gemm, *arrays)


@caller.register
def _sum_over_ranks(step: SumOverRanks, device: Device) -> Callable[[list[Any]], None]:
    return lambda arrays: device.all_reduce(*arrays)


class _Call(NamedTuple):
    function: Callable[[list[Any]], None]
    arguments: list[Slot | np.generic]
    can_capture: bool

    def on(self, arrays: dict[Slot, Array]) -> Piece:
        values = [arrays[given] if isinstance(given, Slot) else given for given in self.arguments]
        return Piece(partial(self.function, values), self.can_capture)


def _calls(steps: Sequence[Any], device: Device) -> list[_Call]:
    return [_Call(caller(step, device), step.arguments, isinstance(step, Launch | Product)) for step in steps]


class _Route:
    """The program for one origin of its batch: the host, or certain tables."""

    def __init__(self, layout: Layout, intake: InputStaging, calls: list[_Call], held: list[Slot]) -> None:
        self.layout, self.intake, self.calls = layout, intake, calls
        self.held = held  # the inputs that are on the device already
        self.patience = CapturePolicy()


class BoundProgram:
    """Runs as plain launches. With a batch from the host it is a step, and once it repeats, a graph."""

    def __init__(self, program: Program, plan: Plan, queue: Queue) -> None:
        self._queue, self._packer = queue, NumberPacker(program.scalars)
        self._inputs, self._numbers, self._outputs = (
            [plan.slot(value) for value in values]
            for values in (program.inputs, program.scalars, program.outputs)
        )
        self._written = {plan.slot(value) for value in program.writes}
        self._layout = _lay_out(plan, {*self._inputs, *self._numbers, *self._outputs, *plan.tables})
        self._constants = {slot: queue.upload(table) for slot, table in plan.tables.items()}
        self.table_bytes = sum(slot.nbytes for slot in plan.tables)
        self._calls = _calls(plan.steps, queue.device)
        self._routes: dict[Hashable, _Route] = {}

    @property
    def bytes_needed(self) -> int:
        return self._layout.nbytes + sum(slot.nbytes for slot in self._outputs)

    def __call__(self, inputs: Sequence[Any], scalars: Sequence[float]) -> list[Array]:
        return self._queue.run(self._run, inputs, self._packer.pack(*scalars))

    def _run(self, inputs: Sequence[Any], scalars: bytes) -> list[Array]:
        """All memory is found before the first launch, so running out of it changes no input."""
        device, arena = self._queue.device, self._queue.arena
        batch, held = split_batch(inputs)
        route = self._route(batch)
        try:
            if batch:
                addresses, graph = device.addresses(held), arena.graphs.get(route)
                if graph is not None and graph.fits(addresses):
                    route.patience.note_replay()
                    return graph.run(scalars, batch, held)
                moving = route.patience.note_plain_run(addresses)
                if moving is not None and (graph := self._capture(route, moving, scalars, batch, held)):
                    return graph.run(scalars, batch, held)
            arrays = self._arrays(route, route.layout, batch, held)
            outputs = [device.allocate(slot.size, slot.dtype) for slot in self._outputs]
            route.intake.send(device, arrays, scalars, batch)
        except AllocationError as shortage:
            shortage.needed = route.layout.nbytes + sum(slot.nbytes for slot in self._outputs)
            shortage.needed += sum(
                device.bytes_to_send(part.nbytes) for part in batch if isinstance(part, np.ndarray)
            )
            raise
        arrays.update(zip(self._outputs, outputs, strict=True))
        for function, arguments, _ in route.calls:
            function([arrays[given] if type(given) is Slot else given for given in arguments])
        return outputs

    def _route(self, batch: list[Part]) -> _Route:
        device = self._queue.device
        key = tuple(
            (*device.addresses([part.table.buffer]), part.table.nbytes, len(part))
            if type(part) is Rows
            else None
            for part in batch
        )
        if key not in self._routes:
            if len(self._routes) >= _MOST_ROUTES:
                del self._routes[next(iter(self._routes))]
            layout = self._layout.copy()
            intake = InputStaging(layout, self._numbers, self._inputs, batch)
            calls = _calls(intake.steps, device) + self._calls
            self._routes[key] = _Route(layout, intake, calls, self._inputs[len(batch) :])
        return self._routes[key]

    def _arrays(
        self, route: _Route, layout: Layout, batch: list[Part], held: Sequence[Array]
    ) -> dict[Slot, Array]:
        scratch = self._queue.arena.arrays(layout)  # First: it may fail, and tables must then be free to go.
        tables = (part.table.buffer for part in batch if isinstance(part, Rows))
        given = dict(zip([*route.intake.tables, *route.held], [*tables, *held], strict=True))
        return given | self._constants | scratch

    def _capture(
        self, route: _Route, moving: list[int], scalars: bytes, batch: list[Part], held: Sequence[Array]
    ) -> Graph | None:
        """A checked graph, in which the outputs and the `moving` inputs have places in the arena."""
        queue, layout = self._queue, route.layout.copy()
        if _LAUNCHES_PER_COPY * (len(moving) + len(self._outputs)) > len(route.calls):
            return None
        for slot in (*self._outputs, *(route.held[place] for place in moving)):
            layout.append(slot)
        whole = layout.span(0)
        try:
            with suppress(AllocationError):  # Plain launches need less.
                arrays = self._arrays(route, layout, batch, held)
                scratch = queue.arena.arrays(layout)
                transits = [
                    Transit(place, arrays[route.held[place]], route.held[place] in self._written)
                    for place in moving
                ]
                outputs = {slot: arrays[slot] for slot in self._outputs}
                send = partial(route.intake.send, queue.device, scratch)
                graph = Graph(queue.device, queue.device.addresses(held), send, transits, outputs)
                state = [array for slot, array in zip(route.held, held, strict=True) if slot in self._written]
                pieces = [call.on(arrays) for call in route.calls]
                graph.capture(pieces, (scalars, batch, held), state, scratch[whole])
                queue.arena.keep_graph(route, graph)
                return graph
        except DeviceError as error:
            route.patience.give_up()
            queue.report_lost_graph(error)
        return None


def _lay_out(plan: Plan, placed: set[Slot]) -> Layout:
    """Places every other slot."""
    lifetimes: dict[Slot, Lifetime] = {}
    for now, step in enumerate(plan.steps):
        for slot in step.arguments:
            if isinstance(slot, Slot) and slot not in placed:
                born = lifetimes[slot].first if slot in lifetimes else now
                lifetimes[slot] = Lifetime(slot.nbytes, born, now)
    return Layout(*plan_arena(lifetimes, ALIGNMENT))
