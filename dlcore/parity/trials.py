"""The ways in which a recorded program is tried on a device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dlcore.backends.base import Backend
from dlcore.backends.numpy.arrays import Array
from dlcore.compiler.bind import Compiled
from dlcore.compiler.passes.decompose import decompose
from dlcore.compiler.passes.layout import assign_layouts
from dlcore.compiler.storage import Storage
from dlcore.ir import build, casts
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32, FLOATS, compute_dtype
from dlcore.ir.formula import COMPARISONS
from dlcore.ir.graph import Op, Program, Value, View, ops_behind
from dlcore.ir.indexing import Argsort
from dlcore.ir.rewrite import rewrite
from dlcore.parity.capture import CapturedRun, constants_of
from dlcore.parity.compare import Difference, Judge, difference
from dlcore.parity.reference import as_tf32
from dlcore.parity.tolerances import EXACT, POINTWISE, is_sum

ALONE, TIES, FUSED, WHOLE, RECORDED = "alone", "ties", "fused", "whole", "recorded"
# Few enough values that most windows hold a tie. NaN has a round of its own, or it would win them all.
_CRAFTED = [-1.0, 0.0, 1.0], [-1.0, 0.0, 1.0, np.nan]


class Outcome(NamedTuple):
    """How one result of the last of `ops` came out. The others were fused into it."""

    trial: str
    backend: Backend
    ops: Sequence[Op]
    difference: Difference


def _execute(run: CapturedRun, backend: Backend) -> dict[Value, Array]:
    """The outputs and written values of a program, compiled as in training."""
    program = replace(run.program, precision="tf32") if run.is_tf32 else run.program
    inputs = {value: Storage.from_array(run.given[value], backend) for value in program.inputs}
    scalars = [run.given[value].item() for value in program.scalars]
    buffers = Compiled(program, backend, run.invariant)(list(inputs.values()), scalars)
    results = {v: Storage(backend, v.spec, b) for v, b in zip(program.outputs, buffers, strict=True)}
    results |= {new: inputs[target] for target, new in program.writes.items()}
    return {v: np.asarray(storage.to_array(), compute_dtype(v.dtype)) for v, storage in results.items()}


def _on_each(
    trial: str, judge: Judge, given: Mapping[Value, Array], backends: Sequence[Backend], is_tf32: bool = False
) -> Iterator[Outcome]:
    (op,) = judge.ops
    # An input that was widened from bfloat16 is given as that, which decides the kernel.
    fresh = {x: Value((casts.narrow_source(x, BFLOAT16) or x).spec) for x in op.inputs}
    twin = Op(op.primitive, [build.cast(fresh[x], x.dtype) for x in op.inputs])
    program = Program(list(fresh.values()), [], list(twin.outputs))
    run = CapturedRun(
        program, frozenset(), {new: np.asarray(given[x], new.dtype) for x, new in fresh.items()}, is_tf32
    )
    for backend in backends:
        actual = _execute(run, backend)
        for result, new in zip(op.outputs, twin.outputs, strict=True):
            yield Outcome(trial, backend, [op], judge.difference(result, actual[new]))


def each_op_alone(run: CapturedRun, backends: Sequence[Backend]) -> Iterator[Outcome]:
    """Every device gets the same inputs for each operation: the reference's results, in their own dtypes."""
    given = dict(run.given)
    last_reader = {value: op for op in run.program.ops for value in op.inputs}
    for op in run.program.ops:
        judge = Judge([op], given)
        if run.is_tf32 and isinstance(op.primitive, casts.PRODUCTS):
            # No way of rounding changes factors that tf32 holds, so float32's tolerance serves.
            factors = {x: as_tf32(given[x]) if x.dtype == FLOAT32 else given[x] for x in op.inputs}
            yield from _on_each(ALONE, Judge([op], factors), factors, backends, is_tf32=True)
        elif not isinstance(op.primitive, View):
            yield from _on_each(ALONE, judge, given, backends)
        given |= {value: judge.expected[value].astype(value.dtype) for value in op.outputs}
        given = {value: array for value, array in given.items() if last_reader.get(value, op) is not op}


