"""One batch in parts: micro-batches one after another, each of them shared among the ranks."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.formula import where
from dlcore.ir.graph import Value
from dlcore.ir.primitives import Slice
from dlcore.ops.autograd import no_grad
from dlcore.ops.core import apply
from dlcore.ops.rules import Result
from dlcore.ops.share import Share, summed_over_ranks
from dlcore.ops.tensor import Tensor
from dlcore.program.routine import Check


class Division(NamedTuple):
    shares: tuple[Share, ...]  # one for each micro-batch

    @property
    def has_ranks(self) -> bool:
        return len(self.shares[0].counts) > 1

    def own(self, picks: np.ndarray) -> np.ndarray:
        if not self.has_ranks:
            return picks
        starts = accumulate((sum(share.counts) for share in self.shares), initial=0)
        firsts = [
            start + share.first * (share.samples > 0)
            for start, share in zip(starts, self.shares, strict=False)
        ]
        return np.concatenate(
            [picks[a : a + max(share.samples, 1)] for a, share in zip(firsts, self.shares, strict=True)]
        )

    def cut(self, tensors: list[Tensor]) -> Iterator[tuple[list[Tensor], Share | None]]:
        """From this rank's samples, each micro-batch; with its share, if there are other ranks."""
        start = 0
        for share in self.shares:
            stop = start + max(share.samples, 1)
            part = tensors if len(self.shares) == 1 else [tensor[start:stop] for tensor in tensors]
            yield part, share if self.has_ranks else None
            start = stop


def _evenly(count: int, parts: int) -> tuple[int, ...]:
    return tuple(count // parts + (part < count % parts) for part in range(parts))


@lru_cache(maxsize=64)
def divide(samples: int, micro_batch_size: int | None, rank: int, ranks: int) -> Division | None:
    """None if this process runs the batch whole. Parts are even, so that batch norm gets no lone sample."""
    sizes = _evenly(samples, -(-samples // (micro_batch_size or samples)))
    if len(sizes) == ranks == 1:
        return None
    return Division(tuple(Share(_evenly(size, ranks), rank) for size in sizes))


def _added(total: Value, term: Value) -> Result:
    """The copy keeps fusion from putting off all the additions, with every term still in memory."""
    flat = build.map1(lambda a, b: a + b, *(build.view(x, (x.size,)) for x in (total, term)))
    return Result(build.view(Slice((0,), (1,), flat.shape)(flat), total.shape))


def _divided(weight: Value, *totals: Value) -> Result:
    """A batch whose labels are all ignored has no weight, and a loss of 0."""
    factor = build.map1(lambda weight: where(weight == 0, 0.0, 1 / weight), weight)
    return Result(
        weight, extras=[build.map1(lambda x, factor: x * factor.to(x.dtype), x, factor) for x in totals]
    )


class Pooled:
    """The loss and the gradients of a whole batch, from those of its parts. Each counts by its weight."""

    def __init__(self, is_sum: bool) -> None:
        self._is_sum = is_sum
        self._losses: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._grads: dict[Tensor, Tensor] = {}
        self._waiting: tuple[Tensor, Tensor] | None = None

    def add(self, loss: Tensor, factor: Tensor, weighted_loss: Tensor, weight: Tensor) -> None:
        self._waiting = loss, factor
        self._losses.append(weighted_loss)
        self._weights.append(weight)

    def run_backward(self) -> None:
        """For the latest part. Before the next part's forward pass, which then takes over its memory."""
        if self._waiting is not None and self._waiting[0].requires_grad:
            loss, factor = self._waiting
            with no_grad():
                for leaf, storage in loss._leaf_grads(factor.reshape(loss.shape)).items():
                    earlier, grad = self._grads.get(leaf), Tensor(storage)
                    self._grads[leaf] = grad if earlier is None else apply(_added, (earlier, grad))
        self._waiting = None

    def _mean_of(self, totals: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._is_sum or not totals:
            return totals
        return apply(_divided, (sum(self._weights[1:], self._weights[0]), *totals))[1:]

    def loss(self) -> Tensor:
        return self._mean_of([sum(self._losses[1:], self._losses[0])])[0]

    def gradients(self, shared: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Each leaf's gradient. Those of the `shared` parameters are added up over the ranks."""
        self.run_backward()
        grads = self._grads
        with no_grad():
            if shared:
                grads |= _from_all_ranks(shared, grads)
            return dict(zip(grads, self._mean_of(list(grads.values())), strict=True))


def _exchanged(*arguments: Any) -> Result:
    """Every rank sends zeros for a parameter that it did not use, so that all send the same length."""
    *grads, used = arguments
    flags = build.constant(np.array(used, grads[0].dtype))
    sent = [
        grad if is_used else build.full(grad.shape, 0, grad.dtype)
        for grad, is_used in zip(grads, used, strict=True)
    ]
    users, ranks, *totals = summed_over_ranks(flags, build.scalar(1, flags.dtype), *sent)
    disputed = build.total(build.map1(lambda users, ranks: (users != 0) & (users != ranks), users, ranks))
    message = "expected `forward` to use the same parameters on every rank, but {} were used on only some"
    return Result(
        ranks,
        extras=totals,
        checks=[Check(build.map1(lambda n: n > 0, disputed), disputed, UsageError, message)],
    )


def _from_all_ranks(params: Sequence[Tensor], grads: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    used = tuple(param in grads for param in params)
    _, *totals = apply(_exchanged, [grads.get(param, param) for param in params], (used,))
    return {param: total for param, total in zip(params, totals, strict=True) if param in grads}
