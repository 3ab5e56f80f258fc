"""Reads photos as a dataset: from one folder for each class, or with a table of labels."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.data import layouts, pixel_depth
from dlcore.data.dataset import Dataset
from dlcore.data.folders import entries, files_under, suffix
from dlcore.data.images import Size, image_preparation, open_image
from dlcore.data.notes import Notes, Unreadable, counted, some
from dlcore.data.photos import failure_report, read_photos
from dlcore.data.preparation import VERSION, Preparation
from dlcore.data.table_files import TABLE_SUFFIXES
from dlcore.data.targets import with_labels
from dlcore.errors import FileError

_DEFAULT_SIZE, _LONGEST_KEPT_SIDE, _FILES_MEASURED = (64, 64), 128, 200
# Any other file may be a photo, so it is either read or reported.
_NOT_PHOTOS = {
    *(".md", ".json", ".xml", ".yaml", ".yml", ".html", ".pdf", ".log", *TABLE_SUFFIXES),
    *(".py", ".ipynb", ".npy", ".npz", ".zip", ".tar", ".xmp", ".aae", ".safetensors"),
}


def may_be_photo(path: Path) -> bool:
    return suffix(path) not in _NOT_PHOTOS and path.name.upper() not in ("LICENSE", "README")


def image_folder(
    path: str | PathLike[str],
    size: Size | None = None,
    *,
    channels: int | None = None,
    resize: str | None = None,
    like: Any = None,
    version: int = VERSION,
) -> Dataset:
    """Reads the photos in a folder's class folders, as uint8 of shape (channels, H, W).

    Args:
        size: A side, or (H, W). Left out, it is the images' own if they share a small one, and otherwise 64.
        channels: 3, the default, or 1 for grey.
        resize: How a photo gets that shape: "crop" about its centre (the default), "pad" or "stretch".
        like: A model or a dataset, which settles all of these, and the classes.
        version: 1 gives the pixels and splits of dlcore 0.1, to resume a fit that it began.
    """
    folder, notes = Path(path).expanduser(), Notes()
    if splits := layouts.split_folders(folder, version):
        raise FileError(f"{folder} is split into parts: give {splits['train']}, or use dlcore.data.load")
    if version > 1:
        layouts.expect_classes(folder, notes)
    files, names = _labelled_files(folder, notes, version)
    preparation = photo_preparation(files, size, channels, resize, like, version, notes)
    preparation, labels = with_labels(preparation, names, str(folder))
    return photo_dataset(folder, files, labels, preparation, {}, version, notes)


def photo_preparation(
    files: Sequence[Path],
    size: Size | None,
    channels: int | None,
    resize: str | None,
    like: Any,
    version: int,
    notes: Notes,
) -> Preparation:
    """Returns the preparation for photos: from the arguments, with defaults that suit the files."""
    if size is None and like is None:
        size = _default_size(files, notes)
    preparation = image_preparation(size, channels, like, resize)
    assert preparation is not None
    if version > 1 and not preparation.is_fitted and (pixel_range := _pixel_range(files)):
        notes.append("In images of more than 8 bits, {:g} is black and {:g} is white.".format(*pixel_range))
        preparation = replace(preparation, pixel_range=pixel_range)
    else:
        check_pixel_range(files, preparation, notes)
    return preparation


def photo_dataset(
    folder: Path,
    files: Sequence[Path],
    targets: np.ndarray,
    preparation: Preparation,
    ids: dict[str, np.ndarray],
    version: int,
    notes: Notes,
) -> Dataset:
    """Decodes `files`, and leaves out those that cannot be."""
    photos = read_photos(files, preparation)
    lost = np.setdiff1d(targets, targets[photos.kept]).tolist() if preparation.classes else []
    if lost or not photos.kept.size:
        what = f"the class {preparation.classes[lost[0]]!r} in {folder}" if lost else folder
        raise FileError(f"{what} has no image that can be read. {failure_report(photos.failures)}")
    if photos.failures:
        notes.warn(f"{failure_report(photos.failures)}. The rest are used.")
    return Dataset(
        photos.pixels,
        targets[photos.kept],
        preparation=preparation,
        prefix="",
        places=np.array(files, object)[photos.kept],
        checksums=photos.checksums,
        notes=notes,
        ids={name: column[photos.kept] for name, column in ids.items()},
        finds_groups=version > 1,
    )


def _labelled_files(folder: Path, notes: Notes, version: int) -> tuple[list[Path], list[str]]:
    class_folders, loose = entries(folder)
    files: list[Path] = []
    names: list[str] = []
    others: list[Path] = []
    empty = []
    for class_folder in class_folders:
        before = len(files)
        for file in files_under(class_folder):
            is_read = may_be_photo(file) and (version > 1 or suffix(file) not in (".heic", ".heif"))
            (files if is_read else others).append(file)
        # macOS spells accents in file names in another way than other systems.
        names += [unicodedata.normalize("NFC", class_folder.name)] * (len(files) - before)
        if len(files) == before:
            empty.append(class_folder.name)
    unlabelled = [file.name for file in loose if may_be_photo(file)]
    if not files:
        advice = (
            f". It has {counted(len(unlabelled), 'file')} in no folder, such as {unlabelled[0]!r}: put each "
            "in its class's folder, or give a table of file names and classes with --labels"
            if unlabelled
            else ""
        )
        raise FileError(f"expected a folder of images for each class in {folder}, but found none{advice}")
    if unlabelled:
        notes.warn(f"Left out {counted(len(unlabelled), 'file')} in no class folder: {some(unlabelled)}.")
    if empty:
        notes.warn(f"Left out {counted(len(empty), 'folder')} with no images in {folder}: {some(empty)}.")
    if others:
        notes.append(f"Left out {counted(len(others), 'file')} of other kinds: {some(map(str, others), 3)}.")
    return files, names


def _opened(files: Sequence[Path]) -> Iterator[Any]:
    for file in files:
        with suppress(Unreadable), open_image(file) as image:
            yield image


def _default_size(files: Sequence[Path], notes: Notes) -> tuple[int, int]:
    sizes = {(image.height, image.width) for image in _opened(files[:: 1 + len(files) // _FILES_MEASURED])}
    if len(sizes) == 1 and max(size := sizes.pop()) <= _LONGEST_KEPT_SIDE:
        return size
    notes.append("The images are resized to {}x{}. Give a size for another.".format(*_DEFAULT_SIZE))
    return _DEFAULT_SIZE


def _deep_images(files: Sequence[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    for file in files:
        for image in filter(pixel_depth.is_high_bit_depth, _opened([file])):
            try:
                yield file, pixel_depth.deep_values(image)
            except Unreadable as reason:
                raise FileError(f"cannot read the image {file}: {reason}") from None
            except (OSError, ValueError, SyntaxError):  # Decoding the photos names a damaged one.
                continue


def check_pixel_range(files: Sequence[Path], preparation: Preparation, notes: Notes) -> None:
    """Warns of high-bit-depth images that the training range clips nearly all to black or white."""
    if not (levels := preparation.pixel_range):
        return
    if far := [file.name for file, x in _deep_images(files) if pixel_depth.is_far_outside(x, levels)]:
        notes.warn(
            f"Clipped most pixels of {counted(len(far), 'image')}, far outside the training range of "
            f"{levels[0]:g} to {levels[1]:g}, so the answers mean little: {some(far, 3)}."
        )


def _pixel_range(files: Sequence[Path]) -> tuple[float, ...]:
    """Returns the range of values that the high-bit-depth images use, or () if there are none."""
    sample = files[:: 1 + len(files) // _FILES_MEASURED]
    lossless = [file for file in sample if suffix(file) not in (".jpg", ".jpeg")]
    are_deep = [pixel_depth.is_high_bit_depth(image) for image in _opened(lossless)]

    found = pixel_depth.range_of(values for _, values in _deep_images(files)) if any(are_deep) else ()
    if found and sum(are_deep) < len(sample) and found[0] >= 0:
        # Beside 8-bit images, which are not stretched, only the unused high bits are dropped.
        return 0.0, 2.0 ** np.ceil(np.log2(max(found[1], 1) + 1)).item() - 1
    return found
