"""A plan with its memory laid out: a flat list of ready launches over one shared arena."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from dlcore.backends.cuda.device import Array, Device, Gemm
from dlcore.backends.cuda.plan import Launch, Plan, Product, Slot
from dlcore.backends.memory import NUMBER_BYTES, Lifetime, number_packer, plan_arena, round_up
from dlcore.ir.dtypes import UINT8
from dlcore.ir.graph import Program

_ALIGNMENT = 256  # As cudaMalloc gives: cuBLAS chooses its kernels by alignment.
_GROWTH_BYTES = 1 << 20


class Layout:
    """Where a program's scratch arrays lie in the arena, in bytes."""

    def __init__(self, offsets: dict[Slot, int], nbytes: int) -> None:
        self.offsets, self.nbytes = offsets, nbytes


class Arena:
    """The scratch memory of every program on a device. They run one after another, so all can use it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memory: Array | None = None
        self._carved: WeakKeyDictionary[Layout, list[Array]] = WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        return 0 if self._memory is None else self._memory.size

    def arrays(self, layout: Layout) -> list[Array]:
        """The layout's arrays. They stay the same until a larger layout makes the arena grow."""
        if not layout.offsets:
            return []
        if layout not in self._carved:
            if self._memory is None or self._memory.size < layout.nbytes:
                # Let go first, so that the old and the new arena need not fit together.
                self._carved.clear()
                self._memory = None
                self._memory = self._device.allocate(round_up(layout.nbytes, _GROWTH_BYTES), UINT8)
            self._carved[layout] = [
                self._device.carve(self._memory, offset, slot.size, slot.dtype)
                for slot, offset in layout.offsets.items()
            ]
        return self._carved[layout]


class _Call(NamedTuple):
    function: Callable[[list[Any]], None]
    operands: list[int]  # places in the run's list of operands


class BoundProgram:
    """A run lists its operands (inputs, outputs, scratch, tables, scalars), and each call picks its own."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        device: Device,
        arena: Arena,
        exclusive: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._device, self._arena, self._exclusive = device, arena, exclusive
        self._packer = number_packer(program.numbers)
        self._outputs = [plan.slot(value) for value in program.outputs]
        inputs = [plan.slot(value) for value in program.inputs]
        numbers = [plan.slot(value) for value in program.numbers]
        self._layout = _lay_out(plan, numbers, placed={*inputs, *self._outputs, *plan.tables})

        slots = [*inputs, *self._outputs, *self._layout.offsets, *plan.tables]
        places = {slot: place for place, slot in enumerate(slots)}
        with exclusive():
            self._constants: list[Any] = [upload(device, table) for table in plan.tables.values()]

        def place_of(argument: Slot | np.generic) -> int:
            if isinstance(argument, Slot):
                return places[argument]
            self._constants.append(argument)
            return len(slots) - len(plan.tables) + len(self._constants) - 1

        self._calls = [
            _Call(_caller(device, step), list(map(place_of, step.arguments))) for step in plan.steps
        ]

    @property
    def bytes_needed(self) -> int:
        return self._layout.nbytes + sum(slot.nbytes for slot in self._outputs)

    def __call__(self, inputs: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
        packed = np.frombuffer(self._packer.pack(*numbers), UINT8)
        with self._exclusive():
            # All memory is found before the first launch, so running out of it changes no input.
            scratch = self._arena.arrays(self._layout)
            outputs = [self._device.allocate(slot.size, slot.dtype) for slot in self._outputs]
            if packed.size:
                self._device.write(scratch[0], packed)
            operands = [*inputs, *outputs, *scratch, *self._constants]
            for function, places in self._calls:
                function([operands[place] for place in places])
        return outputs


def upload(device: Device, array: np.ndarray) -> Array:
    target = device.allocate(array.size, array.dtype.name)
    device.write(target, array.reshape(-1))
    return target


def _lay_out(plan: Plan, numbers: list[Slot], placed: set[Slot]) -> Layout:
    """Places every other slot. If there are numbers, the first slot is the bytes that hold them all."""
    lifetimes: dict[Slot, Lifetime] = {}
    block = Slot(len(numbers) * NUMBER_BYTES, UINT8)
    if numbers:
        lifetimes[block] = Lifetime(block.nbytes, 0, len(plan.steps))
    placed = placed.union(numbers)
    for now, step in enumerate(plan.steps):
        for slot in step.arguments:
            if isinstance(slot, Slot) and slot not in placed:
                born = lifetimes[slot].first if slot in lifetimes else now
                lifetimes[slot] = Lifetime(slot.nbytes, born, now)
    packed, nbytes = plan_arena(lifetimes, _ALIGNMENT)
    offsets = {slot: packed[slot] for slot in lifetimes}
    offsets |= {slot: packed[block] + place * NUMBER_BYTES for place, slot in enumerate(numbers)}
    return Layout(offsets, nbytes)


def _multiply(device: Device, gemm: Gemm, arrays: list[Array]) -> None:
    device.gemm(gemm, *arrays)


def _caller(device: Device, step: Launch | Product) -> Callable[[list[Any]], None]:
    if isinstance(step, Product):
        return partial(_multiply, device, step.gemm)
    return partial(device.launch, step.kernel, step.extent)
