"""Compiles a program: runs the shared passes, then lowers, folds constants, fuses and binds it."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from dlcore.backends.base import REENTERED, Backend, Buffer, Executable
from dlcore.compiler.cache_size import table_bytes
from dlcore.compiler.passes.autocast import autocast
from dlcore.compiler.passes.decompose import decompose
from dlcore.compiler.passes.fold import FoldedConstants
from dlcore.compiler.passes.fuse import fuse
from dlcore.compiler.passes.layout import assign_layouts
from dlcore.compiler.passes.widen import widen
from dlcore.compiler.storage import Storage, check_dtype
from dlcore.context import context
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.graph import Op, Program, Value, View, ops_behind
from dlcore.ir.primitives import Elementwise
from dlcore.ir.rewrite import rewrite

# Python objects and argument lists, roughly. Activations do not count: all programs share one arena.
_BYTES_PER_OP = 16_384


class Compiled:
    """Runs a program on a backend's kernels.

    `invariant` lists the inputs and scalars that seldom change, such as weights during inference. What
    depends on them alone (packed filters, folded statistics) is computed once, and again when one of them
    changes.
    """

    def __init__(
        self, program: Program, backend: Backend, invariant: Collection[Value] = (), repeats: bool = False
    ) -> None:
        self.recorded, self.invariant = program, invariant
        backend, program = backend.backend_for(program), _without_input_copies(program)
        program = decompose(backend.substitute(program), backend.implements)
        program = widen(autocast(program, backend), backend)
        program = backend.lower(assign_layouts(program), inference=bool(invariant))
        self.nbytes, self.table_bytes = _BYTES_PER_OP * (len(program.ops) + 1), table_bytes(program)
        self.kept = None
        if invariant:
            self.kept = FoldedConstants(
                program,
                invariant,
                backend,
                lambda part: partial(_in_backend, _in_backend(_bind, part, backend)[0]),
            )
            program = self.kept.rest
        self._run, self.working_bytes, held_bytes = _in_backend(
            partial(_bind, repeats=repeats), program, backend
        )
        self.table_bytes += held_bytes
        self.nbytes += self.table_bytes

    def __call__(self, inputs: Sequence[Storage], scalars: Sequence[float]) -> list[Buffer]:
        if context.on_program is not None:
            context.on_program(self, inputs, scalars)
        buffers = [storage.buffer for storage in inputs]
        if self.kept is not None:
            buffers += self.kept.buffers(inputs, scalars)
        return _in_backend(self._run, buffers, scalars)


def _without_input_copies(program: Program) -> Program:
    """Removes identity copies of inputs, such as that of a host batch, so that ops read the input itself."""

    def is_needless(op: Op) -> bool:
        if not isinstance(op.primitive, Elementwise) or len(op.inputs) != 1 or len(op.outputs) != 1:
            return False
        (x,), (y,) = op.inputs, op.outputs
        is_copy = len(op.primitive.formula.steps) == 1 and x.spec == y.spec
        return is_copy and x.root.producer is None and x.root not in program.writes

    if len(program.ops) < 3 or not any(map(is_needless, program.ops)):
        return program
    return rewrite(program, lambda op, inputs: inputs if is_needless(op) else None)


def _in_backend[A, B, T](work: Callable[[A, B], T], first: A, second: B) -> T:
    """Calls `work`, and raises on re-entry into a backend, which would deadlock or corrupt its arena."""
    if context.is_in_backend:
        raise UsageError(REENTERED)
    try:
        context.is_in_backend = True
        return work(first, second)
    finally:
        context.is_in_backend = False


def _bind(program: Program, backend: Backend, repeats: bool = False) -> tuple[Executable, int, int]:
    """Returns the executable, the bytes that a run needs, and the bytes that it holds between runs."""
    program = _normal_form(fuse(program, backend))
    values = dict.fromkeys(value for op in program.ops for value in (*op.inputs, *op.outputs))
    for value in values:
        check_dtype(backend, value.dtype)
    constants = [value for value in values if value.constant is not None]
    held = [Storage.from_array(value.constant, backend).buffer for value in constants]  # type: ignore[arg-type]
    program = Program([*program.inputs, *constants], program.scalars, program.outputs, program.writes)
    run = backend.bind(program)
    if repeats:
        backend.expect_repeats(run)
    needed = backend.bytes_needed(program, run)
    nbytes = backend.bytes_held(run) + sum(value.spec.nbytes for value in constants)
    return (lambda buffers, scalars: run([*buffers, *held], scalars)) if held else run, needed, nbytes


def _normal_form(program: Program) -> Program:
    """Adds the copies that give each result a buffer of its own, and make writing in place safe."""
    placed: set[Value] = set()

    def place(value: Value, must_copy: bool) -> Value:
        value = build.copy(value) if must_copy or value in placed else value
        placed.add(value)
        return value

    outputs = [place(value.root, value.root.producer is None) for value in program.outputs]
    # An input that is assigned to another is copied first, since it may be overwritten too.
    writes = {target: new if new.root.producer else build.copy(new) for target, new in program.writes.items()}
    last_read = {
        value.root: op.serial
        for op in ops_behind([*outputs, *writes.values()])
        for value in op.inputs
        if not isinstance(op.primitive, View)
    }
    for target, new in writes.items():
        op = new.producer
        pointwise = op is not None and isinstance(op.primitive, Elementwise) and not op.primitive.sum_axes
        writes[target] = place(new, not (op and pointwise and last_read.get(target, 0) <= op.serial))
    return Program(program.inputs, program.scalars, outputs, writes)
