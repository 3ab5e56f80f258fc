"""Loads data by name or by path: picks the reader, and finds the training and test splits."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlcore.data import folders, layouts
from dlcore.data.archives import is_archive, unpacked
from dlcore.data.array_files import ARRAY_SUFFIXES, read_npy, read_npz, role_of
from dlcore.data.arrays import array_dataset
from dlcore.data.cifar import holds_cifar, read_cifar
from dlcore.data.dataset import Dataset
from dlcore.data.downloads import PUBLISHED, fetch
from dlcore.data.idx import holds_idx, is_idx_name, read_idx_folder
from dlcore.data.image_folders import image_folder, may_be_photo
from dlcore.data.images import Size, as_size
from dlcore.data.label_tables import NoPhotosNamed, contradicts_folders, labelled_photos
from dlcore.data.notes import Notes, some
from dlcore.data.preparation import TASKS, VERSION, Preparation, resolve_like
from dlcore.data.table_files import DATA_SUFFIXES, TABLE_SUFFIXES
from dlcore.data.table_reader import Name, NoTargets
from dlcore.data.tables import read_table
from dlcore.errors import FileError
from dlcore.ops.rules import expect

FASHION_MINI = "fashion-mini"
NAMES = (FASHION_MINI, *PUBLISHED)
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_KNOWN = (
    "a folder of images or of IDX files, a CSV, spreadsheet, Parquet, NPZ or NPY file, "
    "or a ZIP or tar archive of one"
)
type Parts = tuple[Dataset, Dataset | None]


_FOR_TABLES = ("columns", "ignore", "categories")
_FOR_LABELS = ("target", "group", "encoding", "labels")


class _LoadOptions(NamedTuple):
    """The keyword arguments of `load`."""

    target: Name | None
    task: str | None
    size: Size | None
    columns: Sequence[Name] | None
    ignore: Sequence[Name] | None
    categories: Sequence[Name] | None
    group: Name | None
    encoding: str | None
    resize: str | None
    labels: str | PathLike[str] | None
    like: Any
    version: int

    def refuse(self, what: str, *names: str) -> None:
        for name in names:
            expect(getattr(self, name) is None, f"no {name} for {what}", repr(getattr(self, name)))

    def check_for_images(self) -> None:
        self.refuse("images with no table of labels", *_FOR_LABELS, *_FOR_TABLES)
        expect(self.task != "regress", "the task classify for images in classes", self.task)

    def wants_a_table(self) -> bool:
        given = resolve_like(self.like)
        return self.target is not None if given is None else given.kind == "table"


def load(
    name_or_path: str | PathLike[str],
    *,
    target: Name | None = None,
    task: str | None = None,
    size: Size | None = None,
    columns: Sequence[Name] | None = None,
    ignore: Sequence[Name] | None = None,
    categories: Sequence[Name] | None = None,
    group: Name | None = None,
    encoding: str | None = None,
    resize: str | None = None,
    labels: str | PathLike[str] | None = None,
    like: Any = None,
    version: int = VERSION,
) -> Parts:
    """Returns `(train, test)` from one of `NAMES`, or from a folder, a table, arrays or an archive.

    With no test split, `test` is None. `labels` is a table with a column of the photos' file names, and their
    `target`. The other arguments are those of `read_table` and `image_folder`.
    """
    options = target, task, size, columns, ignore, categories, group, encoding, resize, labels, like, version
    request, given = _LoadOptions(*options), resolve_like(like)
    expect(task in (*TASKS, None), f"one of {TASKS} as task", repr(task))
    if given is not None and given.task is not None:
        expect(task in (None, given.task), f"the task {given.task} of like", task)
    if not isinstance(name_or_path, str) or name_or_path not in NAMES:
        return _load_path(Path(name_or_path).expanduser(), request)
    request.check_for_images()
    folder = Path(__file__).with_name("fashion_mini") if name_or_path == FASHION_MINI else fetch(name_or_path)
    if name_or_path == "cifar10":
        return _load_path(folder / PUBLISHED[name_or_path].files[0].name, request)
    return _resized_parts(
        read_idx_folder(folder, _FASHION_CLASSES if "fashion" in name_or_path else None), request
    )


def kind_of_data(name_or_path: str) -> str:
    """Tells from file names whether data is "photos", a "table" or "arrays". Raises if it is missing."""
    if name_or_path in NAMES:
        return "arrays"
    _expect_exists(path := Path(name_or_path).expanduser())
    place, kind = unpacked(path) if not path.is_dir() and is_archive(path) else path, "photos"
    for file in folders.files_under(place) if place.is_dir() else [place]:
        if layouts.is_photo(file):
            return "photos"
        if folders.suffix(file) in ARRAY_SUFFIXES or is_idx_name(file) or holds_cifar(file.parent):
            return "arrays"
        if folders.suffix(file) in DATA_SUFFIXES or file == place:
            kind = "table"
    return kind


def _expect_exists(path: Path) -> None:
    if not path.exists():
        raise FileError(f"expected one of {', '.join(NAMES)}, or a file or folder, but {path} does not exist")


def _load_path(path: Path, request: _LoadOptions) -> Parts:
    _expect_exists(path)
    if path.is_dir():
        return _load_folder(path, request)
    if is_archive(path):
        return _load_folder(unpacked(path), request)
    if folders.suffix(path) in ARRAY_SUFFIXES:
        return _load_array_file(path, request)
    if is_idx_name(path):
        raise FileError(f"{path} is one file of a dataset: give the folder that holds it")
    if folders.suffix(path) not in TABLE_SUFFIXES and not request.wants_a_table():
        raise FileError(f"expected {_KNOWN}, got {path}")
    return _load_tables({"train": path}, request)


def _load_folder(folder: Path, request: _LoadOptions) -> Parts:
    inner, files = folders.entries(folder)
    tables = [file for file in files if folders.suffix(file) in DATA_SUFFIXES]
    if request.version < 2:
        tables = [file for file in tables if folders.suffix(file) in (".csv", ".tsv")]
    if request.labels is not None:
        table = Path(request.labels).expanduser()
        table = folder / table if (folder / table).is_file() else table
        splits, part = _table_splits(tables), layouts.split_of(table)
        if part is None and splits.get("train", table).resolve() == table.resolve():
            part = "train"  # Beside another table of training labels, it could be about any part.
        splits = {} if part in layouts.HELD_OUT else splits
        return _load_labelled(folder, splits | {"train": table}, request, part)
    if holds_cifar(folder):
        request.check_for_images()
        return _resized_parts(read_cifar(folder), request)
    if holds_idx(folder):
        request.check_for_images()
        return _finding_groups(_resized_parts(read_idx_folder(folder), request), request)
    for table in _label_tables(folder, tables, request) if request.version > 1 else ():
        with suppress(NoPhotosNamed):
            return _load_labelled(folder, _table_splits(tables) | {"train": table}, request)
    if splits := layouts.split_folders(folder, request.version):
        return _load_images(folder, splits, request)
    arrays = [file for file in files if folders.suffix(file) in ARRAY_SUFFIXES]
    if tables and (request.wants_a_table() or not (inner or any(map(layouts.is_photo, files)))):
        splits = {"train": tables[0]} if len(tables) == 1 else _table_splits(tables, request.version)
        if "train" not in splits:
            raise FileError(
                f"{folder} holds several tables, {some(t.name for t in tables)}: give one of them"
            )
        return _load_tables(splits, request)
    if arrays and not inner:
        return _load_array_file(arrays[0], request) if len(arrays) == 1 else _load_npy_files(folder, request)
    if len(inner) == 1 and _is_wrapper(inner[0]):
        return _load_folder(inner[0], request)
    if not inner and not any(map(layouts.is_photo, files)):
        raise FileError(
            f"expected {_KNOWN}, but {folder} has no folder for each class, and none of the others"
        )
    return _load_images(folder, {"train": folder}, request)


def _table_splits(tables: list[Path], version: int = VERSION) -> dict[str, Path]:
    """Maps splits to tables. A lone table named as no split, as adult.data is, is the training one."""
    unnamed = [table for table in tables if layouts.split_of(table, version) is None]
    return ({"train": unnamed[0]} if len(unnamed) == 1 else {}) | layouts.by_split(tables, version)


def _label_tables(folder: Path, tables: list[Path], request: _LoadOptions) -> list[Path]:
    """Returns the tables that may label the training photos, the likeliest first.

    Class folders come before a table, unless a target is asked for or the table's labels contradict them.
    """
    given = resolve_like(request.like)
    tables = [table for table in tables if layouts.split_of(table) in ("train", None)]
    wants_photos = given is None or given.kind == "image"
    if not (tables and wants_photos and any(map(layouts.is_photo, folders.files_under(folder)))):
        return []
    has_target = request.target is not None or (given is not None and given.target is not None)
    if not has_target and (classes := layouts.class_folders(folder)):
        tables = [table for table in tables if contradicts_folders(folder, table, classes, request.encoding)]
    return sorted(tables, key=lambda table: (layouts.split_of(table) != "train", "label" not in table.name))


def _is_wrapper(only: Path) -> bool:
    """Whether a folder's only folder is the data, as unzippers leave it, and not a lone class."""
    inner, files = folders.entries(only)
    has_table = any(folders.suffix(file) in DATA_SUFFIXES for file in files)
    return not only.is_symlink() and (
        bool(inner) or holds_cifar(only) or not any(map(may_be_photo, files)) or has_table
    )


