"""Defines the stored format: where the elements of a logical shape lie in a flat buffer.

There is one rule, for every device: four-dimensional values (N, C, H, W) lie channels-last, as
(N, H, W, C), and all others lie row-major. Convolution weights follow it too, as (O, H, W, I).
"""

from collections.abc import Sequence
from math import prod

import numpy as np

type Shape = tuple[int, ...]


def memory_order(rank: int) -> Shape:
    """Returns the logical axes, from the slowest in memory to the fastest."""
    return (0, 2, 3, 1) if rank == 4 else tuple(range(rank))


def is_row_major(shape: Shape) -> bool:
    return len(shape) != 4 or shape[1] == 1 or shape[2] * shape[3] == 1 or 0 in shape


def _strides_in(shape: Shape, order: Sequence[int]) -> Shape:
    result, stride = [0] * len(shape), 1
    for axis in reversed(order):
        result[axis] = stride
        stride *= shape[axis]
    return tuple(result)


def strides(shape: Shape) -> Shape:
    """Returns the distance, in elements, between neighbours along each logical axis."""
    return _strides_in(shape, memory_order(len(shape)))


def row_major_strides(shape: Shape) -> Shape:
    return _strides_in(shape, range(len(shape)))


def broadcast_strides(shape: Shape, rank: int) -> Shape:
    """Returns the strides for reading a scalar, or a value of the same rank, under broadcasting."""
    if not shape:
        return (0,) * rank
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides(shape), strict=True))


def collapse(shape: Shape, operand_strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Returns the fewest loops, slowest first, that visit `shape` in memory order, and operands' strides.

    There is always at least one loop.
    """
    sizes: list[int] = []
    loops: list[Shape] = []
    for axis in memory_order(len(shape)):
        size, steps = shape[axis], tuple(operand[axis] for operand in operand_strides)
        if size == 1:
            continue
        if loops and loops[-1] == tuple(step * size for step in steps):
            sizes[-1] *= size
            loops[-1] = steps
        else:
            sizes.append(size)
            loops.append(steps)
    if not loops:
        return (1,), [(0,)] * len(operand_strides)
    return tuple(sizes), list(zip(*loops, strict=True))


def adjacent_runs(shape: Shape, axes: Shape) -> list[Shape]:
    """Splits `axes` into groups that are neighbours in memory, fastest first. Axes of size 1 are dropped."""
    runs: list[list[int]] = [[]]
    for axis in reversed(memory_order(len(shape))):
        if shape[axis] != 1:
            if axis in axes:
                runs[-1].append(axis)
            else:
                runs.append([])
    return [tuple(sorted(run)) for run in runs if run]


def split_around(shape: Shape, axes: Shape) -> tuple[int, int, int]:
    """Splits a buffer into (outer, along, inner), where `along` spans `axes`: one run of `adjacent_runs`."""
    order = memory_order(len(shape))
    places = [order.index(axis) for axis in axes]
    sizes = [shape[axis] for axis in order]
    first, last = min(places), max(places) + 1
    return prod(sizes[:first]), prod(sizes[first:last]), prod(sizes[last:])


def to_memory(array: np.ndarray) -> np.ndarray:
    """Returns a flat copy of `array` in memory order."""
    return array.transpose(memory_order(array.ndim)).flatten()


def from_memory(flat: np.ndarray, shape: Shape) -> np.ndarray:
    """Returns a logical view of a flat buffer."""
    if len(shape) != 4:
        return flat.reshape(shape)
    return flat.reshape([shape[axis] for axis in memory_order(4)]).transpose(0, 3, 1, 2)
