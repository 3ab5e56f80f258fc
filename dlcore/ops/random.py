"""Holds the state of the random generator, which is a seed and a counter."""

import threading
from enum import IntEnum
from functools import lru_cache

import numpy as np

from dlcore.compiler.storage import RuntimeScalar
from dlcore.context import context
from dlcore.errors import UsageError
from dlcore.ir import philox


class Purpose(IntEnum):
    """Lists the Philox ordinals of draws outside a training step. Those inside one count up from 0."""

    EAGER = 2**31
    SHUFFLE = 2**31 + 1
    SPLIT = 2**31 + 2
    TRAINER = 2**31 + 3


class Stream:
    """Numbers the random draws of one training step, in the order in which they are made."""

    def __init__(self, seed: RuntimeScalar, step: RuntimeScalar) -> None:
        self.seed, self.step, self.ordinal = seed, step, 0


class _Global:
    seed = 0
    draws = 0
    manual_seed_count = 0
    lock = threading.RLock()  # A signal handler may draw.


def checked_seed(seed: object) -> int:
    """Checks a seed, and returns it as the signed 64-bit integer that kernels take."""
    if not isinstance(seed, int | np.integer) or not -(2**63) <= int(seed) < 2**64:
        raise UsageError(f"expected a whole number of at most 64 bits as the seed, got {seed!r}")
    return (int(seed) + 2**63) % 2**64 - 2**63


def manual_seed(seed: int) -> None:
    """Seeds every draw: weights, dropout, and the shuffles of a trainer that has no seed of its own."""
    set_global_state(checked_seed(seed), 0)
    _Global.manual_seed_count += 1


def manual_seed_count() -> int:
    """Returns the number of calls of `manual_seed` so far."""
    return _Global.manual_seed_count


@lru_cache(maxsize=16)
def seed_for_trainer(seed: int, index: int) -> int:
    """Returns the seed of a model's trainer number `index`. The first, number 0, gets `seed` itself."""
    low, high = map(int, philox.words(2, seed, index, int(Purpose.TRAINER)))
    return checked_seed(high << 32 | low) if index else seed


def initial_seed() -> int:
    return _Global.seed


def global_state() -> tuple[int, int]:
    """Returns the seed, and the number of draws since it was set."""
    return _Global.seed, _Global.draws


def set_global_state(seed: int, draws: int) -> None:
    _Global.seed, _Global.draws = seed, draws


def next_draw() -> tuple[RuntimeScalar, RuntimeScalar, RuntimeScalar]:
    """Advances the generator, and returns the (seed, step, ordinal) operands of a random operation."""
    stream = context.random_stream
    if stream is not None:
        stream.ordinal += 1
        return stream.seed, stream.step, RuntimeScalar(stream.ordinal - 1)
    with _Global.lock:
        _Global.draws += 1
        return (
            RuntimeScalar(_Global.seed),
            RuntimeScalar(_Global.draws - 1),
            RuntimeScalar(int(Purpose.EAGER)),
        )


def next_permutation(count: int) -> np.ndarray:
    seed, step, ordinal = (int(number.value) for number in next_draw())
    return permutation(count, seed, step, ordinal)


def permutation(count: int, seed: int, step: int, purpose: int) -> np.ndarray:
    """Returns a random permutation of `range(count)`, by sorting 64-bit random keys."""
    words = philox.words(2 * count, seed, step, int(purpose)).astype(np.uint64)
    return np.argsort((words[::2] << 32) | words[1::2], kind="stable")
