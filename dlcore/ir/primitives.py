"""Defines the operations that a backend implements. Shapes are logical; `layout` says where elements lie.

Floating inputs of one operation share a type. Any input or output may have no elements. No operation
reads or writes out of bounds, whatever the values, and no result depends on the order of threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from operator import mul, sub
from typing import Literal, NamedTuple

from dlcore.ir import layout
from dlcore.ir.dtypes import FLOAT32, INT32, INT64
from dlcore.ir.formula import Expr, Formula, exp, log
from dlcore.ir.graph import Primitive, Spec, Value
from dlcore.ir.layout import Shape
from dlcore.ir.strides import Layout, Mode, coalesce
from dlcore.ir.windows import ConvShape, Windows


def reduced(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


@dataclass(frozen=True)
class Elementwise(Primitive):
    """Evaluates a formula at every element of `shape`.

    Each input is a scalar, or has that rank and broadcasts.

    With `sum_axes`, every result is summed over those axes. A backend sees that form only where its
    `fuses_sum` asks for it.
    """

    formula: Formula
    shape: Shape
    sum_axes: Shape = ()

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(reduced(self.shape, self.sum_axes), dtype) for dtype in self.formula.result_dtypes]


@dataclass(frozen=True)
class Reduce(Primitive):
    """Reduces floats or int64 over axes that are neighbours in memory, and keeps them with size 1.

    "max" is NaN if any element is. "argmax" takes one axis and gives the first NaN, else the first maximum.
    """

    kind: Literal["sum", "max", "argmax"]
    axes: Shape

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        (x,) = inputs
        return [Spec(reduced(x.shape, self.axes), INT64 if self.kind == "argmax" else x.dtype)]


class Region(NamedTuple):
    """Locates elements in a flat buffer: an offset, and a stride for each axis."""

    offset: int
    strides: Shape


class CopyLoop(NamedTuple):
    size: int
    source_stride: int
    target_stride: int


class Transfer(NamedTuple):
    """Copies an array of `shape` from a region of one buffer to a region of another."""

    shape: Shape
    source: Region
    target: Region

    def loops(self) -> list[CopyLoop]:
        """Returns the fewest nested loops that make the copy, in the target's order, fastest first."""
        loops: list[CopyLoop] = []
        axes = map(CopyLoop, self.shape, self.source.strides, self.target.strides)
        for axis in sorted((axis for axis in axes if axis.size != 1), key=lambda a: abs(a.target_stride)):
            if loops and axis[1:] == tuple(loops[-1].size * stride for stride in loops[-1][1:]):
                loops[-1] = loops[-1]._replace(size=loops[-1].size * axis.size)
            else:
                loops.append(axis)
        return loops or [CopyLoop(1, 1, 1)]

    def reversed(self) -> "Transfer":
        return Transfer(self.shape, self.target, self.source)


class Copy(Primitive):
    """Moves elements of any type, and computes nothing. To a backend, all of these are strided copies."""

    fills_output = True  # If not, the rest of the output is zero.

    def transfers(self, inputs: Sequence[Shape], output: Shape) -> list[Transfer]:
        """Returns one transfer for each input."""
        raise NotImplementedError


def _whole(shape: Shape) -> Region:
    return Region(0, layout.strides(shape))


def _part(shape: Shape, starts: Shape, steps: Shape) -> Region:
    strides = layout.strides(shape)
    offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return Region(offset, tuple(step * stride for step, stride in zip(steps, strides, strict=True)))


@dataclass(frozen=True)
class Reshape(Copy):
    """Reshapes in logical order, where exactly one side is stored channels-last."""

    shape: Shape

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.shape, inputs[0].dtype)]

    def transfers(self, inputs: Sequence[Shape], output: Shape) -> list[Transfer]:
        if layout.is_row_major(output):
            return [Transfer(inputs[0], _whole(inputs[0]), Region(0, layout.row_major_strides(inputs[0])))]
        return [Transfer(output, Region(0, layout.row_major_strides(output)), _whole(output))]


@dataclass(frozen=True)
class Permute(Copy):
    order: Shape

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(tuple(inputs[0].shape[axis] for axis in self.order), inputs[0].dtype)]

    def transfers(self, inputs: Sequence[Shape], output: Shape) -> list[Transfer]:
        strides = layout.strides(inputs[0])
        return [Transfer(output, Region(0, tuple(strides[axis] for axis in self.order)), _whole(output))]


@dataclass(frozen=True)
class Slice(Copy):
    """Takes `shape` elements from `starts`, in `steps`, which may be negative."""

    starts: Shape
    steps: Shape
    shape: Shape

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.shape, inputs[0].dtype)]

    def transfers(self, inputs: Sequence[Shape], output: Shape) -> list[Transfer]:
        return [Transfer(output, _part(inputs[0], self.starts, self.steps), _whole(output))]


