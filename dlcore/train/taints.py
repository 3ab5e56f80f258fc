"""Tracks which values of a traced step were computed from its inputs, its targets or the model's output."""

from typing import Any

from dlcore.context import context
from dlcore.ops.tensor import Tensor

INPUT, TARGET, OUTPUT = 1, 2, 4


def taint(value: Any, source: int) -> None:
    """Marks a tensor, or those in a tuple, a list or a dict, as coming from `source` alone."""
    assert context.tracer is not None
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]
    )
    context.tracer.taints |= {x._storage.version: source for x in parts if isinstance(x, Tensor)}


def comes_from(value: Tensor, sources: int) -> bool:
    """Whether `value` was computed from one of `sources`, and not from the model's output."""
    tracer, version = context.tracer, value._storage.version
    assert tracer is not None
    if version not in tracer.taints:
        tracer.propagate_taints()
    found = tracer.taints.get(version, 0)
    return bool(found & sources) and not found & OUTPUT
