"""Data by name or by path: which reader it needs, and its parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlcore.data import folders
from dlcore.data.archives import is_archive, unpacked
from dlcore.data.array_files import ARRAY_SUFFIXES, read_npy, read_npz, role_of
from dlcore.data.arrays import array_dataset
from dlcore.data.cifar import holds_cifar, read_cifar
from dlcore.data.dataset import Dataset
from dlcore.data.downloads import PUBLISHED, fetch
from dlcore.data.idx_folder import holds_idx, is_idx_name, read_idx_folder
from dlcore.data.image_folders import image_folder, may_be_photo, split_folders
from dlcore.data.images import Size, as_size
from dlcore.data.notes import Notes, some
from dlcore.data.preparation import TASKS, Preparation, resolve_like
from dlcore.data.tables import TABLE_SUFFIXES, Name, read_table
from dlcore.errors import FileError
from dlcore.ops.rules import expect

FASHION_MINI = "fashion-mini"
NAMES = (FASHION_MINI, *PUBLISHED)
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_KNOWN = "a folder of images or of IDX files, a CSV, TSV, NPZ or NPY file, or a ZIP or tar archive of one"
Parts = tuple[Dataset, Dataset | None]


class _Request(NamedTuple):
    target: Name | None
    task: str | None
    size: Size | None
    columns: Sequence[Name] | None
    ignore: Sequence[Name] | None
    like: Any

    def refuse(self, what: str, *names: str) -> None:
        for name in names:
            expect(getattr(self, name) is None, f"no {name} for {what}", repr(getattr(self, name)))

    def check_for_images(self) -> None:
        self.refuse("images", "target", "columns", "ignore")
        expect(self.task != "regress", "the task classify for images in classes", self.task)


def load(
    name_or_path: str | PathLike[str],
    *,
    target: Name | None = None,
    task: str | None = None,
    size: Size | None = None,
    columns: Sequence[Name] | None = None,
    ignore: Sequence[Name] | None = None,
    like: Any = None,
) -> Parts:
    """`(train, test)` from one of `NAMES`, or from a folder, a table, arrays or an archive.

    With no test split, `test` is None. The arguments are those of `read_table` and `image_folder`.
    """
    request, given = _Request(target, task, size, columns, ignore, like), resolve_like(like)
    expect(task in (*TASKS, None), f"one of {TASKS} as task", repr(task))
    if given is not None and given.task is not None:
        expect(task in (None, given.task), f"the task {given.task} of like", task)
    if not isinstance(name_or_path, str) or name_or_path not in NAMES:
        return _load_path(Path(name_or_path).expanduser(), request)
    request.check_for_images()
    folder = Path(__file__).with_name("fashion_mini") if name_or_path == FASHION_MINI else fetch(name_or_path)
    if name_or_path == "cifar10":
        return _load_path(folder / PUBLISHED[name_or_path].files[0].name, request)
    return _adapted(read_idx_folder(folder, _FASHION_CLASSES if "fashion" in name_or_path else None), request)


def expect_images(name_or_path: str, target: Name | None) -> None:
    """Raises if the data is missing or is a table, without reading it."""
    if name_or_path not in NAMES:
        _expect_exists(path := Path(name_or_path).expanduser())
        is_table = target is not None or folders.suffix(path) in TABLE_SUFFIXES
        expect(not is_table, "images for pretrained weights", f"the table {path}")


def _expect_exists(path: Path) -> None:
    if not path.exists():
        raise FileError(f"expected one of {', '.join(NAMES)}, or a file or folder, but {path} does not exist")


def _load_path(path: Path, request: _Request) -> Parts:
    _expect_exists(path)
    if path.is_dir():
        return _load_folder(path, request)
    if is_archive(path):
        return _load_folder(unpacked(path), request)
    if folders.suffix(path) in ARRAY_SUFFIXES:
        return _load_array_file(path, request)
    if is_idx_name(path):
        raise FileError(f"{path} is one file of a dataset: give the folder that holds it")
    if folders.suffix(path) in (".xls", ".xlsx", ".ods", ".numbers", ".parquet"):
        raise FileError(f"cannot read {path}: save it as CSV")
    if folders.suffix(path) not in TABLE_SUFFIXES and request.target is None:
        raise FileError(f"expected {_KNOWN}, got {path}")
    return _load_tables({"train": path}, request)


def _load_folder(folder: Path, request: _Request) -> Parts:
    inner, files = folders.entries(folder)
    if holds_cifar(folder):
        request.check_for_images()
        return _adapted(read_cifar(folder), request)
    if holds_idx(folder):
        request.check_for_images()
        return _adapted(read_idx_folder(folder), request)
    if splits := split_folders(folder):
        return _load_images(splits, request)
    tables = [file for file in files if folders.suffix(file) in (".csv", ".tsv")]
    arrays = [file for file in files if folders.suffix(file) in ARRAY_SUFFIXES]
    if tables and (request.target is not None or not inner):
        splits = {"train": tables[0]} if len(tables) == 1 else folders.by_split(tables)
        if "train" not in splits:
            raise FileError(
                f"{folder} holds several tables, {some(t.name for t in tables)}: give one of them"
            )
        return _load_tables(splits, request)
    if arrays and not inner:
        return _load_array_file(arrays[0], request) if len(arrays) == 1 else _load_npy_files(folder, request)
    if len(inner) == 1 and _is_wrapper(inner[0]):
        return _load_folder(inner[0], request)
    if not inner:
        raise FileError(
            f"expected {_KNOWN}, but {folder} has no folder for each class, and none of the others"
        )
    return _load_images({"train": folder}, request)


def _is_wrapper(only: Path) -> bool:
    """Whether a folder's only folder is the data, as unzippers leave it, and not a lone class."""
    inner, files = folders.entries(only)
    return not only.is_symlink() and (bool(inner) or holds_cifar(only) or not any(map(may_be_photo, files)))


