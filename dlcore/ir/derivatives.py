"""Differentiates the IR in reverse mode, with a derivative rule (VJP) for each primitive.

The rules are written in primitives too, so their results can be differentiated again. A primitive with no
rule is differentiated through its decomposition.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce, singledispatch
from operator import add
from typing import Any

from dlcore.errors import GradientError
from dlcore.ir import build, layout
from dlcore.ir import formula as f
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOATS, INT64
from dlcore.ir.formula import Expr, Formula, where
from dlcore.ir.graph import Op, Primitive, Value, View, ops_behind

type Grads = Sequence[Value | None]  # None stands for zeros


def backpropagate(seeds: Sequence[tuple[Value, Value | None]], inputs: Sequence[Value]) -> list[Value | None]:
    """Returns the gradient at each of `inputs`, given pairs of an output and its gradient."""
    ops = ops_behind((output for output, _ in seeds), inputs)
    active = {x for x in inputs if x.dtype in FLOATS}
    for op in ops:
        if not active.isdisjoint(op.inputs):
            active.update(y for y in op.outputs if y.dtype in FLOATS)
    grads: dict[Value, Value] = {}

    def accumulate(x: Value, grad: Value | None) -> None:
        if grad is not None and x in active:
            grad = build.cast(grad, x.dtype)
            grads[x] = build.elementwise(add, grads[x], grad) if x in grads else grad

    for output, grad in seeds:
        accumulate(output, grad)
    for op in reversed(ops):
        if any(arriving := [grads.get(y) for y in op.outputs]):
            for x, grad in zip(op.inputs, vjp(op.primitive, op, *arriving), strict=False):
                accumulate(x, grad)
    return [grads.get(x) for x in inputs]


@singledispatch
def vjp(primitive: Primitive, op: Op, *grads: Value | None) -> Grads:
    """Returns the gradients of an op's inputs from those of its outputs. Trailing Nones may be left out."""
    # Copies keep apart two inputs that are one value, or views of one.
    inputs = [build.copy(x) if _is_aliased(x, op) else x for x in op.inputs]
    outputs = primitive.decompose(*inputs)
    if outputs is None:
        raise GradientError(f"the derivative of {type(primitive).__name__} is not implemented")
    return backpropagate(list(zip(outputs, grads, strict=True)), inputs)


def _is_aliased(x: Value, op: Op) -> bool:
    """Returns whether `x` shares a root with another value. `build.view` would lead its gradient past it."""
    return x.dtype in FLOATS and (x.root is not x or sum(other.root is x for other in op.inputs) > 1)


# Elementwise formulas

