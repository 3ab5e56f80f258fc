"""One batch in parts: micro-batches one after another, each of them shared among the ranks."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from dlcore.compiler.op_graph import Check
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.formula import where
from dlcore.ir.graph import Value
from dlcore.ir.primitives import Concat, Slice
from dlcore.ops.core import apply
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.rules import Result
from dlcore.ops.shard import Shard, summed_over_ranks
from dlcore.ops.tensor import Tensor
from dlcore.train.gradients import gradients_of
from dlcore.train.loss_terms import DENOMINATOR, SAMPLES, SLOTS, WEIGHTED_SUM, Term


class MicroBatchPlan(NamedTuple):
    shards: tuple[Shard, ...]  # one for each micro-batch

    @property
    def has_ranks(self) -> bool:
        return len(self.shards[0].counts) > 1

    @property
    def fractions(self) -> list[float]:
        """The part of the whole batch that this rank runs in each micro-batch."""
        total = sum(sum(shard.counts) for shard in self.shards)
        return [shard.samples / total for shard in self.shards]

    def own(self, indices: np.ndarray) -> np.ndarray:
        if not self.has_ranks:
            return indices
        starts = accumulate((sum(shard.counts) for shard in self.shards), initial=0)
        firsts = [
            start + shard.first * (shard.samples > 0)
            for start, shard in zip(starts, self.shards, strict=False)
        ]
        return np.concatenate(
            [indices[a : a + max(shard.samples, 1)] for a, shard in zip(firsts, self.shards, strict=True)]
        )

    def cut(self, tensors: list[Tensor]) -> Iterator[tuple[list[Tensor], Shard | None]]:
        """From this rank's samples, each micro-batch; with its share, if there are other ranks."""
        start = 0
        for shard in self.shards:
            stop = start + max(shard.samples, 1)
            part = tensors if len(self.shards) == 1 else [tensor[start:stop] for tensor in tensors]
            yield part, shard if self.has_ranks else None
            start = stop


def _evenly(count: int, parts: int) -> tuple[int, ...]:
    return tuple(count // parts + (part < count % parts) for part in range(parts))


@lru_cache(maxsize=64)
def divide(samples: int, micro_batch_size: int | None, rank: int, ranks: int) -> MicroBatchPlan | None:
    """None if this process runs the batch whole. Parts are even, so that batch norm gets no lone sample."""
    sizes = _evenly(samples, -(-samples // (micro_batch_size or samples)))
    if len(sizes) == ranks == 1:
        return None
    return MicroBatchPlan(tuple(Shard(_evenly(size, ranks), rank) for size in sizes))


def _added(total: Value, term: Value) -> Result:
    """The copy keeps fusion from putting off all the additions, with every term still in memory."""
    flat = build.elementwise(lambda a, b: a + b, *(build.view(x, (x.size,)) for x in (total, term)))
    return Result(build.view(Concat(0)(flat), total.shape), None)


def _normalised(*arguments: Any) -> Result:
    """From the parts' loss tables: the whole batch's loss, and the factor on each slot's weighted sum."""
    *tables, is_sum = arguments
    table = reduce(partial(build.elementwise, operator.add), tables)
    weighted, weights, samples = (
        Slice((row,), (1,), (SLOTS,))(table) for row in (WEIGHTED_SUM, DENOMINATOR, SAMPLES)
    )
    # A term whose labels are all ignored has no weight, and a loss of 0.
    factors = build.elementwise(
        lambda is_sum, weight, n, all_n: where(is_sum, 1.0, where(weight == 0, 0.0, n / all_n / weight)),
        *(build.constant(np.array(is_sum)), weights, samples, Slice((0,), (1,), (1,))(samples)),
    )
    each = [build.view(Slice((slot,), (1,), (1,))(factors), ()) for slot in range(SLOTS)]
    return Result(build.total(build.elementwise(operator.mul, weighted, factors)), None, each)


def _add_gradients(totals: dict[Tensor, Tensor], grads: Mapping[Tensor, Tensor]) -> None:
    with no_grad():
        for leaf, grad in grads.items():
            totals[leaf] = apply(_added, (totals[leaf], grad)) if leaf in totals else grad


class Pooled:
    """The loss and the gradients of a whole batch, from those of its parts.

    Each term of the loss counts by its own denominator, whose total is known only after the last part. Until
    then each term has gradient sums and a backward pass of its own.
    """

    def __init__(self) -> None:
        self._tables: list[Tensor] = []
        self._is_sum = [False] * SLOTS
        self._grads: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)  # by slot
        self._waiting: list[tuple[Term, Tensor]] = []
        self._inner: dict[Tensor, Tensor] = {}

    def add(self, terms: Sequence[Term], table: Tensor, factors: Sequence[Tensor]) -> None:
        """Takes a part's terms, and what `Totals.add` returned for them."""
        self._tables.append(table)
        self._waiting = [pair for pair in zip(terms, factors, strict=True) if pair[0].value.requires_grad]
        for term in terms:
            self._is_sum[term.slot] = term.is_sum

    def add_inner(self, grads: Mapping[Tensor, Tensor], fraction: float) -> None:
        """Takes the gradients of `backward` calls inside a part, as those of a mean over its samples."""
        _add_gradients(self._inner, {param: grad * fraction for param, grad in grads.items()})

    def run_backward(self) -> None:
        """For the latest part. Before the next part's forward pass, which then takes over its memory."""
        while self._waiting:
            term, factor = self._waiting.pop()
            _add_gradients(self._grads[term.slot], gradients_of(term.value * factor, bool(self._waiting)))

    def finish(self, shared: Sequence[Tensor]) -> tuple[Tensor, Callable[[], dict[Tensor, Tensor]]]:
        """The loss, and a function that records the gradients. Those of `shared` are all-reduced."""
        loss, *scales = apply(_normalised, self._tables, (tuple(self._is_sum),))
        last = [term.value * (factor * scales[term.slot]) for term, factor in self._waiting]
        earlier = [(grads, scales[slot]) for slot, grads in self._grads.items()]

        def gradients() -> dict[Tensor, Tensor]:
            totals = gradients_of(reduce(operator.add, last)) if last else {}
            for grads, scale in earlier:
                _add_gradients(totals, {leaf: grad * scale for leaf, grad in grads.items()})
            _add_gradients(totals, self._inner)
            with no_grad():
                return totals | _from_all_ranks(shared, totals) if shared else totals

        return loss, gradients


def _exchanged(*arguments: Any) -> Result:
    """Every rank sends zeros for a parameter that it did not use, so that all send the same length."""
    *grads, used = arguments
    flags = build.constant(np.array(used, grads[0].dtype))
    sent = [
        grad if is_used else build.full(grad.shape, 0, grad.dtype)
        for grad, is_used in zip(grads, used, strict=True)
    ]
    users, ranks, *totals = summed_over_ranks(flags, build.scalar(1, flags.dtype), *sent)
    disputed = build.total(
        build.elementwise(lambda users, ranks: (users != 0) & (users != ranks), users, ranks)
    )
    message = "expected `forward` to use the same parameters on every rank, but {} were used on only some"
    return Result(
        ranks,
        None,
        extras=totals,
        checks=[Check(build.elementwise(lambda n: n > 0, disputed), disputed, UsageError, message)],
    )


def _from_all_ranks(params: Sequence[Tensor], grads: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    used = tuple(param in grads for param in params)
    _, *totals = apply(_exchanged, [grads.get(param, param) for param in params], (used,))
    return {param: total for param, total in zip(params, totals, strict=True) if param in grads}
