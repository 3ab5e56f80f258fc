"""Encodes a table's columns as a model's inputs: imputation, clipping, one-hot and calendar features."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import numpy as np

from dlcore.backends.host_memory import host_bytes_free
from dlcore.data.batches import Indices
from dlcore.data.dataset import Dataset
from dlcore.data.preparation import DATE_PARTS, Column, Preparation
from dlcore.data.targets import in_class_order, indices_of, number_text
from dlcore.errors import FileError

MAX_CATEGORIES = 1000
_MIN_MARKED_GAPS = 5  # Fewer could not teach what a gap means.
# In interquartile ranges beyond the quartiles: a column that reaches the first is linear up to the second.
_OUTLIER_IQRS, _FENCE = 20, 1.5
_MARGIN = 0.25  # of the training range, by which new values may lie outside it
_DAY = 86400


def with_extra_inputs(column: Column, array: np.ndarray) -> Column:
    """Adds the calendar features that vary, and a missing-value indicator.

    They are chosen on all rows, so that no split changes the input's width.
    """
    if column.kind == "category":
        return column
    is_missing = np.isnan(array)
    column = replace(column, marks_missing=bool(is_missing.sum() >= _MIN_MARKED_GAPS))
    if column.kind != "date" or is_missing.all():
        return column
    seconds = np.unique(array[~is_missing])
    days, step = np.ptp(seconds) / _DAY, np.median(np.diff(seconds, append=np.inf)) / _DAY
    # A cycle can be told from the trend only once it has come round.
    shortest = {"weekday": 7, "day": 31, "month": 365, "season": 365, "hour": 1, "time": 1}
    varying = {"season": "month"}  # The season of yearly dates varies only through leap days.
    # Monthly dates, which are over 27 days apart, have no weekday, day or hour to speak of.
    parts = [
        part
        for part, span in shortest.items()
        if days > span
        and (step < 27 or span > 31)
        and np.ptp(_calendar(varying.get(part, part), seconds)) > 0
    ]
    has_trend = len(seconds) >= 2 * DATE_PARTS["trend"]
    return replace(column, parts=(*["trend"] * has_trend, *parts))


def fit_column(column: Column, array: np.ndarray, width: int | None = None) -> Column:
    """Returns `column` with the statistics of `array`.

    `width` is the number of places for categories, where that is already settled.
    """
    if column.kind == "category":
        counts = Counter(array.tolist())
        common = sorted(counts, key=lambda name: (-counts[name], name))[: width or MAX_CATEGORIES]
        spare = [None] * ((width or len(common)) - len(common))
        return replace(column, categories=(*in_class_order(common), *spare))
    ordered = np.sort(array)
    ordered = ordered[: np.searchsorted(ordered, np.nan)]
    if not (count := len(ordered)):
        return replace(column, fill=0.0, offset=0.0, bounds=(), linear=())
    low, high = float(ordered[0]), float(ordered[-1])
    median = float(ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    # Far from zero, as Unix times are, float32 would lose the differences before the model scales them.
    least_std = (high - low) / np.sqrt(2 * count)  # Saves a pass over nearly every column.
    is_far = abs(median) > 2**24 or (abs(median) > 1e4 * least_std and abs(median) > 1e4 * ordered.std())
    column = replace(column, fill=median, offset=median if is_far and low < high else 0.0)
    if column.format is None:  # Version 1 takes values as they are.
        return column
    # Quartiles of the distinct values, so that neither many zeros nor many 9999s can move them.
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    first, third = (float(ordered[starts[(len(starts) - 1) * quarter // 4]]) for quarter in (1, 3))
    fences = first - _FENCE * (third - first), third + _FENCE * (third - first)
    reach = max(first - low, high - third)
    has_tails = column.kind == "number" and 0 < _OUTLIER_IQRS * (third - first) < reach
    margin = _MARGIN * (high - low)
    return replace(column, bounds=(low - margin, high + margin), linear=fences if has_tails else ())


def _calendar(part: str, seconds: np.ndarray) -> np.ndarray:
    """Returns a calendar feature: an index from 0, or the fraction of a year ("season") or day ("time")."""
    days = np.floor(seconds / _DAY).astype(np.int64)
    if part in ("month", "day"):
        months = days.astype("datetime64[D]").astype("datetime64[M]")
        return (
            months.astype(np.int64) % 12
            if part == "month"
            else days - months.astype("M8[D]").astype(np.int64)
        )
    if part == "weekday":
        return (days + 3) % 7
    if part == "season":
        return days / 365.2425 % 1
    return (seconds % _DAY // 3600).astype(np.int64) % 24 if part == "hour" else seconds % _DAY / _DAY


def _numeric_inputs(column: Column, array: np.ndarray) -> list[np.ndarray]:
    is_missing = np.isnan(array)
    filled = np.where(is_missing, column.fill, array) if is_missing.any() else array
    low, high = column.bounds or (-np.inf, np.inf)
    values = filled.clip(low, high)
    if column.linear:
        low, high = column.linear
        tails, scale = np.flatnonzero((values < low) | (values > high)), (high - low) / (1 + 2 * _FENCE)
        excess = values[tails] - (fence := values[tails].clip(low, high))
        values[tails] = fence + np.sign(excess) * scale * (np.log(scale + abs(excess)) - np.log(scale))
    inputs = [values - column.offset if column.offset else values]
    for part in column.parts:
        width = DATE_PARTS[part]
        if part == "trend":  # A piecewise linear encoding of time, over the training period.
            low, high = column.bounds or (0, 0)
            share = (values - low) / ((high - low) or 1) * (1 + 2 * _MARGIN) - _MARGIN
            inputs += [(share * width - ramp).clip(0, 1) for ramp in range(width)]
        elif width == 2:
            angle = 2 * np.pi * _calendar(part, filled)
            inputs += [np.sin(angle), np.cos(angle)]
        else:
            found = _calendar(part, filled)
            inputs += [found] if width == 1 else [(found == index) & ~is_missing for index in range(width)]
    return inputs + [is_missing] * column.marks_missing


def encode(columns: Sequence[Column], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the float32 inputs (N, width) for each column's values."""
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
            places = indices_of(column.categories, array.tolist())
            x[places >= 0, start + places[places >= 0]] = 1
        else:
            for place, values in enumerate(_numeric_inputs(column, array), start):
                x[:, place] = values
        start += column.width
    return x


