"""Defines strided layouts, and how permuting, slicing, broadcasting and reshaping change them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from dlcore.ir.layout import Shape, memory_order

type Order = tuple[int, ...]  # axes, from the slowest in memory to the fastest


class Mode(NamedTuple):
    """Describes one loop over a buffer: `size` elements that lie `stride` apart."""

    size: int
    stride: int


type Axis = tuple[Mode, ...]


def coalesce(modes: Iterable[Mode]) -> Axis:
    """Returns the fewest modes that visit the same elements in the same order."""
    merged: list[Mode] = []
    for mode in modes:
        if merged and merged[-1].stride == mode.size * mode.stride:
            merged[-1] = Mode(merged[-1].size * mode.size, mode.stride)
        elif mode.size != 1:
            merged.append(mode)
    return tuple(merged)


def common_shape(*axes: Axis) -> Shape:
    """Returns the coarsest shape that splits equally long axes at the end of each of their modes.

    If the modes do not nest, reshaping some of the axes to it fails.
    """
    cuts = sorted({prod(mode.size for mode in axis[:stop]) for axis in axes for stop in range(len(axis) + 1)})
    sizes, done = [], 1
    for cut in cuts[1:]:
        sizes.append(cut // gcd(cut, done))
        done *= sizes[-1]
    return tuple(sizes)


class Layout(NamedTuple):
    """Maps the indices of a non-empty array to places in a flat buffer.

    An axis has one mode, as in NumPy, or several, slowest first, if it merges axes that are not neighbours
    in memory. So merging axes never needs a copy. An axis of size 1 has no mode.
    """

    axes: tuple[Axis, ...]
    offset: int = 0

    @property
    def shape(self) -> Shape:
        return tuple(prod(mode.size for mode in axis) for axis in self.axes)

    @property
    def strides(self) -> Shape | None:
        """One stride for each axis, 0 for size 1; or None if an axis has several modes."""
        if any(len(axis) > 1 for axis in self.axes):
            return None
        return tuple(axis[0].stride if axis else 0 for axis in self.axes)

    @property
    def order(self) -> Order:
        """The axes by decreasing stride. Those of size 1, and broadcast ones, keep their logical place."""
        steps = {i: abs(axis[-1].stride) for i, axis in enumerate(self.axes) if axis and axis[-1].stride}
        moved = iter(sorted(steps, key=lambda i: -steps[i]))
        return tuple(next(moved) if i in steps else i for i in range(len(self.axes)))

    def permute(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.axes[axis] for axis in order), self.offset)

    def flatten(self) -> Layout:
        return Layout((coalesce(mode for axis in self.axes for mode in axis),), self.offset)

    def reshape(self, shape: Shape) -> Layout | None:
        """Reshapes in logical order. Returns None if a new axis would end in the middle of a mode."""
        modes, axes = list(self.flatten().axes[0]), []
        for size in reversed(shape):
            axis: Axis = ()
            while size > 1:
                if not modes:
                    return None
                length, stride = modes.pop()
                taken = min(size, length)
                if size % taken or length % taken:
                    return None
                if taken < length:
                    modes.append(Mode(length // taken, stride * taken))
                axis, size = (Mode(taken, stride), *axis), size // taken
            axes.append(axis)
        return Layout(tuple(reversed(axes)), self.offset)

    def reinterpret(self, shape: Shape) -> Layout | None:
        """Applies a `View`, which reshapes in the order of the stored format."""
        order = memory_order(len(shape))
        flat = self.permute(memory_order(len(self.axes))).reshape(tuple(shape[axis] for axis in order))
        return flat and flat.permute(inverse(order))

    def slice(self, starts: Shape, steps: Shape, shape: Shape) -> Layout | None:
        """Takes `shape` elements from `starts`, in `steps`. Returns None if that cuts several modes."""
        offset, axes = self.offset, []
        for axis, old, start, step, size in zip(self.axes, self.shape, starts, steps, shape, strict=True):
            if (size, step) == (old, 1) or not axis:
                axes.append(axis)
            elif len(axis) > 1:
                return None
            else:
                offset += start * axis[0].stride
                axes.append(coalesce([Mode(size, step * axis[0].stride)]))
        return Layout(tuple(axes), offset)

    def expand(self, shape: Shape) -> Layout:
        """Broadcasts a scalar, or an array of the same rank, with strides of 0."""
        pairs = zip(self.axes or ((),) * len(shape), shape, strict=True)
        return Layout(tuple(axis or coalesce([Mode(size, 0)]) for axis, size in pairs), self.offset)

    def unexpand(self) -> Layout:
        """Shrinks each broadcast axis to size 1."""
        axes = (axis if any(mode.stride for mode in axis) else () for axis in self.axes)
        return Layout(tuple(axes), self.offset)


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


@lru_cache(maxsize=4096)
def contiguous(shape: Shape, order: Order | None = None) -> Layout:
    """Returns the layout with no gaps whose axes lie in `order`. The default is the stored format."""
    axes: list[Axis] = [()] * len(shape)
    stride = 1
    for axis in reversed(memory_order(len(shape)) if order is None else order):
        axes[axis] = coalesce([Mode(shape[axis], stride)])
        stride *= shape[axis]
    return Layout(tuple(axes))
