"""Turns permutes, slices, reshapes and expands into strides, and copies only where needed.

Each value of the traced program becomes a `_Strided`: a buffer of the new program, and a `Layout` in it.

| Operation | Takes its operands |
|---|---|
| `MatMul`, `Pad`, `Concat` | with their strides, and writes in the order that its reader prefers |
| `Elementwise`, `Reduce`, `Softmax`, `Moments` | contiguous in any order of axes; the result inherits it |
| Any other, and the program's results | in the stored format, which for a convolution is channels-last |

The new program's values are still in the stored format of their own shapes, so backends need no strides
beyond those of `MatMul` and `StridedCopy`. An operation that runs in another order is given permuted axes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from dlcore.context import context
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.casts import is_cast
from dlcore.ir.graph import Op, Program, Value, View
from dlcore.ir.layout import Shape, memory_order, row_major_strides
from dlcore.ir.strides import Layout, Order, coalesce, common_shape, contiguous, inverse

# How many pointwise operations may follow a constant or a random draw and still be made again in any order.
_MAX_REMATERIALIZED = 8
# The moments of rows shorter than this are faster after a transpose.
_SHORTEST_ROW = 32


def assign_layouts(program: Program) -> Program:
    """Returns an equivalent program without the copies that strides can replace. Takes linear time."""
    if not any(isinstance(op.primitive, p.Permute | p.Slice | p.Reshape) for op in program.ops):
        return program
    assignment, outer = _Assignment(program), context.origin
    try:
        for op in program.ops:
            context.origin = op.origin
            assignment.add(op)
            # A result is copied now, if at all, so that the buffer it comes from need not live to the end.
            for value in assignment.results.intersection(op.outputs):
                assignment.stored(value)
    finally:
        context.origin = outer
    writes = {target: assignment.stored(value) for target, value in program.writes.items()}
    return replace(program, outputs=list(map(assignment.stored, program.outputs)), writes=writes)


class _Strided(NamedTuple):
    buffer: Value
    layout: Layout

    def flatten(self, order: Order) -> "_Strided":
        return _Strided(self.buffer, self.layout.permute(order).flatten())

    @property
    def is_whole_buffer(self) -> bool:
        return self.layout == contiguous((self.buffer.size,))


class _Frame(NamedTuple):
    """Permutes logical axes so that the stored format of the permuted shape has the memory `order`."""

    order: Order
    axes: tuple[int | None, ...]  # None adds an axis of size 1

    def shape(self, logical: Shape) -> Shape:
        return logical and tuple(1 if axis is None else logical[axis] for axis in self.axes)


@lru_cache(maxsize=4096)
def _frame(shape: Shape, order: Order | None = None) -> _Frame:
    """Returns the one frame for all orders that lay `shape` out alike, so that neighbours can fuse."""
    layout = contiguous(shape, order)
    if layout == contiguous(shape):
        return _Frame(memory_order(len(shape)), tuple(range(len(shape))))
    order = layout.order
    if len(shape) == 3:  # As the (N, C, 1, L) of a convolution, since kernels have fast paths for channels.
        return _Frame(order, (order[0], order[2], None, order[1]))
    return _Frame(order, tuple(order[place] for place in inverse(memory_order(len(shape)))))


def _is_identity(primitive: object) -> bool:
    """Returns whether the primitive only copies or broadcasts its input."""
    if not isinstance(primitive, p.Elementwise) or primitive.sum_axes:
        return False
    return [step.op for step in primitive.formula.steps] == ["input"] and len(primitive.formula.results) == 1


def _is_addition(primitive: p.Elementwise) -> bool:
    formula = primitive.formula
    steps = [step.op for step in formula.steps]
    return steps == ["input", "input", "add"] and formula.results == (2,) and not primitive.sum_axes


def _only_array(op: Op) -> Value | None:
    """Returns the operand of a formula that maps one array element by element, such as a cast."""
    if not isinstance(op.primitive, p.Elementwise) or op.primitive.sum_axes:
        return None
    arrays = [x for x in op.inputs if x.shape]
    return arrays[0] if [x.shape for x in arrays] == [op.primitive.shape] else None


def _has_no_elements(op: Op) -> bool:
    return any(0 in value.shape for value in (*op.inputs, *op.outputs))


def _preferred_layouts(program: Program) -> dict[Value, Layout]:
    """Finds, last operation first, the layout in which each value would spare its first reader a copy."""
    preferred = {value: contiguous(value.shape) for value in program.results}
    for op in reversed(program.ops):
        primitive, wanted = op.primitive, preferred.get(op.outputs[0])
        if _has_no_elements(op) or isinstance(primitive, p.Reduce):
            continue
        for x in op.inputs:
            layout: Layout | None
            if isinstance(primitive, p.Permute):
                layout = wanted and wanted.permute(inverse(primitive.order))
            elif isinstance(primitive, p.Reshape):
                layout = wanted and wanted.reshape(x.shape)
            elif isinstance(primitive, View):
                layout = wanted and wanted.reinterpret(x.shape)
            elif x is _only_array(op):
                layout = wanted
            elif isinstance(primitive, p.Elementwise | p.Softmax | p.SoftmaxGrad | p.Copy):
                inherits = x.shape and not getattr(primitive, "sum_axes", ())
                layout = contiguous(x.shape, wanted.order) if wanted and inherits else None
            else:
                layout = contiguous(x.shape)
            if layout:
                preferred[x] = layout
    return preferred


class _Piece(NamedTuple):
    """Locates one input within the result of a `Pad` or a `Concat`."""

    source: _Strided
    starts: Shape
    steps: Shape


class _Padded(NamedTuple):
    """Describes zeros with some disjoint pieces, all of which lie between the indices `low` and `high`."""

    pieces: tuple[_Piece, ...]
    low: Shape
    high: Shape

    def is_apart_from(self, other: "_Padded") -> bool:
        return any(
            a < d or b < c for a, b, c, d in zip(self.high, other.high, self.low, other.low, strict=True)
        )


class _Assignment:
    """Builds the new program, one operation of the old one at a time."""

    def __init__(self, program: Program) -> None:
        self.results = set(program.results)
        self._inputs, self._preferred = set(program.inputs), _preferred_layouts(program)
        self._strided: dict[Value, _Strided] = {}
        self._copies: dict[_Strided, Value] = {}  # by their flattened source
        self._views: dict[tuple[Value, Shape], Value] = {}
        # `Pad`s are emitted lazily, so that a sum of slice gradients becomes one copy: see `_add_padded`.
        self._padded: dict[Value, _Padded] = {}
        # Values that can be rematerialised in any layout, such as masks, each with the length of its chain.
        self._generated: dict[Value, int] = {}
        self._mapped: dict[tuple[p.Elementwise, tuple[Value, ...]], Sequence[Value]] = {}
        self._remade: dict[tuple[Op, _Frame], Sequence[Value]] = {}

    def stored(self, x: Value) -> Value:
        """Returns `x` in the stored format."""
        return self._operand(x, _frame(x.shape))

    def add(self, op: Op) -> None:
        primitive, y = op.primitive, op.outputs[0]
        if _has_no_elements(op):
            self._keep(op)
        elif isinstance(primitive, View | p.Permute | p.Reshape | p.Slice) or self._is_alias(op):
            self._strided[y] = self._viewed(op)
            if y.ndim == 2 and self._strided[y].layout.strides is None:
                self.stored(y)  # Any kernel will need this copy, and now its source is still in the cache.
        elif isinstance(primitive, p.Pad):
            self._pad(op)
        elif isinstance(primitive, p.Concat):
            self._concat(op)
        elif isinstance(primitive, p.MatMul):
            self._matmul(op)
        elif isinstance(primitive, p.Moments):
            self._moments(op)
        elif isinstance(primitive, p.Elementwise | p.Random | p.Reduce | p.Softmax | p.SoftmaxGrad):
            if not (self._add_padded(op) or self._map_buffer(op)):
                self._in_best_order(op)
        else:
            self._keep(op)

    def _keep(self, op: Op) -> None:
        self._define(op, Op(op.primitive, list(map(self.stored, op.inputs))).outputs)

    def _define(self, op: Op, buffers: Sequence[Value], order: Order | None = None) -> None:
        for y, buffer in zip(op.outputs, buffers, strict=True):
            self._strided[y] = _Strided(buffer, contiguous(y.shape, order))

    def _find(self, x: Value) -> _Strided:
        if x in self._padded and x not in self._strided:
            self._assemble(x, self._padded[x].pieces)
        return self._strided.get(x) or _Strided(x, contiguous(x.shape))

    def _view(self, buffer: Value, shape: Shape) -> Value:
        if (buffer, shape) not in self._views:
            self._views[buffer, shape] = build.view(buffer, shape)
        return self._views[buffer, shape]

    # Views and copies

    def _is_alias(self, op: Op) -> bool:
        """Returns whether `op` is a copy or a broadcast that strides can replace.

        A copy of an input stays, since the program may overwrite that input.
        """
        if not _is_identity(op.primitive):
            return False
        (x,) = op.inputs
        return x.shape != op.primitive.shape or self._find(x).buffer not in self._inputs

    def _viewed(self, op: Op) -> _Strided:
        primitive, (x,), shape = op.primitive, op.inputs, op.outputs[0].shape

        def applied(layout: Layout) -> Layout | None:
            if isinstance(primitive, p.Permute):
                return layout.permute(primitive.order)
            if isinstance(primitive, p.Slice):
                return layout.slice(primitive.starts, primitive.steps, shape)
            if isinstance(primitive, p.Elementwise):
                return layout.expand(shape)
            return layout.reinterpret(shape) if isinstance(primitive, View) else layout.reshape(shape)

        source = self._find(x)
        if (layout := applied(source.layout)) is not None:
            return _Strided(source.buffer, layout)
        frame = _frame(x.shape, tuple(range(x.ndim)) if isinstance(primitive, p.Reshape) else None)
        layout = applied(contiguous(x.shape, frame.order))
        assert layout is not None
        return _Strided(self._contiguous(source, frame).root, layout)

    def _operand(self, x: Value, frame: _Frame, broadcasts: bool = False) -> Value:
        """Returns `x` in a frame. For a reader that `broadcasts`, expanded axes are left at size 1."""
        if not x.size:
            return self._find(x).buffer
        if x in self._generated and x.producer:
            own = _frame(x.shape, frame.order)
            return self._view(self._emit(x.producer, own)[x.producer.outputs.index(x)], frame.shape(x.shape))
        buffer, layout = self._find(x)
        return self._contiguous(_Strided(buffer, layout.unexpand() if broadcasts else layout), frame)

    def _contiguous(self, source: _Strided, frame: _Frame) -> Value:
        shape, compact = frame.shape(source.layout.shape), source.layout.unexpand()
        flat = source.flatten(frame.order if shape else ())
        if flat.is_whole_buffer:
            return self._view(source.buffer, shape)
        if flat not in self._copies:
            if compact != source.layout:  # A formula broadcasts faster than a copy, and can be fused.
                copy = build.expand(self._contiguous(_Strided(source.buffer, compact), frame), shape)
            else:
                move = _transfer(flat.layout, contiguous(flat.layout.shape))
                copy = p.StridedCopy(shape, (move,))(source.buffer)
            self._copies[flat] = copy
        return self._view(self._copies[flat], shape)

    def _pad(self, op: Op) -> None:
        (x,), starts, steps = op.inputs, op.primitive.starts, op.primitive.steps
        ends = [start + step * (size - 1) for start, step, size in zip(starts, steps, x.shape, strict=True)]
        piece = _Piece(self._find(x), starts, steps)
        self._padded[op.outputs[0]] = _Padded(
            (piece,), tuple(map(min, starts, ends)), tuple(map(max, starts, ends))
        )

    def _add_padded(self, op: Op) -> bool:
        """Joins the sum of two `Pad`s that do not overlap into one. Returns whether `op` is such a sum."""
        y = op.outputs[0]
        if not isinstance(op.primitive, p.Elementwise) or not _is_addition(op.primitive):
            return False
        if len(op.inputs) != 2 or not all(x in self._padded and x.spec == y.spec for x in op.inputs):
            return False
        a, b = (self._padded[x] for x in op.inputs)
        if a.is_apart_from(b):
            low, high = tuple(map(min, a.low, b.low)), tuple(map(max, a.high, b.high))
            self._padded[y] = _Padded(a.pieces + b.pieces, low, high)
        return y in self._padded

    def _concat(self, op: Op) -> None:
        (y,), pieces = op.outputs, []
        starts = [0] * y.ndim
        for x in op.inputs:
            pieces.append(_Piece(self._find(x), tuple(starts), (1,) * y.ndim))
            starts[op.primitive.axis] += x.shape[op.primitive.axis]
        self._assemble(y, pieces)

    def _assemble(self, y: Value, pieces: Sequence[_Piece]) -> None:
        frame = _frame(y.shape, self._preferred.get(y, pieces[0].source.layout).order)
        whole, moves = contiguous(y.shape, frame.order), []
        for (_, source), starts, steps in pieces:
            target = whole.slice(starts, steps, source.shape)
            assert target is not None
            moves.append(_transfer(source, target))
        copy = p.StridedCopy(frame.shape(y.shape), tuple(moves))
        self._strided[y] = _Strided(copy(*(piece.source.buffer for piece in pieces)), whole)

    # Operations that run in any order of axes

    def _map_buffer(self, op: Op) -> bool:
        """Applies a unary formula to the whole buffer behind a 3-D view with merged axes, as in attention.

        The result keeps the view's layout, so nothing is copied. Returns whether this applied to `op`.
        """
        x = _only_array(op)
        if x is None or x.ndim != 3:
            return False
        buffer, layout = self._find(x)
        modes = sorted((mode for axis in layout.axes for mode in axis), key=lambda mode: -mode.stride)
        is_whole = _Strided(buffer, Layout((coalesce(modes),))).is_whole_buffer
        # The casts of q, k and v become one cast of the buffer that they are slices of.
        if layout.strides is not None or not (is_whole or (is_cast(op) and buffer.size <= 3 * x.size)):
            return False
        inputs = tuple(buffer if operand is x else self.stored(operand) for operand in op.inputs)
        key = replace(op.primitive, shape=buffer.shape), inputs
        outputs = self._mapped[key] = self._mapped.get(key) or Op(*key).outputs
        self._strided |= {y: _Strided(new, layout) for y, new in zip(op.outputs, outputs, strict=True)}
        return True

    def _in_best_order(self, op: Op) -> None:
        primitive = op.primitive
        is_pointwise = isinstance(primitive, p.Elementwise | p.Random)
        shape = primitive.shape if is_pointwise else op.inputs[0].shape
        keeps_shape, is_vector = op.outputs[0].shape == shape, max(shape, default=1) == prod(shape)
        if is_vector:
            frame = _frame(shape)
        else:
            full = [x for x in op.inputs if x.shape == shape]
            found = [self._find(x) for x in full if x not in self._generated]
            arrays = [array for array in found if array.layout.unexpand() == array.layout]
            wanted = self._preferred.get(op.outputs[0]) if keeps_shape else None
            frame = self._cheapest_frame(shape, arrays, wanted)
            chain = 1 + max((self._generated.get(x, 0) for x in op.inputs), default=0)
            if is_pointwise and keeps_shape and not arrays and chain <= _MAX_REMATERIALIZED:
                self._generated |= dict.fromkeys(op.outputs, chain)
        self._define(op, self._emit(op, frame), frame.order)

    def _cheapest_frame(self, shape: Shape, arrays: list[_Strided], wanted: Layout | None) -> _Frame:
        """Chooses the order that copies the fewest of the operands and the result."""
        layouts = [contiguous(shape), *(array.layout for array in arrays), *([wanted] if wanted else [])]
        frames = list(dict.fromkeys(_frame(shape, layout.order) for layout in layouts))
        if len(frames) == 1:
            return frames[0]
        # In a tie, an input is copied first and a computed value last, which keeps chains whole for fusion.
        result_cost = 1.1 if all(array.buffer in self._inputs for array in arrays) else 0.9

        def cost(frame: _Frame) -> float:
            total = result_cost if wanted and _frame(shape, wanted.order) != frame else 0
            for array in arrays:
                flat = array.flatten(frame.order)
                if not (flat.is_whole_buffer or (flat in self._copies and array.buffer not in self._inputs)):
                    total += 0.5 if _frame(shape, array.layout.order) == frame else 1  # A slice is cheap.
            return total

        return min(frames, key=cost)

    def _emit(self, op: Op, frame: _Frame) -> Sequence[Value]:
        if (op, frame) not in self._remade:
            broadcasts = isinstance(op.primitive, p.Elementwise)
            inputs = [self._operand(x, frame, broadcasts) for x in op.inputs]
            self._remade[op, frame] = _in_frame(op.primitive, inputs, frame)
        return self._remade[op, frame]

    def _moments(self, op: Op) -> None:
        (x,) = op.inputs
        rows, source = (*x.shape[:2], prod(x.shape[2:])), self._find(x)
        is_row_major = source.flatten(tuple(range(x.ndim))).is_whole_buffer
        if is_row_major and rows[1] > 1 and rows[2] >= _SHORTEST_ROW:
            self._define(op, [v.root for v in _moments_of_rows(self._view(source.buffer, rows))])
        else:
            self._keep(op)

    # Matrix products

    def _matmul(self, op: Op) -> None:
        primitive, (y,) = op.primitive, op.outputs
        stored = [contiguous(value.shape) for value in (*op.inputs, y)]
        found = [self._find(x) for x in op.inputs]
        # A transposed result swaps the operands, and then a layer's weights could not be packed once.
        is_free = y.ndim == 3 or primitive.transpose_a
        layouts = [*(x.layout for x in found), self._preferred.get(y, stored[2]) if is_free else stored[2]]
        layouts = [own if _is_matrix(own) else other for own, other in zip(layouts, stored, strict=True)]
        if _batch_shape(layouts) is None:
            layouts = stored
        buffers = [
            own.buffer if own.layout == layout else self.stored(x)
            for x, own, layout in zip(op.inputs, found, layouts, strict=False)
        ]
        if layouts == stored and all(x.size == own.size for x, own in zip(op.inputs, buffers, strict=True)):
            self._keep(op)
            return
        flags = primitive.transpose_a, primitive.transpose_b, False
        a, b, c = (_transposed(own) if flag else own for own, flag in zip(layouts, flags, strict=True))
        if not _row_stride(c):  # Kernels write rows, so compute c.T = b.T @ a.T.
            a, b, c, buffers = _transposed(b), _transposed(a), _transposed(c), buffers[::-1]
        batch, (m, k), n = _batch_shape([a, b, c]) or (), a.shape[-2:], b.shape[-1]
        strides = p.MatMulStrides(batch, m, k, n, _matrix(a, batch), _matrix(b, batch), _matrix(c, batch))
        self._strided[y] = _Strided(p.MatMul(strides=strides)(*buffers), layouts[2])


def _transfer(source: Layout, target: Layout) -> p.Transfer:
    """Describes a copy between layouts of one shape. Each axis of the target has at most one mode."""
    modes = [mode for axis in source.axes for mode in axis]
    target_strides = [
        stride * step
        for axis, stride in zip(source.axes, target.strides or (), strict=True)
        for step in row_major_strides(tuple(mode.size for mode in axis))
    ]
    read = p.Region(source.offset, tuple(mode.stride for mode in modes))
    return p.Transfer(
        tuple(mode.size for mode in modes), read, p.Region(target.offset, tuple(target_strides))
    )


def _in_frame(primitive: object, inputs: list[Value], frame: _Frame) -> Sequence[Value]:
    """Applies an operation to operands that are in `frame`."""

    def moved(axes: Shape) -> Shape:
        return tuple(sorted(map(frame.axes.index, axes)))

    if isinstance(primitive, p.Elementwise):
        primitive = replace(primitive, shape=frame.shape(primitive.shape), sum_axes=moved(primitive.sum_axes))
    elif isinstance(primitive, p.Random):
        shape = primitive.shape
        if frame != _frame(shape):
            move = _transfer(contiguous(shape), contiguous(shape, frame.order))
            primitive = replace(primitive, shape=frame.shape(shape), transfer=move)
    elif isinstance(primitive, p.Reduce):
        if primitive.kind != "argmax" and frame.axes != tuple(range(len(frame.axes))):
            return [build.reduce(primitive.kind, inputs[0], moved(primitive.axes)).root]
        primitive = replace(primitive, axes=moved(primitive.axes))
    else:
        assert isinstance(primitive, p.Softmax | p.SoftmaxGrad)
        primitive = replace(primitive, axis=frame.axes.index(primitive.axis))
    return Op(primitive, inputs).outputs


def _moments_of_rows(x: Value) -> tuple[Value, Value]:
    """Computes each channel's mean and variance of a row-major (N, C, L) from those of its rows."""
    samples, length = (build.scalar(x.shape[axis], x.dtype) for axis in (0, 2))
    first = p.Slice((0, 0, 0), (1, 1, 1), (*x.shape[:2], 1))(x)
    (distance,) = build.elementwise_multi(lambda x, first: x - first, x, first, sum_axes=(2,))
    centre = build.elementwise(lambda first, distance, n: first + distance / n, first, distance, length)
    (squares,) = build.elementwise_multi(
        lambda x, centre: (x - centre) * (x - centre), x, centre, sum_axes=(2,)
    )
    within = build.reduce("sum", squares, (0,))
    of_centres = Op(p.Moments(), [build.view(centre, x.shape[:2])]).outputs
    mean, between = (build.view(v, within.shape) for v in of_centres)
    return mean, build.elementwise(
        lambda b, w, n, length: b + w / (n * length), between, within, samples, length
    )


