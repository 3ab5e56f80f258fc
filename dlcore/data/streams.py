"""Reads samples lazily from disk, and prefetches them in threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from dlcore.backends.host_memory import host_bytes_free
from dlcore.backends.threads import get_num_threads


def fits_in_memory(size: int) -> bool:
    """Returns whether `size` bytes fit in a quarter of the free memory, which leaves room to train."""
    return size < 2**24 or size <= host_bytes_free() // 4


def prefetch[Item, Result](
    read: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Generator[Result, None, None]:
    """Yields `read(item)` for each item, in order, while threads read up to `depth` items ahead."""
    pool = ThreadPoolExecutor(min(depth, get_num_threads()), "dlcore-reader")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array too large for memory, whose `rows` are loaded on indexing by `read(row indices)`."""

    read: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray
    sample_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.sample_shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: slice | np.ndarray) -> np.ndarray:
        return self.read(self.rows[indices])

    def subset(self, indices: np.ndarray) -> "LazyArray":
        return replace(self, rows=self.rows[indices])
