"""Reference definitions of the general primitives, on arrays in logical order."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dlcore.ir import philox
from dlcore.ir import primitives as p
from dlcore.ir.formula import Instruction
from dlcore.ir.graph import Primitive, View
from dlcore.ir.layout import Shape, from_memory, memory_order

Array = np.ndarray
type Arrays = Sequence[Array]

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "div": np.divide, "pow": np.power, "sqrt": np.sqrt, "exp": np.exp, "expm1": np.expm1, "log": np.log,
    "tanh": np.tanh, "cos": np.cos, "floor": np.floor, "rem": np.fmod,
    "quot": lambda a, b: (a - np.fmod(a, b)) // b,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "where": np.where,
}  # fmt: skip


@singledispatch
def compute(primitive: Primitive, *inputs: Array) -> Arrays:
    raise NotImplementedError(type(primitive).__name__)


def run_step(step: Instruction, *arguments: Array) -> Array:
    if step.op == "constant":
        return np.array(step.value).astype(step.dtype)
    if step.op == "cast":
        return arguments[0].astype(step.dtype)
    return _FUNCTIONS[step.op](*arguments)


def _sum(x: Array, axes: Shape | int) -> Array:
    # NumPy sums pairwise only along the last axis, so a long float32 sum would drift.
    return x.sum(axes, keepdims=True, dtype=np.float64 if x.dtype.kind == "f" else None).astype(x.dtype)


@compute.register
def _elementwise(op: p.Elementwise, *inputs: Array) -> Arrays:
    return [np.broadcast_to(result, op.shape) for result in op.formula.evaluate(inputs, run_step)]


@compute.register
def _reduce(op: p.Reduce, x: Array) -> Arrays:
    if op.kind == "argmax":
        return [x.argmax(op.axes[0], keepdims=True)]
    return [_sum(x, op.axes) if op.kind == "sum" else x.max(op.axes, keepdims=True)]


def _buffer(x: Array) -> Array:
    """Returns the elements in the order of the stored format."""
    return x.transpose(memory_order(x.ndim)).ravel()


def _region(buffer: Array, shape: Shape, offset: int, strides: Shape) -> Array:
    return as_strided(buffer[offset:], shape, [stride * buffer.itemsize for stride in strides])


def _transfer(source: Array, target: Array, move: p.Transfer) -> None:
    _region(target, move.shape, *move.target)[...] = _region(source, move.shape, *move.source)


@compute.register
def _view(op: View, x: Array) -> Arrays:
    return [from_memory(_buffer(x), op.shape)]


@compute.register
def _strided_copy(op: p.StridedCopy, *inputs: Array) -> Arrays:
    result = np.zeros(prod(op.shape), inputs[0].dtype)
    for x, move in zip(inputs, op.moves, strict=True):
        _transfer(_buffer(x), result, move)
    return [from_memory(result, op.shape)]


@compute.register
def _reshape(op: p.Reshape, x: Array) -> Arrays:
    return [x.reshape(op.shape)]


@compute.register
def _permute(op: p.Permute, x: Array) -> Arrays:
    return [x.transpose(op.order)]


def _grid(starts: Shape, steps: Shape, shape: Shape) -> tuple[slice, ...]:
    stops = (start + step * n for start, step, n in zip(starts, steps, shape, strict=True))
    return tuple(map(slice, starts, (stop if stop >= 0 else None for stop in stops), steps))


@compute.register
def _slice(op: p.Slice, x: Array) -> Arrays:
    return [x[_grid(op.starts, op.steps, op.shape)]]


@compute.register
def _pad(op: p.Pad, x: Array) -> Arrays:
    result = np.zeros(op.shape, x.dtype)
    result[_grid(op.starts, op.steps, x.shape)] = x
    return [result]


@compute.register
def _concat(op: p.Concat, *inputs: Array) -> Arrays:
    return [np.concatenate(inputs, op.axis)]


@compute.register
def _gather(op: p.Gather, table: Array, index: Array) -> Arrays:
    valid = (index >= 0) & (index < len(table))
    result = np.zeros((len(index), table.shape[1]), table.dtype)
    result[valid] = table[index[valid]]
    return [result]


@compute.register
def _scatter_add(op: p.ScatterAdd, rows: Array, index: Array) -> Arrays:
    valid = (index >= 0) & (index < op.rows)
    result = np.zeros((op.rows, rows.shape[1]), rows.dtype)
    np.add.at(result, index[valid], rows[valid])
    return [result]


@compute.register
def _matmul(op: p.MatMul, a: Array, b: Array) -> Arrays:
    if op.strides is None:
        return [(a.mT if op.transpose_a else a) @ (b.mT if op.transpose_b else b)]
    batch, m, k, n, *places = op.strides

    def matrices(buffer: Array, shape: Shape, place: p.MatrixStrides) -> Array:
        strides = (1, place.row_stride) if place.transposed else (place.row_stride, 1)
        return _region(buffer, batch + shape, place.offset, place.batch_strides + strides)

    result = np.empty((*batch[:1], m, n * prod(batch[1:])), a.dtype)
    left, right, target = map(matrices, map(_buffer, (a, b, result)), [(m, k), (k, n), (m, n)], places)
    target[...] = left @ right
    return [result]


@compute.register
def _moments(op: p.Moments, x: Array) -> Arrays:
    axes = (0, *range(2, x.ndim))
    return [x.mean(axes, np.float64, keepdims=True), x.var(axes, np.float64, keepdims=True)]


@compute.register
def _softmax(op: p.Softmax, x: Array) -> Arrays:
    shifted = x - x.max(op.axis, keepdims=True, initial=-np.inf)
    powers = np.exp(shifted)
    return [shifted - np.log(_sum(powers, op.axis)) if op.log else powers / _sum(powers, op.axis)]


@compute.register
def _softmax_grad(op: p.SoftmaxGrad, grad: Array, y: Array) -> Arrays:
    return [grad - np.exp(y) * _sum(grad, op.axis) if op.log else y * (grad - _sum(grad * y, op.axis))]


@compute.register
def _random(op: p.Random, seed: Array, step: Array, ordinal: Array) -> Arrays:
    draws = philox.uniform(prod(op.shape), int(seed), int(step), int(ordinal), op.first)
    if op.transfer is not None:
        _transfer(draws.copy(), draws, op.transfer)
    return [from_memory(draws, op.shape)]
