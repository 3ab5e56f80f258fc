"""Seeds the random numbers in a user's `__getitem__` by sample, whatever the order of reading."""

import hashlib
import random as python_random
from collections.abc import Callable, Iterable

import numpy as np

from dlcore.compiler.storage import RuntimeScalar
from dlcore.context import context
from dlcore.ops import random


def read_seeded[Sample](
    read: Callable[[int], Sample], indices: Iterable[int], key: tuple[int, int]
) -> list[Sample]:
    """Seeds Python's, NumPy's and dlcore's global generators for each sample, and then puts them back."""
    python_state, numpy_state = python_random.getstate(), np.random.get_state(legacy=False)
    samples = []
    try:
        for index in indices:
            digest = hashlib.blake2b(repr((*key, index)).encode(), digest_size=7).digest()
            seed = int.from_bytes(digest)
            python_random.seed(seed)
            np.random.seed(seed % 2**32)
            with context.using(random_stream=random.Stream(RuntimeScalar(seed), RuntimeScalar(0))):
                samples.append(read(index))
    finally:
        python_random.setstate(python_state)
        np.random.set_state(numpy_state)
    return samples
