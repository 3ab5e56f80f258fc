"""Limits on gradients, for the trainer's step and for hand-written loops."""

from collections.abc import Sequence
from itertools import batched

from dlcore.ir import build
from dlcore.ir.formula import at_least, at_most
from dlcore.ir.graph import Value

_SUMMED_AT_ONCE = 16


def squared_norm(grads: Sequence[Value]) -> Value:
    terms = [build.total(build.elementwise(lambda g: g * g, grad)) for grad in grads]
    while len(terms) > 1:
        groups = batched(terms, _SUMMED_AT_ONCE)
        terms = [build.elementwise(lambda first, *others: sum(others, first), *group) for group in groups]
    return terms[0]


def within_value(grads: Sequence[Value], limit: Value) -> list[Value]:
    return [
        build.elementwise(lambda g, c: at_most(at_least(g, -c), c).to(g.dtype), grad, limit) for grad in grads
    ]


def within_norm(grads: Sequence[Value], norm: Value, limit: Value) -> list[Value]:
    factor = build.elementwise(lambda norm, limit: at_most(limit / (norm + 1e-6), 1.0), norm, limit)
    return [build.elementwise(lambda g, factor: g * factor.to(g.dtype), grad, factor) for grad in grads]