def outside_bounds(column: Column, array: np.ndarray) -> np.ndarray:
    """Returns the rows whose value is clipped."""
    low, high = column.bounds or (0, 0)
    return np.flatnonzero((array < low) | (array > high)) if column.bounds else np.arange(0)


class TableDataset(Dataset):
    """A dataset that keeps its raw columns, so that the encoding can be fitted again on any subset.

    `can_refit` is false where the encoding was fitted on other data, and must stay as it is.
    """

    def __init__(
        self, arrays: list[np.ndarray], y: Any, preparation: Preparation, can_refit: bool, **description: Any
    ) -> None:
        super().__init__(encode(preparation.columns, arrays), y, preparation=preparation, **description)
        self._arrays, self._can_refit = arrays, can_refit

    def columns(self) -> dict[str, np.ndarray]:
        return dict(zip((column.name for column in self.preparation.columns), self._arrays, strict=True))

    def row(self, index: int) -> dict[str, str]:
        """Returns a row's input columns as text, before imputation."""
        pairs = zip(self.preparation.columns, self._arrays, strict=True)
        return {column.name: as_text(column, array[index]) for column, array in pairs}

    def cautions(self) -> dict[int, str]:
        """Returns a warning for each row that has a value unlike any in training."""
        found: dict[int, list[str]] = {}
        for column, array in zip(self.preparation.columns, self._arrays, strict=True):
            if column.categories:
                rows = np.flatnonzero(indices_of(column.categories, array.tolist()) < 0)
            else:
                rows = outside_bounds(column, array)
            problem = (
                "is not among the categories learned"
                if column.categories
                else "is outside the training range"
            )
            for row in rows.tolist():
                found.setdefault(row, []).append(f"{column.name} {as_text(column, array[row])!r} {problem}")
            if not column.categories and not column.marks_missing:
                for row in np.flatnonzero(np.isnan(array)).tolist():
                    found.setdefault(row, []).append(
                        f"{column.name} is empty or unreadable, so its median was used"
                    )
        return {row: "; ".join(notes) for row, notes in found.items()}

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        part = super().subset(indices)
        part._arrays = [array[np.asarray(indices)] for array in self._arrays]
        return part

    def split(self, fraction: float, seed: int | None = None) -> tuple[Self, Self]:
        kept, held = super().split(fraction, seed)
        held._can_refit = False
        return kept, held

    def fitted_preparation(self, indices: Indices) -> Preparation:
        if not self._can_refit:
            return self.preparation
        columns = [
            fit_column(column, array[indices], column.width)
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


def as_text(column: Column, value: Any) -> str:
    if column.categories or np.isnan(value):
        return value if column.categories else ""
    if column.kind == "date":
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=value)
        return moment.isoformat(" ").removesuffix("+00:00").removesuffix(" 00:00:00")
    return number_text(float(value))