def _held_out(splits: Mapping[str, Any], notes: Notes) -> str | None:
    held = [split for split in layouts.HELD_OUT if split in splits]
    if len(held) > 1:
        notes.warn(
            f"The data has a {held[0]} part and a {held[1]} part, of which the {held[0]} part is used."
        )
    return held[0] if held else None


def _first_labelled(splits: dict[str, Path], read: Callable[[str], Dataset], notes: Notes) -> Dataset | None:
    """Reads the first held-out table that has targets. A competition's test.csv has none."""
    for split in [split for split in layouts.HELD_OUT if split in splits]:
        try:
            test = read(split)
        except (NoTargets, NoPhotosNamed):
            notes.warn(f"Left out {splits.pop(split)}, which has no targets to score against.")
        else:
            _held_out(splits, notes)
            return test
    return None


def _load_images(folder: Path, splits: dict[str, Path], request: _LoadOptions) -> Parts:
    request.check_for_images()
    options: Any = {"resize": request.resize, "like": request.like, "version": request.version}
    train = image_folder(splits["train"], request.size, **options)
    for path in folders.entries(folder)[0] if splits["train"] != folder else ():
        if not any(part.is_relative_to(path) for part in splits.values()):
            train.notes.warn(f"Left out {path}, which is neither the training part nor a test part.")
    for split in sorted(splits.keys() - {"train"}):
        if not folders.entries(splits[split])[0]:
            train.notes.warn(f"Left out {splits.pop(split)}, which has no class folders.")
    held = _held_out(splits, train.notes)
    return train, None if held is None else image_folder(splits[held], like=train, version=request.version)


