"""Shares the lines of an array between blocks and threads, as `kernels/lines.cuh` expects."""

from math import prod
from typing import NamedTuple

from dlcore.backends.cuda.target import Grid
from dlcore.backends.memory import ceil_div
from dlcore.ir.layout import Shape, memory_order, split_around

MAX_THREADS = 256
ONE_BLOCK = Grid(1, (MAX_THREADS, 1, 1))
# Four for each multiprocessor of the largest GPUs.
BLOCKS_TO_FILL = 512

LANES = 4  # the floats in a 16-byte load
_FEWEST_IN_A_SAMPLE = 64  # Below this, wide loads are not worth a kernel of their own.

# A block takes this many neighbouring lines, a cache line of floats, unless there are very many short ones.
_STRIP, _MANY_LINES = 32, 4096
# How many elements of a line a thread takes: enough to be worth starting, too few for a float sum to drift.
_FEWEST_EACH, MOST_EACH = 16, 64
# One block takes this many turns at a pointwise kernel sooner than wait for another launch.
_TURNS_ALONE = 4


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def fastest_axis(shape: Shape) -> int | None:
    """Returns the axis along which neighbours in memory lie."""
    return next((axis for axis in reversed(memory_order(len(shape))) if shape[axis] != 1), None)


def lanes_of(shape: Shape) -> int:
    """Returns how many neighbouring elements a thread takes. The batch size makes no difference."""
    axis = fastest_axis(shape)
    is_wide = axis and shape[axis] % LANES == 0 and prod(shape[1:]) >= _FEWEST_IN_A_SAMPLE
    return LANES if is_wide else 1


def channel_lanes(shape: Shape) -> int:
    """Returns `lanes_of` for a kernel whose lanes must be channels."""
    return lanes_of(shape) if fastest_axis(shape) == 1 else 1


class Lines(NamedTuple):
    """Describes an (outer, along, inner) array of packs, each line of which is shared by `splits` blocks.

    A pack holds `lanes` elements of neighbouring lines, or of one line if it is `folded`.
    A line gets no more threads than leave `each` packs to every one.
    """

    outer: int
    along: int
    inner: int
    splits: int = 1
    lanes: int = 1
    folded: bool = False
    each: int = 1

    @staticmethod
    def through(shape: Shape, axes: Shape, lanes: int = 1) -> "Lines":
        outer, along, inner = split_around(shape, axes)
        if lanes == 1 or along == inner == 1:
            return Lines(outer, along, inner)
        if inner == 1:
            return Lines(outer, along // lanes, 1, lanes=lanes, folded=True)
        return Lines(outer, along, inner // lanes, lanes=lanes)

    @staticmethod
    def flat(count: int) -> "Lines":
        """Describes elements that any thread may take."""
        blocks = ceil_div(count, MAX_THREADS)
        return Lines(1, count, 1, 1 if blocks <= _TURNS_ALONE else min(blocks, 2 * BLOCKS_TO_FILL))

    @property
    def across(self) -> int:
        strip = _STRIP // min(self.lanes, LANES)
        if self.inner * self.lanes > _MANY_LINES:
            return max(strip, MAX_THREADS // _power_of_two(ceil_div(self.along, self.each)))
        return min(strip, _power_of_two(self.inner))

    @property
    def down(self) -> int:
        """The threads of a block along each line. With several `outer` lines, each takes a few elements."""
        wanted = ceil_div(self.along, self.each if self.outer == 1 else _TURNS_ALONE)
        return min(_power_of_two(wanted), MAX_THREADS // self.across)

    @property
    def grid(self) -> Grid:
        deep = MAX_THREADS // (self.across * self.down)
        blocks = ceil_div(self.outer, deep) * self.splits * ceil_div(self.inner, self.across)
        return ONE_BLOCK._replace(blocks=blocks)

    def split(self, fewest_each: int = _FEWEST_EACH) -> "Lines":
        """Puts as many blocks on each line as fill a GPU and keep the threads' shares short."""
        each = ceil_div(self.along, self.down)
        filling = min(ceil_div(each, fewest_each), BLOCKS_TO_FILL // max(self.grid.blocks, 1))
        return self._replace(splits=max(1, filling, ceil_div(each, MOST_EACH)))

    @property
    def results(self) -> "Lines":
        """The lines of the array that holds each block's result."""
        if self.folded:
            return Lines(self.outer, self.splits, self.inner)
        lanes = min(self.lanes, LANES)
        return Lines(self.outer, self.splits, self.inner * self.lanes // lanes, lanes=lanes)

    @property
    def packs(self) -> int:
        return self.outer * self.along * self.inner

    @property
    def size(self) -> int:
        return self.packs * self.lanes

    @property
    def strips(self) -> tuple[int, int] | None:
        """If each block has whole columns of one matrix to itself: their number in all, and in a block."""
        if self.outer > 1 or self.splits > 1 or self.folded:
            return None
        return self.inner * self.lanes, self.across * self.lanes
