"""Reads data with no targets, preprocessed as a model's training data was."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.data import streams
from dlcore.data.array_files import ARRAY_SUFFIXES, read_npy, read_npz, role_of
from dlcore.data.arrays import array_dataset
from dlcore.data.dataset import Dataset
from dlcore.data.encoding import TableDataset
from dlcore.data.folders import files_under, suffix
from dlcore.data.idx import is_idx_name, read_idx
from dlcore.data.image_folders import check_pixel_range, may_be_photo
from dlcore.data.images import image_preparation
from dlcore.data.notes import Notes, some
from dlcore.data.photos import failure_report, read_photos
from dlcore.data.preparation import Preparation, resolve_like
from dlcore.data.streams import LazyArray
from dlcore.data.table_files import TABLE_SUFFIXES
from dlcore.data.tables import read_table_inputs, table_preparation
from dlcore.errors import FileError
from dlcore.ops.rules import expect

type AnyPath = str | PathLike[str]


def read_inputs(paths: AnyPath | Sequence[AnyPath], *, like: Any, encoding: str | None = None) -> Dataset:
    """Reads files as a dataset for `like.predict`. Its `names` and `ids` say which sample is which.

    Args:
        paths: One or more images, folders of images, tables or array files.
        like: The model or dataset whose preprocessing to apply.
        encoding: That of the tables. It is detected if left out.
    """
    preparation = resolve_like(like)
    paths = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | PathLike) else paths)]
    expect(paths, "at least one file or folder", "none")
    if missing := [str(path) for path in paths if not Path(path).exists()]:
        raise FileError(f"cannot find {some(missing)}")
    parts: list[Dataset] = []
    for kind, group in groupby(map(Path, paths), partial(_kind, preparation)):
        if kind == "image":
            parts.append(_read_images(list(group), preparation))
        elif kind == "table":
            parts += [read_table_inputs(path, table_preparation(preparation), encoding) for path in group]
        else:
            parts += [array_dataset(_read_array(path), None, str(path), preparation) for path in group]
    return parts[0] if len(parts) == 1 else _joined(parts)


def _kind(preparation: Preparation | None, path: Path) -> str:
    if path.is_dir():
        return "image"
    if suffix(path) in ARRAY_SUFFIXES or is_idx_name(path):
        return "array"
    return (
        "table"
        if suffix(path) in TABLE_SUFFIXES or (preparation and preparation.kind == "table")
        else "image"
    )


def _read_array(path: Path) -> np.ndarray:
    if suffix(path) != ".npz":
        return read_npy(path) if suffix(path) == ".npy" else read_idx(path)
    arrays = read_npz(path)
    names = [name for name in arrays if (role_of(name) or "xx")[1] == "x"]
    if len(names) != 1:
        raise FileError(f"expected one array of inputs in {path}, got {some(arrays)}")
    return arrays[names[0]]


def _read_images(paths: list[Path], given: Preparation | None) -> Dataset:
    expect(given, "arrays, since this model has no preparation that says how to read images", paths[0])
    preparation, files, notes = image_preparation(None, None, given), [], Notes()
    assert preparation is not None
    for path in paths:
        found = list(filter(may_be_photo, files_under(path))) if path.is_dir() else [path]
        if not found:
            raise FileError(f"found no images in {path}")
        files += found
    check_pixel_range(files, preparation, notes)
    photos = read_photos(files, preparation)
    if not photos.kept.size or not photos.failures.keys().isdisjoint(paths):
        raise FileError(failure_report(photos.failures))
    if photos.failures:
        notes.warn(f"{failure_report(photos.failures)}. The rest are used.")
    places = np.array(files, object)[photos.kept]
    return Dataset(photos.pixels, preparation=preparation, prefix="", places=places, notes=notes)


def _joined(parts: list[Dataset]) -> Dataset:
    preparation, inputs = parts[0].preparation, [part.inputs for part in parts]
    shapes = {x.shape[1:] for x in inputs}
    expect(len(shapes) == 1, "samples of one shape in all the files", some(sorted(shapes)))
    names = np.array([name for part in parts for name in part.names], object)
    description: Any = {
        "prefix": "",
        "places": names,
        "notes": [note for part in parts for note in part.notes],
        "ids": {
            name: np.concatenate([part.ids.get(name, np.full(len(part), "", object)) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.ids)
        },
    }
    if tables := [part._arrays for part in parts if isinstance(part, TableDataset)]:
        return TableDataset(
            list(map(np.concatenate, zip(*tables, strict=True))), None, preparation, False, **description
        )
    dtype = np.result_type(*(x.dtype for x in inputs))
    stream = LazyArray(partial(_rows_of, inputs, dtype), np.arange(len(names)), shapes.pop(), dtype)
    is_small = streams.fits_in_memory(len(names) * stream[:1].nbytes)
    return Dataset(stream[:] if is_small else stream, preparation=preparation, **description)


def _rows_of(inputs: list[np.ndarray | LazyArray], dtype: np.dtype, rows: np.ndarray) -> np.ndarray:
    batch, start = np.empty((len(rows), *inputs[0].shape[1:]), dtype), 0
    for x in inputs:
        if (inside := (rows >= start) & (rows < start + len(x))).any():
            batch[inside] = x[rows[inside] - start]
        start += len(x)
    return batch
