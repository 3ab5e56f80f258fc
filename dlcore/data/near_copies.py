"""Finds samples that are nearly the same, such as a photo that was resized or saved again."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_WINDOW, _NEIGHBOURS, _GAP = 1024, 12, 0.25
_THUMBNAIL_SIDE, _COLOUR_SIDE, _FINE_SIDE = 8, 2, 32
_PROJECTED_FEATURES, _PAIRS_AT_ONCE = 64, 4096
# Between the thumbnails of copies: the most in grey levels, and the mean as a share of their contrast.
_LARGEST_DIFFERENCE, _SHARE_OF_CONTRAST = 10, 0.3
_MAX_SIGMAS = 6  # of one pixel's difference; noise and compression stay below it, an object does not
type Pairs = tuple[np.ndarray, np.ndarray]


def near_copies(vectors: np.ndarray, neighbours: int = _NEIGHBOURS, most: Any = _WINDOW // 4) -> Pairs:
    """Returns the pairs of rows of (N, D) that are far closer than their nth nearest `neighbours` are.

    A row may have more copies than that, up to `most` (one number, or one a row), if a gap parts them from
    all other rows.

    The distance is relative, so that data whose samples all look alike has no copies. Rows are sorted along
    their principal axis and compared within overlapping windows, which takes time linear in N.
    """
    most = np.broadcast_to(most, len(vectors))
    x = vectors - vectors.mean(0)
    axis = np.linalg.svd(x[:: 1 + len(x) // _WINDOW][:, :_WINDOW], full_matrices=False)[2][0]
    order = np.argsort(x[:, :_WINDOW] @ (axis * np.sign(axis.sum() or 1)), kind="stable")
    pairs = []
    for start in range(0, max(1, len(x) - _WINDOW // 2), _WINDOW // 2):
        rows = order[start : start + _WINDOW]
        norms = (x[rows] ** 2).sum(1)
        squares = norms[:, None] + norms - 2 * x[rows] @ x[rows].T
        nearest = np.sort(squares.astype(np.float32))[:, : _WINDOW // 2]
        ranks = np.arange(1, nearest.shape[1])
        is_after_gap = (nearest[:, :-1] < _GAP**2 * nearest[:, 1:]) & (ranks <= most[rows, None])
        nth = (is_after_gap * ranks).max(1, initial=min(neighbours, len(rows) - 1))
        limit = _GAP**2 * nearest[np.arange(len(rows)), nth]
        a, b = np.divmod(np.flatnonzero(squares < limit[:, None]), len(rows))
        pairs.append(rows[np.column_stack([a, b])[(a < b) & (squares[a, b] < limit[b])]])
    first, second = np.concatenate(pairs).T
    return first, second


def _downsample(images: np.ndarray, side: int) -> np.ndarray:
    """Resizes the last two dimensions with a triangle filter, and flattens each sample."""

    def weights(length: int) -> np.ndarray:
        distances = abs((np.arange(length) + 0.5) / length - (np.arange(side)[:, None] + 0.5) / side)
        triangle = np.maximum(1 - distances * min(side, length), 0)
        return triangle / triangle.sum(1, keepdims=True)

    return (weights(images.shape[-2]) @ images @ weights(images.shape[-1]).T).reshape(len(images), -1)


def similar_arrays(blocks: Iterable[np.ndarray], chosen: np.ndarray, class_sizes: np.ndarray) -> Pairs:
    """Returns the pairs of `chosen` samples that are nearly equal, judged by a random projection."""
    projected, projection = [], None
    for block in blocks:
        x = block.reshape(len(block), -1)
        if projection is None:
            stds = x.std(0, np.float64)[:, None]
            projection = np.random.default_rng(0).standard_normal((x.shape[1], _PROJECTED_FEATURES))
            projection /= np.where(stds > 0, stds, 1)
        projected.append(x @ projection)
    return _within_classes(np.concatenate(projected)[chosen], class_sizes)


def _within_classes(vectors: np.ndarray, class_sizes: np.ndarray) -> Pairs:
    """Finds near copies among so few neighbours that a small class of similar samples has none."""
    median_class = np.quantile(class_sizes, 0.5, weights=1 / class_sizes, method="inverted_cdf")
    return near_copies(vectors, int(np.clip(median_class // 2, 2, _NEIGHBOURS)), class_sizes // 2)


def similar_photos(
    blocks: Callable[[], Iterable[np.ndarray]], chosen: np.ndarray, class_sizes: np.ndarray
) -> Pairs:
    """Returns the pairs of `chosen` photos that show the same picture.

    `blocks()` yields uint8 (N, C, H, W), and `class_sizes` has the size of each chosen photo's class.
    """
    thumbnails = np.concatenate(
        [np.hstack([_downsample(_luma(x), _THUMBNAIL_SIDE), _downsample(x, _COLOUR_SIDE)]) for x in blocks()]
    )[chosen]
    first, second = _within_classes(thumbnails, class_sizes)
    if not len(first):
        return first, second
    rows = np.unique(chosen[np.concatenate([first, second])])
    fine, verdicts = _fine_luma(blocks(), rows), []
    for start in range(0, len(first), _PAIRS_AT_ONCE):
        a, b = first[start : start + _PAIRS_AT_ONCE], second[start : start + _PAIRS_AT_ONCE]
        coarse, contrast = abs(thumbnails[a] - thumbnails[b]), thumbnails[a, : _THUMBNAIL_SIDE**2].std(1)
        is_alike = (coarse.max(1) <= _LARGEST_DIFFERENCE) & (coarse.mean(1) < _SHARE_OF_CONTRAST * contrast)
        # A small object in front of a fixed camera vanishes in a thumbnail.
        detail = abs(fine[rows.searchsorted(chosen[a])] - fine[rows.searchsorted(chosen[b])])
        noise = _MAX_SIGMAS * np.sqrt((detail**2).mean(1))
        verdicts.append(is_alike & (detail.max(1) <= np.maximum(noise, _LARGEST_DIFFERENCE)))
    is_copy = np.concatenate(verdicts)
    return first[is_copy], second[is_copy]


def _fine_luma(blocks: Iterable[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Returns the flattened brightness of the photos at the sorted `rows`, at up to `_FINE_SIDE` a side."""
    found, start = [], 0
    for x in blocks:
        if len(inside := rows[(rows >= start) & (rows < start + len(x))] - start):
            found.append(_downsample(_luma(x[inside]), min(_FINE_SIDE, max(x.shape[2:]))).astype(np.float32))
        start += len(x)
    return np.concatenate(found)


def _luma(images: np.ndarray) -> np.ndarray:
    """The brightness, which JPEG keeps far better than the colours."""
    if images.shape[1] < 3:
        return images[:, 0]
    return 0.299 * images[:, 0] + 0.587 * images[:, 1] + 0.114 * images[:, 2]
