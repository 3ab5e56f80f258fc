"""Turns raw targets into class labels or numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from dlcore.data.notes import Notes, counted, some
from dlcore.data.preparation import Preparation
from dlcore.errors import FileError

MAX_CLASSES = 2**16
_MAX_GUESSED_CLASSES = 20
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def in_class_order(names: Iterable[str]) -> list[str]:
    """Sorts class names: by value if all are numbers, and otherwise by code point, as in torchvision."""
    names = sorted(set(names))
    return sorted(names, key=float) if all(map(_NUMBER.fullmatch, names)) else names


def fold_name(name: str) -> str:
    """Normalises a name for matching: NFKC, no letter case, spaces, underscores or final full stop."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name)).casefold().removesuffix(".")


def indices_of(known: Sequence[str | None], names: Sequence[str]) -> np.ndarray:
    """Returns each name's index in `known`, or -1. Case and spaces count only if they tell two apart."""
    exact = {name: index for index, name in enumerate(known) if name is not None}
    counts = Counter(map(fold_name, exact))
    loose = {fold_name(name): index for name, index in exact.items() if counts[fold_name(name)] == 1}
    found = {name: exact.get(name, loose.get(fold_name(name), -1)) for name in set(names)}
    return np.fromiter(map(found.__getitem__, names), np.int64, len(names))


def number_text(value: float) -> str:
    return str(int(value)) if value.is_integer() and abs(value) < 1e18 else repr(value)


def numbers_as_names(values: np.ndarray) -> list[str]:
    distinct, codes = np.unique(values, return_inverse=True)
    return np.array([number_text(float(value)) for value in distinct], object)[codes].tolist()


def look_like_classes(values: np.ndarray) -> bool:
    """Returns whether the values are a few whole numbers that repeat."""
    distinct = np.unique(values)
    return len(distinct) <= max(2, min(_MAX_GUESSED_CLASSES, len(values) // 2)) and not (distinct % 1).any()


def guess_task(values: np.ndarray, what: str, notes: Notes) -> str:
    """Guesses whether numeric targets are classes, and adds a note that says so."""
    distinct = np.unique(values)
    task, other = ("classify", "regress") if look_like_classes(values) else ("regress", "classify")
    notes.append(
        f"{what} has {counted(len(distinct), 'different number')}, so the task is guessed to be {task}. "
        f"If that is wrong, give the task {other}."
    )
    return task


def with_labels(inputs: Preparation, names: Sequence[str], where: str) -> tuple[Preparation, np.ndarray]:
    """Returns the preparation with its classes, and each name's label. `inputs` may bring the classes."""
    labels = indices_of(inputs.classes, names)
    if (labels >= 0).all() and inputs.classes:
        return inputs if inputs.origin else inputs.as_origin(), labels
    if inputs.is_fitted:
        unknown = in_class_order(name for name, label in zip(names, labels, strict=True) if label < 0)
        raise FileError(
            f"{where} has the class {some(unknown)}, which the training data lacks: "
            f"its classes are {some(inputs.classes)}"
        )
    classes = in_class_order(names)
    if len(classes) > MAX_CLASSES:
        raise FileError(f"{where} has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}")
    preparation = replace(inputs, task="classify", classes=tuple(classes))
    return preparation if inputs.origin else preparation.as_origin(), indices_of(classes, names)
