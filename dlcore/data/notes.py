"""What a reader has to tell its user."""

import warnings
from collections.abc import Iterable


class Unreadable(Exception):
    """Its message is the reason, without the file's name."""


class DataWarning(UserWarning):
    """A reader left something out, or read it in a way that its user should check."""


class Notes(list[str]):
    """Sentences for the user. Those that change what is learned are warnings too."""

    def warn(self, sentence: str) -> None:
        self.append(sentence)
        warnings.warn(sentence, DataWarning, stacklevel=2)


def some(things: Iterable[object], most: int = 8) -> str:
    """The first few, quoted so that no character in them acts on a terminal."""
    things = list(things)
    more = f" and {len(things) - most:,} more" if len(things) > most else ""
    return ", ".join(f"{thing!r:.200}" for thing in things[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
