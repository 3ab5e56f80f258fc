"""Measures how much a model relies on each column, by shuffling it among held-out rows."""

from typing import NamedTuple

import numpy as np

from dlcore import nn
from dlcore.data.dataset import Dataset
from dlcore.workflow.scores import batch_size_for, postprocess, sample_losses

_MAX_ROWS, _MIN_ROWS, _MAX_REPEATS = 2000, 50, 5
_MAX_CELLS = 2**30  # of all the shuffled inputs together
MAX_COLUMNS = 1000


class Importance(NamedTuple):
    """The mean rise in a sample's loss when the column is shuffled, and its standard error."""

    column: str
    rise: float
    standard_error: float


def permutation_importance(model: nn.Module, data: Dataset) -> list[Importance]:
    """Returns each column's importance, the greatest first. All the inputs of one column move together."""
    (width,), columns = data.preparation.input_shape, data.preparation.columns
    names = [column.name for column in columns] or [f"input {place}" for place in range(width)]
    stops = np.cumsum([column.width for column in columns] or [1] * width)
    budget, rng = max(_MIN_ROWS, _MAX_CELLS // (width * len(names))), np.random.default_rng(0)
    data = data.subset(np.sort(rng.permutation(len(data))[: min(budget, _MAX_ROWS)]))
    x, repeats = np.array(data.inputs[:]), int(np.clip(budget // len(data), 1, _MAX_REPEATS))
    orders = [rng.permutation(len(x)) for _ in range(repeats)]

    def errors() -> np.ndarray:
        return sample_losses(
            postprocess(nn.Module.predict(model, x, batch_size_for(data)), model, data), data
        )

    usual, found = errors(), []
    for name, start, stop in zip(names, [0, *stops], stops, strict=False):
        original, rises = x[:, start:stop].copy(), -usual
        for order in orders:
            x[:, start:stop] = original[order]
            rises += errors() / repeats
        x[:, start:stop] = original
        found.append(Importance(name, float(rises.mean()), float(rises.std() / np.sqrt(len(x)))))
    return sorted(found, key=lambda importance: -importance.rise)