def _has_tie_rule(op: Op) -> bool:
    primitive = op.primitive
    if isinstance(primitive, p.Elementwise):
        steps = primitive.formula.steps
        compares_floats = any(s.op in COMPARISONS and steps[s.args[0]].dtype in FLOATS for s in steps)
        # Which integer a NaN becomes is up to the hardware.
        return compares_floats and all(
            s.op != "cast" or not s.dtype.startswith(("int", "uint")) for s in steps
        )
    return isinstance(primitive, p.MaxPool | p.Reduce | Argsort) and not is_sum(primitive)


def crafted_ties(run: CapturedRun, backends: Sequence[Backend]) -> Iterator[Outcome]:
    """Each operation that compares floats, on inputs full of equal values, zeros and NaN."""
    generator = np.random.default_rng(0)
    for op in filter(_has_tie_rule, run.program.ops):
        for choices in _CRAFTED:
            given = {
                x: np.asarray(generator.choice(choices if x.dtype in FLOATS else [0, 1], x.shape), x.dtype)
                for x in op.inputs
            }
            yield from _on_each(TIES, Judge([op], given), given, backends)


def _may_fuse(op: Op) -> bool:
    """Whether it may share a kernel with the operations before it."""
    return isinstance(op.primitive, p.Elementwise | p.Softmax | p.SoftmaxGrad | View) or is_sum(op.primitive)


def _in_memory(program: Program) -> tuple[set[Value], set[Value]]:
    """What fusion leaves in memory anyway: the values that fused kernels start from, and all such values."""
    used = {value.root for op in program.ops for value in op.inputs} | {v.root for v in program.results}
    starts = {v for op in program.ops if not _may_fuse(op) or is_sum(op.primitive) for v in op.outputs} & used
    ends = {value.root for op in program.ops if not _may_fuse(op) for value in op.inputs}
    return starts, starts | ends | {value.root for value in program.results}


def fused(run: CapturedRun, backend: Backend) -> Iterator[Outcome]:
    """Runs the program with the kernels that training uses, and judges each on the inputs that it had there.

    Layouts are assigned first. Otherwise reading a value out would change its layout, and the order of sums.
    """
    kernels = [op for op in run.program.ops if not isinstance(op.primitive, View)]
    if not kernels:
        return
    numbered, number = rewrite(run.program, lambda op, inputs: None), 0
    for op in numbered.ops:  # The passes keep each origin, which so leads back to the traced operation.
        op.origin = str(min(number, len(kernels) - 1))
        number += not isinstance(op.primitive, View)
    program = assign_layouts(decompose(numbered, backend.implements))
    for outcome in _watched_and_whole(
        run._replace(program=program, given=run.given | constants_of(program)), backend
    ):
        yield outcome._replace(ops=[kernels[int(op.origin)] for op in outcome.ops])


def _watched_and_whole(run: CapturedRun, backend: Backend) -> Iterator[Outcome]:
    """Reading values out changes where they lie in the arena, so the program also runs unwatched."""
    program, (starts, stored) = run.program, _in_memory(run.program)
    watched = [v for op in program.ops for v in op.outputs if v in stored and v not in program.results]
    exposed = Program(program.inputs, program.scalars, [*program.outputs, *watched], program.writes)
    seen = run.given | _execute(run._replace(program=exposed), backend)
    for op in program.ops:
        if results := [value for value in op.outputs if value in stored]:
            # A fused kernel may compute a stored value again, such as a ReLU for its mask.
            judge = Judge(
                [*ops_behind(op.inputs, starts if _may_fuse(op) else stored), op], seen, run.is_tf32
            )
            for result in results:
                yield Outcome(FUSED, backend, judge.ops, judge.difference(result, seen[result]))
    for result, actual in _execute(run, backend).items():
        if (maker := result.root.producer) is not None:
            tolerance = POINTWISE if result.dtype in FLOATS else EXACT
            expected = seen[result].astype(np.float64) if result.dtype in FLOATS else seen[result]
            yield Outcome(WHOLE, backend, [maker], difference(actual, expected, tolerance))
