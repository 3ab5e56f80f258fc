"""Tracks which values of a traced step were computed from its inputs, its targets or the model's output."""

from typing import Any

from dlcore.ops.tensor import Tensor
from dlcore.program.tape import recording

INPUT, TARGET, OUTPUT = 1, 2, 4


def taint(value: Any, source: int) -> None:
    """Marks a tensor, or those in a tuple, a list or a dict, as coming from `source` alone."""
    assert recording.tape is not None
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]
    )
    recording.tape.taints |= {x._storage.stamp: source for x in parts if isinstance(x, Tensor)}


def comes_from(value: Tensor, sources: int) -> bool:
    """Whether `value` was computed from one of `sources`, and not from the model's output."""
    tape, stamp = recording.tape, value._storage.stamp
    assert tape is not None
    if stamp not in tape.taints:
        tape.propagate_taints()
    found = tape.taints.get(stamp, 0)
    return bool(found & sources) and not found & OUTPUT
