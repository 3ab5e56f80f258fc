"""Opens a table, and picks its target, its inputs and its ID columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.data import cells, roles, table_files
from dlcore.data.columns import ColumnReader, Values
from dlcore.data.encoding import MAX_CATEGORIES, TableDataset, fit_column, outside_bounds, with_extra_inputs
from dlcore.data.grid import RawTable
from dlcore.data.groups import factorize
from dlcore.data.notes import Notes, Unreadable, counted, some
from dlcore.data.preparation import Column, Preparation
from dlcore.data.streams import prefetch
from dlcore.data.targets import (
    fold_name,
    guess_task,
    indices_of,
    look_like_classes,
    numbers_as_names,
    with_labels,
)
from dlcore.errors import FileError
from dlcore.ops.rules import expect

type Name = str | int
_MAX_EMPTY_IDS = 0.4
_EXTREME = 1000  # times the width of a column's linear range


class NoTargets(FileError):
    """The table lacks the target column, or that is empty."""


@contextmanager
def open_table(
    path: Path, named: Sequence[Name | None], encoding: str | None, given: Preparation | None, version: int
) -> Iterator["TableReader"]:
    """Opens a table's file, and yields a reader for it.

    `named` are columns that the user expects, and `given` is the preparation of the training data.
    """
    columns = given.columns if given else ()
    expected = [name for name in (*named, *(column.name for column in columns)) if isinstance(name, str)]
    with table_files.reading(path) as (db, scratch):
        notes = Notes()
        text, encoding = table_files.read_text(
            path, db, scratch, expected, encoding, given.encoding if given else None, notes
        )
        grid = RawTable(path, text, db, scratch, expected, version)
        del text
        grid.notes[:0] = notes
        if (
            given
            and given.headerless_width
            and not grid.has_header
            and len(grid.names) < given.headerless_width
        ):
            names = [f"column {index}" for index in range(1, given.headerless_width + 1)]
            if len(grid.names) < len(names) - 1:
                raise Unreadable(
                    f"it has no header and {len(grid.names)} columns, but training had {len(names)}"
                )
            grid.names = [name for name in names if name != given.target]  # The target was left out.
        if total := grid.total_row():
            row, index, word = total
            # In a column of ratings, "average" is a value.
            is_value = grid.cells(index).count(word) > 1 or any(word in c.categories for c in columns)
            if version < 2 or not is_value:
                grid.drop_rows([row], "a total")
        yield TableReader(grid, version, given, encoding)


class TableReader(ColumnReader):
    """Picks the target and the inputs from a raw table. `rows` are those that become samples."""

    def __init__(self, grid: RawTable, version: int, given: Preparation | None, encoding: str | None) -> None:
        super().__init__(
            grid, version, {given.target_format, *(c.format for c in given.columns)} if given else set()
        )
        self.names, self.encoding = grid.names, encoding
        self.had_semicolons = given is None or given.has_semicolons
        self.rows: np.ndarray | slice = slice(None)
        self._indices: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(self.names):
            self._indices[name_key(name)].append(index)

    def index_of(self, name: Name, error: type[FileError] = FileError) -> int:
        """Returns the index of the column with this name or position, or raises `error`."""
        indices = self._indices.get(name_key(name), []) if isinstance(name, str) else []
        if len(indices) > 1:
            indices = [index for index in indices if self.names[index] == name] or indices
        if len(indices) > 1:
            raise FileError(
                f"{self.grid.path} has {len(indices)} columns called {name!r}: rename all but one"
            )
        if indices:
            return indices[0]
        if re.fullmatch(r"-?\d{1,9}", str(name)) and -len(self.names) <= int(name) < len(self.names):
            return int(name) % len(self.names)
        hint = (
            "" if self.grid.has_header else ". It has no header, so give a position, such as -1 for the last"
        )
        if len(self.names) == 1:
            hint = ". Columns must be separated by commas, semicolons, tabs, bars or spaces"
        raise error(f"{self.grid.path} has no column {name!r}: it has {some(self.names, 30)}{hint}")

    def check_header(self, target: int) -> None:
        """Warns when an all-text table is taken to have a header, and raises if that may be a row."""
        if not self.grid.has_header or any(map(cells.looks_numeric, chain(*self.grid.head))):
            return
        counts, names = Counter(self.grid.cells(target)), some(self.names)
        if self.names[target] in counts or min(counts.values()) == 1:
            raise FileError(
                f"cannot tell whether {names} in {self.grid.path} is a header or a row. If it is a header, "
                "give the target by its name. If not, add a header above it"
            )
        self.notes.warn(
            f"Took {names} in {self.grid.path} as a header. If it is a row, add a header above it."
        )

    def read_target(self, index: int, task: str | None, given: Preparation | None) -> Values:
        """Returns numbers, or indices into the column's categories. Rows with no target are dropped."""
        self.grid.drop_rows(self.grid.blank_rows(), None)
        classes, usual = (given.classes, given.target_format) if given else ((), None)
        values = None if task == "classify" else self.infer_values(index, False, usual)
        if values and task is None and (values.kind == "date" or values.column.unit) and self.version > 1:
            values = None if look_like_classes(values.array[values.notna()]) else values  # as in "3 stars"
        if task == "regress" and values is not None and values.kind != "number":
            values = self.read_as(index, Column(self.names[index]))
        if values is None or values.kind == "category":
            values = self.class_names(index, classes)
        is_present = values.notna()
        if not is_present.any():
            raise NoTargets(f"{self.where(index)} is empty, so there is nothing to predict")
        if dropped := self.grid.lines[~is_present].tolist():
            self.rows = np.flatnonzero(is_present)
            self.notes.warn(
                f"Dropped {counted(len(dropped), 'row')} with a missing target in {self.where(index)}: "
                f"line {some(dropped)}."
            )
        column, y = values.column, values.array[self.rows]
        if task is None and values.kind == "category":
            task = "classify"
            self.notes.append(f"The target {column.name!r} is text, so the task is guessed to be classify.")
        elif task is None:
            expect(values.kind == "number", f"classes or numbers in {self.where(index)}", "dates")
            task = guess_task(y, f"The target {column.name!r}", self.notes)
        if task == "regress":
            self._check_extremes(index, fit_column(column, y), values.array, "")
            return Values(column, y)
        codes = factorize(y)
        distinct = np.empty(codes.max() + 1, y.dtype)
        distinct[codes] = y
        names = distinct.tolist() if values.kind == "category" else numbers_as_names(distinct)
        return Values(Column(column.name, "category", tuple(names)), codes)

    def with_targets(self, inputs: Preparation, index: int, y: Values) -> tuple[Preparation, np.ndarray]:
        """Returns the whole preparation, and the labels (N,) or the numbers (N, 1)."""
        inputs = replace(inputs, target=inputs.target or self.names[index])
        if y.kind != "category":
            number_format = inputs.target_format if inputs.is_fitted else y.column.format
            return replace(inputs, task="regress", target_format=number_format), y.array[:, None]
        used = np.flatnonzero(np.bincount(y.array))
        preparation, labels = with_labels(
            inputs, [str(y.column.categories[n]) for n in used], self.where(index)
        )
        labels = labels[np.searchsorted(used, y.array)]
        if not inputs.is_fitted:
            self._check_classes(index, preparation.classes, labels)
        return preparation, labels

    def _check_classes(self, index: int, classes: Sequence[str], labels: np.ndarray) -> None:
        if len(classes) > max(20, len(labels) / 2):
            raise FileError(
                f"{self.where(index)} has {len(classes):,} different values in {len(labels):,} rows, such as "
                f"{some(classes, 3)}: too many to be classes. Is it the right target?"
            )
        self._check_spelling(index, classes)
        lone = [classes[label] for label in np.flatnonzero(np.bincount(labels) == 1).tolist()]
        if lone and len(labels) >= 20:
            self.notes.warn(f"Only one row has the class {some(lone)} in {self.where(index)}.")

    def _check_spelling(self, index: int, names: Sequence[str | None]) -> None:
        counts = Counter(fold_name(name) for name in names if name)
        if alike := [name for name in names if name and counts[fold_name(name)] > 1]:
            self.notes.warn(
                f"Kept apart {some(alike)} in {self.where(index)}, which differ only in spelling."
            )

    def _check_extremes(self, index: int, column: Column, array: np.ndarray, remedy: str) -> None:
        low, high = column.linear or (-np.inf, np.inf)
        reach = _EXTREME * (high - low)
        if column.linear and (rows := np.flatnonzero((array < low - reach) | (array > high + reach))).size:
            self.notes.warn(
                f"In {self.where(index)}, {self.cell(index, rows[0])} is far from all the usual "
                f"values{remedy}. If it stands for a missing one, empty such cells."
            )

    def with_group(self, preparation: Preparation, group: Name | None) -> Preparation:
        """Puts the user's `group` column first, so that a split always respects it."""
        if group is None:
            return preparation
        name = self.names[index := self.index_of(group)]
        if (is_empty := self._normalized_ids(index) == "").mean() >= _MAX_EMPTY_IDS:
            raise FileError(
                f"{self.where(index)} is empty in {is_empty.sum():,} of {len(is_empty):,} rows, so it "
                "cannot be the group. If its cells were merged, write the ID in every row"
            )
        ids, groups = (
            tuple(dict.fromkeys((name, *names))) for names in (preparation.ids, preparation.groups)
        )
        return replace(preparation, ids=ids, groups=groups)

    def choose_inputs(
        self,
        target: int,
        y: Values,
        chosen: Sequence[Name] | None,
        ignore: Sequence[Name],
        categories: Sequence[Name],
        group: Name | None,
    ) -> tuple[Preparation, list[np.ndarray]]:
        """Chooses and fits the input columns, and returns their preparation and their values."""
        grouping = [] if group is None else [self.index_of(group)]
        as_categories = set(map(self.index_of, categories))
        others = sorted(set(range(len(self.names))) - {target, *grouping, *map(self.index_of, ignore)})
        indices = others if chosen is None else list(dict.fromkeys(map(self.index_of, chosen)))
        expect(
            target not in (*indices, *grouping),
            "columns and a group without the target",
            repr(self.names[target]),
        )
        finder = roles.RoleFinder(y, self.version)
        inputs, found = {}, {}
        for index in indices:
            name = self.names[index]
            values = self.categories(index) if index in as_categories else self.infer_values(index)
            if self.version > 1 and roles.is_code(values):
                values = self.categories(index)
            is_unnamed = self.grid.has_header and name == f"column {index + 1}"
            is_asked_for = chosen is not None or index in as_categories
            role = roles.Role() if is_asked_for else finder.role(values, self.rows, is_unnamed)
            # A table's only input is kept, if it can be learned from at all.
            is_only = (
                len(indices) == 1 and values.notna().any() and (values.kind == "number" or not role.is_id)
            )
            if role.reason is None or is_only:
                self.index_of(name)  # Prediction must be able to find it.
                inputs[index] = values
                if role.doubt:
                    self.notes.warn(f"Learning from {self.where(index)}, which {role.doubt}.")
            elif name != f"column {index + 1}" or values.notna().any():
                found[name] = role
                self.notes.warn(f"Ignored {self.where(index)}: {role.reason}. To use it, list it in columns.")
        if not inputs:
            left = f", but for {some(found)}. To use any, list them in columns" if found else ""
            raise FileError(f"{self.grid.path} has no column to learn from beside its target{left}")
        columns, arrays = self._fit_inputs(inputs), [values.array[self.rows] for values in inputs.values()]
        self._report_gaps(columns, arrays, is_new=True)
        preparation = Preparation("table", (sum(column.width for column in columns),), columns=tuple(columns))
        if self.version > 1:
            # An ID that the user left out still says which rows belong together.
            unused = sorted(set(range(len(self.names))) - {target, *grouping, *indices})
            groups = self.groups_among(unused, y, found)
            ids = tuple(dict.fromkeys((*(name for name, role in found.items() if role.is_id), *groups)))
            preparation = replace(preparation, ids=ids, groups=groups, encoding=self.encoding)
            preparation = replace(
                preparation,
                has_semicolons=self.grid.delimiter == ";",
                headerless_width=0 if self.grid.has_header else len(self.names),
            )
        return self.with_group(preparation, group), arrays

    def groups_among(
        self, indices: list[int], y: Values, known: dict[str, roles.Role] | None = None
    ) -> tuple[str, ...]:
        """Returns the names of the repeating IDs among the columns at `indices` and the `known` ones.

        Numbers count only by their name: a column that gives the target away also agrees with it.
        """
        finder = roles.RoleFinder(y, self.version)
        tried = [p for p in indices if self.grid.numbers(p) is None or roles.has_id_name(self.names[p])]
        found = (known or {}) | {
            self.names[p]: finder.role(self.categories(p), self.rows, False) for p in tried
        }
        # A split may not be able to keep to all, so the one that gives most of the target away comes first.
        return tuple(
            sorted((name for name in found if found[name].is_group), key=lambda n: -found[n].agreement)
        )

    def _fit_inputs(self, inputs: dict[int, Values]) -> list[Column]:
        def fit(values: Values) -> Column:
            column, array = values.column, values.array[self.rows]
            return fit_column(with_extra_inputs(column, array) if self.version > 1 else column, array)

        columns = list(prefetch(fit, inputs.values(), len(inputs)))  # Sorting releases the GIL.
        for (index, values), column in zip(inputs.items(), columns, strict=True):
            self._check_spelling(index, column.categories)
            self._check_extremes(index, column, values.array, ", so its size is damped")
        return columns

    def read_inputs(self, preparation: Preparation) -> list[np.ndarray]:
        """Returns the values of the input columns that `preparation` names."""
        columns = preparation.columns
        if missing := [column.name for column in columns if name_key(column.name) not in self._indices]:
            raise FileError(
                f"{self.grid.path} lacks the column {some(missing)}: it has {some(self.names, 30)}"
                + ("" if self.grid.has_header else ", as it has no header")
            )
        arrays = [self.read_as(self.index_of(column.name), column).array[self.rows] for column in columns]
        self._report_gaps(columns, arrays, is_new=False)
        for column, array in zip(columns, arrays, strict=True):
            if lines := self.grid.lines[self.rows][outside_bounds(column, array)].tolist():
                self.notes.warn(
                    f"On line {some(lines)} of {self.grid.path}, the column {column.name!r} is far outside "
                    "the range of the training data, and is taken to be just outside it."
                )
        return arrays

    def _report_gaps(self, columns: Sequence[Column], arrays: list[np.ndarray], is_new: bool) -> None:
        gaps = {}
        for column, array in zip(columns, arrays, strict=True):
            if not column.categories:
                gaps[column.name] = int(np.isnan(array).sum())
            elif (other := array[indices_of(column.categories, array.tolist()) < 0]).size:
                why = (
                    f"are not among its {MAX_CATEGORIES:,} most common" if is_new else "training did not have"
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

    def read_ids(self, names: Sequence[str], as_written: bool = False) -> dict[str, np.ndarray]:
        """Returns the text of the named columns. Unless `as_written`, words such as NA become empty."""
        indices = {
            index: name for name in reversed(names) for index in self._indices.get(name_key(name), ())[:1]
        }
        if as_written:
            return {indices[p]: np.array(self.grid.cells(p), object)[self.rows] for p in sorted(indices)}
        return {indices[index]: self._normalized_ids(index) for index in sorted(indices)}

    def _normalized_ids(self, index: int) -> np.ndarray:
        """Returns a column of IDs, normalised so that P7 equals p7, and 7 equals 7.0."""
        ids = self.categories(index).array[self.rows]
        normal = {text: re.sub(r"^(\d+)\.0+$", r"\1", text.casefold()) for text in set(ids)}
        return np.array(list(map(normal.__getitem__, ids)), object)

    def table(
        self, arrays: list[np.ndarray], y: Any, preparation: Preparation, can_refit: bool, ids: Sequence[str]
    ) -> TableDataset:
        return TableDataset(
            arrays,
            y,
            preparation,
            can_refit,
            prefix=f"{self.grid.path} line ",
            places=self.grid.lines[self.rows],
            notes=self.notes,
            ids=self.read_ids(ids, as_written=y is None),
            finds_groups=self.version > 1 and y is not None,
        )


def name_key(name: str) -> str:
    """Returns the key by which column names match, whatever their letter case and word separators."""
    return name if cells.looks_numeric(name) else re.sub(r"[-.]", "", fold_name(name)) or name
