"""Describes this rank's shard of a batch, and sums over all ranks."""

from itertools import accumulate
from typing import NamedTuple

from dlcore.context import context
from dlcore.ir import build
from dlcore.ir.graph import Value
from dlcore.ir.primitives import AllReduce, Concat, Slice


class Shard(NamedTuple):
    """Describes how a batch is split over ranks.

    A rank with no samples runs a dummy one of weight 0, since every rank must join each all-reduce.
    """

    counts: tuple[int, ...]  # each rank's samples, in the batch's order
    rank: int

    @property
    def samples(self) -> int:
        return self.counts[self.rank]

    @property
    def first(self) -> int:
        return sum(self.counts[: self.rank])


def if_counted(x: Value) -> Value:
    """Returns `x`, or zeros on a rank with no samples.

    It multiplies, so that no all-reduce becomes dead code.
    """
    shard = context.shard
    if shard is None:
        return x
    return build.elementwise(lambda x, factor: x * factor, x, build.scalar(shard.samples > 0, x.dtype))


def summed_over_ranks(*parts: Value) -> list[Value]:
    """Sums floats of one dtype over all ranks, in one all-reduce."""
    flat = AllReduce()(Concat(0)(*(build.view(part, (part.size,)) for part in parts)))
    starts = accumulate((part.size for part in parts), initial=0)
    return [
        build.view(Slice((start,), (1,), (part.size,))(flat), part.shape)
        for part, start in zip(parts, starts, strict=False)
    ]


def batch_sums(*parts: Value) -> list[Value]:
    """Turns sums over this rank's samples into sums over the whole batch."""
    return list(parts) if context.shard is None else summed_over_ranks(*map(if_counted, parts))
