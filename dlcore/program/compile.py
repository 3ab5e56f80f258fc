"""From a program to something that runs: lower, set aside what rarely changes, fuse, normalise, bind."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

from dlcore.backends.base import Backend, Buffer, Executable
from dlcore.ir import build
from dlcore.ir.graph import Program, Value, View, ops_behind
from dlcore.ir.primitives import Map
from dlcore.ir.rewrite import rewrite
from dlcore.program.fuse import fuse
from dlcore.program.storage import Storage, check_dtype

# Tables and Python objects, roughly. Activations do not count: all programs share one arena.
_BYTES_PER_OP = 16_384


class _Watcher(threading.local):
    """What to call just before this thread runs a program, with that program's inputs and numbers."""

    see: Callable[["Compiled", Sequence[Storage], Sequence[float]], None] | None = None


watcher = _Watcher()


class Compiled:
    """A program bound to a backend's kernels.

    `steady` names inputs and numbers that seldom change, such as weights during inference. Whatever
    depends on them alone (packed filters, folded statistics) is kept, until one of them does change.
    """

    def __init__(self, program: Program, backend: Backend, steady: Collection[Value] = ()) -> None:
        self.recorded, self.steady = program, steady
        program = backend.lower(program, inference=bool(steady))
        self.nbytes = _BYTES_PER_OP * (len(program.ops) + 1)
        self._steady_inputs = [i for i, value in enumerate(program.inputs) if value in steady]
        self._steady_numbers = [i for i, value in enumerate(program.numbers) if value in steady]
        self._prepare: Executable | None = None
        self._prepared: tuple[Any, list[Buffer]] = (None, [])
        prepared = _steady_results(program, steady) if steady else []
        if prepared:
            self._prepare, _ = _bind(Program(program.inputs, program.numbers, prepared), backend)
            self.nbytes += sum(value.spec.nbytes for value in prepared)
        self._run, self.working_bytes = _bind(_with_inputs(program, prepared), backend)

    def __call__(self, inputs: Sequence[Storage], numbers: Sequence[float]) -> list[Buffer]:
        if watcher.see is not None:
            watcher.see(self, inputs, numbers)
        buffers = [storage.buffer for storage in inputs]
        if self._prepare is not None:
            state = [inputs[i].stamp for i in self._steady_inputs], [numbers[i] for i in self._steady_numbers]
            prepared = self._prepared
            if state != prepared[0]:
                prepared = self._prepared = state, self._prepare(buffers, numbers)
            buffers += prepared[1]
        return self._run(buffers, numbers)


def _steady_results(program: Program, steady: Collection[Value]) -> list[Value]:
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
    if not given:
        return program
    fresh = {value: Value(value.spec) for value in given}
    inputs = [*program.inputs, *fresh.values()]
    return rewrite(
        Program(inputs, program.numbers, program.outputs, program.writes),
        lambda op, _: (
            [fresh.get(value, value) for value in op.outputs] if fresh.keys() & op.outputs else None
        ),
    )


def _bind(program: Program, backend: Backend) -> tuple[Executable, int]:
    """The executable, and the bytes that a run needs."""
    program = _normal_form(fuse(program, backend))
    values = dict.fromkeys(value for op in program.ops for value in (*op.inputs, *op.outputs))
    for value in values:
        check_dtype(backend, value.dtype)
    constants = [value for value in values if value.constant is not None]
    held = [Storage.from_array(value.constant, backend).buffer for value in constants]  # type: ignore[arg-type]
    program = Program([*program.inputs, *constants], program.numbers, program.outputs, program.writes)
    run = backend.bind(program)
    needed = backend.bytes_needed(program, run)
    return (lambda buffers, numbers: run([*buffers, *held], numbers)) if held else run, needed


def _normal_form(program: Program) -> Program:
    """Adds the copies that give each result a buffer of its own, and make writing in place safe."""
    placed: set[Value] = set()

    def place(value: Value, must_copy: bool) -> Value:
        value = build.copy(value) if must_copy or value in placed else value
        placed.add(value)
        return value

    outputs = [place(value.root, value.root.producer is None) for value in program.outputs]
    # One input written to another is read out first, in case it is itself written.
    writes = {target: new if new.root.producer else build.copy(new) for target, new in program.writes.items()}
    last_read = {
        value.root: op.serial
        for op in ops_behind([*outputs, *writes.values()])
        for value in op.inputs
        if not isinstance(op.primitive, View)
    }
    for target, new in writes.items():
        op = new.producer
        pointwise = op is not None and isinstance(op.primitive, Map) and not op.primitive.sum_axes
        writes[target] = place(new, not (op and pointwise and last_read.get(target, 0) <= op.serial))
    return Program(program.inputs, program.numbers, outputs, writes)
