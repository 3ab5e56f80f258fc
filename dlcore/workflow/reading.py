"""Reads a run's data, and splits it into a part to train on and a part to score."""

import base64
import hashlib
import os
import re
import warnings
import zlib
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlcore import data as readers
from dlcore.backends.cache import cache_root
from dlcore.data.batches import open_source
from dlcore.data.dataset import Dataset
from dlcore.data.fingerprint import fingerprint
from dlcore.data.groups import seen_in_training
from dlcore.data.notes import counted
from dlcore.data.preparation import Preparation
from dlcore.errors import UsageError
from dlcore.nn.module import Module
from dlcore.train.progress import announce
from dlcore.workflow.run_folder import Settings

_MIN_TEST_SAMPLES = 10


class Parts(NamedTuple):
    """A run's training and held-out data."""

    training: Dataset
    held_out: Dataset
    split: str  # "test" if the data came with that part, and "validation" if it was cut from the rest
    seen: int = 0  # test samples that were left out, since they are in the training data too
    notes: tuple[str, ...] = ()  # on how the data was divided


def absolute_name(data: str | PathLike[str]) -> str:
    """Returns a dataset's built-in name, or its absolute path."""
    if data == "":
        raise UsageError("expected the name or the path of data, got an empty one")
    return str(data) if data in readers.NAMES else str(Path(data).expanduser().resolve())


def labels_path(labels: str | PathLike[str], data: str | PathLike[str]) -> str:
    """Returns the label table's path: relative if it is inside the data's folder, so both can move."""
    table, folder = Path(labels).expanduser(), Path(absolute_name(data))
    if not table.exists():
        return str(labels)
    table = table.resolve()
    return str(table.relative_to(folder) if table.is_relative_to(folder) else table)


def announce_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        announce(f"note: {note}")


def notes_of(*parts: Dataset | None) -> list[str]:
    return list(dict.fromkeys(note for part in parts if part is not None for note in part.notes))


def without_folders(notes: Iterable[str], *paths: str | PathLike[str] | None) -> list[str]:
    """Strips local folders from the notes, so that a report can be shared."""
    parents = {
        parent for x in paths if x for parent in (Path(absolute_name(x)).parent, Path(x).expanduser().parent)
    }
    folders = [re.escape(f"{parent}{os.sep}") for parent in parents if parent.name]
    unpacked = re.escape(str(cache_root())) + r"(?:[/\\]\w+){3}[/\\]?"
    pattern = rf"(?<![\w/\\])(?:{'|'.join([unpacked, *sorted(folders, key=len, reverse=True)])})"
    return [re.sub(pattern, "", note) for note in notes]


def quiet_load(data: str, **options: Any) -> tuple[Dataset, Dataset | None]:
    with warnings.catch_warnings(action="ignore", category=readers.DataWarning):
        return readers.load(data, **options)


def load(data: str, **options: Any) -> tuple[Dataset, Dataset | None]:
    """Calls `dlcore.data.load`, and prints the readers' notes in place of their warnings."""
    parts = quiet_load(data, **options)
    announce_notes(notes_of(*parts))
    return parts


def read_inputs(files: Any, model: Module, encoding: str | None) -> Dataset:
    with warnings.catch_warnings(action="ignore", category=readers.DataWarning):
        data = readers.read_inputs(files, like=model, encoding=encoding)
    announce_notes(data.notes)
    return data


def read(settings: Settings) -> tuple[Dataset, Dataset | None]:
    """Reads a run's data, and fits its preparation."""
    names = "target", "task", "group", "encoding", "resize", "labels", "version"
    options: dict[str, Any] = {name: getattr(settings, name) for name in names}
    options |= {name: getattr(settings, name) or None for name in ("columns", "ignore", "categories")}
    if settings.image_input:
        shape = (3, settings.size, settings.size) if settings.size else settings.image_input["input_shape"]
        image_input: dict[str, Any] = settings.image_input | {"input_shape": tuple(shape)}
        options["like"] = Preparation("image", **image_input)
    else:
        options["size"] = settings.size
    return load(settings.data, **options)


def divide(whole: Dataset, test: Dataset | None, settings: Settings) -> Parts:
    """Splits data into training and held-out parts, and drops test samples that leak from training."""
    notes, count = list[str](), 0
    if test is not None:
        is_seen = seen_in_training(whole, test, notes)
        if not (count := int(is_seen.sum())):
            return Parts(whole, test, "test", 0, tuple(notes))
        notes.append(seen_note(count, len(test)))
        if len(test) - count >= min(_MIN_TEST_SAMPLES, count):
            return Parts(whole, test.subset(np.flatnonzero(~is_seen)), "test", count, tuple(notes))
        notes.append("Too few test samples remain, so a part of the training data is held out and scored.")
    known = len(whole.notes)
    training, held_out = whole.split(settings.held_out, settings.seed)
    return Parts(training, held_out, "validation", count, (*notes, *whole.notes[known:]))


def seen_note(count: int, total: int) -> str:
    return (
        f"The scores leave out {count:,} of the {counted(total, 'test sample')}, which the training data "
        "also has, as copies or under the same ID."
    )


def row_checksums(data: Dataset) -> np.ndarray:
    """Returns a CRC-32 of each row's inputs, as uint32."""
    return np.array([zlib.crc32(row.tobytes()) for row in data.arrays()[0]], "<u4")


def training_checksums(training: Dataset) -> str:
    """Returns a table's `row_checksums` in Base64, to find its rows again after its file changes.

    It is empty where rows repeat by nature, since an equal row is then no copy.
    """
    if training.preparation.kind != "table":
        return ""
    distinct = np.unique(row_checksums(training))
    groups = len(training) if training.groups is None else len(np.unique(training.groups))
    return base64.b64encode(distinct.tobytes()).decode() if len(distinct) >= 0.9 * groups else ""


def digest(data: Dataset) -> str:
    """Returns a hash of the data's content, which identifies it wherever its files have moved."""
    return hashlib.sha256(repr(fingerprint(open_source(data))).encode()).hexdigest()[:16]
