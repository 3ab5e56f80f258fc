"""Defines the view operations. Each can read its part of a tensor, and scatter a new part back.

A view is a chain of them. Reading follows the chain, and a write scatters back along it, with pure rules
alone (functionalisation). Strides here are those that PyTorch would have: no buffer has them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from dlcore.compiler.storage import RuntimeScalar, Storage
from dlcore.context import context
from dlcore.errors import UsageError
from dlcore.ir import layout
from dlcore.ir.layout import Shape
from dlcore.ops.core import apply
from dlcore.ops.rules import indexing, shapes

type Strides = Shape | None  # None where they are unknown
type Chain = tuple[ViewOp, ...]

_FIRST_ROWS = 4

row_major_strides = lru_cache(maxsize=1024)(layout.row_major_strides)


class ViewOp:
    """Represents one operation in a view's chain. `shape` is that of its result."""

    __slots__ = ()
    shape: Shape
    may_repeat = False  # whether one element can appear twice in the result

    def read(self, x: Any) -> Any:
        raise NotImplementedError

    def write(self, x: Any, part: Any) -> Any:
        """Returns a copy of `x` that has `part` where `read` reads."""
        raise NotImplementedError

    def read_array(self, array: np.ndarray) -> np.ndarray:
        """Does `read` on a NumPy array, as a view if NumPy can make one."""
        raise NotImplementedError

    def strides(self, shape: Shape, strides: Shape) -> Strides:
        """Returns the result's strides, from the input's shape and strides."""
        raise NotImplementedError


@dataclass(slots=True)
class ReshapeView(ViewOp):
    shape: Shape

    def read(self, x: Any) -> Any:
        return apply(shapes.reshape, (x,), (self.shape,))

    def write(self, x: Any, part: Any) -> Any:
        return apply(shapes.reshape, (part,), (x.shape,))

    def read_array(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.shape)

    def strides(self, shape: Shape, strides: Shape) -> Strides:
        return reshaped_strides(shape, strides, self.shape)


@dataclass(slots=True)
class PermuteView(ViewOp):
    shape: Shape
    dims: Shape  # may count from the end

    def read(self, x: Any) -> Any:
        return apply(shapes.permute, (x,), (self.dims,))

    def write(self, x: Any, part: Any) -> Any:
        order = [dim % x.ndim for dim in self.dims]
        return apply(shapes.permute, (part,), (tuple(map(order.index, range(x.ndim))),))

    def read_array(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.dims)

    def strides(self, shape: Shape, strides: Shape) -> Strides:
        return tuple(map(strides.__getitem__, self.dims))


@dataclass(slots=True)
class ExpandView(ViewOp):
    shape: Shape
    may_repeat = True

    def read(self, x: Any) -> Any:
        return apply(shapes.expand, (x,), (self.shape,))

    def read_array(self, array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, self.shape)

    def strides(self, shape: Shape, strides: Shape) -> Strides:
        own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        return (0,) * (len(self.shape) - len(shape)) + tuple(own)


@dataclass(slots=True)
class SliceView(ViewOp):
    """Slices `sizes` elements along each axis, then reshapes to drop and add axes of size 1."""

    starts: Shape
    steps: Shape
    sizes: Shape
    shape: Shape

    def read(self, x: Any) -> Any:
        starts, steps, sizes = self.starts, self.steps, self.sizes
        # A loop over samples or batches would otherwise bind a program for each of them.
        is_walk = context.tracer is None and 0 not in sizes and starts[:1] >= (_FIRST_ROWS,)
        if is_walk and sizes[1:] == x.shape[1:] and set(steps) == {1}:
            return apply(indexing.take_rows, (x, RuntimeScalar(starts[0])), (self.shape,))
        return apply(indexing.take_slice, (x,), (starts, steps, sizes, self.shape))

    def write(self, x: Any, part: Any) -> Any:
        return apply(indexing.put_slice, (x, part), (self.starts, self.steps, self.sizes, self.shape))

    def read_array(self, array: np.ndarray) -> np.ndarray:
        onwards: list[Any] = [slice(a, None, step) for a, step in zip(self.starts, self.steps, strict=True)]
        first: list[Any] = [slice(size) for size in self.sizes]
        return array[*onwards, ...][*first, ...].reshape(self.shape)

    def strides(self, shape: Shape, strides: Shape) -> Strides:
        return reshaped_strides(self.sizes, tuple(map(int.__mul__, strides, self.steps)), self.shape)


@dataclass(slots=True, eq=False)
class SelectView(ViewOp):
    """Indexes one axis by a 0-d tensor, whose value stays on the device."""

    shape: Shape
    axis: int
    index: Any

    def read(self, x: Any) -> Any:
        return apply(indexing.take, (x, self.index), ((self.axis,),))

    def write(self, x: Any, part: Any) -> Any:
        return apply(indexing.put_at, (x, part, self.index), (self.axis,))

    def read_array(self, array: np.ndarray) -> np.ndarray:
        index = self.index.numpy()
        indexing.check_on_host(index, self.axis, array.shape[self.axis])
        return np.moveaxis(array, self.axis, 0)[int(index), ...]

    def strides(self, shape: Shape, strides: Shape) -> Strides:
        return strides[: self.axis] + strides[self.axis + 1 :]