@dataclass(frozen=True)
class Pad(Copy):
    """Puts the input in zeros of `shape`, where the matching `Slice` would read it."""

    starts: Shape
    steps: Shape
    shape: Shape
    fills_output = False

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.shape, inputs[0].dtype)]

    def transfers(self, inputs: Sequence[Shape], output: Shape) -> list[Transfer]:
        return [Transfer(inputs[0], _whole(inputs[0]), _part(output, self.starts, self.steps))]


@dataclass(frozen=True)
class Concat(Copy):
    axis: int

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        shape = list(inputs[0].shape)
        shape[self.axis] = sum(x.shape[self.axis] for x in inputs)
        return [Spec(tuple(shape), inputs[0].dtype)]

    def transfers(self, inputs: Sequence[Shape], output: Shape) -> list[Transfer]:
        strides, start, result = layout.strides(output), 0, []
        for shape in inputs:
            result.append(Transfer(shape, _whole(shape), Region(start * strides[self.axis], strides)))
            start += shape[self.axis]
        return result


@dataclass(frozen=True)
class StridedCopy(Copy):
    """Copies a region of each input's buffer into zeros of `shape`. Only the layout pass makes one.

    The targets are disjoint. A source's strides may be zero or negative.
    """

    shape: Shape
    moves: tuple[Transfer, ...]

    @property
    def fills_output(self) -> bool:  # type: ignore[override]
        return sum(prod(move.shape) for move in self.moves) == prod(self.shape)

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.shape, inputs[0].dtype)]

    def transfers(self, inputs: Sequence[Shape], output: Shape) -> list[Transfer]:
        return list(self.moves)

    @property
    def source(self) -> Layout | None:
        """Where the result's elements lie in the input, if it is a view of that input alone."""
        loops, (move, *others) = self.moves[0].loops()[::-1], self.moves
        targets = tuple(loop.target_stride for loop in loops)
        is_in_order = targets == layout.row_major_strides(tuple(loop.size for loop in loops))
        if others or not self.fills_output or not is_in_order:
            return None
        modes = coalesce(Mode(loop.size, loop.source_stride) for loop in loops)
        return Layout((modes,), move.source.offset)


@dataclass(frozen=True)
class Gather(Primitive):
    """Picks rows: (table[rows, width], int64 index[n]) -> [n, width]. An index out of range gives zeros."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        table, index = inputs
        return [Spec((index.shape[0], table.shape[1]), table.dtype)]


@dataclass(frozen=True)
class ScatterAdd(Primitive):
    """Adds rows in order: (floats[n, width], int64 index[n]) -> [rows, width]. A bad index adds nothing."""

    rows: int

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec((self.rows, inputs[0].shape[1]), inputs[0].dtype)]


class MatrixStrides(NamedTuple):
    """Locates a batch of row-major matrices in a flat buffer, as BLAS does. All counts are in elements."""

    offset: int
    batch_strides: Shape  # not negative; 0 broadcasts
    row_stride: int  # the leading dimension: at least the length of a row
    transposed: bool = False  # The operand is the transpose of the matrix in memory.


class MatMulStrides(NamedTuple):
    """Describes products (m, k) @ (k, n) over at most two batch axes. `c` fills its buffer, untransposed."""

    batch: Shape
    m: int
    k: int
    n: int
    a: MatrixStrides
    b: MatrixStrides
    c: MatrixStrides


@dataclass(frozen=True)
class MatMul(Primitive):
    """Multiplies two matrices, or two equally long stacks of them. Either may be read transposed.

    The layout pass may give `strides` instead. The operands and the result are then just buffers.
    """

    transpose_a: bool = False
    transpose_b: bool = False
    strides: MatMulStrides | None = None

    def strides_for(self, a: Shape, b: Shape) -> MatMulStrides:
        """Returns where the matrices lie, given the shapes of the operands."""
        if self.strides is not None:
            return self.strides
        batch, (m, k), n = (
            a[:-2],
            a[:-3:-1] if self.transpose_a else a[-2:],
            b[-2 if self.transpose_b else -1],
        )

        def dense(shape: Shape, transposed: bool = False) -> MatrixStrides:
            return MatrixStrides(0, (shape[-2] * shape[-1],) * len(batch), shape[-1], transposed)

        operands = dense(a, self.transpose_a), dense(b, self.transpose_b)
        return MatMulStrides(batch, m, k, n, *operands, dense((m, n)))

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        a, b = inputs
        batch, m, _, n, *_ = self.strides_for(a.shape, b.shape)
        return [Spec((*batch[:1], m, n * prod(batch[1:])), a.dtype)]


@dataclass(frozen=True)
class Conv(Primitive):
    """Cross-correlates, with no bias: (input, weight) -> output."""

    conv: ConvShape

    @property
    def operand_shapes(self) -> tuple[Shape, Shape]:
        return self.conv.input, self.conv.weight

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.conv.output, inputs[0].dtype)]


@dataclass(frozen=True)
class ConvInputGrad(Primitive):
    """Computes a convolution's input gradient from (output gradient, weight)."""

    conv: ConvShape

    @property
    def operand_shapes(self) -> tuple[Shape, Shape]:
        return self.conv.output, self.conv.weight

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.conv.input, inputs[0].dtype)]


