"""Converts images of more than 8 bits a channel to uint8, scaled to the range that they use."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from dlcore.data.notes import Unreadable

_HOT_PIXEL_FRACTION, _HEADROOM = 0.001, 4
_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION = 258, 284  # TIFF tags


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else str(tile.args[0]) if tile.args else ""


def _has_deep_planes(image: Any) -> bool:
    tags = getattr(image, "tag_v2", {})
    return tags.get(_PLANAR_CONFIGURATION) == 2 and max(tags.get(_BITS_PER_SAMPLE, [1])) > 8


def is_high_bit_depth(image: Any) -> bool:
    """Whether an image that has been opened, but not loaded, has more than 8 bits a channel."""
    if image.mode in ("RGB", "RGBA"):
        modes = map(_raw_mode, image.tile)
        return _has_deep_planes(image) or any(mode.startswith("RGB") and ";16" in mode for mode in modes)
    return image.mode[0] in "IF"


def deep_values(image: Any) -> np.ndarray:
    """Returns the raw values, (H, W) or (H, W, 3), of an image that `is_high_bit_depth`.

    Fully transparent pixels are infinite, so that they become white and are no part of any range.
    """
    from PIL import Image

    if image.mode[0] in "IF":
        return np.asarray(image)
    if _has_deep_planes(image):
        raise Unreadable("its 16-bit colours are in separate planes: save it with interleaved channels")
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    low = Image.open(image.fp, formats=[image.format])
    swapped = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    for place, tile in enumerate(low.tile):
        mode = _raw_mode(tile)[:-1] + swapped[_raw_mode(tile)[-1]]
        low.tile[place] = tile._replace(
            args=mode if isinstance(tile.args, str) else (mode, *(tile.args or ())[1:])
        )
    values = np.asarray(low) + 256 * np.asarray(image, np.uint16)
    return np.where(values[..., 3:] > 0, values[..., :3], np.inf) if image.mode == "RGBA" else values


def as_bytes(values: np.ndarray, pixel_range: tuple[float, ...]) -> np.ndarray:
    """Maps `pixel_range` to 0 and 255, and clips what lies outside it."""
    black, white = pixel_range
    scaled = (np.nan_to_num(values, nan=black).clip(black, white) - black) * (255 / ((white - black) or 1))
    return np.rint(scaled).astype(np.uint8)


def is_far_outside(values: np.ndarray, pixel_range: tuple[float, ...]) -> bool:
    """Whether most pixels lie outside `pixel_range` by more than a quarter of it."""
    black, white = pixel_range
    margin, values = (white - black) / 4, values[np.isfinite(values)]
    return 2 * int(((values < black - margin) | (values > white + margin)).sum()) > values.size


def _levels(values: np.ndarray) -> tuple[float, ...]:
    """Returns an image's least value, the ends of its usual range, and its greatest value."""
    least, most = float(values.min()), float(values.max())
    if (inner := values[(values > least) & (values < most)]).size:
        # One value that lies far from all others, such as -9999, marks pixels with no data.
        low, high = float(inner.min()), float(inner.max())
        reach = _HEADROOM * (high - low) or np.inf
        values = values.clip(low if least < low - reach else least, high if most > high + reach else most)
    return least, *np.quantile(values, (_HOT_PIXEL_FRACTION, 1 - _HOT_PIXEL_FRACTION), method="nearest"), most


def range_of(images: Iterable[np.ndarray]) -> tuple[float, ...]:
    """Returns the range of values that the images use, ignoring hot, dead and no-data pixels."""
    finite = (values[np.isfinite(values)] for values in images)
    found = np.array([_levels(values) for values in finite if values.size], float)
    if not len(found):
        return ()
    (least, low), (high, most) = found[:, :2].min(0).tolist(), found[:, 2:].max(0).tolist()
    reach = _HEADROOM * (high - low) or np.inf
    return low if least < low - reach else least, high if most > high + reach else most
