"""Turns the values that are to be predicted into labels or numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from dlcore.data.notes import Notes, counted, some
from dlcore.data.preparation import Preparation
from dlcore.errors import FileError

MOST_CLASSES = 2**16
_MOST_GUESSED_CLASSES = 20
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def in_class_order(names: Iterable[str]) -> list[str]:
    """By value if all are numbers, so that 2 comes before 10; otherwise by code point, as in torchvision."""
    names = sorted(set(names))
    return sorted(names, key=float) if all(map(_NUMBER.fullmatch, names)) else names


def loosely(name: str) -> str:
    """What is left of a name without its letter case, letter forms, spaces, underscores and last stop."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name)).casefold().removesuffix(".")


def places_among(known: Sequence[str | None], names: Sequence[str]) -> np.ndarray:
    """Where each name is in `known`, or -1. Letter case and spaces matter only where they tell two apart."""
    exact = {name: place for place, name in enumerate(known) if name is not None}
    counts = Counter(map(loosely, exact))
    loose = {loosely(name): place for name, place in exact.items() if counts[loosely(name)] == 1}
    found = {name: exact.get(name, loose.get(loosely(name), -1)) for name in set(names)}
    return np.fromiter(map(found.__getitem__, names), np.int64, len(names))


def number_text(value: float) -> str:
    return str(int(value)) if value.is_integer() and abs(value) < 1e18 else repr(value)


def numbers_as_names(values: np.ndarray) -> list[str]:
    distinct, codes = np.unique(values, return_inverse=True)
    return np.array([number_text(float(value)) for value in distinct], object)[codes].tolist()


def are_few(values: np.ndarray) -> bool:
    """Whether they are a few whole numbers that repeat, as classes are."""
    distinct = np.unique(values)
    return len(distinct) <= max(2, min(_MOST_GUESSED_CLASSES, len(values) // 2)) and not (distinct % 1).any()


def guess_task(values: np.ndarray, what: str, notes: Notes) -> str:
    """Guesses whether numeric targets are classes, and says so."""
    distinct = np.unique(values)
    task, other = ("classify", "regress") if are_few(values) else ("regress", "classify")
    notes.append(
        f"{what} has {counted(len(distinct), 'different number')}, so the task is guessed to be {task}. "
        f"If that is wrong, give the task {other}."
    )
    return task


def with_labels(inputs: Preparation, names: Sequence[str], where: str) -> tuple[Preparation, np.ndarray]:
    """The label of each class name. They are those of `inputs`, if it has classes."""
    labels = places_among(inputs.classes, names)
    if (labels >= 0).all() and inputs.classes:
        return inputs if inputs.origin else inputs.as_origin(), labels
    if inputs.is_settled:
        unknown = in_class_order(name for name, label in zip(names, labels, strict=True) if label < 0)
        raise FileError(
            f"{where} has the class {some(unknown)}, which the training data lacks: "
            f"its classes are {some(inputs.classes)}"
        )
    classes = in_class_order(names)
    if len(classes) > MOST_CLASSES:
        raise FileError(f"{where} has {len(classes):,} classes, and the limit is {MOST_CLASSES:,}")
    preparation = replace(inputs, task="classify", classes=tuple(classes))
    return preparation if inputs.origin else preparation.as_origin(), places_among(classes, names)