@dataclass(frozen=True)
class ConvWeightGrad(Primitive):
    """Computes a convolution's weight gradient from (input, output gradient)."""

    conv: ConvShape

    @property
    def operand_shapes(self) -> tuple[Shape, Shape]:
        return self.conv.input, self.conv.output

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.conv.weight, inputs[0].dtype)]


@dataclass(frozen=True)
class Pool(Primitive):
    rows: Windows
    columns: Windows

    def pooled(self, x: Value) -> Shape:
        return (*x.shape[:2], self.rows.out, self.columns.out)

    def unpooled(self, x: Value) -> Shape:
        return (*x.shape[:2], self.rows.size, self.columns.size)


@dataclass(frozen=True)
class MaxPool(Pool):
    """Returns each window's maximum, and its index `row * width + column` in the image.

    Cells are visited row by row. One takes over if it is greater, or NaN: so the first of equals wins.
    """

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.pooled(inputs[0]), inputs[0].dtype), Spec(self.pooled(inputs[0]), INT32)]


@dataclass(frozen=True)
class MaxPoolGrad(Pool):
    """Computes a max pool's input gradient from (output gradient, indices)."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.unpooled(inputs[0]), inputs[0].dtype)]


@dataclass(frozen=True)
class AvgPool(Pool):
    """Averages each window. The windows' `step` is 1."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.pooled(inputs[0]), inputs[0].dtype)]


@dataclass(frozen=True)
class AvgPoolGrad(Pool):
    """Computes an average pool's input gradient from the output gradient."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.unpooled(inputs[0]), inputs[0].dtype)]


@dataclass(frozen=True)
class Moments(Primitive):
    """Returns each channel's mean and biased variance of a non-empty (N, C) or (N, C, H, W).

    The variance stays accurate when the mean is far larger than the spread.
    """

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        (x,) = inputs
        return [Spec(reduced(x.shape, (0, 2, 3)), x.dtype)] * 2


def _apply(function: Callable[..., Expr], *inputs: Value) -> Value:
    """Applies a formula over the first input's shape. `build` has the general form, and imports this file."""
    return Elementwise(Formula.trace(function, [x.dtype for x in inputs]), inputs[0].shape)(*inputs)


@dataclass(frozen=True)
class Softmax(Primitive):
    """Computes softmax along an axis, or its logarithm as `(x - max) - log(sum(exp(x - max)))`."""

    axis: int
    log: bool

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [inputs[0].spec]

    def decompose(self, *inputs: Value) -> Sequence[Value]:
        (x,), axes = inputs, (self.axis,)
        if not x.size:
            return [x]
        shifted = _apply(sub, x, Reduce("max", axes)(x))
        powers = _apply(exp, shifted)
        total = Reduce("sum", axes)(powers)
        if self.log:
            return [_apply(sub, shifted, _apply(log, total))]
        return [_apply(mul, powers, _apply(lambda total: 1 / total, total))]


@dataclass(frozen=True)
class SoftmaxGrad(Primitive):
    """Maps a gradient g and the output y to `y * (g - sum(g * y))`, or `g - exp(y) * sum(g)` for `log`."""

    axis: int
    log: bool

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [inputs[0].spec]

    def decompose(self, *inputs: Value) -> Sequence[Value]:
        (grad, y), total = inputs, Reduce("sum", (self.axis,))
        if not y.size:
            return [grad]
        if self.log:
            return [_apply(lambda g, y, total: g - exp(y) * total, grad, y, total(grad))]
        return [_apply(lambda g, y, total: y * (g - total), grad, y, total(_apply(mul, grad, y)))]


@dataclass(frozen=True)
class AllReduce(Primitive):
    """Sums floats over all ranks, with the same bits on each. All ranks run these in the same order."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [inputs[0].spec]


@dataclass(frozen=True)
class Random(Primitive):
    """Draws floats in [0, 1) from int64 scalars (seed, step, ordinal), with the same bits everywhere.

    They are the draw's elements from `first` on, which lets a rank make only its own part. The layout pass
    may add a `transfer`, which says where each element of the draw goes in the result.
    """

    shape: Shape
    first: int = 0
    transfer: Transfer | None = None

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.shape, FLOAT32)]
