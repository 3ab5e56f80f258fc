"""A folder of photos, with one folder for each class."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.data.dataset import Dataset
from dlcore.data.folders import by_split, entries, files_under, suffix
from dlcore.data.images import Size, Unreadable, image_preparation, open_image
from dlcore.data.notes import Notes, counted, some
from dlcore.data.photos import failure_report, read_photos
from dlcore.data.preparation import Preparation
from dlcore.data.targets import with_labels
from dlcore.errors import FileError

_USUAL_SIZE, _LONGEST_KEPT_SIDE, _FILES_MEASURED = (64, 64), 128, 200
# Any other file may be a photo, so it is either read or reported.
_NOT_PHOTOS = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".html", ".pdf", ".xlsx", ".log"),
    *(".py", ".ipynb", ".npy", ".npz", ".zip", ".tar", ".xmp", ".aae", ".safetensors"),
}


def may_be_photo(path: Path) -> bool:
    return suffix(path) not in _NOT_PHOTOS and path.name.upper() not in ("LICENSE", "README")


def split_folders(folder: Path) -> dict[str, Path]:
    """Its train/, test/ and val/. A class that is called "train" has no folders in it, or has company."""
    folders = entries(folder)[0]
    found = by_split(folders)
    if "train" in found and (len(found) == len(folders) or len(entries(found["train"])[0]) > 1):
        return found
    return {}


def image_folder(
    path: str | PathLike[str], size: Size | None = None, *, channels: int | None = None, like: Any = None
) -> Dataset:
    """The photos in a folder's class folders, resized and cropped about their centres to `size`.

    Left out, `size` is the images' own if they share a small one, and otherwise 64. With `like`, a model or
    a dataset, the size and the classes are its own.
    """
    folder, notes = Path(path).expanduser(), Notes()
    preparation = image_preparation(size, channels, like)
    if splits := split_folders(folder):
        raise FileError(f"{folder} is split into parts: give {splits['train']}, or use dlcore.data.load")
    files, names = _labelled_files(folder, notes)
    preparation = preparation or Preparation("image", (channels or 3, *_default_size(files, notes)))
    preparation, labels = with_labels(preparation, names, str(folder))
    photos = read_photos(files, preparation)
    if lost := np.setdiff1d(labels, labels[photos.kept]).tolist():
        raise FileError(
            f"the class {preparation.classes[lost[0]]!r} in {folder} has no image that can be read. "
            + failure_report(photos.failures)
        )
    if photos.failures:
        notes.warn(f"{failure_report(photos.failures)}. The rest are used.")
    return Dataset(
        photos.pixels,
        labels[photos.kept],
        preparation=preparation,
        prefix="",
        places=np.array(files, object)[photos.kept],
        checksums=photos.checksums,
        notes=notes,
    )


def _labelled_files(folder: Path, notes: Notes) -> tuple[list[Path], list[str]]:
    class_folders, loose = entries(folder)
    files: list[Path] = []
    names: list[str] = []
    others: list[Path] = []
    empty = []
    for class_folder in class_folders:
        before = len(files)
        for file in files_under(class_folder):
            (files if may_be_photo(file) else others).append(file)
        # macOS spells accents in file names in another way than other systems.
        names += [unicodedata.normalize("NFC", class_folder.name)] * (len(files) - before)
        if len(files) == before:
            empty.append(class_folder.name)
    if not files:
        raise FileError(f"expected a folder of images for each class in {folder}, but found none")
    if unlabelled := [file.name for file in loose if may_be_photo(file)]:
        notes.warn(f"Left out {counted(len(unlabelled), 'file')} in no class folder: {some(unlabelled)}.")
    if empty:
        notes.warn(f"Left out {counted(len(empty), 'folder')} with no images in {folder}: {some(empty)}.")
    if others:
        notes.append(f"Left out {counted(len(others), 'file')} of other kinds: {some(map(str, others), 3)}.")
    return files, names


def _default_size(files: Sequence[Path], notes: Notes) -> tuple[int, int]:
    sizes = set()
    for file in files[:: 1 + len(files) // _FILES_MEASURED]:
        with suppress(Unreadable), open_image(file) as image:
            sizes.add((image.height, image.width))
        if len(sizes) > 1:
            break
    if len(sizes) == 1 and max(size := sizes.pop()) <= _LONGEST_KEPT_SIDE:
        return size
    notes.append("The images are resized and cropped to {}x{}. Give a size for another.".format(*_USUAL_SIZE))
    return _USUAL_SIZE