def _held_out(splits: Mapping[str, Any], notes: Notes) -> str | None:
    if {"test", "validation"} <= splits.keys():
        notes.warn("The data has a test part and a validation part, of which the test part is used.")
    return next((split for split in ("test", "validation") if split in splits), None)


def _load_images(splits: dict[str, Path], request: _Request) -> Parts:
    request.check_for_images()
    train, notes = image_folder(splits["train"], request.size, like=request.like), Notes()
    for split in sorted(splits.keys() - {"train"}):
        if not folders.entries(splits[split])[0]:
            notes.warn(f"Left out {splits.pop(split)}, which has no class folders.")
    held = _held_out(splits, notes)
    train.notes += notes
    return train, None if held is None else image_folder(splits[held], like=train)


def _load_tables(splits: dict[str, Path], request: _Request) -> Parts:
    request.refuse("a table", "size")
    options: Any = {name: getattr(request, name) for name in ("task", "columns", "ignore", "like")}
    train, notes = read_table(splits["train"], request.target, **options), Notes()
    split = _held_out(splits, notes)
    train.notes += notes
    return train, None if split is None else read_table(splits[split], like=train)


def _load_array_file(path: Path, request: _Request) -> Parts:
    if folders.suffix(path) == ".npz":
        return _load_arrays(path, read_npz(path), request)
    if role_of(path.stem) is None:
        raise FileError(f"{path} is one array: call it x.npy, and put its targets beside it as y.npy")
    return _load_npy_files(path.parent, request, path)


def _load_npy_files(folder: Path, request: _Request, only: Path | None = None) -> Parts:
    """With `only`, a file of the test part stands for that part alone."""
    files = {file.stem: file for file in folders.entries(folder)[1] if file.suffix.lower() == ".npy"}
    roles = {name: role for name in files if (role := role_of(name))}
    if only is not None and (split := roles[only.stem][0]) != "train":
        arrays = {role[1]: read_npy(files[name]) for name, role in roles.items() if role[0] == split}
    else:
        arrays = {name: read_npy(files[name]) for name in roles}
    return _load_arrays(only or folder, arrays, request)


def _load_arrays(path: Path, arrays: dict[str, np.ndarray], request: _Request) -> Parts:
    request.refuse("arrays", "target", "columns", "ignore")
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
    x, y, notes = splits["train"]["x"], splits["train"]["y"], Notes()
    train = array_dataset(x, y, str(path), resolve_like(request.like), request.task, _size(request), True)
    held = _held_out(splits, notes)
    train.notes += notes
    if held is None:
        return train, None
    return train, array_dataset(splits[held]["x"], splits[held]["y"], f"{path} ({held})", train.preparation)


def _size(request: _Request) -> tuple[int, int] | None:
    return None if request.size is None else as_size(request.size)


def _adapted(parts: Parts, request: _Request) -> Parts:
    """Images that came as arrays, in the size and the classes that were asked for."""
    given, size = resolve_like(request.like), _size(request)
    if given is None and size is None:
        return parts

    def again(part: Dataset, wanted: Preparation | None, split: str, size: tuple[int, int] | None) -> Dataset:
        x, y = part.arrays()
        return array_dataset(x, np.array(part.classes)[y], split, wanted, None, size, split == "train")

    own = parts[0].preparation
    if given is None or not given.is_settled:  # The labels keep their order.
        inputs = given or Preparation(own.kind, own.input_shape)
        given = replace(inputs, task=own.task, classes=own.classes, origin=None)
    train = again(parts[0], given, "train", size)
    return train, parts[1] and again(parts[1], train.preparation, "test", None)