def _transposed(layout: Layout) -> Layout:
    *batch, rows, columns = layout.axes
    return Layout((*batch, columns, rows), layout.offset)


def _row_stride(layout: Layout) -> int | None:
    """Returns the leading dimension, if the last two axes are a row-major matrix as BLAS takes one."""
    strides, (rows, columns) = Layout(layout.axes[-2:]).strides, layout.shape[-2:]
    if strides is None or (columns > 1 and strides[1] != 1):
        return None
    return columns if rows == 1 else strides[0] if strides[0] >= columns else None


def _is_matrix(layout: Layout) -> bool:
    goes_forward = all(mode.stride >= 0 for axis in layout.axes for mode in axis)
    return goes_forward and bool(_row_stride(layout) or _row_stride(_transposed(layout)))


def _batch_shape(layouts: list[Layout]) -> Shape | None:
    """Splits the batch so that each layout has one stride for each part. Kernels take at most two."""
    batches = [Layout(layout.axes[:-2]).flatten() for layout in layouts]
    shape = common_shape(*(batch.axes[0] for batch in batches))
    splits = [batch.reshape(shape) for batch in batches]
    return shape if len(shape) <= 2 and all(split and split.strides is not None for split in splits) else None


def _matrix(layout: Layout, batch: Shape) -> p.MatrixStrides:
    split = Layout(layout.axes[:-2]).reshape(batch)
    by_rows = _row_stride(layout)
    leading = by_rows or _row_stride(_transposed(layout))
    assert leading and split and split.strides is not None
    return p.MatrixStrides(layout.offset, split.strides, leading, not by_rows)
