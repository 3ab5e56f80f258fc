"""Rewrites of a program that suit the CPU."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

from dlcore.backends.cpu.lowering import direct, matmul, recurrent, space_to_depth, widening, winograd
from dlcore.backends.cpu.lowering.gemm import CACHED_FLOATS, CpuAlgorithm
from dlcore.backends.cpu.lowering.jobs import CACHED_BYTES, Job, jobs_for
from dlcore.backends.cpu.lowering.pointwise import StridedElementwise
from dlcore.backends.cpu.lowering.tiling import Tiling
from dlcore.backends.cpu.target import LANES
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.graph import Op, Primitive, Program, Spec, Value
from dlcore.ir.layout import memory_order
from dlcore.ir.recurrent import Lstm, Recurrence
from dlcore.ir.rewrite import rewrite

_CHEAP_FORMULA = 12
_WIDENING_CYCLES = 5000  # to copy the filters
_SPACE_TO_DEPTH_RISK = (
    1.3  # The estimate is too low by about this much where blocked filters overflow the cache.
)


@dataclass(frozen=True)
class Prepare(Primitive):
    """Puts weights in the form that an algorithm reads.

    As an operation of its own, inference runs it once.
    """

    algorithm: CpuAlgorithm = field(compare=False)
    form: tuple[type, Hashable]

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec((self.algorithm.prepared_size,), FLOAT32)]


@dataclass(frozen=True)
class Apply(Primitive):
    algorithm: CpuAlgorithm
    output: Spec

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [self.output]


@jobs_for.register
def _prepare(op: Prepare, weight: Value, prepared: Value) -> list[Job]:
    return op.algorithm.prepare(weight, prepared)


@jobs_for.register
def _apply(op: Apply, a: Value, b: Value, output: Value) -> list[Job]:
    return op.algorithm.apply(a, b, output)


@jobs_for.register
def _lowered_first(op: Recurrence, *values: Value) -> list[Job]:
    """Registers recurrences as implemented, so that they reach `lower` and are not unrolled step by step."""
    raise TypeError(f"{type(op).__name__} must be lowered before it is bound")


def lower(program: Program, inference: bool) -> Program:
    used = {*program.users(), *program.results}

    def lowered(op: Op, inputs: list[Value]) -> Sequence[Value] | None:
        if isinstance(op.primitive, Recurrence):
            return _recurrence(op, inputs, inference, used)
        return _lowered(op, inputs, inference)

    return rewrite(program, lowered)


def _lowered(op: Op, inputs: list[Value], inference: bool) -> Sequence[Value] | None:
    primitive, output = op.primitive, op.outputs[0]
    if not isinstance(primitive, p.MatMul | p.Conv | p.ConvInputGrad | p.ConvWeightGrad):
        return None
    a, b = inputs
    if not (a.size and b.size and output.size):
        return [build.full(output.shape, 0, FLOAT32)]
    if isinstance(primitive, p.MatMul):
        return [_multiplied(primitive, a, b, inference)]
    return [_convolved(primitive, a, b)]


def _prepared(algorithm: CpuAlgorithm, b: Value) -> Value:
    return Prepare(algorithm, (type(algorithm), algorithm.prepared_form))(b) if algorithm.prepared_size else b


def _applied(algorithm: CpuAlgorithm, a: Value, b: Value, output: Spec) -> Value:
    return Apply(algorithm, output)(a, _prepared(algorithm, b))


def _multiplied(op: p.MatMul, a: Value, b: Value, inference: bool) -> Value:
    swaps = matmul.is_better_transposed(op, a.shape, b.shape)
    a, b = (b, a) if swaps else (a, b)
    product = _applied(matmul.algorithm(op, a.shape, b.shape, inference), a, b, *op.specs(a, b))
    return build.permute(product, (1, 0)) if swaps else product


def _recurrence(op: Op, inputs: list[Value], inference: bool, used: set[Value]) -> Sequence[Value]:
    projection, place, skips_edge = None, 3, op.outputs[1] not in used
    if isinstance(op.primitive, Lstm):
        projection, place = recurrent.projection(inputs[0], inputs[1], inference), 2
        inputs[1], skips_edge = _prepared(projection, inputs[1]), _is_zero(inputs[4])
    form = recurrent.HiddenWeight.suiting(op.primitive, inputs[place], samples=inputs[0].shape[0])
    inputs[place] = _prepared(form, inputs[place])
    specs = tuple(value.spec for value in op.outputs)
    return Op(recurrent.Prepared(op.primitive, form, projection, specs, skips_edge), inputs).outputs


def _is_zero(x: Value) -> bool:
    zeros = build.full(x.shape, 0, x.dtype).producer
    return bool(x.producer and zeros and x.producer.primitive == zeros.primitive)


def _convolved(op: p.Conv | p.ConvInputGrad | p.ConvWeightGrad, a: Value, b: Value) -> Value:
    """Convolves by the algorithm with the lowest estimate. Nothing is timed, so every run chooses alike."""
    best = min([direct.algorithm(op), *winograd.tilings(op)], key=lambda algorithm: algorithm.cycles)
    for wide in [] if isinstance(op, p.ConvInputGrad) else widening.widenings(op.conv)[::-1]:
        algorithm = direct.algorithm(type(op)(wide.conv))
        if algorithm.cycles + _WIDENING_CYCLES < best.cycles:
            return _widened(op, wide, algorithm, a, b)
    blocked = space_to_depth.SpaceToDepthConv(op.conv)
    inner = type(op)(blocked.conv)
    tiling = min(winograd.tilings(inner), key=lambda algorithm: algorithm.cycles, default=None)
    if tiling is None or _space_to_depth_cycles(blocked, tiling) >= best.cycles:
        return _applied(best, a, b, *op.specs(a, b))
    if isinstance(op, p.Conv):
        return _applied(tiling, blocked.images(a), blocked.filters(b), *inner.specs(a))
    if isinstance(op, p.ConvInputGrad):
        return blocked.images.inverse(_applied(tiling, a, blocked.filters(b), *inner.specs(a)))
    return blocked.filters.inverse(_applied(tiling, blocked.images(a), b, *inner.specs(a)))


def _widened(op: Any, wide: widening.Widened, how: CpuAlgorithm, a: Value, b: Value) -> Value:
    (output,) = type(op)(wide.conv).specs(a)
    if isinstance(op, p.Conv):
        return build.view(_applied(how, a, wide.filters(b), output), op.conv.output)
    return wide.filters_grad(_applied(how, a, build.view(b, wide.conv.output), output))


def _space_to_depth_cycles(blocked: space_to_depth.SpaceToDepthConv, tiling: Tiling) -> float:
    return (tiling.cycles + blocked.cycles) * (
        _SPACE_TO_DEPTH_RISK if tiling.filter_floats > CACHED_FLOATS else 1
    )


def repeat_cheap_ops(program: Program) -> Program:
    """Makes some large values again for each later reader: in a chain, that costs less than storing them."""
    users, results = program.users(), set(program.results)
    overwritten = {target: new.producer.serial for target, new in program.writes.items() if new.producer}

    def is_cheap(value: Value) -> bool:
        op = value.producer
        if op is None or value in results or value.spec.nbytes < 8 * CACHED_BYTES:
            return False
        if not isinstance(op.primitive, p.Elementwise):
            return isinstance(op.primitive, p.MaxPoolGrad)
        # An activation that a weight gradient reads, made from one array that the backward pass reads anyway.
        sources, last = [x for x in op.inputs if x.shape == op.primitive.shape], users[value][-1]
        return (
            len(sources) == len(op.outputs) == 1
            and op.primitive.formula.cost <= _CHEAP_FORMULA
            and len(users[value]) == 2
            and isinstance(last.primitive, Apply | space_to_depth.SpaceToDepth)
            and users[sources[0]][-1].serial > last.serial
            and all(overwritten.get(x.root, inf) > last.serial for x in op.inputs)
        )

    def repeated(op: Op, inputs: list[Value]) -> None:
        for position, value in enumerate(op.inputs):
            maker = inputs[position].producer
            if maker and users[value][0] is not op and is_cheap(value):
                inputs[position] = maker.primitive(*maker.inputs)

    return _inline_slices(rewrite(program, repeated))


def _inline_slices(program: Program) -> Program:
    """Lets formulas read a slice where it lies, if nothing else needs a copy of it."""
    if not any(isinstance(op.primitive, p.StridedCopy) for op in program.ops):
        return program
    users, results = program.users(), set(program.results)
    regions = {
        y: region
        for op in program.ops
        for y in op.outputs
        if isinstance(op.primitive, p.StridedCopy) and (region := _vectorizable_source(op.primitive))
        # A formula stores in place, over what it would still have to read.
        if y not in results and op.inputs[0].root not in program.writes
        if all(
            isinstance(user.primitive, p.Elementwise) and user.primitive.shape == y.shape for user in users[y]
        )
    }

    def inlined(op: Op, inputs: list[Value]) -> Sequence[Value] | None:
        if op.outputs[0] in regions:
            return inputs
        if regions.keys().isdisjoint(op.inputs):
            return None
        return Op(StridedElementwise(op.primitive, tuple(map(regions.get, op.inputs))), inputs).outputs

    return rewrite(program, inlined) if regions else program


def _vectorizable_source(copy: p.StridedCopy) -> p.Region | None:
    """Returns the region that a copy reads, if its fastest axis has neighbours enough for vector loads."""
    source = copy.source and copy.source.reinterpret(copy.shape)
    if source is None or source.strides is None:
        return None
    runs = source.permute(memory_order(len(copy.shape))).flatten().axes[0][-1:]
    has_long_runs = any(run.stride == 1 and run.size >= LANES // 2 for run in runs)
    return p.Region(source.offset, source.strides) if has_long_runs else None
