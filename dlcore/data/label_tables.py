"""Reads photos whose targets are in a table, as with images/ beside labels.csv."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.data import roles
from dlcore.data.columns import Values
from dlcore.data.dataset import Dataset
from dlcore.data.folders import files_under
from dlcore.data.image_folders import may_be_photo, photo_dataset, photo_preparation
from dlcore.data.notes import counted, some
from dlcore.data.preparation import VERSION, resolve_like
from dlcore.data.table_reader import Name, NoTargets, TableReader, open_table
from dlcore.data.targets import fold_name
from dlcore.errors import FileError

_TARGET_NAMES = ("label", "labels", "class", "classname", "category", "target", "标签", "类别")
_HEADER_NAMES = ("filename", "file", "image", "path", "id", *_TARGET_NAMES)
_CLASS_COLUMN = re.compile(r"(labels?|class(es)?|category|标签|类别)-?(id|idx|index|name|no|number|code)?")
_FILE_COLUMN = re.compile(r"(file|image|img|photo|picture|path)+-?(file|path|name|id)?")
_SPLIT_COLUMN = re.compile(r"split|(sub|data)?set|k?fold|usage|partition|is(train|val|valid|test)")


class NoPhotosNamed(FileError):
    """No column of the table names the photos."""


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()


class _Photos:
    """Finds a photo by the end of its path, with or without its suffix. Those in `preferred` come first."""

    def __init__(self, folder: Path, preferred: Path | None) -> None:
        self.files = list(filter(may_be_photo, files_under(folder)))
        self._preferred, self._found = preferred, defaultdict[str, list[Path]](list)
        for file in self.files:
            parts = _spelling(file.relative_to(folder).as_posix()).split("/")
            for end in ("/".join(parts[start:]) for start in range(len(parts))):
                for name in {end, end.removesuffix(file.suffix.casefold())}:
                    self._found[name].append(file)

    def called(self, name: str) -> list[Path]:
        parts = _spelling(name).split("/")  # The table may have the folders of another machine.
        ends = (self._found.get("/".join(parts[start:])) for start in range(len(parts)))
        files = next(filter(None, ends), [])
        return [file for file in files if self._preferred in file.parents] or files


def _counts_rows(reader: TableReader, index: int) -> bool:
    cells = list(reader.grid.cells(index))
    return any(cells == list(map(str, range(first, first + len(cells)))) for first in (0, 1))


def _file_column(reader: TableReader, photos: _Photos, target: Name | None) -> int:
    taken = None if target is None else reader.index_of(target, NoTargets)
    scores = {}
    for index in set(range(len(reader.names))) - {taken}:
        found = [name for name in set(reader.grid.cells(index)) if photos.called(name)]
        # Small numbers name numbered photos by chance, and so does a row's index.
        is_text = not all(map(str.isdigit, found))
        if found and (is_text or 2 * len(found) > len(reader.grid.lines)):
            is_named = bool(_FILE_COLUMN.fullmatch(fold_name(reader.names[index])))
            is_index = reader.names[index] == "column 1" or _counts_rows(reader, index)
            scores[index] = is_text, is_named, len(found), not is_index, -index
    if not scores:
        raise NoPhotosNamed(f"no column of {reader.grid.path} has the names of the photos")
    most = max(score[2] for score in scores.values())
    return max((index for index in scores if 2 * scores[index][2] > most), key=scores.__getitem__)


def _named_as_targets(reader: TableReader, indices: list[int]) -> list[int]:
    """Returns the columns with names such as `label`, or else those with names such as `class_id`."""
    names = {index: fold_name(reader.names[index]) for index in indices}
    plain = [index for index in indices if names[index] in _TARGET_NAMES]
    return plain or [index for index in indices if _CLASS_COLUMN.fullmatch(names[index])]


def _target_column(reader: TableReader, others: list[int]) -> int:
    found = _named_as_targets(reader, others) or [
        index
        for index in others
        if not (roles.has_id_name(name := reader.names[index]) or _SPLIT_COLUMN.fullmatch(fold_name(name)))
    ]
    if len(found) != 1:
        raise NoTargets(
            f"give the target: the column of {reader.grid.path} to predict, among {some(reader.names, 30)}"
        )
    return found[0]


def _task_by_name(reader: TableReader, index: int) -> str | None:
    """Returns "classify" for repeating whole numbers in a column with a name such as `label`."""
    cells = [cell for cell in reader.grid.cells(index) if cell]
    is_named = _CLASS_COLUMN.fullmatch(fold_name(reader.names[index]))
    if not (is_named and all(map(str.isdecimal, cells)) and 2 * len(set(cells)) <= len(cells)):
        return None
    reader.notes.append(
        f"The numbers in {reader.names[index]!r} are read as classes. Otherwise, give the task regress."
    )
    return "classify"


def contradicts_folders(folder: Path, table: Path, classes: list[Path], encoding: str | None) -> bool:
    """Whether `table` has a label column that groups the photos otherwise than the folders `classes` do."""
    photos, home = _Photos(folder, None), classes[0].parent
    # An unrelated file that is no readable table must not stop class folders from being read.
    with suppress(FileError), open_table(table, _HEADER_NAMES, encoding, None, VERSION) as reader:
        file_index = _file_column(reader, photos, None)
        names, others = reader.grid.cells(file_index), list(set(range(len(reader.names))) - {file_index})
        verdicts = []
        for index in _named_as_targets(reader, others):
            pairs = set()
            for name, label in zip(names, reader.grid.cells(index), strict=True):
                files = [file for file in photos.called(name) if home in file.parents]
                if label and len(files) == 1:
                    pairs.add((files[0].relative_to(home).parts[0], label))
            verdicts.append(any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)))
        return bool(verdicts) and all(verdicts)
    return False


def _rows_with_photos(reader: TableReader, photos: _Photos, index: int, y: Values) -> dict[Path, int]:
    """Maps each photo to its row, counted among the rows that have a target."""
    rows: dict[Path, int] = {}
    lost, lines = [], reader.grid.lines[reader.rows]
    for row, name in enumerate(np.array(reader.grid.cells(index), object)[reader.rows]):
        files, where = photos.called(name), f"line {lines[row]} of {reader.grid.path}"
        if len(files) > 1:
            raise FileError(f"{name!r} on {where} may be {some(map(str, files))}: give its folder too")
        if not files:
            lost.append(name)
        elif y.array[first := rows.setdefault(files[0], row)] != y.array[row]:
            raise FileError(f"{name!r} has one target on line {lines[first]} and another on {where}")
    if not rows:
        raise NoTargets(f"no photo has a target in {reader.grid.path}")
    if lost:
        reader.notes.warn(
            f"Left out {counted(len(lost), 'row')} of {reader.grid.path} with no photo: {some(lost)}."
        )
    return rows


def labelled_photos(folder: Path, table: Path, preferred: Path | None, request: Any) -> Dataset:
    """Reads the photos under `folder` that `table` names. `request` has the arguments of `load`."""
    given, photos = resolve_like(request.like), _Photos(folder, preferred)
    target = given.target if request.target is None and given else request.target
    expected: Sequence[Name | None] = [target, request.group] if target is not None else _HEADER_NAMES
    with open_table(table, expected, request.encoding, given, VERSION) as reader:
        file_index, notes = _file_column(reader, photos, target), reader.notes
        others = [index for index in range(len(reader.names)) if index != file_index]
        index = _target_column(reader, others) if target is None else reader.index_of(target)
        known = given if given and given.is_fitted else None
        task = known.task if known else request.task or _task_by_name(reader, index)
        y = reader.read_target(index, task, known)
        rows = _rows_with_photos(reader, photos, file_index, y)
        files, indices = list(rows), np.array(list(rows.values()))
        inputs = photo_preparation(files, request.size, None, request.resize, request.like, VERSION, notes)
        if not inputs.is_fitted:
            rest = [
                p for p in others if p != index and not _CLASS_COLUMN.fullmatch(fold_name(reader.names[p]))
            ]
            groups = reader.groups_among(rest, y)
            inputs = replace(inputs.inputs_only(), ids=groups, groups=groups, encoding=reader.encoding)
        inputs = reader.with_group(inputs, request.group)
        preparation, targets = reader.with_targets(inputs, index, Values(y.column, y.array[indices]))
        ids = {name: column[indices] for name, column in reader.read_ids(preparation.groups).items()}
    notes.append(f"Took each photo's {reader.names[index]!r} from {table}.")
    if unnamed := [
        f.name for f in photos.files if f not in rows and (not preferred or preferred in f.parents)
    ]:
        notes.warn(f"Left out {counted(len(unnamed), 'photo')} with no row in {table}: {some(unnamed, 3)}.")
    preparation = preparation if preparation.origin else preparation.as_origin()
    return photo_dataset(folder, files, targets, preparation, ids, VERSION, notes)
