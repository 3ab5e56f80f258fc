"""Computes seeded splits and batch boundaries, on the host, so that every device sees the same ones."""

import numpy as np

from dlcore.ops.random import Purpose, permutation
from dlcore.ops.rules import expect


def split_indices(
    targets: np.ndarray, fraction: float, seed: int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training and the held-out indices. The split is stratified if `targets` are labels.

    Samples with equal `groups` stay together, so the held-out part is then only near `fraction`.
    """
    count = len(targets)
    expect(0 < fraction < 1, "a fraction between 0 and 1", fraction)
    held = min(max(round(count * fraction), 1), count - 1)
    expect(held > 0, "at least two samples to split", count)
    firsts = members = np.arange(count)
    if groups is not None:
        _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
        expect(len(firsts) > 1, "at least two groups to split", "only copies of one sample, or one ID")
    order, sizes = permutation(len(firsts), seed, 0, Purpose.SPLIT), np.bincount(members)
    if targets.size == count:
        labels = targets.reshape(count)[firsts[order]]
        if labels.dtype.kind != "f" or np.isin(labels, (0, 1)).all():
            order = order[_stratified_order(labels, sizes[order])]
    order = order[np.argsort(sizes[order] > 2 * held, kind="stable")]  # A huge group is never held out.
    taken = 1 + np.argmin(abs(np.cumsum(sizes[order[:-1]]) - held))
    is_held = np.isin(members, order[:taken])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _stratified_order(labels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Orders groups so that any prefix has each class in proportion. One of each class comes last."""
    classes = np.unique(labels, return_inverse=True)[1]
    totals, by_class = np.bincount(classes, sizes), np.argsort(classes, kind="stable")
    ends = np.empty(len(labels))  # the samples of a group's class, up to and with that group
    ends[by_class] = np.cumsum(sizes[by_class]) - (np.cumsum(totals) - totals)[classes[by_class]]
    total = totals[classes]
    return np.argsort(np.where(ends == total, 1, (ends - sizes / 2) / total), kind="stable")


def batch_bounds(count: int, batch_size: int, join_lone_sample: bool) -> list[tuple[int, int]]:
    """Returns each batch's start and stop. A last batch of one sample may join the batch before it."""
    starts = list(range(0, count, batch_size))
    if join_lone_sample and len(starts) > 1 and batch_size > 1 and count - starts[-1] == 1:
        starts.pop()
    return list(zip(starts, [*starts[1:], count], strict=True))