# The tangent of a step, from that of one argument: (tangent, result, *arguments), for each argument.
_TANGENTS: dict[str, Sequence[Callable[..., Expr]]] = {
    "add": (lambda t, y, a, b: t, lambda t, y, a, b: t),
    "sub": (lambda t, y, a, b: t, lambda t, y, a, b: -t),
    "mul": (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    "div": (lambda t, y, a, b: t / b, lambda t, y, a, b: -t * y / b),
    "rem": (lambda t, y, a, b: t, lambda t, y, a, b: -t * f.floor((a - y) / b + 0.5)),
    "pow": (
        lambda t, y, a, b: where(b == 0, 0.0, t * b * a ** (b - 1)),
        lambda t, y, a, b: where((a == 0) & (b >= 0), 0.0, t * y * f.log(a)),
    ),
    "neg": (lambda t, y, x: -t,),
    # At 0 it takes the side that `where(x < 0, ...)` does, so a smooth function of both comes out right.
    "abs": (lambda t, y, x: where(x < 0, -t, t),),
    "sqrt": (lambda t, y, x: t / (2 * y),),
    "exp": (lambda t, y, x: t * y,),
    "expm1": (lambda t, y, x: t * f.exp(x),),
    "log": (lambda t, y, x: t / x,),
    "tanh": (lambda t, y, x: t * (1 - y * y),),
    "cos": (lambda t, y, x: t * f.cos(x + 1.5707963267948966),),
    "cast": (lambda t, y, x: t.to(y.dtype),),
    "floor": (),
}


def _tangents(formula: Formula, operands: Sequence[Expr], position: int, seed: Expr) -> list[Expr | None]:
    """Differentiates by one operand in forward mode, so that `where` drops the NaN of a branch not taken."""

    def run_step(step: f.Instruction, *pairs: tuple[Expr, Expr | None]) -> tuple[Expr, Expr | None]:
        args, tangents = tuple(x for x, _ in pairs), [t for _, t in pairs]
        y = Expr(step.op, step.dtype, args, step.value)
        if step.dtype not in FLOATS or all(t is None for t in tangents):
            return y, None
        if step.op == "where":
            return y, where(args[0], *(0.0 if t is None else t for t in tangents[1:]))
        rules = zip(_TANGENTS[step.op], tangents, strict=False)
        terms = [rule(t, y, *args) for rule, t in rules if t is not None]
        return y, reduce(add, terms) if terms else None

    pairs = [(x, seed if place == position else None) for place, x in enumerate(operands)]
    return [tangent for _, tangent in formula.evaluate(pairs, run_step)]


def _elementwise_grad(formula: Formula, position: int, results: Sequence[int], *exprs: Expr) -> Expr | None:
    grads, operands = exprs[: len(results)], exprs[len(results) :]
    terms = [_tangents(formula, operands, position, g)[k] for k, g in zip(results, grads, strict=True)]
    present = [term for term in terms if term is not None]
    return reduce(add, present) if present else None


@vjp.register
def _elementwise(primitive: p.Elementwise, op: Op, *grads: Value | None) -> Grads:
    results = [k for k, grad in enumerate(grads) if grad]
    operands = [*filter(None, grads), *op.inputs]
    exprs = [Expr("input", x.dtype, value=place) for place, x in enumerate(operands)]

    def grad_of(position: int, x: Value) -> Value | None:
        formula: Any = partial(_elementwise_grad, primitive.formula, position, results)
        if x.dtype not in FLOATS or (term := formula(*exprs)) is None:
            return None
        if term.op == "input" and operands[term.value].shape == primitive.shape:
            return build.sum_to(operands[term.value], x.shape)
        return build.sum_to(build.elementwise(formula, *operands, shape=primitive.shape), x.shape)

    return [grad_of(position, x) for position, x in enumerate(op.inputs)]


# Data movement


@vjp.register
def _view(primitive: View, op: Op, grad: Value) -> Grads:
    return [build.view(grad, op.inputs[0].shape)]


@vjp.register
def _reshape(primitive: p.Reshape, op: Op, grad: Value) -> Grads:
    return [build.reshape(grad, op.inputs[0].shape)]


@vjp.register
def _permute(primitive: p.Permute, op: Op, grad: Value) -> Grads:
    return [build.permute(grad, tuple(map(primitive.order.index, range(grad.ndim))))]


@vjp.register
def _slice(primitive: p.Slice, op: Op, grad: Value) -> Grads:
    return [p.Pad(primitive.starts, primitive.steps, op.inputs[0].shape)(grad)]


@vjp.register
def _pad(primitive: p.Pad, op: Op, grad: Value) -> Grads:
    return [p.Slice(primitive.starts, primitive.steps, op.inputs[0].shape)(grad)]


@vjp.register
def _concat(primitive: p.Concat, op: Op, grad: Value) -> Grads:
    starts, grads = [0] * grad.ndim, []
    for part in op.inputs:
        grads.append(p.Slice(tuple(starts), (1,) * grad.ndim, part.shape)(grad))
        starts[primitive.axis] += part.shape[primitive.axis]
    return grads


@vjp.register
def _gather(primitive: p.Gather, op: Op, grad: Value) -> Grads:
    table, index = op.inputs
    return [p.ScatterAdd(table.shape[0])(grad, index)]


@vjp.register
def _scatter_add(primitive: p.ScatterAdd, op: Op, grad: Value) -> Grads:
    return [p.Gather()(grad, op.inputs[1])]


@vjp.register
def _self_adjoint(primitive: p.AllReduce, op: Op, grad: Value) -> Grads:
    return [primitive(grad)]


# Reductions


@vjp.register
def _reduce(primitive: p.Reduce, op: Op, grad: Value) -> Grads:
    (x,), (y,) = op.inputs, op.outputs
    if primitive.kind == "sum":
        return [build.expand(grad, x.shape)]
    ties = build.elementwise(lambda x, y: (x == y).to(x.dtype), x, y)  # They share the gradient.
    return [
        build.elementwise(
            lambda g, tie, n: g * tie / n, grad, ties, build.reduce("sum", ties, primitive.axes)
        )
    ]


@vjp.register
def _moments(primitive: p.Moments, op: Op, *grads: Value | None) -> Grads:
    (x,), (mean, _) = op.inputs, op.outputs
    count = build.scalar(x.size // mean.size, x.dtype)
    given = [grad or build.scalar(0, x.dtype) for grad in grads]
    return [build.elementwise(lambda a, b, x, mean, n: (a + 2 * b * (x - mean)) / n, *given, x, mean, count)]


@vjp.register
def _softmax(primitive: p.Softmax, op: Op, grad: Value) -> Grads:
    return [p.SoftmaxGrad(primitive.axis, primitive.log)(grad, op.outputs[0])]


@vjp.register
def _softmax_grad(primitive: p.SoftmaxGrad, op: Op, grad: Value) -> Grads:
    g, y = op.inputs

    def total(formula: Callable[..., Expr], *operands: Value) -> Value:
        return build.reduce("sum", build.elementwise(formula, *operands), (primitive.axis,))

    if primitive.log:
        return [
            build.elementwise(lambda u, s: u - s, grad, total(lambda u, y: u * f.exp(y), grad, y)),
            build.elementwise(lambda u, y, s: -u * f.exp(y) * s, grad, y, total(lambda g: g, g)),
        ]
    sums = (total(lambda a, y: a * y, a, y) for a in (g, grad))
    return [primitive(grad, y), build.elementwise(lambda u, g, gy, uy: u * (g - gy) - g * uy, grad, g, *sums)]


# Matrix products and convolutions


@vjp.register
def _matmul(primitive: p.MatMul, op: Op, grad: Value) -> Grads:
    (a, b), ta, tb = op.inputs, primitive.transpose_a, primitive.transpose_b
    a_grad = p.MatMul(tb, True)(b, grad) if ta else p.MatMul(False, not tb)(grad, b)
    b_grad = p.MatMul(True, ta)(grad, a) if tb else p.MatMul(not ta, False)(a, grad)
    return [build.sum_to(a_grad, a.shape), build.sum_to(b_grad, b.shape)]


@vjp.register
def _conv(primitive: p.Conv, op: Op, grad: Value) -> Grads:
    x, weight = op.inputs
    weight_grad = p.ConvWeightGrad(primitive.conv)(x, grad)
    return [p.ConvInputGrad(primitive.conv)(grad, weight), weight_grad]


@vjp.register
def _conv_input_grad(primitive: p.ConvInputGrad, op: Op, grad: Value) -> Grads:
    g, weight = op.inputs
    return [p.Conv(primitive.conv)(grad, weight), p.ConvWeightGrad(primitive.conv)(grad, g)]


@vjp.register
def _conv_weight_grad(primitive: p.ConvWeightGrad, op: Op, grad: Value) -> Grads:
    x, g = op.inputs
    return [p.ConvInputGrad(primitive.conv)(g, grad), p.Conv(primitive.conv)(x, grad)]


# Pooling


@vjp.register
def _max_pool(primitive: p.MaxPool, op: Op, grad: Value, _: None) -> Grads:
    return [p.MaxPoolGrad(primitive.rows, primitive.columns)(grad, op.outputs[1])]


@vjp.register
def _max_pool_grad(primitive: p.MaxPoolGrad, op: Op, grad: Value) -> Grads:
    """Gathers, for each output, the gradient at the cell that was its maximum."""
    indices = op.inputs[1]
    per_sample, per_channel, _, per_cell = (build.scalar(n, INT64) for n in layout.strides(grad.shape))
    places = build.elementwise(
        lambda n, c, cell, *strides: n * strides[0] + c * strides[1] + cell * strides[2],
        *(build.positions(indices.shape, 0), build.positions(indices.shape, 1), indices),
        *(per_sample, per_channel, per_cell),
    )
    cells = p.Gather()(build.view(grad, (grad.size, 1)), build.view(places, (places.size,)))
    return [build.view(cells, indices.shape)]


@vjp.register
def _avg_pool(primitive: p.AvgPool, op: Op, grad: Value) -> Grads:
    return [p.AvgPoolGrad(primitive.rows, primitive.columns)(grad)]


@vjp.register
def _avg_pool_grad(primitive: p.AvgPoolGrad, op: Op, grad: Value) -> Grads:
    return [p.AvgPool(primitive.rows, primitive.columns)(grad)]
