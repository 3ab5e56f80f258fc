"""Takes the tensors out of what a `forward` returns, and puts arrays in their places."""

from collections.abc import Iterator, Mapping
from typing import Any

from dlcore.errors import UsageError
from dlcore.ops.tensor import Tensor

# The output's tuples, dicts and Nones, with the class `Tensor` in place of each tensor.
type Structure = Any


def flatten(output: Any, tensors: list[Tensor]) -> Structure:
    """Appends the output's tensors to `tensors`, and returns its structure."""
    if isinstance(output, Tensor):
        tensors.append(output)
        return Tensor
    if isinstance(output, tuple | list):
        return tuple(flatten(part, tensors) for part in output)
    if isinstance(output, Mapping):
        return {key: flatten(part, tensors) for key, part in output.items()}
    if output is not None:
        got = type(output).__name__
        raise UsageError(
            f"expected forward to return tensors, alone or in tuples, lists and dicts, got {got}"
        )
    return None


def unflatten(structure: Structure, values: Iterator[Any]) -> Any:
    if isinstance(structure, tuple):
        return tuple(unflatten(part, values) for part in structure)
    if isinstance(structure, dict):
        return {key: unflatten(part, values) for key, part in structure.items()}
    return None if structure is None else next(values)


def arrays_in(prediction: Any) -> list[Any]:
    """Returns the arrays in what `predict` gave, in order."""
    if isinstance(prediction, tuple | dict):
        parts = prediction.values() if isinstance(prediction, dict) else prediction
        return [array for part in parts for array in arrays_in(part)]
    return [] if prediction is None else [prediction]