def _load_labelled(
    folder: Path, tables: dict[str, Path], request: _LoadOptions, part: str | None = "train"
) -> Parts:
    """Reads photos with their tables. The names in `tables["train"]` are sought in `part` first."""
    parts = layouts.by_split(folders.entries(folder)[0], request.version)
    train = labelled_photos(folder, tables["train"], parts.get(part or ""), request)
    request.refuse("photos", *_FOR_TABLES)  # Only now, since the table may prove to name no photos.
    alike = request._replace(like=train, size=None, target=None, group=None)
    tables = {split: table for split, table in tables.items() if not table.samefile(tables["train"])}

    def read(split: str) -> Dataset:
        return labelled_photos(folder, tables[split], parts.get(split), alike)

    return train, _first_labelled(tables, read, train.notes)


def _load_tables(splits: dict[str, Path], request: _LoadOptions) -> Parts:
    request.refuse("a table", "size", "labels")
    shared: Any = {"encoding": request.encoding, "version": request.version}
    options: Any = {name: getattr(request, name) for name in ("task", "group", "like", *_FOR_TABLES)}
    train = read_table(splits["train"], request.target, **options, **shared)
    return train, _first_labelled(
        splits, lambda split: read_table(splits[split], like=train, **shared), train.notes
    )


def _load_array_file(path: Path, request: _LoadOptions) -> Parts:
    if folders.suffix(path) == ".npz":
        return _load_arrays(path, read_npz(path), request)
    if role_of(path.stem) is None:
        raise FileError(f"{path} is one array: call it x.npy, and put its targets beside it as y.npy")
    return _load_npy_files(path.parent, request, path)


