"""Brings images of more than 8 bits a channel down to bytes, without losing the range that they use."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

_HOT_PIXEL_SHARE, _HEADROOM = 0.001, 4


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else str(tile.args[0]) if tile.args else ""


def is_high_bit_depth(image: Any) -> bool:
    """Whether an image that has been opened, but not loaded, has more than 8 bits a channel."""
    return image.mode[0] in "IF" or (image.mode == "RGB" and any(";16" in _raw_mode(t) for t in image.tile))


def deep_values(image: Any) -> np.ndarray:
    """The values (H, W) or (H, W, 3) of an image that `is_high_bit_depth`."""
    from PIL import Image

    if image.mode != "RGB":
        return np.asarray(image)
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    low = Image.open(image.fp, formats=[image.format])
    swapped = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    for place, tile in enumerate(low.tile):
        mode = _raw_mode(tile)[:-1] + swapped[_raw_mode(tile)[-1]]
        low.tile[place] = tile._replace(
            args=mode if isinstance(tile.args, str) else (mode, *(tile.args or ())[1:])
        )
    return np.asarray(low) + 256 * np.asarray(image, np.uint16)


def as_bytes(values: np.ndarray, pixel_range: tuple[float, ...]) -> np.ndarray:
    """Maps `pixel_range` to 0 and 255, and clips what lies outside it."""
    black, white = pixel_range
    scaled = (np.nan_to_num(values, nan=black).clip(black, white) - black) * (255 / ((white - black) or 1))
    return np.rint(scaled).astype(np.uint8)


def range_of(images: Iterable[np.ndarray]) -> tuple[float, ...]:
    """The range that the images use. A few hot or dead pixels do not stretch it."""
    shares = 0, _HOT_PIXEL_SHARE, 1 - _HOT_PIXEL_SHARE, 1
    finite = (values[np.isfinite(values)] for values in images)
    found = np.array(
        [np.quantile(values, shares, method="nearest") for values in finite if values.size], float
    )
    if not len(found):
        return ()
    (least, low), (high, most) = found[:, :2].min(0).tolist(), found[:, 2:].max(0).tolist()
    reach = _HEADROOM * (high - low) or np.inf
    return low if least < low - reach else least, high if most > high + reach else most
