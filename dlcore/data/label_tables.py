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
from dlcore.data.tables import Name, NoTargets, TableReader, open_table
from dlcore.data.targets import loosely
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


def _counts_rows(reader: TableReader, place: int) -> bool:
    cells = list(reader.grid.cells(place))
    return any(cells == list(map(str, range(first, first + len(cells)))) for first in (0, 1))


def _file_column(reader: TableReader, photos: _Photos, target: Name | None) -> int:
    taken = None if target is None else reader.place_of(target, NoTargets)
    merits = {}
    for place in set(range(len(reader.names))) - {taken}:
        found = [name for name in set(reader.grid.cells(place)) if photos.called(name)]
        # Small numbers name numbered photos by chance, and so does a row's index.
        is_text = not all(map(str.isdigit, found))
        if found and (is_text or 2 * len(found) > len(reader.grid.lines)):
            is_named = bool(_FILE_COLUMN.fullmatch(loosely(reader.names[place])))
            is_index = reader.names[place] == "column 1" or _counts_rows(reader, place)
            merits[place] = is_text, is_named, len(found), not is_index, -place
    if not merits:
        raise NoPhotosNamed(f"no column of {reader.grid.path} has the names of the photos")
    most = max(merit[2] for merit in merits.values())
    return max((place for place in merits if 2 * merits[place][2] > most), key=merits.__getitem__)


def _named_as_targets(reader: TableReader, places: list[int]) -> list[int]:
    """Returns the columns with names such as `label`, or else those with names such as `class_id`."""
    names = {place: loosely(reader.names[place]) for place in places}
    plain = [place for place in places if names[place] in _TARGET_NAMES]
    return plain or [place for place in places if _CLASS_COLUMN.fullmatch(names[place])]


def _target_column(reader: TableReader, others: list[int]) -> int:
    found = _named_as_targets(reader, others) or [
        place
        for place in others
        if not (roles.has_id_name(name := reader.names[place]) or _SPLIT_COLUMN.fullmatch(loosely(name)))
    ]
    if len(found) != 1:
        raise NoTargets(
            f"give the target: the column of {reader.grid.path} to predict, among {some(reader.names, 30)}"
        )
    return found[0]


def _task_by_name(reader: TableReader, place: int) -> str | None:
    """Returns "classify" for repeating whole numbers in a column with a name such as `label`."""
    cells = [cell for cell in reader.grid.cells(place) if cell]
    is_named = _CLASS_COLUMN.fullmatch(loosely(reader.names[place]))
    if not (is_named and all(map(str.isdecimal, cells)) and 2 * len(set(cells)) <= len(cells)):
        return None
    reader.notes.append(
        f"The numbers in {reader.names[place]!r} are read as classes. Otherwise, give the task regress."
    )
    return "classify"


def contradicts_folders(folder: Path, table: Path, classes: list[Path], encoding: str | None) -> bool:
    """Whether `table` has a label column that groups the photos otherwise than the folders `classes` do."""
    photos, home = _Photos(folder, None), classes[0].parent
    # An unrelated file that is no readable table must not stop class folders from being read.
    with suppress(FileError), open_table(table, _HEADER_NAMES, encoding, None, VERSION) as reader:
        file_place = _file_column(reader, photos, None)
        names, others = reader.grid.cells(file_place), list(set(range(len(reader.names))) - {file_place})
        verdicts = []
        for place in _named_as_targets(reader, others):
            pairs = set()
            for name, label in zip(names, reader.grid.cells(place), strict=True):
                files = [file for file in photos.called(name) if home in file.parents]
                if label and len(files) == 1:
                    pairs.add((files[0].relative_to(home).parts[0], label))
            verdicts.append(any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)))
        return bool(verdicts) and all(verdicts)
    return False


def _rows_with_photos(reader: TableReader, photos: _Photos, place: int, y: Values) -> dict[Path, int]:
    """Each photo's row among those that have a target."""
    rows: dict[Path, int] = {}
    lost, lines = [], reader.grid.lines[reader.rows]
    for row, name in enumerate(np.array(reader.grid.cells(place), object)[reader.rows]):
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
        file_place, notes = _file_column(reader, photos, target), reader.notes
        others = [place for place in range(len(reader.names)) if place != file_place]
        place = _target_column(reader, others) if target is None else reader.place_of(target)
        known = given if given and given.is_settled else None
        task = known.task if known else request.task or _task_by_name(reader, place)
        y = reader.read_target(place, task, known)
        rows = _rows_with_photos(reader, photos, file_place, y)
        files, indices = list(rows), np.array(list(rows.values()))
        inputs = photo_preparation(files, request.size, None, request.resize, request.like, VERSION, notes)
        if not inputs.is_settled:
            rest = [p for p in others if p != place and not _CLASS_COLUMN.fullmatch(loosely(reader.names[p]))]
            groups = reader.groups_among(rest, y)
            inputs = replace(inputs.inputs_only(), ids=groups, groups=groups, encoding=reader.encoding)
        inputs = reader.with_group(inputs, request.group)
        preparation, targets = reader.with_targets(inputs, place, Values(y.column, y.array[indices]))
        ids = {name: column[indices] for name, column in reader.read_ids(preparation.groups).items()}
    notes.append(f"Took each photo's {reader.names[place]!r} from {table}.")
    if unnamed := [
        f.name for f in photos.files if f not in rows and (not preferred or preferred in f.parents)
    ]:
        notes.warn(f"Left out {counted(len(unnamed), 'photo')} with no row in {table}: {some(unnamed, 3)}.")
    preparation = preparation if preparation.origin else preparation.as_origin()
    return photo_dataset(folder, files, targets, preparation, ids, VERSION, notes)
