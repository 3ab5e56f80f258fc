"""Fails a training step that would write NaN or infinity to its state.

State is written in place, so the check has to come first: it computes each new value without storing it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

from dlcore.errors import DivergenceError
from dlcore.ir import build
from dlcore.ir.dtypes import FLOAT32, INT64
from dlcore.ir.formula import Expr, at_most, is_finite, where
from dlcore.ir.graph import Op, Value
from dlcore.ir.primitives import Elementwise

_COMPARED_AT_ONCE = 16  # Keeps a kernel's inputs within `fuse.MAX_INPUTS`.


class StateName(NamedTuple):
    """Identifies state in an error message: a parameter or buffer, or one entry of its optimizer state."""

    tensor: Any  # or its key in the model, or None for state that belongs to no one parameter
    entry: str = ""


class Write(NamedTuple):
    """Pairs a tensor's contents before a step with those after it."""

    name: StateName
    old: Value
    new: Value


class StateOverflowError(DivergenceError):
    """Reports, through the failure flag, that at least one of `names` overflowed. The trainer explains it."""

    def __init__(self, names: Sequence[StateName]) -> None:
        super().__init__("a weight, optimizer state or running statistic would become NaN or infinite")
        self.names = names


def by_producer(writes: Sequence[Write]) -> list[list[Write]]:
    """Groups the writes that one operation computes, such as a weight and its moments, to share a pass."""
    groups: Mapping[Any, list[Write]] = defaultdict(list)
    for write in writes:
        root = write.new.root
        groups[root.producer or root, write.new.shape, root.shape].append(write)
    return list(groups.values())


def first_overflow(groups: Sequence[Sequence[Write]]) -> Value:
    """Returns the 1-based position of the first group that overflows, or 0, as an int64 scalar."""
    found = [
        build.elementwise(lambda count: at_most(count, 1.0).to(FLOAT32), _count(group)) for group in groups
    ]
    span = 1  # how many groups each of `found` stands for
    while len(found) > 1:
        parts = batched(found, _COMPARED_AT_ONCE)
        found = [build.elementwise(_first_nonzero, build.scalar(span, FLOAT32), *part) for part in parts]
        span *= _COMPARED_AT_ONCE
    return build.cast(found[0], INT64)


def _first_nonzero(span: Expr, *positions: Expr) -> Expr:
    first = positions[-1] * 0
    for index, position in reversed(list(enumerate(positions))):
        first = where(position > 0, position + index * span, first)
    return first


def _count(group: Sequence[Write]) -> Value:
    """Counts the elements that become NaN or infinite. An unchanged infinity, as in a mask, is ignored."""
    news = [write.new.root for write in group]
    producer = news[0].producer
    if (
        producer is not None
        and isinstance(producer.primitive, Elementwise)
        and not producer.primitive.sum_axes
    ):
        # A copy of the operation fuses into the sum. The original, with two users, would be stored.
        copies = dict(zip(producer.outputs, Op(producer.primitive, producer.inputs).outputs, strict=True))
        news = [copies[new] for new in news]
    olds = [build.view(write.old, new.shape) for write, new in zip(group, news, strict=True)]

    def overflows(*values: Expr) -> Expr:
        first, *others = (
            ~is_finite(new) & (new != old) for new, old in zip(values, values[len(news) :], strict=False)
        )
        for other in others:
            first |= other
        return first.to(FLOAT32)

    return build.total(build.elementwise(overflows, *news, *olds))
