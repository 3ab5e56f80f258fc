"""How far each element may move for reasons that the size of the result does not show.

There are two. Terms that cancel leave their own rounding behind: a bias before batch norm has a true
gradient of 0. And a comparison inside a fused kernel, or a rounding to a narrow float, may go either way when
its margin is within float32's rounding. The slack of a bool is 1 where it may differ. Values
that a device was given have none.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce, singledispatch
from typing import NamedTuple

import numpy as np

from dlcore.backends.numpy.arrays import Array, Arrays, compute
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOATS, NARROW_FLOATS
from dlcore.ir.formula import COMPARISONS, LOGIC, Instruction
from dlcore.ir.graph import Op, Primitive, Value, View
from dlcore.ir.indexing import Scatter
from dlcore.ir.layout import Shape
from dlcore.ir.resampling import Resample
from dlcore.ir.scan import Scan
from dlcore.parity.reference import unrounded_results, wide_step
from dlcore.parity.tolerances import POINTWISE, SUMS, is_sum

NO_SLACK = np.zeros(())
# Kernels may flush anything smaller to zero.
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
# Twice a jump is allowed, so that taking the other branch is well inside the slack and not at its edge.
_JUMP = 2.0
_STEPS_THAT_DO_NOT_ROUND = ("constant", "cast", "where", "neg", "abs", "floor")


class Loose(NamedTuple):
    value: Array
    slack: Array


def _is_discontinuous(step: Instruction) -> bool:
    return step.op in (*COMPARISONS, "floor") or (step.op == "cast" and step.dtype in NARROW_FLOATS)


def has_kinks(ops: Sequence[Op]) -> bool:
    """Whether any of `ops` has a step at which rounding can change the result by a jump."""
    formulas = (op.primitive.formula for op in ops if isinstance(op.primitive, p.Elementwise))
    return any(_is_discontinuous(step) for formula in formulas for step in formula.steps)


def slack_of(ops: Sequence[Op], values: Mapping[Value, Array], kinks: bool = True) -> dict[Value, Array]:
    """The slack of each result of `ops`, given the reference's `values`.

    Without `kinks` it covers rounding alone: every comparison must go the way it does in the reference.
    """
    slacks: dict[Value, Array] = {}
    for op in ops:
        inputs = [Loose(values[value], slacks.get(value, NO_SLACK)) for value in op.inputs]
        if isinstance(op.primitive, p.Elementwise):
            found = _map(op.primitive, inputs, _loose_step if kinks else _step_without_kinks)
        else:
            found = _slack(op.primitive, [values[value] for value in op.outputs], *inputs)
        is_rounded_by_a_step = isinstance(op.primitive, p.Elementwise) and not op.primitive.sum_axes
        if kinks and not is_rounded_by_a_step and op.outputs[0].dtype in NARROW_FLOATS:
            found = _after_rounding(op, inputs, found)
        slacks.update(zip(op.outputs, found, strict=True))
    return slacks


def _after_rounding(op: Op, inputs: Sequence[Loose], slacks: Arrays) -> Arrays:
    """Only a result whose slack reaches halfway between two narrow floats may be stored as either."""
    results = map(Loose, unrounded_results(op, [x.value for x in inputs]), slacks)
    return [
        _loose_step(Instruction("cast", y.dtype, (0,), None), result).slack
        if y.dtype in NARROW_FLOATS
        else result.slack
        for y, result in zip(op.outputs, results, strict=True)
    ]


def _finite(array: Array) -> Array:
    """An infinite slack would excuse anything."""
    return np.where(np.isfinite(array), array, 0.0)


def _effect(step: Instruction, arguments: Sequence[Loose], moved: int, result: Array) -> Array:
    """How much a step's result changes when one argument moves by its slack."""
    value, slack = arguments[moved]
    is_bool = value.dtype == bool
    changes = []
    for other in [value ^ (slack > 0)] if is_bool else [value + slack, value - slack]:
        values = [other if place == moved else argument.value for place, argument in enumerate(arguments)]
        changes.append(_finite(abs(np.subtract(wide_step(step, *values), result, dtype=np.float64))))
    return reduce(np.maximum, changes) * (_JUMP if is_bool or _is_discontinuous(step) else 1.0)


def _loose_step(step: Instruction, *arguments: Loose) -> Loose:
    result = wide_step(step, *(argument.value for argument in arguments))
    if step.op in COMPARISONS:
        (a, a_slack), (b, b_slack) = arguments
        margin, slack = abs(np.subtract(a, b, dtype=np.float64)), a_slack + b_slack
        return Loose(result, np.where((slack > 0) & (margin <= slack), 1.0, 0.0))
    if step.op in LOGIC:
        return Loose(result, reduce(np.maximum, (argument.slack for argument in arguments)))
    causes = [_effect(step, arguments, place, result) for place, x in enumerate(arguments) if x.slack.any()]
    if step.dtype in FLOATS and step.op not in _STEPS_THAT_DO_NOT_ROUND:
        causes.append(POINTWISE * _finite(abs(result)) + SMALLEST_NORMAL)
    return Loose(result, reduce(np.maximum, causes, NO_SLACK))


