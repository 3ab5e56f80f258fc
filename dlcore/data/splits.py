"""Seeded splits and batch orders. They are computed on the host, so every device sees the same ones."""

import numpy as np

from dlcore.ops.random import Purpose, permutation
from dlcore.ops.rules import expect


def split_indices(targets: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The samples that stay and those held out. With class labels, each class gives up its own share."""
    count = len(targets)
    expect(0 < fraction < 1, "a fraction between 0 and 1", fraction)
    held = min(max(round(count * fraction), 1), count - 1)
    expect(held > 0, "at least two samples to split", count)
    order = permutation(count, seed, 0, Purpose.SPLIT)
    if targets.size == count:
        labels = targets.reshape(count)[order]
        if labels.dtype.kind != "f" or np.isin(labels, (0, 1)).all():
            order = order[_by_share_of_class(labels)]
    return np.sort(order[held:]), np.sort(order[:held])


def _by_share_of_class(labels: np.ndarray) -> np.ndarray:
    """An order in which any prefix holds each class in proportion. One sample of each class comes last."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    grouped = np.argsort(classes, kind="stable")
    ranks = np.empty(len(labels))
    ranks[grouped] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    size = sizes[classes]
    return np.argsort(np.where(ranks == size - 1, 1, (ranks + 0.5) / size), kind="stable")


def batch_bounds(count: int, batch_size: int, join_lone_sample: bool) -> list[tuple[int, int]]:
    """Where each batch starts and stops. The last may be short; one lone sample may join the batch before."""
    starts = list(range(0, count, batch_size))
    if join_lone_sample and len(starts) > 1 and batch_size > 1 and count - starts[-1] == 1:
        starts.pop()
    return list(zip(starts, [*starts[1:], count], strict=True))
