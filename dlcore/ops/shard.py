"""Which part of a batch this process has when several ranks split it, and sums over all the parts."""

from itertools import accumulate
from typing import NamedTuple

from dlcore.context import context
from dlcore.ir import build
from dlcore.ir.graph import Value
from dlcore.ir.primitives import AllReduce, Concat, Slice


class Shard(NamedTuple):
    """A rank with no samples runs a copy of one, which counts for nothing: all must meet at each sum."""

    counts: tuple[int, ...]  # each rank's samples, in the batch's order
    rank: int

    @property
    def samples(self) -> int:
        return self.counts[self.rank]

    @property
    def first(self) -> int:
        return sum(self.counts[: self.rank])


def if_counted(x: Value) -> Value:
    """Zeros on a rank that has no samples. A product, so that such a rank drops no sum as unused."""
    shard = context.shard
    if shard is None:
        return x
    return build.elementwise(lambda x, factor: x * factor, x, build.scalar(shard.samples > 0, x.dtype))


def summed_over_ranks(*parts: Value) -> list[Value]:
    """Floats of one type, each added up over all ranks, in one exchange."""
    flat = AllReduce()(Concat(0)(*(build.view(part, (part.size,)) for part in parts)))
    starts = accumulate((part.size for part in parts), initial=0)
    return [
        build.view(Slice((start,), (1,), (part.size,))(flat), part.shape)
        for part, start in zip(parts, starts, strict=False)
    ]


def batch_sums(*parts: Value) -> list[Value]:
    """From sums over this process's samples to sums over the whole batch."""
    return list(parts) if context.shard is None else summed_over_ranks(*map(if_counted, parts))
