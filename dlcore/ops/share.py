"""Which part of a batch this process has, when several ranks split it."""

from contextvars import ContextVar
from typing import NamedTuple


class Share(NamedTuple):
    """Samples `first` to `first + samples` of `total`. With 0 samples, one that counts for nothing stands in."""

    first: int
    samples: int
    total: int


# Rules that must see the whole batch read this, so it is part of what they are traced for.
SHARE: ContextVar[Share | None] = ContextVar("share", default=None)
