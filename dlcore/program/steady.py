"""Keeps what a program computes from its weights alone, such as packed filters and folded statistics."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from dlcore.backends.base import Backend, Buffer, Executable
from dlcore.ir.graph import Program, Value, ops_behind
from dlcore.ir.rewrite import rewrite
from dlcore.program.storage import Storage


@dataclass
class _Kept:
    buffer: Buffer


# A model has a program for each batch size, and they mostly want the same things from its weights.
_shared: WeakValueDictionary[Hashable, _Kept] = WeakValueDictionary()


class _Part:
    """One value that depends on steady inputs alone."""

    def __init__(self, value: Value, program: Program, bind: Callable[[Program], Executable]) -> None:
        ops = ops_behind([value])
        values = list(dict.fromkeys([*(v for op in ops for v in (*op.inputs, *op.outputs)), value]))
        inputs, numbers = ([v for v in values if v in given] for given in (program.inputs, program.numbers))
        self.places = list(map(program.inputs.index, inputs)), list(map(program.numbers.index, numbers))
        self.program, self._bind = Program(inputs, numbers, [value]), bind
        self._run: Executable | None = None
        # How it is made, in terms that do not depend on the rest of the program.
        self.recipe = (
            tuple((op.primitive, *map(values.index, op.inputs)) for op in ops),
            tuple((v.spec, None if v.constant is None else v.constant.tobytes()) for v in values),
            values.index(value),
        )

    def get(self, backend: Backend, inputs: Sequence[Storage], numbers: Sequence[float]) -> _Kept:
        inputs, numbers = [inputs[i] for i in self.places[0]], [numbers[i] for i in self.places[1]]
        key = backend, self.recipe, repr(numbers), *(storage.stamp for storage in inputs)
        kept = _shared.get(key)
        if kept is None:
            self._run = self._run or self._bind(self.program)
            kept = _shared[key] = _Kept(*self._run([storage.buffer for storage in inputs], numbers))
        return kept


class SteadyPart:
    """Splits a program in two. `rest` takes the kept values as further inputs."""

    def __init__(
        self,
        program: Program,
        steady: Collection[Value],
        backend: Backend,
        bind: Callable[[Program], Executable],
    ) -> None:
        values = _read_from_steady(program, steady)
        self.rest, self._backend = _with_inputs(program, values), backend
        self._parts = [_Part(value, program, bind) for value in values]
        self._inputs = sorted({place for part in self._parts for place in part.places[0]})
        self._numbers = sorted({place for part in self._parts for place in part.places[1]})
        self._current: tuple[Any, list[_Kept], list[Buffer]] = None, [], []
        # The bytes of each kept value, under a name that programs which share it have in common.
        self.sizes: dict[Hashable, int] = {
            (hash(part.recipe), *part.places[0]): value.spec.nbytes
            for part, value in zip(self._parts, values, strict=True)
        }

    def buffers(self, inputs: Sequence[Storage], numbers: Sequence[float]) -> list[Buffer]:
        """The kept values. Those whose inputs have changed are made again."""
        state = [inputs[i].stamp for i in self._inputs], [numbers[i] for i in self._numbers]
        current = self._current
        if state != current[0]:
            kept = [part.get(self._backend, inputs, numbers) for part in self._parts]
            current = self._current = state, kept, [item.buffer for item in kept]
        return current[2]


def _read_from_steady(program: Program, steady: Collection[Value]) -> list[Value]:
    """What the changing part of a program reads from the steady part."""
    known, wanted = set(steady), []
    for op in program.ops:
        if all(value in known or value.constant is not None for value in op.inputs):
            known.update(op.outputs)
        else:
            wanted += [value.root for value in op.inputs if value in known and value.root.producer]
    return list(dict.fromkeys(wanted))


def _with_inputs(program: Program, given: list[Value]) -> Program:
    """The program, with some of its own values supplied as further inputs."""
    fresh = {value: Value(value.spec) for value in given}
    widened = Program([*program.inputs, *fresh.values()], program.numbers, program.outputs, program.writes)
    return rewrite(
        widened, lambda op, _: [fresh.get(v, v) for v in op.outputs] if fresh.keys() & op.outputs else None
    )