@dataclass(slots=True, eq=False)
class GatherView(ViewOp):
    """Gathers any elements by their row-major positions. It stands in for a whole chain."""

    shape: Shape
    positions: np.ndarray
    result_strides: Strides = None
    may_repeat = True

    def read(self, x: Any) -> Any:
        return apply(indexing.take, (ReshapeView((prod(x.shape),)).read(x), self.positions), ((0,),))

    def write(self, x: Any, part: Any) -> Any:
        """Scatters `part` into a copy of `x`. Where a position repeats, the last value stays."""
        count, added = prod(x.shape), self.positions.size
        sources = np.arange(count)
        sources[self.positions.reshape(-1)] = count + np.arange(added)
        both = apply(
            shapes.concatenate, (ReshapeView((count,)).read(x), ReshapeView((added,)).read(part)), (0,)
        )
        return GatherView(x.shape, sources.reshape(x.shape)).read(both)

    def read_array(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(array.reshape(-1)[self.positions])

    def strides(self, shape: Shape, strides: Shape) -> Strides:
        return self.result_strides


@dataclass(slots=True, eq=False)
class TakeView(ViewOp):
    """Indexes by arrays (advanced indexing). That copies, so it only ever ends the chain of an assignment."""

    shape: Shape
    index: tuple[Any, ...]  # for each axis: a whole slice, a checked array, or a tensor

    def write(self, x: Any, part: Any) -> Any:
        arrays = {axis: item for axis, item in enumerate(self.index) if not isinstance(item, slice)}
        return apply(indexing.put, (x, part, *arrays.values()), (tuple(arrays),))

    def read_array(self, array: np.ndarray) -> np.ndarray:
        return array[self.index]


def read(x: Any, chain: Chain) -> Any:
    for op in chain:
        x = op.read(x)
    return x


def read_array(array: np.ndarray, chain: Chain) -> np.ndarray:
    for op in chain:
        array = op.read_array(array)
    return array


def positions(shape: Shape, chain: Chain) -> np.ndarray:
    """Returns the row-major position, in a tensor of `shape`, of each element that `chain` reads."""
    return np.array(read_array(np.arange(prod(shape)).reshape(shape), chain))


def scatter(x: Any, chain: Chain, part: Any) -> Any:
    """Returns a copy of `x` that has `part` where `chain` reads."""
    if any(op.may_repeat for op in chain):
        places = positions(x.shape, chain)
        if np.unique(places).size < places.size:
            raise UsageError(
                "cannot write to an expanded tensor, since several of its elements are one in memory: "
                "clone() it first"
            )
        return GatherView(places.shape, places).write(x, part)
    inputs = [x]
    for op in chain[:-1]:
        inputs.append(op.read(inputs[-1]))
    for op, whole in zip(reversed(chain), reversed(inputs), strict=True):
        part = op.write(whole, part)
    return part


def scatter_in_place(whole: Storage, chain: Chain, part: Storage) -> bool:
    """Writes `part` into the buffer itself, so that it costs what it touches. Returns whether it could.

    That needs a buffer on the host, and no backward pass that waits for its old contents.
    """
    *earlier, last = chain
    if whole.is_saved or any(op.may_repeat for op in chain) or (part.spec.size == whole.spec.size > 1):
        return False
    index, chain = (last.index, tuple(earlier)) if isinstance(last, TakeView) else (..., chain)
    if (array := whole.host_array()) is None or not np.may_share_memory(read_array(array, chain), array):
        return False
    whole.prepare_for_write()  # It may give the storage another buffer.
    read_array(whole.host_array(), chain)[index] = part.to_array()
    return True


@lru_cache(maxsize=1024)
def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Strides:
    """Returns the strides of a reshape that moves no data, or None if PyTorch would copy."""
    if 0 in shape:
        return row_major_strides(new_shape)
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    result, left, stride = [], 1, 1  # `left` elements, `stride` apart, are still to be given to an axis.
    for size in reversed(new_shape):
        while left % size:
            more, further = axes.pop()
            if left == 1:
                stride = further
            elif further != left * stride:
                return None
            left *= more
        result.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(result))


@lru_cache(maxsize=1024)
def merges_axes(shape: Shape, new_shape: Shape) -> bool:
    """Returns whether a reshape merges axes. If not, it is a view whatever the strides are."""
    return reshaped_strides(shape, (1,) * len(shape), new_shape) is None


@lru_cache(maxsize=1024)
def is_contiguous(shape: Shape, strides: Shape) -> bool:
    axes = zip(shape, strides, row_major_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == wanted for size, stride, wanted in axes)
