"""CSV and TSV files: which columns are read, and what is to be predicted."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.data import cells
from dlcore.data.columns import Interpreter, Values
from dlcore.data.encoding import MOST_CATEGORIES, Table, fit_column
from dlcore.data.grid import Grid, read_grid
from dlcore.data.notes import Notes, counted, some
from dlcore.data.preparation import TASKS, Column, Preparation, resolve_like
from dlcore.data.targets import guess_task, loosely, numbers_as_names, places_among, with_labels
from dlcore.errors import FileError
from dlcore.ops.rules import expect

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data")
Name = str | int


def read_table(
    path: str | PathLike[str],
    target: Name | None = None,
    *,
    task: str | None = None,
    columns: Sequence[Name] | None = None,
    ignore: Sequence[Name] | None = None,
    like: Any = None,
) -> Table:
    """A table's rows, for predicting its column `target`: a name, or a position such as -1.

    The inputs are `columns`, or else all others but those to `ignore` and those that look like IDs. `task` is
    "classify" or "regress", and is guessed if left out. `like`, a model or a dataset, settles all of these.
    """
    given = resolve_like(like)
    expect(task in (*TASKS, None), f"one of {TASKS} as task", repr(task))
    for names in (columns, ignore):
        expect(isinstance(names, list | tuple | None), "a list of columns", repr(names))
    expect(columns is None or ignore is None, "columns or ignore", "both")
    if like is not None:
        expect(columns is None and ignore is None, "no columns or ignore, since like brings them", "some")
        given = table_preparation(given)
        expect(not given.task or task in (None, given.task), f"the task {given.task} of like", task)
        target, task = given.target if target is None else target, given.task or task
    known = [
        target,
        *(columns or ignore or ()),
        *(column.name for column in (given.columns if given else ())),
    ]
    reader = _Reader(Path(path).expanduser(), [name for name in known if isinstance(name, str)])
    if target is None:
        raise FileError(f"give the target: the column of {path} to predict, among {some(reader.names, 30)}")
    place = reader.place_of(target)
    if given is not None and given.target is not None:
        expect(reader.place_of(given.target) == place, f"the target {given.target!r} of like", repr(target))
    task, y, rows = reader.target(place, task)
    if given is None:
        inputs, arrays = reader.new_inputs(place, columns, ignore or (), rows)
    else:
        inputs, arrays = given, reader.known_inputs(given, rows)
        is_input = place in (reader.place_of(column.name) for column in given.columns)
        expect(not is_input, "a target that is none of the inputs", repr(target))
    inputs = replace(inputs, target=inputs.target or reader.names[place])
    if task == "classify":
        preparation, y = with_labels(inputs, y.tolist(), reader.where(place))
        if given is None:
            reader.check_classes(place, preparation.classes, y)
    else:
        preparation, y = replace(inputs, task=task), y[:, None]
    preparation = preparation if given else preparation.as_origin()
    return reader.table(arrays, y, preparation, given is None, rows)


def table_preparation(given: Preparation | None) -> Preparation:
    kind = given.kind if given else "array"
    expect(kind == "table", f"{kind}s, like those that were learned from", "a table")
    assert given is not None
    return given


def read_table_inputs(path: Path, preparation: Preparation) -> Table:
    """Every row, with or without a target."""
    reader = _Reader(path, [column.name for column in preparation.columns])
    return reader.table(reader.known_inputs(preparation, slice(None)), None, preparation, False, slice(None))


class _Reader(Interpreter):
    def __init__(self, path: Path, expected: list[str]) -> None:
        notes = Notes()
        grid: Grid = read_grid(path, expected, notes)
        super().__init__(grid, notes)
        self.names = grid.names
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(self.names):
            self._places[_key(name)].append(place)

    def place_of(self, name: Name) -> int:
        places = self._places.get(_key(name), []) if isinstance(name, str) else []
        if len(places) > 1:
            places = [place for place in places if self.names[place] == name] or places
        if len(places) > 1:
            raise FileError(f"{self.grid.path} has {len(places)} columns called {name!r}: rename all but one")
        if places:
            return places[0]
        if re.fullmatch(r"-?\d{1,9}", str(name)) and -len(self.names) <= int(name) < len(self.names):
            return int(name) % len(self.names)
        hint = (
            "" if self.grid.has_header else ". It has no header, so give a position, such as -1 for the last"
        )
        if len(self.names) == 1:
            hint = ". Columns must be separated by commas, semicolons, tabs or bars"
        raise FileError(f"{self.grid.path} has no column {name!r}: it has {some(self.names, 30)}{hint}")

    def target(self, place: int, task: str | None) -> tuple[str, np.ndarray, np.ndarray]:
        """The task; the class names or the numbers; and the rows that have one."""
        if task == "classify":
            values = Values("category", self.class_names(place))
        else:
            values = self.values(place, task and "number")
        rows = np.flatnonzero(values.are_present())
        if not rows.size:
            raise FileError(f"{self.where(place)} is empty, so there is nothing to predict")
        if dropped := np.delete(self.grid.lines, rows).tolist():
            self.notes.warn(
                f"Dropped {counted(len(dropped), 'row')} with a missing target in {self.where(place)}: "
                f"line {some(dropped)}."
            )
        y = values.array[rows]
        if task is None and values.kind == "category":
            task = "classify"
            self.notes.append(
                f"The target {self.names[place]!r} is text, so the task is guessed to be classify."
            )
        elif task is None:
            expect(values.kind == "number", f"classes or numbers in {self.where(place)}", "dates")
            task = guess_task(y, f"The target {self.names[place]!r}", self.notes)
            if task == "classify":
                y = np.array(numbers_as_names(y), object)
        return task, y, rows

    def check_classes(self, place: int, classes: Sequence[str], labels: np.ndarray) -> None:
        if len(classes) > max(20, len(labels) / 2):
            raise FileError(
                f"{self.where(place)} has {len(classes):,} different values in {len(labels):,} rows, such as "
                f"{some(classes, 3)}: too many to be classes. Is it the right target?"
            )
        self._check_spelling(place, classes)
        lone = [classes[label] for label in np.flatnonzero(np.bincount(labels) == 1).tolist()]
        if lone and len(labels) >= 20:
            self.notes.warn(f"Only one row has the class {some(lone)} in {self.where(place)}.")

    def _check_spelling(self, place: int, names: Sequence[str | None]) -> None:
        counts = Counter(loosely(name) for name in names if name)
        if alike := [name for name in names if name and counts[loosely(name)] > 1]:
            self.notes.warn(
                f"Kept apart {some(alike)} in {self.where(place)}, which differ only in spelling."
            )

    def new_inputs(
        self, target: int, chosen: Sequence[Name] | None, ignore: Sequence[Name], rows: np.ndarray
    ) -> tuple[Preparation, list[np.ndarray]]:
        others = sorted(set(range(len(self.names))) - {target, *map(self.place_of, ignore)})
        places = others if chosen is None else list(dict.fromkeys(map(self.place_of, chosen)))
        expect(target not in places, "columns without the target", repr(self.names[target]))
        columns, arrays, ignored = [], [], []
        for place in places:
            name, values = self.names[place], self.values(place)
            reason = self.reason_to_ignore(place, values) if chosen is None else None
            if reason is None or (
                len(places) == 1 and values.kind == "number" and values.are_present().any()
            ):
                self.place_of(name)  # Prediction must be able to find it.
                values = Values(values.kind, values.array[rows])
                columns.append(fit_column(name, values))
                arrays.append(values.array)
                self._check_spelling(place, columns[-1].categories)
            elif name != f"column {place + 1}" or values.are_present().any():
                ignored.append(name)
                self.notes.warn(f"Ignored {self.where(place)}: {reason}. To use it, list it in columns.")
        if not columns:
            left = f", but for {some(ignored)}" if ignored else ""
            raise FileError(f"{self.grid.path} has no column to learn from beside its target{left}")
        self._report_gaps(columns, arrays, is_new=True)
        return Preparation(
            "table", (sum(column.width for column in columns),), columns=tuple(columns)
        ), arrays

    def known_inputs(self, preparation: Preparation, rows: np.ndarray | slice) -> list[np.ndarray]:
        columns = preparation.columns
        if missing := [column.name for column in columns if _key(column.name) not in self._places]:
            raise FileError(
                f"{self.grid.path} lacks the column {some(missing)}: it has {some(self.names, 30)}"
                + ("" if self.grid.has_header else ", as it has no header")
            )
        arrays = [self.values(self.place_of(column.name), column.kind).array[rows] for column in columns]
        self._report_gaps(columns, arrays, is_new=False)
        return arrays

    def _report_gaps(self, columns: Sequence[Column], arrays: list[np.ndarray], is_new: bool) -> None:
        gaps = {}
        for column, array in zip(columns, arrays, strict=True):
            if not column.categories:
                gaps[column.name] = int(np.isnan(array).sum())
            elif (other := array[places_among(column.categories, array.tolist()) < 0]).size:
                why = (
                    f"are not among its {MOST_CATEGORIES:,} most common"
                    if is_new
                    else "training did not have"
                )
                self.notes.warn(
                    f"In {counted(len(other), 'row')} of {self.grid.path}, the column {column.name!r} has "
                    f"values that {why}, which count as 'other': {some(sorted(set(other)))}."
                )
        if names := [name for name, count in gaps.items() if count]:
            self.notes.append(
                f"Filled {counted(sum(gaps.values()), 'missing cell')} of {self.grid.path} with the "
                f"median of the training rows, in {some(names)}."
            )

    def table(
        self,
        arrays: list[np.ndarray],
        y: Any,
        preparation: Preparation,
        is_own: bool,
        rows: np.ndarray | slice,
    ) -> Table:
        prefix, lines = f"{self.grid.path} line ", self.grid.lines[rows]
        return Table(arrays, y, preparation, is_own, prefix=prefix, places=lines, notes=self.notes)


def _key(name: str) -> str:
    """Names match whatever their letter case, and whatever stands between their words."""
    return name if cells.looks_numeric(name) else re.sub(r"[-.]", "", loosely(name)) or name
