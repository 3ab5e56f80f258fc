"""Defines every random draw, by Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).

Element `e` of a draw, counted in memory order, is word `e % 4` of the block with

    counter = (e // 4, ordinal, low half of step, high half of step)
    key     = (low half of seed, high half of seed)

and a uniform float is that word's top 24 bits over 2**24.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
WORD = 0xFFFFFFFF
_BLOCKS_AT_ONCE = 8192  # Keeps the temporaries in cache.


def block(counter: Sequence[Any], key: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """Returns four random words from four counter words and two key words, all held in 64-bit integers."""
    a, b, c, d = counter
    low, high = key
    for _ in range(ROUNDS):
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ low, second & WORD, (first >> 32) ^ d ^ high, first & WORD
        low, high = (low + KEY_STEPS[0]) & WORD, (high + KEY_STEPS[1]) & WORD
    return a, b, c, d


def draw(index: Any, seed: Any, step: Any, ordinal: Any) -> tuple[Any, Any, Any, Any]:
    """Returns block number `index` of a draw."""
    return block(
        (index, ordinal & WORD, step & WORD, (step >> 32) & WORD), (seed & WORD, (seed >> 32) & WORD)
    )


def words(count: int, seed: int, step: int, ordinal: int, first: int = 0) -> np.ndarray:
    """Returns `count` elements of a draw, from `first` on, as uint32."""
    first_block, skipped = divmod(first, 4)
    result = np.empty((-(-(skipped + count) // 4), 4), np.uint32)
    for start in range(0, len(result), _BLOCKS_AT_ONCE):
        part = result[start : start + _BLOCKS_AT_ONCE]
        index = np.arange(len(part), dtype=np.uint64) + (first_block + start)
        for column, word in enumerate(draw(index, seed, step, ordinal)):
            part[:, column] = word
    return result.reshape(-1)[skipped : skipped + count]


def uniform(count: int, seed: int, step: int, ordinal: int, first: int = 0) -> np.ndarray:
    return (words(count, seed, step, ordinal, first) >> 8).astype(np.float32) * np.float32(2.0**-24)
