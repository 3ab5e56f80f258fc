"""Gives arrays and datasets one interface, `Source`, from which batches are read."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from copy import copy
from typing import Any

import numpy as np

from dlcore.data import streams
from dlcore.data.preparation import Preparation
from dlcore.data.seeding import read_seeded
from dlcore.errors import UsageError
from dlcore.ops.conversion import plain_array
from dlcore.ops.rules import expect

type Indices = slice | np.ndarray


class Source(ABC):
    """An indexable set of samples, each with `input_count` inputs followed by its targets."""

    input_count: int
    target_is_tuple: bool
    origin: Any = None  # the `Dataset` with these samples, if they come from one

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Indices) -> list[np.ndarray]:
        """Returns the samples at `indices`: an array for each input, then one for each target."""

    def batches(self, indices: Iterable[Indices]) -> Generator[list[np.ndarray], None, None]:
        """Yields the `batch` for each of `indices`. Data on disk is prefetched until the generator closes."""
        return (self.batch(part) for part in indices)

    def inputs(self, indices: Indices) -> list[np.ndarray]:
        return self.batch(indices)[: self.input_count]

    def seeded(self, seed: int, epoch: int) -> "Source":
        """Returns the same samples, with a dataset's random transforms seeded for this epoch."""
        return self

    @property
    def preparation(self) -> Preparation | None:
        return None if self.origin is None else self.origin.preparation

    def fitted_preparation(self, indices: Indices = slice(None)) -> Preparation:
        """Returns `preparation`, fitted on the samples at `indices` alone."""
        return self.origin.fitted_preparation(indices)

    def encoded_as(self, preparation: Preparation) -> "Source":
        encoded = self.origin.encoded_as(preparation)
        return self if encoded is self.origin else encoded.as_source()

    def original_indices(self, indices: np.ndarray) -> np.ndarray:
        """Maps indices of this source to indices of the data that the user gave."""
        return indices

    def first_target_at_hand(self) -> np.ndarray | None:
        """Returns `first_target` if that needs no pass over the samples, and otherwise None."""
        return None

    def first_target(self) -> np.ndarray:
        """Returns the first target of every sample."""
        parts = [
            self.batch(slice(start, start + 256))[self.input_count] for start in range(0, len(self), 256)
        ]
        return np.concatenate(parts)


def as_parts(value: Any) -> list[Any]:
    """Returns the members of a tuple as a list, and anything else as a list of one."""
    return list(value) if isinstance(value, tuple) else [value]


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and _is_mapped(array.base))


class Arrays(Source):
    """A source over arrays or memory maps, with samples along dimension 0. It makes no copy of them."""

    def __init__(self, x: Any, y: Any = ()) -> None:
        self.input_count, self.target_is_tuple = len(as_parts(x)), isinstance(y, tuple)
        self.arrays = [plain_array(part) for part in (*as_parts(x), *as_parts(y))]
        shapes = [array.shape for array in self.arrays]
        if not self.input_count or not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            parts = zip((*as_parts(x), *as_parts(y)), shapes, strict=True)
            got = " and ".join(f"shape {shape}" if shape else type(part).__name__ for part, shape in parts)
            raise UsageError(f"expected arrays with the same number of samples in dimension 0, got {got}")

    def __len__(self) -> int:
        return len(self.arrays[0])

    def batch(self, indices: Indices) -> list[np.ndarray]:
        # `take` is the faster, but it would first copy a whole array that is not contiguous.
        return [
            array.take(indices, 0)
            if array.flags.c_contiguous and type(indices) is not slice
            else array[indices]
            for array in self.arrays
        ]

    def batches(self, indices: Iterable[Indices]) -> Generator[list[np.ndarray], None, None]:
        if any(_is_mapped(array) and not streams.fits_in_memory(array.nbytes) for array in self.arrays):
            return streams.prefetch(self.batch, indices, 2)
        return super().batches(indices)

    def first_target(self) -> np.ndarray:
        expect(len(self.arrays) > self.input_count, "at least one target", "an empty tuple")
        return self.arrays[self.input_count]

    first_target_at_hand = first_target


