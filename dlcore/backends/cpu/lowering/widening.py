"""Fills the vectors of a convolution that has few filters, by computing neighbouring pixels together.

In channels-last memory, `count` pixels of C channels are one pixel of `count * C`. That pixel's filters are
shifted copies of the given ones. As in Winograd's tiles, a NaN reaches all the pixels of its run.
"""

from dataclasses import dataclass

from dlcore.backends.cpu.target import LANES
from dlcore.ir import build
from dlcore.ir.graph import Value
from dlcore.ir.primitives import Concat, Pad, Slice
from dlcore.ir.windows import ConvShape

_EVERY = (1, 1, 1, 1)


@dataclass(frozen=True)
class Widened:
    narrow: ConvShape
    count: int

    @property
    def conv(self) -> ConvShape:
        axis, count = self.narrow.columns, self.count
        kernel_size = axis.kernel_size + (count - 1) * axis.stride
        columns = axis._replace(out=axis.out // count, kernel_size=kernel_size, stride=axis.stride * count)
        return self.narrow._replace(out_channels=self.narrow.out_channels * count, columns=columns)

    def filters(self, weight: Value) -> Value:
        shape = self.narrow.out_channels, *self.conv.weight[1:]
        shifts = (place * self.narrow.columns.stride for place in range(self.count))
        return Concat(0)(*(Pad((0, 0, 0, shift), _EVERY, shape)(weight) for shift in shifts))

    def filters_grad(self, grad: Value) -> Value:
        narrow = self.narrow
        starts = ((n * narrow.out_channels, 0, 0, n * narrow.columns.stride) for n in range(self.count))
        copies = Concat(0)(*(Slice(start, _EVERY, narrow.weight)(grad) for start in starts))
        rows = build.view(copies, (self.count, copies.size // self.count))
        return build.view(build.reduce("sum", rows, (0,)), narrow.weight)


def widenings(conv: ConvShape) -> list[Widened]:
    """Lists each widening whose filters fill no more than one vector."""
    if conv.groups > 1 or conv.columns.dilation > 1:
        return []
    counts = range(2, LANES // conv.out_channels + 1)
    return [Widened(conv, count) for count in counts if conv.columns.out % count == 0]
