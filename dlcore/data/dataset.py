"""The dataset that the readers return: samples, their names, and their preprocessing."""

import operator
from collections.abc import Generator, Iterable, Sequence
from copy import copy
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from dlcore.backends.threads import get_num_threads
from dlcore.data.batches import Arrays, Indices, Source
from dlcore.data.groups import find_groups
from dlcore.data.notes import Notes
from dlcore.data.preparation import Preparation, is_image_shape
from dlcore.data.splits import split_indices
from dlcore.data.streams import LazyArray, prefetch
from dlcore.ops import random
from dlcore.ops.rules import expect

_MAX_BYTES_AHEAD, _MAX_ARRAY_COLUMNS = 2**29, 100


class Dataset:
    """A map-style dataset over arrays, with samples along the first dimension.

    Args:
        x: The inputs.
        y: The targets, if there are any.
        classes: The name of each label. Without them, the task is regression.
        groups: A value for each sample, such as its patient. A split keeps equal values on one side.

    The readers fill in the other arguments:
        preparation: How the raw data became `x` and `y`.
        prefix, places: A sample's name is `prefix` followed by its entry in `places`.
        checksums: Those of the files that the samples were decoded from.
        notes: Messages for the user about the data.
        ids: Each sample's cell in the ID columns.
        finds_groups: Whether to infer `groups` from IDs and duplicates, when they are first needed.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        classes: Sequence[str] = (),
        *,
        groups: Any = None,
        preparation: Preparation | None = None,
        prefix: str = "sample ",
        places: np.ndarray | None = None,
        checksums: np.ndarray | None = None,
        notes: Iterable[str] = (),
        ids: dict[str, np.ndarray] | None = None,
        finds_groups: bool = False,
    ) -> None:
        self.inputs: np.ndarray | LazyArray = x
        self.targets: Any = y
        if not isinstance(x, LazyArray):
            self.inputs, self.targets, *_ = *Arrays(x, () if y is None else y).arrays, None
        if preparation is None:
            shape, classes = self.inputs.shape[1:], tuple(map(str, classes))
            kind = "image" if self.inputs.dtype == np.uint8 and is_image_shape(shape) else "array"
            task = None if y is None else "classify" if classes else "regress"
            preparation = Preparation(kind, shape, task, classes=classes).as_origin()
        self.preparation, self.notes = preparation, Notes(notes)
        self.ids, self.finds_groups = ids or {}, finds_groups
        self._groups = None if groups is None else np.asarray(groups)
        if self._groups is not None:
            expect(
                self._groups.shape == (len(self),), f"{len(self)} groups, one a sample", self._groups.shape
            )
        self._prefix, self.checksums = prefix, checksums
        self._places = np.arange(len(self.inputs)) if places is None else places

    @cached_property
    def classes(self) -> list[str]:
        return list(self.preparation.classes)

    @cached_property
    def names(self) -> list[str]:
        """Each sample's name: its file, or its line or index in one."""
        return [f"{self._prefix}{place}" for place in self._places.tolist()]

    @property
    def groups(self) -> np.ndarray | None:
        """A value for each sample, equal for those that stay on one side of a split."""
        if self._groups is None and self.finds_groups:
            self._groups = find_groups([self], self.notes)
        return self._groups

    def columns(self) -> dict[str, np.ndarray]:
        """Returns each input column by name, or nothing if the samples are not the rows of a table."""
        is_table = isinstance(self.inputs, np.ndarray) and self.inputs.ndim == 2
        if not is_table or self.inputs.shape[1] > _MAX_ARRAY_COLUMNS:
            return {}
        return {f"input {place}": column for place, column in enumerate(np.asarray(self.inputs).T)}

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> Any:
        """Returns `(x, y)`, or `x` alone without targets. `x` is a copy, which the caller may change."""
        x = self.inputs[np.array([operator.index(index)])][0]
        return x if self.targets is None else (x, self.targets[index])

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns all inputs and all targets, without a copy. Raises for data streamed from disk."""
        expect(
            not isinstance(self.inputs, LazyArray),
            "data that fits in memory",
            "data that is streamed from disk",
        )
        return np.asarray(self.inputs), self.targets

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        """Returns a dataset of the samples at `indices`."""
        indices, part = np.asarray(indices), copy(self)
        vars(part).pop("names", None)
        part.inputs = (
            self.inputs.subset(indices) if isinstance(self.inputs, LazyArray) else self.inputs[indices]
        )
        optional = self.targets, self.checksums, self._groups
        part.targets, part.checksums, part._groups = (a if a is None else a[indices] for a in optional)
        part.ids = {name: column[indices] for name, column in self.ids.items()}
        part._places, part.notes = self._places[indices], Notes(self.notes)
        return part

    def split(self, fraction: float, seed: int | None = None) -> tuple[Self, Self]:
        """Returns a stratified random split, `(training, held_out)`, both prepared from `training` alone.

        Args:
            fraction: The part of each class to hold out. A group is never divided.
            seed: Defaults to that of `dlcore.manual_seed`.
        """
        expect(self.targets is not None, "data with targets to split", "inputs alone")
        seed = random.initial_seed() if seed is None else random.checked_seed(seed)
        kept, held = split_indices(self.targets, fraction, seed, self.groups)
        fitted = self.encoded_as(self.fitted_preparation(kept))
        return fitted.subset(kept), fitted.subset(held)

    def fitted_preparation(self, indices: Indices) -> Preparation:
        """Returns the preparation, fitted on the samples at `indices` alone."""
        return self.preparation

    def encoded_as(self, preparation: Preparation) -> Self:
        """Returns the same samples, encoded with the preparation of another part of the same data."""
        return self

    def as_source(self) -> Source:
        if isinstance(self.inputs, LazyArray):
            source: Source = _LazySource(self.inputs, self.targets)
        else:
            source = Arrays(self.inputs, () if self.targets is None else self.targets)
        source.origin = self
        return source

    def __repr__(self) -> str:
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"Dataset({len(self)} samples of shape {self.inputs.shape[1:]}{classes})"


class _LazySource(Source):
    input_count, target_is_tuple = 1, False

    def __init__(self, stream: LazyArray, targets: np.ndarray | None) -> None:
        self.stream, self.targets = stream, targets

    def __len__(self) -> int:
        return len(self.stream)

    def batch(self, indices: Indices) -> list[np.ndarray]:
        return [self.stream[indices], *([] if self.targets is None else [self.targets[indices]])]

    def batches(self, indices: Iterable[Indices]) -> Generator[list[np.ndarray], None, None]:
        indices = list(indices)
        samples = len(self.stream.rows[indices[0]]) if indices else 1
        batch_bytes = samples * prod(self.stream.sample_shape) * self.stream.dtype.itemsize
        return prefetch(
            self.batch, indices, max(1, min(get_num_threads() + 1, _MAX_BYTES_AHEAD // batch_bytes))
        )

    def first_target(self) -> np.ndarray:
        assert self.targets is not None  # `open_source` has checked.
        return self.targets

    first_target_at_hand = first_target
