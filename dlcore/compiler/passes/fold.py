"""Folds constants: caches what a program computes from its weights alone, such as packed filters."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from dlcore.backends.base import Backend, Buffer, Executable
from dlcore.compiler.storage import Storage
from dlcore.ir.graph import Program, Value, ops_behind
from dlcore.ir.rewrite import rewrite

_MOST_REPEATS = 4


@dataclass
class _Kept:
    buffers: list[Buffer]


# A model has a program for each batch size, and they mostly want the same things from its weights.
_shared: WeakValueDictionary[Hashable, _Kept] = WeakValueDictionary()


type _Places = tuple[dict[Value, int], dict[Value, int]]  # the positions of inputs, and of scalars


def _places(values: Iterable[Value]) -> dict[Value, int]:
    return {value: place for place, value in enumerate(values)}


class _FoldedGroup:
    """Computes and caches a group of values that depend only on invariant inputs."""

    def __init__(self, results: list[Value], given: _Places, bind: Callable[[Program], Executable]) -> None:
        ops = ops_behind(results)
        values = _places(dict.fromkeys([*(v for op in ops for v in (*op.inputs, *op.outputs)), *results]))
        inputs, scalars = ([v for v in values if v in places] for places in given)
        self.places = [given[0][v] for v in inputs], [given[1][v] for v in scalars]
        self.program, self._bind = Program(inputs, scalars, results), bind
        self._run: Executable | None = None
        # A structural key, which is equal for the same computation in another program.
        self.recipe = (
            tuple((op.primitive, *map(values.get, op.inputs)) for op in ops),
            tuple((v.spec, None if v.constant is None else v.constant.tobytes()) for v in values),
            tuple(map(values.get, results)),
        )

    def get(self, backend: Backend, inputs: Sequence[Storage], scalars: Sequence[float]) -> _Kept:
        inputs, scalars = [inputs[i] for i in self.places[0]], [scalars[i] for i in self.places[1]]
        key = backend, self.recipe, repr(scalars), *(storage.version for storage in inputs)
        kept = _shared.get(key)
        if kept is None:
            self._run = self._run or self._bind(self.program)
            kept = _shared[key] = _Kept(self._run([storage.buffer for storage in inputs], scalars))
        return kept


class FoldedConstants:
    """Splits off a program's invariant part. `rest` takes the folded values as further inputs."""

    def __init__(
        self,
        program: Program,
        invariant: Collection[Value],
        backend: Backend,
        bind: Callable[[Program], Executable],
    ) -> None:
        values = _read_from_invariant(program, invariant)
        self.rest, self._backend = _with_inputs(program, values), backend
        given = _places(program.inputs), _places(program.scalars)
        self._parts = [_FoldedGroup(group, given, bind) for group in _groups(values, program)]
        self._inputs = sorted({place for part in self._parts for place in part.places[0]})
        self._scalars = sorted({place for part in self._parts for place in part.places[1]})
        self._current: tuple[Any, list[_Kept], list[Buffer]] = None, [], []
        # The bytes of each kept value, under a name that programs which share it have in common.
        self.sizes: dict[Hashable, int] = {
            (hash(part.recipe), *part.places[0]): sum(v.spec.nbytes for v in part.program.outputs)
            for part in self._parts
        }

    def buffers(self, inputs: Sequence[Storage], scalars: Sequence[float]) -> list[Buffer]:
        """Returns the folded values, and recomputes those whose inputs have changed."""
        state = [inputs[i].version for i in self._inputs], [scalars[i] for i in self._scalars]
        current = self._current
        if state != current[0]:
            kept = [part.get(self._backend, inputs, scalars) for part in self._parts]
            current = self._current = state, kept, [buffer for item in kept for buffer in item.buffers]
        return current[2]


def _read_from_invariant(program: Program, invariant: Collection[Value]) -> list[Value]:
    """Returns the values that the rest of a program reads from its invariant part."""
    known, wanted = set(invariant), []
    for op in program.ops:
        if all(value in known or value.constant is not None for value in op.inputs):
            known.update(op.outputs)
        else:
            wanted += [value.root for value in op.inputs if value in known and value.root.producer]
    return list(dict.fromkeys(wanted))


def _groups(values: list[Value], program: Program) -> list[list[Value]]:
    """Gives each value its own group, for programs to share, unless that would repeat much work."""
    allowance = _MOST_REPEATS * len(program.ops)
    for value in values:
        allowance -= len(ops_behind([value]))
        if allowance < 0:
            return [values]
    return [[value] for value in values]


def _with_inputs(program: Program, given: list[Value]) -> Program:
    """Returns the program with the `given` values turned into further inputs."""
    fresh = {value: Value(value.spec) for value in given}
    widened = Program([*program.inputs, *fresh.values()], program.scalars, program.outputs, program.writes)
    return rewrite(
        widened, lambda op, _: [fresh.get(v, v) for v in op.outputs] if fresh.keys() & op.outputs else None
    )
