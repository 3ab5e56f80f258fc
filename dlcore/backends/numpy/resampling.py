"""Reference resampling."""

import numpy as np

from dlcore.backends.numpy.arrays import Array, Arrays, compute
from dlcore.ir.resampling import Resample


def _split(coordinates: Array, size: int) -> tuple[Array, Array]:
    """Returns the pixel at or before each coordinate, and the weight of the next one."""
    near = np.where((coordinates > -1) & (coordinates < size), coordinates, -1)[:, 0]
    whole = np.floor(near)
    return whole.astype(np.int64), (near - whole)[..., None]


def _blend(a: Array, b: Array, weight: Array) -> Array:
    return np.where(weight > 0, a + weight * (b - a), a)


@compute.register
def _resample(op: Resample, images: Array, rows: Array, columns: Array, fill: Array) -> Arrays:
    count, _, height, width = images.shape
    framed = np.pad(images.transpose(0, 2, 3, 1), ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=fill)
    (top, down), (left, across) = _split(rows, height), _split(columns, width)
    image = np.arange(count)[:, None, None]

    def along(row: Array) -> Array:
        return _blend(framed[image, row + 1, left + 1], framed[image, row + 1, left + 2], across)

    return [_blend(along(top), along(top + 1), down).transpose(0, 3, 1, 2)]