class DatasetSource(Source):
    """A source over a map-style dataset: any object with `__len__`, and `__getitem__` giving `(x, y)`."""

    def __init__(self, dataset: Any) -> None:
        expect(len(dataset), "data with at least one sample", "none")
        self.dataset, self._seed_key = dataset, (0, 0)
        ((x, y),) = read_seeded(self._sample, [0], self._seed_key)
        self.input_count, self.target_is_tuple = len(as_parts(x)), isinstance(y, tuple)

    def __len__(self) -> int:
        return len(self.dataset)

    def seeded(self, seed: int, epoch: int) -> Source:
        other = copy(self)
        other._seed_key = seed, epoch
        return other

    def _parts(self, index: int) -> list[np.ndarray]:
        """Returns copies of a sample's arrays, since a dataset may reuse one buffer."""
        return [np.array(plain_array(part)) for side in self._sample(index) for part in as_parts(side)]

    def _sample(self, index: int) -> Sequence[Any]:
        sample = self.dataset[index]
        is_pair = isinstance(sample, tuple | list) and len(sample) == 2
        expect(is_pair, f"sample {index} to be a pair (x, y)", type(sample).__name__)
        return sample

    def batch(self, indices: Indices) -> list[np.ndarray]:
        listed = list(range(len(self))[indices]) if isinstance(indices, slice) else indices.tolist()
        samples = read_seeded(self._parts, listed, self._seed_key)
        first = [part.shape for part in samples[0]]
        for index, sample in zip(listed, samples, strict=True):
            shapes = [part.shape for part in sample]
            expect(
                shapes == first,
                f"samples with the shapes {first}, like sample {listed[0]}",
                f"{shapes} at {index}",
            )
        return [np.stack(column) for column in zip(*samples, strict=True)]


class SubsetSource(Source):
    """The samples of another source at `indices`."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self.source, self.indices = source, indices
        self.input_count, self.target_is_tuple = source.input_count, source.target_is_tuple

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, indices: Indices) -> list[np.ndarray]:
        return self.source.batch(self.indices[indices])

    def batches(self, indices: Iterable[Indices]) -> Generator[list[np.ndarray], None, None]:
        return self.source.batches(self.indices[part] for part in indices)

    @property
    def preparation(self) -> Preparation | None:
        return self.source.preparation

    def fitted_preparation(self, indices: Indices = slice(None)) -> Preparation:
        return self.source.fitted_preparation(self.indices[indices])

    def encoded_as(self, preparation: Preparation) -> Source:
        return SubsetSource(self.source.encoded_as(preparation), self.indices)

    def seeded(self, seed: int, epoch: int) -> Source:
        return SubsetSource(self.source.seeded(seed, epoch), self.indices)

    def original_indices(self, indices: np.ndarray) -> np.ndarray:
        return self.source.original_indices(self.indices[indices])


def open_source(data: Any, labelled: bool = True) -> Source:
    """Wraps a pair of arrays `(x, y)` or a dataset as a source. If not `labelled`, inputs alone do."""
    if hasattr(type(data), "as_source"):  # dlcore's own datasets
        expect(not labelled or data.targets is not None, "data with targets", "inputs alone")
        return data.as_source()
    is_array = hasattr(data, "__array__")
    if not labelled and (is_array or isinstance(data, tuple | list)):
        return Arrays(data)
    is_list_of_arrays = (
        isinstance(data, list) and len(data) == 2 and all(hasattr(part, "shape") for part in data)
    )
    if isinstance(data, tuple) or is_list_of_arrays:
        expect(len(data) == 2, "data as a pair (x, y)", f"a tuple of {len(data)}")
        return Arrays(*data)
    is_dataset = (
        hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, str | dict)
    )
    expect(is_dataset and not is_array, "data as a pair of arrays (x, y), or a dataset", type(data).__name__)
    return DatasetSource(data)
