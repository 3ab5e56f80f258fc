"""Shares a large array between threads, as `kernels/sweep.cuh` expects.

A large launch runs alone, so its kernel has all sizes but the batch's compiled in.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from dlcore.backends.cuda.lowering.lines import LANES, Lines, lanes_of
from dlcore.ir.dtypes import BFLOAT16
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape

# Below this, a launch over images is too short to repay compiling a kernel for its sizes.
LARGE_ELEMENTS = 1 << 18
# Other arrays must be this many times as large, since a chain of their stages can share one.
_LATER = 4
BFLOAT16_LANES = 8  # in a 16-byte load
LARGEST_GROUP = 4
# The turns that a thread takes at a sum, if there are enough to fill the GPU.
_FEWEST_TURNS = 2


def is_large(shape: Shape) -> bool:
    return prod(shape) >= LARGE_ELEMENTS * (1 if len(shape) == 4 else _LATER)


def widest_lanes(shape: Shape, channels: int, arrays: Sequence[Value]) -> int:
    """Returns the lanes of a large launch: a 16-byte load of the narrowest floats that it reads."""
    lanes, is_narrow = lanes_of(shape), any(x.dtype == BFLOAT16 for x in arrays)
    return BFLOAT16_LANES if is_narrow and lanes == LANES and channels % BFLOAT16_LANES == 0 else lanes


class Sweep(NamedTuple):
    """Shares out (pixels, channels) in groups of `rows` x `columns` pixels, from images `width` wide."""

    pixels: int
    channels: int
    lanes: int
    rows: int = 1
    columns: int = 1
    width: int = 1

    def in_runs(self, longest: int) -> "Sweep":
        """Groups consecutive pixels, up to `longest`, which is a power of two."""
        run = gcd(self.pixels, longest)
        return self._replace(columns=run, width=run)

    def in_quads(self, width: int) -> "Sweep":
        return self._replace(rows=2, columns=2, width=width)

    @property
    def group(self) -> int:
        return self.rows * self.columns

    @property
    def lines(self) -> Lines:
        """The lines of a sum over the pixels. A place on a line is a group."""
        lines = Lines(1, self.pixels // self.group, self.channels // self.lanes, lanes=self.lanes)
        return lines.split(_FEWEST_TURNS) if self.lanes == BFLOAT16_LANES else lines.split()

    @property
    def constants(self) -> dict[str, int]:
        sizes = {"CHANNELS": self.channels, "WIDTH": self.width}
        return sizes | {"LANES": self.lanes, "GROUP_ROWS": self.rows, "GROUP_COLUMNS": self.columns}
