"""Collects a reader's messages and warnings for the user."""

import warnings
from collections.abc import Iterable


class Unreadable(Exception):
    """A file cannot be read. The message gives the reason, and the caller adds the file's name."""


class DataWarning(UserWarning):
    """A reader left something out, or read it in a way that its user should check."""


class Notes(list[str]):
    """A list of messages for the user. `warn` adds one and also issues it as a `DataWarning`."""

    def warn(self, sentence: str) -> None:
        self.append(sentence)
        warnings.warn(sentence, DataWarning, stacklevel=2)


def some(things: Iterable[object], most: int = 8) -> str:
    """Lists the first `most` items for a message, quoted so that no character acts on a terminal."""
    things = list(things)
    more = f" and {len(things) - most:,} more" if len(things) > most else ""
    return ", ".join(f"{thing!r:.200}" for thing in things[:most]) + more


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
