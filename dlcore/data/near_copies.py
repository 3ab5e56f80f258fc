"""Finds samples that are nearly the same, such as a photo that was resized or saved again."""

from collections.abc import Iterable

import numpy as np

_WINDOW, _NEIGHBOURS, _GAP = 1024, 12, 0.25
_THUMBNAIL_SIDE, _COLOUR_SIDE = 8, 2
# Between the thumbnails of copies: the most in grey levels, and the mean as a share of their contrast.
_LARGEST_DIFFERENCE, _SHARE_OF_CONTRAST = 10, 0.3


def near_copies(vectors: np.ndarray, neighbours: int = _NEIGHBOURS) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pairs of rows of (N, D) that are far closer than their nth nearest `neighbours` are.

    The distance is relative, so that data whose samples all look alike has no copies. Rows are sorted along
    their principal axis and compared within overlapping windows, which takes time linear in N.
    """
    x = vectors - vectors.mean(0)
    axis = np.linalg.svd(x[:: 1 + len(x) // _WINDOW][:, :_WINDOW], full_matrices=False)[2][0]
    order = np.argsort(x[:, :_WINDOW] @ (axis * np.sign(axis.sum() or 1)), kind="stable")
    pairs = []
    for start in range(0, max(1, len(x) - _WINDOW // 2), _WINDOW // 2):
        rows = order[start : start + _WINDOW]
        norms = (x[rows] ** 2).sum(1)
        squares = norms[:, None] + norms - 2 * x[rows] @ x[rows].T
        usual = np.partition(squares, nth := min(neighbours, len(rows) - 1))[:, nth]
        pairs.append(rows[np.argwhere(np.triu(squares < _GAP**2 * np.minimum.outer(usual, usual), 1))])
    first, second = np.concatenate(pairs).T
    return first, second


def _shrunk(images: np.ndarray, side: int) -> np.ndarray:
    """Resizes the last two dimensions with a triangle filter, and flattens each sample."""

    def weights(length: int) -> np.ndarray:
        distances = abs((np.arange(length) + 0.5) / length - (np.arange(side)[:, None] + 0.5) / side)
        triangle = np.maximum(1 - distances * min(side, length), 0)
        return triangle / triangle.sum(1, keepdims=True)

    return (weights(images.shape[-2]) @ images @ weights(images.shape[-1]).T).reshape(len(images), -1)


def similar_photos(
    blocks: Iterable[np.ndarray], chosen: np.ndarray, class_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pairs of `chosen` photos that show the same picture. `blocks` are uint8 (N, C, H, W)."""
    thumbnails = np.concatenate(
        [np.hstack([_shrunk(_luma(x), _THUMBNAIL_SIDE), _shrunk(x, _COLOUR_SIDE)]) for x in blocks]
    )[chosen]
    # The neighbours must be of the same class, or a small class of similar photos would count as copies.
    first, second = near_copies(thumbnails, int(np.clip(class_size // 2, 2, _NEIGHBOURS)))
    differences = abs(thumbnails[first] - thumbnails[second])
    contrast = thumbnails[first, : _THUMBNAIL_SIDE**2].std(1)
    is_copy = (differences.max(1) <= _LARGEST_DIFFERENCE) & (
        differences.mean(1) < _SHARE_OF_CONTRAST * contrast
    )
    return first[is_copy], second[is_copy]


def _luma(images: np.ndarray) -> np.ndarray:
    """The brightness, which JPEG keeps far better than the colours."""
    if images.shape[1] < 3:
        return images[:, 0]
    return 0.299 * images[:, 0] + 0.587 * images[:, 1] + 0.114 * images[:, 2]
