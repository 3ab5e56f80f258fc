"""A run's data: the part to train on, and the part to score."""

import hashlib
import warnings
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from dlcore import data as readers
from dlcore.data.batches import open_source
from dlcore.data.dataset import Dataset
from dlcore.data.fingerprint import fingerprint
from dlcore.data.preparation import Preparation
from dlcore.errors import UsageError
from dlcore.nn.module import Module
from dlcore.train.progress import announce
from dlcore.workflow.run_folder import Settings


class Parts(NamedTuple):
    training: Dataset
    held_out: Dataset
    split: str  # "test" if the data came with that part, and "validation" if it was cut from the rest


def lasting_name(data: str | PathLike[str]) -> str:
    """One that finds the data from any working folder."""
    if data == "":
        raise UsageError("expected the name or the path of data, got an empty one")
    return str(data) if data in readers.NAMES else str(Path(data).expanduser().resolve())


def _told(*parts: Dataset | None) -> None:
    for note in dict.fromkeys(note for part in parts if part is not None for note in part.notes):
        announce(f"note: {note}")


def load(data: str, **options: Any) -> tuple[Dataset, Dataset | None]:
    """`dlcore.data.load`, with all of the reader's notes in place of its warnings."""
    with warnings.catch_warnings(action="ignore", category=readers.DataWarning):
        parts = readers.load(data, **options)
    _told(*parts)
    return parts


def read_inputs(files: Any, model: Module) -> Dataset:
    with warnings.catch_warnings(action="ignore", category=readers.DataWarning):
        data = readers.read_inputs(files, like=model)
    _told(data)
    return data


def read(settings: Settings) -> tuple[Dataset, Dataset | None]:
    options: dict[str, Any] = {"target": settings.target, "task": settings.task}
    if settings.image_input:
        shape = (3, settings.size, settings.size) if settings.size else settings.image_input["input_shape"]
        image_input: dict[str, Any] = settings.image_input | {"input_shape": tuple(shape)}
        options["like"] = Preparation("image", **image_input)
    else:
        options["size"] = settings.size
    return load(settings.data, columns=settings.columns or None, ignore=settings.ignore or None, **options)


def divide(whole: Dataset, test: Dataset | None, settings: Settings) -> Parts:
    if test is not None:
        return Parts(whole, test, "test")
    return Parts(*whole.split(settings.held_out, settings.seed), "validation")


def digest(data: Dataset) -> str:
    """Recognises a run's held-out part, wherever its files have moved."""
    return hashlib.sha256(repr(fingerprint(open_source(data))).encode()).hexdigest()[:16]
