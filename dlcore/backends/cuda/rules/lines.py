"""Shares the lines of an array between blocks and threads, as `kernels/lines.cuh` expects."""

from typing import NamedTuple

from dlcore.backends.cuda.device import Grid
from dlcore.backends.memory import ceil_div
from dlcore.ir.layout import Shape, split_around

MAX_THREADS = 256
_WARP = 32
_MAX_BLOCK_DEPTH = 64  # CUDA's limit on blockDim.z

# How many elements of a line a thread takes: enough to be worth starting, too few for a float sum to drift.
_FEWEST_EACH, _MOST_EACH = 4, 64


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


class Lines(NamedTuple):
    """An (outer, along, inner) array, each line of which is shared by `splits` blocks."""

    outer: int
    along: int
    inner: int
    splits: int = 1

    @staticmethod
    def through(shape: Shape, axes: Shape) -> "Lines":
        return Lines(*split_around(shape, axes))

    @property
    def block(self) -> tuple[int, int, int]:
        """A warp's width across the lines if there are so many, then along them, then more lines."""
        across = _power_of_two(self.inner)
        y = min(_power_of_two(ceil_div(self.along, _FEWEST_EACH)), MAX_THREADS // min(across, _WARP))
        x = min(across, MAX_THREADS // y)
        return x, y, min(_power_of_two(self.outer), MAX_THREADS // (x * y), _MAX_BLOCK_DEPTH)

    @property
    def grid(self) -> Grid:
        x, _, z = block = self.block
        return Grid(ceil_div(self.outer, z) * self.splits * ceil_div(self.inner, x), block)

    def split(self, at_most: int | None = None) -> "Lines":
        """With as many blocks on each line as keep the threads' shares short."""
        splits = max(1, ceil_div(self.along, self.block[1] * _MOST_EACH))
        return self._replace(splits=min(splits, at_most or splits))

    @property
    def results(self) -> "Lines":
        """The lines of the array that holds each block's result."""
        return Lines(self.outer, self.splits, self.inner)

    @property
    def size(self) -> int:
        return self.outer * self.along * self.inner
