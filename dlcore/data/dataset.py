"""Samples, with their names and the way in which they were prepared."""

import operator
from collections.abc import Generator, Iterable, Sequence
from copy import copy
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from dlcore.backends.threads import get_num_threads
from dlcore.data.batches import Arrays, Picks, Source
from dlcore.data.preparation import Preparation, is_image_shape
from dlcore.data.splits import split_indices
from dlcore.data.streams import Stream, ahead
from dlcore.ops import random
from dlcore.ops.rules import expect

_MOST_BYTES_AHEAD = 2**29


class Dataset:
    """Inputs `x` and targets `y`, with samples along the first dimension. `classes` names the labels.

    Readers give the rest. A sample's name is `prefix` and then its entry in `places`. `checksums` are those
    of the files that the samples were decoded from, which are the same on any machine.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        classes: Sequence[str] = (),
        *,
        preparation: Preparation | None = None,
        prefix: str = "sample ",
        places: np.ndarray | None = None,
        checksums: np.ndarray | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        self.inputs: np.ndarray | Stream = x
        self.targets: Any = y
        if not isinstance(x, Stream):
            self.inputs, self.targets, *_ = *Arrays(x, () if y is None else y).arrays, None
        if preparation is None:
            shape, classes = self.inputs.shape[1:], tuple(map(str, classes))
            kind = "image" if self.inputs.dtype == np.uint8 and is_image_shape(shape) else "array"
            task = None if y is None else "classify" if classes else "regress"
            preparation = Preparation(kind, shape, task, classes=classes).as_origin()
        self.preparation, self.notes = preparation, list(notes)
        self._prefix, self.checksums = prefix, checksums
        self._places = np.arange(len(self.inputs)) if places is None else places

    @cached_property
    def classes(self) -> list[str]:
        return list(self.preparation.classes)

    @cached_property
    def names(self) -> list[str]:
        """Each sample's file, or its place in one."""
        return [f"{self._prefix}{place}" for place in self._places.tolist()]

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> Any:
        """`(x, y)`, or `x` alone where there are no targets. `x` is a copy, which the caller may change."""
        x = self.inputs[np.array([operator.index(index)])][0]
        return x if self.targets is None else (x, self.targets[index])

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """All inputs and all targets, not copied. Data that is too large for memory has no such arrays."""
        expect(
            not isinstance(self.inputs, Stream), "data that fits in memory", "data that is streamed from disk"
        )
        return np.asarray(self.inputs), self.targets

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        picks, part = np.asarray(indices), copy(self)
        vars(part).pop("names", None)
        part.inputs = self.inputs.subset(picks) if isinstance(self.inputs, Stream) else self.inputs[picks]
        part.targets, part.checksums = (a if a is None else a[picks] for a in (self.targets, self.checksums))
        part._places = self._places[picks]
        return part

    def split(self, fraction: float, seed: int | None = None) -> tuple[Self, Self]:
        """The rest, and then a random `fraction` of each class. Both are prepared from the rest alone.

        `seed` defaults to `dlcore.manual_seed`'s.
        """
        expect(self.targets is not None, "data with targets to split", "inputs alone")
        seed = random.initial_seed() if seed is None else random.checked_seed(seed)
        kept, held = split_indices(self.targets, fraction, seed)
        fitted = self.encoded_as(self.fitted_preparation(kept))
        return fitted.subset(kept), fitted.subset(held)

    def fitted_preparation(self, picks: Picks) -> Preparation:
        """The preparation, had only these samples been read."""
        return self.preparation

    def encoded_as(self, preparation: Preparation) -> Self:
        """The same samples, with the inputs that another part of the same data was given."""
        return self

    def as_source(self) -> Source:
        if isinstance(self.inputs, Stream):
            source: Source = _Streamed(self.inputs, self.targets)
        else:
            source = Arrays(self.inputs, () if self.targets is None else self.targets)
        source.origin = self
        return source

    def __repr__(self) -> str:
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"Dataset({len(self)} samples of shape {self.inputs.shape[1:]}{classes})"


class _Streamed(Source):
    input_count, target_is_tuple = 1, False

    def __init__(self, stream: Stream, targets: np.ndarray | None) -> None:
        self.stream, self.targets = stream, targets

    def __len__(self) -> int:
        return len(self.stream)

    def batch(self, picks: Picks) -> list[np.ndarray]:
        return [self.stream[picks], *([] if self.targets is None else [self.targets[picks]])]

    def batches(self, picks: Iterable[Picks]) -> Generator[list[np.ndarray], None, None]:
        picks = list(picks)
        samples = len(self.stream.rows[picks[0]]) if picks else 1
        batch_bytes = samples * prod(self.stream.sample_shape) * self.stream.dtype.itemsize
        return ahead(self.batch, picks, max(1, min(get_num_threads() + 1, _MOST_BYTES_AHEAD // batch_bytes)))

    def first_target(self) -> np.ndarray:
        assert self.targets is not None  # `open_source` has seen to it.
        return self.targets

    first_target_at_hand = first_target
