"""A table's columns as a model's inputs, and the dataset that keeps both."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np

from dlcore.backends.host_memory import host_bytes_free
from dlcore.data.batches import Picks
from dlcore.data.columns import Values
from dlcore.data.dataset import Dataset
from dlcore.data.preparation import Column, Preparation
from dlcore.data.targets import in_class_order, number_text, places_among
from dlcore.errors import FileError

MOST_CATEGORIES = 1000


def fit_column(name: str, values: Values, width: int | None = None) -> Column:
    """`width` is the number of places for categories, where that is already settled."""
    if values.kind == "category":
        counts = Counter(values.array.tolist())
        common = sorted(counts, key=lambda category: (-counts[category], category))[
            : width or MOST_CATEGORIES
        ]
        spare = [None] * ((width or len(common)) - len(common))
        return Column(name, "category", (*in_class_order(common), *spare))
    present = values.array[values.are_present()]
    if not present.size:
        return Column(name, values.kind)
    median = float(np.median(present))
    # Far from zero, as Unix times are, float32 would lose the differences before the model scales them.
    is_far = abs(median) > min(2**24, 1e4 * present.std()) and present.min() < present.max()
    return Column(name, values.kind, fill=median, offset=median if is_far else 0.0)


def encode(columns: Sequence[Column], arrays: Sequence[np.ndarray]) -> np.ndarray:
    shape = len(arrays[0]), sum(column.width for column in columns)
    if (size := 4 * shape[0] * shape[1]) > 2**26 and size > host_bytes_free() // 2:
        widest = max(columns, key=lambda column: column.width)
        raise FileError(
            f"{shape[0]:,} rows of {shape[1]:,} inputs do not fit in memory. "
            f"The column {widest.name!r} gives the most, {widest.width:,}"
        )
    x, start = np.zeros(shape, np.float32), 0
    for column, array in zip(columns, arrays, strict=True):
        if column.categories:
            places = places_among(column.categories, array.tolist())
            x[places >= 0, start + places[places >= 0]] = 1
        else:
            x[:, start] = np.where(np.isnan(array), column.fill, array) - column.offset
        start += column.width
    return x


class Table(Dataset):
    """Keeps each column's values, so that any part of it can be prepared from that part alone.

    One that is not `is_own` was prepared from other data, and stays so.
    """

    def __init__(
        self, arrays: list[np.ndarray], y: Any, preparation: Preparation, is_own: bool, **description: Any
    ) -> None:
        super().__init__(encode(preparation.columns, arrays), y, preparation=preparation, **description)
        self._arrays, self._is_own = arrays, is_own

    def row(self, index: int) -> dict[str, str]:
        """The text of each input column, before any filling in."""
        pairs = zip(self.preparation.columns, self._arrays, strict=True)
        return {column.name: _text(column, array[index]) for column, array in pairs}

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        part = super().subset(indices)
        part._arrays = [array[np.asarray(indices)] for array in self._arrays]
        return part

    def split(self, fraction: float, seed: int | None = None) -> tuple[Self, Self]:
        kept, held = super().split(fraction, seed)
        held._is_own = False
        return kept, held

    def fitted_preparation(self, picks: Picks) -> Preparation:
        if not self._is_own:
            return self.preparation
        columns = [
            fit_column(column.name, Values(column.kind, array[picks]), column.width)
            for column, array in zip(self.preparation.columns, self._arrays, strict=True)
        ]
        return replace(self.preparation, columns=tuple(columns))

    def encoded_as(self, preparation: Preparation) -> Self:
        if preparation.columns == self.preparation.columns:
            return self
        other = copy(self)
        other.preparation = replace(self.preparation, columns=preparation.columns)
        other.inputs = encode(preparation.columns, self._arrays)
        return other


def _text(column: Column, value: Any) -> str:
    if column.categories or np.isnan(value):
        return value if column.categories else ""
    if column.kind == "date":
        return (
            datetime.fromtimestamp(value, UTC).isoformat(" ").removesuffix("+00:00").removesuffix(" 00:00:00")
        )
    return number_text(float(value))