def _step_without_kinks(step: Instruction, *arguments: Loose) -> Loose:
    if _is_discontinuous(step):
        return Loose(wide_step(step, *(argument.value for argument in arguments)), NO_SLACK)
    return _loose_step(step, *arguments)


def _summed(terms: Loose, shape: Shape, axes: Shape) -> Array:
    """Rounding errors add as a random walk. Jumps add in full: equal pixels cross a kink together."""
    value, slack = (np.broadcast_to(part, shape) for part in terms)
    if value.dtype.kind != "f":
        return slack.sum(axes, keepdims=True)
    size = _finite(abs(value))
    is_jump = slack > SUMS * (size + size.sum() / max(size.size, 1))
    rounding = np.where(is_jump, 0.0, np.maximum(slack, SUMS * size))
    return np.sqrt((rounding**2).sum(axes, keepdims=True)) + (slack * is_jump).sum(axes, keepdims=True)


@singledispatch
def _slack(primitive: Primitive, results: Arrays, *inputs: Loose) -> Arrays:
    return [NO_SLACK] * len(results)


def _map(op: p.Elementwise, inputs: Sequence[Loose], run_step: Callable[..., Loose]) -> Arrays:
    found = op.formula.evaluate(inputs, run_step)
    return [_summed(result, op.shape, op.sum_axes) if op.sum_axes else result.slack for result in found]


@_slack.register
def _view(op: View, results: Arrays, x: Loose) -> Arrays:
    return compute(op, np.broadcast_to(x.slack, x.value.shape))


@_slack.register
def _reduce(op: p.Reduce, results: Arrays, x: Loose) -> Arrays:
    return [_summed(x, x.value.shape, op.axes) if is_sum(op) else NO_SLACK]


@_slack.register
def _products(
    op: p.MatMul | p.Conv | p.ConvInputGrad | p.ConvWeightGrad, results: Arrays, a: Loose, b: Loose
) -> Arrays:
    return [SUMS * np.sqrt(_finite(compute(op, a.value**2, b.value**2)[0]))]


@_slack.register
def _short_sums(
    op: p.AvgPool | p.AvgPoolGrad | p.MaxPoolGrad | p.ScatterAdd, results: Arrays, x: Loose, *places: Loose
) -> Arrays:
    return [POINTWISE * _finite(compute(op, abs(x.value), *(place.value for place in places))[0])]


@_slack.register
def _running_sums(op: Scatter | Scan, results: Arrays, *inputs: Loose) -> Arrays:
    sizes = (abs(x.value) if x.value.dtype.kind == "f" else x.value for x in inputs)
    return [POINTWISE * _finite(compute(op, *sizes)[0]) if results[0].dtype.kind == "f" else NO_SLACK]


@_slack.register
def _resample(op: Resample, results: Arrays, x: Loose, rows: Loose, columns: Loose, fill: Loose) -> Arrays:
    return [POINTWISE * _finite(compute(op, abs(x.value), rows.value, columns.value, abs(fill.value))[0])]


@_slack.register
def _moments(op: p.Moments, results: Arrays, x: Loose) -> Arrays:
    shift = POINTWISE * _finite(compute(op, abs(x.value))[0])
    return [shift, shift * (shift + _finite(np.sqrt(results[1])))]


@_slack.register
def _softmax(op: p.Softmax, results: Arrays, x: Loose) -> Arrays:
    (y,), slack = results, np.broadcast_to(x.slack, x.value.shape)
    of_logarithm = SUMS + slack + slack.max(op.axis, keepdims=True, initial=0)
    return [_finite(of_logarithm + POINTWISE * abs(y) if op.log else of_logarithm * y + SMALLEST_NORMAL)]


@_slack.register
def _softmax_grad(op: p.SoftmaxGrad, results: Arrays, grad: Loose, y: Loose) -> Arrays:
    def size_of_terms(grad: Array, y: Array) -> Array:
        if op.log:
            return grad + np.exp(y) * grad.sum(op.axis, keepdims=True)
        return y * (grad + (grad * y).sum(op.axis, keepdims=True))

    size = abs(grad.value)
    loosest = size_of_terms(size * (1 + SUMS) + grad.slack, y.value + y.slack)
    return [_finite(loosest - size_of_terms(size, y.value))]
