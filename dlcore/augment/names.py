"""Augmentations as text, for the command line."""

import re
from collections.abc import Callable

from dlcore.augment.base import Augmentation
from dlcore.augment.geometry import Crop, Flip, Rotate, Scale, Translate
from dlcore.augment.pixels import Cutout, Noise
from dlcore.errors import UsageError
from dlcore.ops.rules import expect

BY_NAME: dict[str, Callable[..., Augmentation]] = {
    kind.__name__.lower(): kind for kind in (Flip, Rotate, Scale, Crop, Translate, Noise, Cutout)
}


def parse(text: str) -> list[Augmentation]:
    """A list such as "flip,translate=2", where a number is the first argument. "none" is the empty list."""
    entries = [entry.strip() for entry in text.lower().split(",")]
    return [] if entries in (["none"], [""]) else [_one(entry) for entry in entries]


def _one(entry: str) -> Augmentation:
    name, *values = re.split(r"\s*[=:]\s*", entry, maxsplit=1)
    expect(name in BY_NAME, f"none, or augmentations from {', '.join(BY_NAME)}", repr(entry))
    try:
        numbers = [int(value) if value.isdecimal() else float(value) for value in values]
    except ValueError:
        raise UsageError(f"expected a number after {name}=, got {values[0]!r}") from None
    return BY_NAME[name](*numbers)
