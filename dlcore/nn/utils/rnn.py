"""Batches of sequences that differ in length."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dlcore.nn.arguments import check, whole
from dlcore.nn.recurrent import PackedSequence
from dlcore.ops.conversion import plain_array
from dlcore.ops.functions import arange, as_tensor, cat, tensor
from dlcore.ops.tensor import Tensor


def _filled(x: Tensor, is_padding: Tensor, value: float, batch_first: bool) -> Tensor:
    """`x` is (N, T, ...), and `is_padding` (N, T)."""
    x = x.masked_fill(is_padding.reshape(*is_padding.shape, *[1] * (x.ndim - 2)), value)
    return x if batch_first else x.transpose(0, 1)._contiguous_copy()


def pad_sequence(
    sequences: Iterable[Any],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stacks tensors, arrays or lists of shape (length, ...), each padded to the longest."""
    owner, parts = "pad_sequence", list(sequences)
    shapes = [part.shape if isinstance(part, Tensor) else np.shape(part) for part in parts]
    fits = all(shapes) and len({shape[1:] for shape in shapes}) == 1
    check(owner, "the sequences", sorted(set(shapes))[:8], fits, "of shapes that differ in length alone")
    check(owner, "padding_side", padding_side, padding_side in ("left", "right"), '"left" or "right"')
    lengths = np.array([[shape[0]] for shape in shapes])
    parts = [part for part in parts if len(part)] or parts  # NumPy takes an empty list for floats.
    joined = (
        cat(parts) if isinstance(parts[0], Tensor) else tensor(np.concatenate([*map(plain_array, parts)]))
    )
    places = np.arange(lengths.max()) - (lengths.max() - lengths) * (padding_side == "left")
    is_padding = (places < 0) | (places >= lengths)
    rows = np.where(is_padding, 0, lengths.cumsum(0) - lengths + places)
    return _filled(joined[rows], tensor(is_padding, device=joined.device), padding_value, batch_first)


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Gives a padded batch its lengths. They may come in any order, whatever `enforce_sorted` says."""
    owner = "pack_padded_sequence"
    input = as_tensor(input)
    check(owner, "the input's shape", input.shape, input.ndim >= 2, "(T, N, ...), or (N, T, ...)")
    padded = (input if batch_first else input.transpose(0, 1)).clone()
    lengths = as_tensor(lengths, device=input.device)
    count = padded.shape[:1]
    check(owner, "the shape of lengths", lengths.shape, lengths.shape == count, f"{count}, for the batch")
    return PackedSequence(padded, lengths)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The batch, padded to its longest sequence or to `total_length`, and the lengths."""
    owner = "pad_packed_sequence"
    check(owner, "sequence", type(sequence), isinstance(sequence, PackedSequence), "a PackedSequence")
    x, lengths = sequence.padded, sequence.lengths
    steps = None if total_length is None else whole(owner, "total_length", total_length)
    if steps is None or steps < x.shape[1]:  # Reading a value splits a recorded step in two.
        longest = int(lengths.max().item())
        check(owner, "lengths", longest, 1 <= longest <= x.shape[1], f"from 1 to {x.shape[1]}")
        steps = steps or longest
        check(owner, "total_length", steps, steps >= longest, f"at least the longest length, {longest}")
    places = arange(steps, device=x.device)
    x = x[:, :steps] if steps <= x.shape[1] else x[:, places.clamp(max=x.shape[1] - 1)]
    padded = _filled(x, places >= lengths.unsqueeze(1), padding_value, batch_first)
    padded._is_permuted = batch_first  # PyTorch pads with the steps first, and then transposes.
    return padded, lengths