def _load_npy_files(folder: Path, request: _LoadOptions, only: Path | None = None) -> Parts:
    """Loads a folder of NPY files. If `only` is a held-out split's file, that split alone is read."""
    files = {file.stem: file for file in folders.entries(folder)[1] if file.suffix.lower() == ".npy"}
    roles = {name: role for name in files if (role := role_of(name))}
    if only is not None and (split := roles[only.stem][0]) != "train":
        arrays = {role[1]: read_npy(files[name]) for name, role in roles.items() if role[0] == split}
    else:
        arrays = {name: read_npy(files[name]) for name in roles}
    return _load_arrays(only or folder, arrays, request)


def _load_arrays(path: Path, arrays: dict[str, np.ndarray], request: _LoadOptions) -> Parts:
    request.refuse("arrays", *_FOR_LABELS, *_FOR_TABLES)
    splits: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        split, role = role_of(name) or ("train", "x")
        if splits.setdefault(split, {}).setdefault(role, array) is not array:
            raise FileError(f"{path} has more than one array that could be {role}, among {some(arrays)}")
    if len(splits) == 1:
        splits = {"train": splits.popitem()[1]}
    if "train" not in splits or any(len(pair) != 2 for pair in splits.values()):
        raise FileError(
            f"expected arrays called x and y in {path}, or x_train, y_train, x_test and y_test, "
            f"got {some(arrays) or 'none'}"
        )
    x, y = splits["train"]["x"], splits["train"]["y"]
    given, size = resolve_like(request.like), _size(request)
    train = array_dataset(x, y, str(path), given, request.task, size, True, request.resize)
    test = None
    if held := _held_out(splits, train.notes):
        test = array_dataset(splits[held]["x"], splits[held]["y"], f"{path} ({held})", train.preparation)
    return _finding_groups((train, test), request)


def _finding_groups(parts: Parts, request: _LoadOptions) -> Parts:
    for part in filter(None, parts):
        part.finds_groups = request.version > 1
    return parts


def _size(request: _LoadOptions) -> tuple[int, int] | None:
    return None if request.size is None else as_size(request.size)


def _resized_parts(parts: Parts, request: _LoadOptions) -> Parts:
    """Converts image datasets that came as arrays to the size and the classes that were asked for."""
    given, size = resolve_like(request.like), _size(request)
    if given is None and size is None:
        return parts

    def again(part: Dataset, wanted: Preparation | None, split: str, size: tuple[int, int] | None) -> Dataset:
        x, y = part.arrays()
        return array_dataset(
            x, np.array(part.classes)[y], split, wanted, None, size, split == "train", request.resize
        )

    own = parts[0].preparation
    if given is None or not given.is_fitted:  # The labels keep their order.
        inputs = given or Preparation(own.kind, own.input_shape)
        given = replace(inputs, task=own.task, classes=own.classes, origin=None)
    train = again(parts[0], given, "train", size)
    return train, parts[1] and again(parts[1], train.preparation, "test", None)
