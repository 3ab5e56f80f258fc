"""Describes the geometry of convolution and pooling, one spatial axis at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class ConvDim(NamedTuple):
    """Describes a convolution along one axis: tap `t` of output `o` reads `o * stride - pad + t * dilation`.

    Cells outside `range(size)` count as zero. Padding at the end follows from `out`.
    """

    size: int
    out: int
    kernel_size: int
    stride: int
    pad: int
    dilation: int

    @property
    def reach(self) -> int:
        """How many cells, padding included, the outputs span."""
        return (self.out - 1) * self.stride + (self.kernel_size - 1) * self.dilation + 1


class ConvShape(NamedTuple):
    batch: int
    in_channels: int
    out_channels: int
    groups: int
    rows: ConvDim
    columns: ConvDim

    @property
    def input(self) -> tuple[int, int, int, int]:
        return self.batch, self.in_channels, self.rows.size, self.columns.size

    @property
    def weight(self) -> tuple[int, int, int, int]:
        return (
            self.out_channels,
            self.in_channels // self.groups,
            self.rows.kernel_size,
            self.columns.kernel_size,
        )

    @property
    def output(self) -> tuple[int, int, int, int]:
        return self.batch, self.out_channels, self.rows.out, self.columns.out


@dataclass(frozen=True)
class Windows:
    """Describes pooling windows along one axis: output `o` covers `range(starts[o], stops[o], step)`.

    Padding is already cut off, and no window is empty. An average divides by the product of the two
    axes' `divisors`. Fixed and adaptive pooling differ only in these tables.
    """

    size: int
    starts: tuple[int, ...]
    stops: tuple[int, ...]
    step: int
    divisors: tuple[int, ...]

    @property
    def out(self) -> int:
        return len(self.starts)

    def cells(self, output: int) -> range:
        return range(self.starts[output], self.stops[output], self.step)

    def covering(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each cell, a range (firsts, stops) of outputs with every window that holds it.

        With `step` 1 the range holds no other window.
        """
        firsts, stops = np.zeros(self.size, np.int64), np.zeros(self.size, np.int64)
        for output in range(self.out):
            stops[self.starts[output] : self.stops[output] : self.step] = output + 1
        for output in reversed(range(self.out)):
            firsts[self.starts[output] : self.stops[output] : self.step] = output
        return firsts, stops
