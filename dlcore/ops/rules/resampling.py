"""Images read at coordinates that formulas give.

A place is a (row, column) pair of float32, in pixels from the middle of its image. Those of whole pixels
are multiples of a half, so flips and whole-pixel moves do not round.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlcore.ir import build
from dlcore.ir import formula as f
from dlcore.ir.dtypes import FLOAT32, FLOATS
from dlcore.ir.graph import Value
from dlcore.ir.resampling import Resample
from dlcore.ops.rules import Result
from dlcore.ops.rules.sampling import draw


def choice(seed: Value, step: Value, ordinal: Value, images: Value) -> Result:
    """A float in [0, 1) for each image, which broadcasts over it."""
    return Result(draw((images.shape[0], 1, 1, 1), seed, step, ordinal))


def formula(*arguments: Any) -> Result:
    """The last argument, a pointwise formula with any number of results, of the others. No gradient."""
    *operands, function = arguments
    first, *others = build.elementwise_multi(function, *operands)
    return Result(first, None, others)


def pixel_places(images: Value, height: int, width: int) -> Result:
    """The rows and the columns of all pixels, for as many images of the size given."""
    rows, columns = (np.arange(size, dtype=np.float32) - (size - 1) / 2 for size in (height, width))
    axes = build.constant(rows.reshape(1, 1, -1, 1)), build.constant(columns.reshape(1, 1, 1, -1))
    first, second = build.elementwise_multi(
        lambda *axes: axes, *axes, shape=(images.shape[0], 1, height, width)
    )
    return Result(first, extras=[second])


def _edge(index: f.Expr, last: f.Expr) -> f.Expr:
    return f.at_most(f.at_least(index, 0.0), last)


def _reflect(index: f.Expr, last: f.Expr) -> f.Expr:
    period = f.at_least(2 * last, 1.0)
    return _edge(abs(index - period * f.floor(index / period + 0.5)), last)


# Ways to bring a place beyond the image back into it, as `numpy.pad` names them.
BORDERS: dict[str | None, Callable[[f.Expr, f.Expr], f.Expr]] = {
    None: lambda index, last: index,
    "edge": _edge,
    "reflect": _reflect,
}


def resample(images: Value, rows: Value, columns: Value, fill: Value, border: str | None) -> Result:
    """Floats are interpolated. Other types hold labels, so they take the nearest pixel."""
    is_float = images.dtype in FLOATS
    dtype = images.dtype if is_float else FLOAT32

    def index(place: f.Expr, last: f.Expr) -> f.Expr:
        inside = BORDERS[border](place + 0.5 * last, last)
        return inside.to(dtype) if is_float else f.floor(inside + 0.5)

    def indices(row: f.Expr, column: f.Expr, last_row: f.Expr, last_column: f.Expr) -> list[f.Expr]:
        return [index(row, last_row), index(column, last_column)]

    lasts = (build.scalar(size - 1, FLOAT32) for size in images.shape[2:])
    places = build.elementwise_multi(indices, rows, columns, *lasts)
    result = Resample()(build.cast(images, dtype), *places, build.cast(fill, dtype))
    return Result(build.cast(result, images.dtype), None)
