"""Batches for hand-written loops, under PyTorch's names. A `Trainer` needs none of this."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import floor, isclose
from typing import Any

import numpy as np

from dlcore.nn.arguments import check, whole
from dlcore.ops import random
from dlcore.ops.functions import stack, tensor
from dlcore.ops.tensor import Tensor

__all__ = ["DataLoader", "Dataset", "Subset", "TensorDataset", "default_collate", "random_split"]


class Dataset:
    """A base for any class with `__len__` and `__getitem__`."""


class TensorDataset(Dataset):
    def __init__(self, *tensors: Tensor) -> None:
        sizes = [len(part) for part in tensors]
        check("TensorDataset", "the tensors' lengths", sizes, len(set(sizes)) == 1, "equal")
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(part[index] for part in self.tensors)


class Subset(Dataset):
    def __init__(self, dataset: Any, indices: Sequence[int] | np.ndarray) -> None:
        self.dataset, self.indices = dataset, np.asarray(indices, np.int64)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[self.indices[index].tolist()]


def random_split(dataset: Any, lengths: Sequence[float]) -> list[Subset]:
    """Parts of these lengths, or of these fractions of the whole."""
    count, sizes = len(dataset), [int(length) for length in lengths]
    if isclose(sum(lengths), 1):
        sizes = [floor(count * length) for length in lengths]
        sizes = [size + (place < count - sum(sizes)) for place, size in enumerate(sizes)]
    fits = sum(sizes) == count and min(sizes) >= 0
    check(
        "random_split",
        "lengths",
        lengths,
        fits,
        f"fractions that add up to 1, or counts that add up to {count}",
    )
    order = random.next_permutation(count)
    return [Subset(dataset, order[start:stop]) for start, stop in pairwise(accumulate(sizes, initial=0))]


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples into tensors, within any tuples, lists and dicts. Text stays a list."""
    first = batch[0]
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, tuple | list):
        return [default_collate(column) for column in zip(*batch, strict=True)]
    if isinstance(first, str):
        return list(batch)
    return stack(batch) if isinstance(first, Tensor) else tensor(batch)


def _takes_many_indices(dataset: Any) -> bool:
    return type(dataset) is TensorDataset or (
        type(dataset) is Subset and _takes_many_indices(dataset.dataset)
    )


class DataLoader:
    """Reads in the calling process. Either way, a batch reaches a GPU through pinned memory."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
    ) -> None:
        advice = "0 (dlcore.data.image_folder decodes photos on all cores, and only once)"
        check("DataLoader", "num_workers", num_workers, num_workers == 0, advice)
        self.dataset, self.batch_size = dataset, whole("DataLoader", "batch_size", batch_size)
        self.shuffle, self.collate_fn, self.drop_last = shuffle, collate_fn, drop_last

    def __len__(self) -> int:
        full, rest = divmod(len(self.dataset), self.batch_size)
        return full + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        count, size = len(self.dataset), self.batch_size
        order = random.next_permutation(count) if self.shuffle else np.arange(count)
        for start in range(0, len(self) * size, size):
            indices = order[start : start + size]
            if self.collate_fn is None and _takes_many_indices(self.dataset):
                yield list(self.dataset[indices])
            else:
                yield (self.collate_fn or default_collate)(
                    [self.dataset[index] for index in indices.tolist()]
                )
