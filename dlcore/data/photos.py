"""Decodes many photos: into memory if they fit, else into a cache on disk, else batch by batch."""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlcore.backends.threads import get_num_threads
from dlcore.data import streams
from dlcore.data.cache import CacheEntry
from dlcore.data.images import decode, formats
from dlcore.data.notes import Unreadable, counted
from dlcore.data.preparation import Preparation
from dlcore.data.streams import LazyArray
from dlcore.errors import FileError

_FILES_IN_A_TASK = 16
_CHECKED_BYTES = 2**16
_DECODER_VERSION = 2  # Raise it when `decode` gives other pixels, so that caches are made anew.
_UINT8 = np.dtype(np.uint8)


class Photos(NamedTuple):
    """Decoded photos. `pixels` and `checksums` cover the readable files, whose indices are `kept`."""

    pixels: np.ndarray | LazyArray
    checksums: np.ndarray
    kept: np.ndarray
    failures: dict[Path, str]


def failure_report(failures: dict[Path, str]) -> str:
    shown = [f"{str(path)!r} ({reason})" for path, reason in list(failures.items())[:10]]
    more = f"; and {len(failures) - len(shown):,} more" if len(failures) > len(shown) else ""
    return f"{counted(len(failures), 'image')} cannot be read: {'; '.join(shown)}{more}"


def read_photos(files: Sequence[Path], preparation: Preparation) -> Photos:
    """Decodes every file at once, so that unreadable ones are found before training starts."""
    shape = preparation.input_shape
    size = len(files) * prod(shape)
    if streams.fits_in_memory(size):
        pixels = np.empty((len(files), *shape), np.uint8)
        indices = iter(range(len(files)))
        outcomes = _decode_all(files, preparation, lambda image: pixels.__setitem__(next(indices), image))
        return _photos(files, outcomes, lambda kept: pixels[: len(kept)])
    with suppress(OSError):  # A cache that cannot be written is done without.
        if cached := _through_cache(files, preparation, size):
            return cached
    outcomes = _decode_all(files, replace(preparation, input_shape=(shape[0], 1, 1)), lambda _: None)
    read = partial(_decode_batch, files, preparation)
    return _photos(files, outcomes, lambda kept: LazyArray(read, kept, shape, _UINT8))


def _photos(
    files: Sequence[Path], outcomes: list[int | str], pixels: Callable[[np.ndarray], np.ndarray | LazyArray]
) -> Photos:
    failures = {file: why for file, why in zip(files, outcomes, strict=True) if isinstance(why, str)}
    kept = np.flatnonzero([isinstance(outcome, int) for outcome in outcomes])
    return Photos(pixels(kept), np.array([outcomes[index] for index in kept], np.uint32), kept, failures)


def _through_cache(files: Sequence[Path], preparation: Preparation, size: int) -> Photos | None:
    from PIL import __version__ as pillow

    def write(folder: Path) -> None:
        with open(folder / "pixels", "wb") as file:
            outcomes = _decode_all(files, preparation, lambda image: file.write(image.tobytes()))
            file.flush()
            os.fsync(file.fileno())
        (folder / "outcomes.json").write_text(json.dumps(outcomes))

    def mapped(kept: np.ndarray) -> LazyArray:
        pixels = np.memmap(entry.path / "pixels", np.uint8, "r", shape=(len(kept), *shape))
        return LazyArray(partial(np.take, np.asarray(pixels), axis=0), np.arange(len(kept)), shape, _UINT8)

    shape, home = preparation.input_shape, os.path.commonpath([file.absolute() for file in files])
    way = shape, preparation.interpolation, preparation.crop, preparation.resize, preparation.pixel_range
    entry = CacheEntry("photos", (home, way, pillow, formats(), _DECODER_VERSION), files)
    with entry.locked():
        if not entry.path.is_dir():
            if not entry.make_room(size):
                return None
            entry.fill(write)
        try:
            return _photos(files, json.loads((entry.path / "outcomes.json").read_text()), mapped)
        except ValueError:  # Someone has cut it short.
            return None


def _decode_all(
    files: Sequence[Path], preparation: Preparation, keep: Callable[[np.ndarray], object]
) -> list[int | str]:
    """Passes each image to `keep`, in order. Returns each file's checksum, or why it is unreadable."""
    from tqdm import tqdm

    def task(start: int) -> list[tuple[np.ndarray | None, int | str]]:
        return [_attempt(file, preparation) for file in files[start : start + _FILES_IN_A_TASK]]

    outcomes = []
    tasks = streams.prefetch(task, range(0, len(files), _FILES_IN_A_TASK), 2 * get_num_threads())
    bar = tqdm(total=len(files), desc="decoding", unit="image", leave=False, delay=1, disable=None)
    with closing(tasks), bar:
        for results in tasks:
            for image, outcome in results:
                outcomes.append(outcome)
                if image is not None:
                    keep(image)
            bar.update(len(results))
    return outcomes


def _attempt(path: Path, preparation: Preparation) -> tuple[np.ndarray | None, int | str]:
    try:
        with open(path, "rb") as file:
            image = decode(file, preparation.input_shape[0], preparation)
        return image, _checksum(path)
    except OSError as error:
        return None, error.strerror or str(error)
    except Unreadable as reason:
        return None, str(reason)


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_CHECKED_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _decode_batch(files: Sequence[Path], preparation: Preparation, rows: np.ndarray) -> np.ndarray:
    batch = np.empty((len(rows), *preparation.input_shape), np.uint8)
    for index, row in enumerate(rows.tolist()):
        try:
            batch[index] = decode(files[row], preparation.input_shape[0], preparation)
        except Unreadable as reason:
            raise FileError(f"the image {files[row]} can no longer be read: {reason}") from None
    return batch
