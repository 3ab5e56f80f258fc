"""Builds a dataset from arrays of samples and targets."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dlcore.data import streams
from dlcore.data.dataset import Dataset
from dlcore.data.images import resized
from dlcore.data.notes import Notes
from dlcore.data.preparation import MAX_CHANNELS, Preparation, is_image_shape
from dlcore.data.streams import LazyArray
from dlcore.data.targets import guess_task, numbers_as_names, with_labels
from dlcore.errors import FileError
from dlcore.ops.rules import expect


def _channels_first(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        return x[:, None]
    is_last = x.ndim == 4 and x.shape[3] <= MAX_CHANNELS < x.shape[1]
    return x.transpose(0, 3, 1, 2) if is_last else x


def _to_samples(x: np.ndarray, wanted: Preparation | None, where: str, notes: Notes) -> np.ndarray:
    """Returns `x` with samples first, and images as (N, C, H, W). uint8 (N, H, W) counts as images."""
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
        raise FileError(f"expected samples of numbers in {where}, got {x.dtype} of shape {x.shape}")
    if wanted is not None:
        forms = [x, _channels_first(x), x[:, None], x[None], _channels_first(x[None])]
        for form in forms:
            if form.shape[1:] == wanted.input_shape:
                return form
    form = x[:, None] if x.ndim == 1 else _channels_first(x) if x.dtype == np.uint8 or x.ndim == 4 else x
    if form.shape[1:] != x.shape[1:] and x.ndim == 4:
        notes.append(f"Read the samples of {where} as images with their channels last.")
    return form


def _cast(x: np.ndarray, where: str, first: np.ndarray | None = None) -> np.ndarray:
    """Casts inputs to float32. uint8 stays, and integers (N, D) become int64, as embedding indices."""
    dtype = (
        np.uint8 if x.dtype == np.uint8 else np.int64 if x.dtype.kind in "iu" and x.ndim == 2 else np.float32
    )
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, dtype)
    if dtype is np.float32 and not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
        sample = np.argmin(finite) if first is None else first[np.argmin(finite)]
        raise FileError(f"expected finite numbers in {where}, got NaN or infinity in sample {sample}")
    return x


def _inputs(x: np.ndarray, wanted: Preparation | None, where: str) -> np.ndarray | LazyArray:
    shape, is_image = x.shape[1:], x.dtype == np.uint8 and is_image_shape(x.shape[1:])
    if wanted is not None and wanted.kind == "table":
        raise FileError(
            f"expected a table with named columns, like the training data, but {where} has arrays"
        )
    if wanted is not None and wanted.kind == "image" and not is_image:
        raise FileError(f"expected uint8 images in {where}, got {x.dtype} of shape {x.shape}")
    if wanted is not None and wanted.kind == "array" and (is_image or shape != wanted.input_shape):
        raise FileError(
            f"expected samples of shape {wanted.input_shape} in {where}, scaled like the training data, "
            f"got {x.dtype} of shape {shape}"
        )
    if wanted is not None and shape != wanted.input_shape:
        read: Any = partial(_resized_rows, x, wanted)
    elif streams.fits_in_memory(x.size * (1 if x.dtype == np.uint8 else 4)):
        return _cast(x, where)
    else:
        read = partial(_cast_rows, x, where)
    sample = read(np.arange(1))
    stream = LazyArray(read, np.arange(len(x)), sample.shape[1:], sample.dtype)
    return stream[:] if streams.fits_in_memory(len(x) * sample.nbytes) else stream


def _cast_rows(x: np.ndarray, where: str, rows: np.ndarray) -> np.ndarray:
    return _cast(x[rows], where, rows)


def _resized_rows(x: np.ndarray, preparation: Preparation, rows: np.ndarray) -> np.ndarray:
    batch = np.empty((len(rows), *preparation.input_shape), np.uint8)
    for index, row in enumerate(rows):
        batch[index] = resized(x[row], preparation)
    return batch


def _targets(
    y: np.ndarray, inputs: Preparation, task: str | None, where: str, notes: Notes
) -> tuple[Preparation, np.ndarray]:
    y = np.array(y).reshape(len(y), -1)
    if y.dtype.kind in "US":
        expect(
            task != "regress" and y.shape[1] == 1, f"numbers, or one class name a sample, in {where}", y.dtype
        )
        names = np.strings.decode(y, errors="replace") if y.dtype.kind == "S" else y
        return with_labels(inputs, names[:, 0].tolist(), where)
    if not (finite := np.isfinite(y).all(1)).all():
        raise FileError(
            f"expected finite targets in {where}, got NaN or infinity in sample {np.argmin(finite)}"
        )
    if task != "regress" and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        notes.append(f"Read the targets of {where} as one-hot classes.")
        y, task = y.argmax(1)[:, None], "classify"
    if task is None and y.shape[1] == 1:
        distinct = np.unique(y)
        is_dense = (
            y.dtype.kind in "iu" and distinct[0] == 0 and distinct[-1] == len(distinct) - 1 < len(y) / 2
        )
        task = (
            "classify"
            if is_dense
            else guess_task(y[:, 0].astype(np.float64), f"The target in {where}", notes)
        )
    if task == "classify":
        expect(y.shape[1] == 1, f"one class a sample in {where}", f"shape {y.shape}")
        return with_labels(inputs, numbers_as_names(y[:, 0]), where)
    preparation = replace(inputs, task="regress")
    return preparation if inputs.origin else preparation.as_origin(), y.astype(np.float64)


def array_dataset(
    x: np.ndarray,
    y: np.ndarray | None,
    where: str,
    wanted: Preparation | None,
    task: str | None = None,
    size: tuple[int, int] | None = None,
    is_training: bool = False,
    resize: str | None = None,
) -> Dataset:
    """Builds a dataset from arrays, and resizes images that differ from `wanted` or `size`.

    `where` names the arrays in messages.

    Images that are to train a pretrained model take its channels, but are not enlarged to its size.
    """
    notes = Notes()
    x = _to_samples(x, wanted, where, notes)
    is_image = x.dtype == np.uint8 and is_image_shape(x.shape[1:])
    expect(size is None or is_image, f"no size, since {where} holds no uint8 images", size)
    if wanted is None:
        wanted = size and Preparation("image", (x.shape[1], *size))
    elif is_training and is_image and wanted.kind == "image" and not wanted.is_fitted:
        wanted = replace(wanted, input_shape=(wanted.input_shape[0], *(size or x.shape[2:])))
        wanted = wanted if size else replace(wanted, crop=1.0)
    else:
        expect(
            size in (None, wanted.input_shape[1:]), f"the shape {wanted.input_shape} that like brings", size
        )
    if resize and wanted is not None and wanted.kind == "image" and not wanted.is_fitted:
        wanted = replace(wanted, resize=resize)
    inputs = _inputs(x, wanted, where)
    preparation = wanted or replace(Dataset(inputs).preparation, origin=None)
    if y is not None:
        if y.shape[:1] != x.shape[:1] or not y.size:
            raise FileError(
                f"expected a target in {where} for each of {len(x):,} samples, got shape {y.shape}"
            )
        preparation, y = _targets(y, preparation, preparation.task or task, where, notes)
    return Dataset(inputs, y, preparation=preparation, prefix=f"{where} sample ", notes=notes)
