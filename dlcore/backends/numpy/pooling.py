"""Reference pooling."""

import numpy as np

from dlcore.backends.numpy.arrays import Array, Arrays, compute
from dlcore.ir import primitives as p
from dlcore.ir.windows import Windows


def _cell_table(windows: Windows) -> Array:
    """Returns the k-th cell of each window, as [k, output]. A short window repeats its last cell."""
    cells = [windows.cells(output) for output in range(windows.out)]
    return np.array([[span[min(k, len(span) - 1)] for span in cells] for k in range(max(map(len, cells)))])


@compute.register
def _max_pool(op: p.MaxPool, x: Array) -> Arrays:
    def along(values: Array, places: Array, windows: Windows, axis: int) -> tuple[Array, Array]:
        first, *others = _cell_table(windows)
        best, indices = values.take(first, axis), places.take(first, axis)
        for cells in others:
            candidate = values.take(cells, axis)
            wins = (candidate > best) | np.isnan(candidate)
            best, indices = np.where(wins, candidate, best), np.where(wins, places.take(cells, axis), indices)
        return best, indices

    pixels = x.transpose(0, 2, 3, 1)
    places = np.arange(op.rows.size * op.columns.size, dtype=np.int32).reshape(1, *x.shape[2:], 1)
    in_rows = along(pixels, np.broadcast_to(places, pixels.shape), op.columns, axis=2)
    return [result.transpose(0, 3, 1, 2) for result in along(*in_rows, op.rows, axis=1)]


@compute.register
def _max_pool_grad(op: p.MaxPoolGrad, grad: Array, indices: Array) -> Arrays:
    n, c, h, w = *grad.shape[:2], op.rows.size, op.columns.size
    cells = (np.arange(n).reshape(n, 1, 1, 1) * h * w + indices) * c + np.arange(c).reshape(c, 1, 1)
    sums = np.bincount(cells.reshape(-1), grad.reshape(-1), n * h * w * c)
    return [sums.reshape(n, h, w, c).transpose(0, 3, 1, 2)]


def _spans(windows: Windows) -> list[tuple[slice, int]]:
    return [(slice(a, b), n) for a, b, n in zip(windows.starts, windows.stops, windows.divisors, strict=True)]


@compute.register
def _avg_pool(op: p.AvgPool, x: Array) -> Arrays:
    rows = np.stack([x[:, :, span].sum(2) / n for span, n in _spans(op.rows)], axis=2)
    return [np.stack([rows[..., span].sum(3) / n for span, n in _spans(op.columns)], axis=3)]


@compute.register
def _avg_pool_grad(op: p.AvgPoolGrad, grad: Array) -> Arrays:
    rows = np.zeros((*grad.shape[:3], op.columns.size), grad.dtype)
    for output, (span, n) in enumerate(_spans(op.columns)):
        rows[..., span] += grad[..., output, None] / n
    x_grad = np.zeros((*grad.shape[:2], op.rows.size, op.columns.size), grad.dtype)
    for output, (span, n) in enumerate(_spans(op.rows)):
        x_grad[:, :, span] += rows[:, :, output, None] / n
    return [x_grad]
