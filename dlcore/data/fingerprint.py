"""Fingerprints data by its content, at a cost that is bounded whatever its size."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from dlcore.data.batches import Arrays, Source
from dlcore.data.streams import LazyArray

UNREPEATABLE = "other values on each read"
_BYTES_READ_IN_FULL = 2**28
_BLOCK_BYTES, _BLOCKS = 2**20, 64  # Long stretches, since a memory map may lie on a slow disk.
_SAMPLES = 128


def fingerprint(source: Source) -> list[str]:
    """Returns a line for each input and target: a sample's shape and dtype, and a hash of the values."""
    if (dataset := source.origin) is not None:
        return [_line(part, _digest(blocks)) for part, blocks in _dataset_blocks(source, dataset)]
    if isinstance(source, Arrays):
        return [_line(array, _digest(_blocks(array))) for array in source.arrays]
    # A dataset with a random generator of its own can be known only by the parts that stay the same.
    first, again = _sampled_digests(source), _sampled_digests(source)
    return [
        _line(part, digest if digest == second else UNREPEATABLE)
        for part, digest, second in zip(source.batch(slice(0, 1)), first, again, strict=True)
    ]


def _dataset_blocks(source: Source, dataset: Any) -> Iterable[tuple[np.ndarray, Iterable[np.ndarray]]]:
    """Returns the blocks to hash, alike in memory and streamed. For photos they are file checksums."""
    inputs = dataset.inputs if dataset.checksums is None else dataset.checksums
    return zip(source.batch(slice(0, 1)), map(_blocks, (inputs, dataset.targets)), strict=True)


def _line(array: np.ndarray, values: str) -> str:
    return f"{array.dtype.name} {array.shape[1:]} with {values}"


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return f"the digest {digest.hexdigest()[:16]}"


def _evenly_spaced(count: int, most: int) -> list[int]:
    """Returns up to `most` indices of `range(count)`, evenly spaced from the first to the last."""
    return list(range(count)) if count <= most else [(count - 1) * i // (most - 1) for i in range(most)]


def _blocks(array: np.ndarray | LazyArray) -> Iterable[np.ndarray]:
    row_bytes = array[:1].nbytes
    rows = max(1, _BLOCK_BYTES // max(1, row_bytes))
    count = -(-len(array) // rows)
    indices = (
        range(count) if len(array) * row_bytes <= _BYTES_READ_IN_FULL else _evenly_spaced(count, _BLOCKS)
    )
    return (array[pick * rows : (pick + 1) * rows] for pick in indices)


def _sampled_digests(source: Source) -> list[str]:
    samples = [
        [_digest([part]) for part in source.batch(slice(index, index + 1))]
        for index in _evenly_spaced(len(source), _SAMPLES)
    ]
    return [_digest([np.array(column, "S")]) for column in zip(*samples, strict=True)]
