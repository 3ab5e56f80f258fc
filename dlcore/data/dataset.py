"""Labelled samples that are held in memory."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlcore.data.batches import Arrays
from dlcore.data.splits import split_indices
from dlcore.ops import random


class Dataset:
    """Inputs `x` and labels `y`, with samples along the first dimension. `classes` names the labels."""

    def __init__(self, x: np.ndarray, y: np.ndarray, classes: Sequence[str]) -> None:
        self._x, self._y = Arrays(x, y).arrays
        self.classes = list(classes)

    def __len__(self) -> int:
        return len(self._x)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        """One sample. Its input is a copy, which the caller is free to change."""
        index = operator.index(index)
        return self._x[index].copy(), self._y[index]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """All inputs and all labels, not copied."""
        return self._x, self._y

    def split(self, fraction: float, seed: int | None = None) -> tuple["Dataset", "Dataset"]:
        """The rest, and then a random `fraction` of each class. `seed` defaults to `dlcore.manual_seed`'s."""
        seed = random.initial_seed() if seed is None else random.checked_seed(seed)
        kept, held = (
            Dataset(self._x[picks], self._y[picks], self.classes)
            for picks in split_indices(self._y, fraction, seed)
        )
        return kept, held

    def __repr__(self) -> str:
        return f"Dataset({len(self)} samples of shape {self._x.shape[1:]}, {len(self.classes)} classes)"
