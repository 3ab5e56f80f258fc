"""Decodes one image: applies its EXIF orientation, removes transparency, and resizes it to uint8."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np

from dlcore.data import pixel_depth
from dlcore.data.notes import Unreadable
from dlcore.data.preparation import Preparation, resolve_like
from dlcore.errors import FileError, MissingExtraError
from dlcore.extras import require
from dlcore.ops.rules import expect

MAX_PIXELS = 2**27
type Size = int | tuple[int, int]

# Not every format of Pillow's: some start other programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
# A JPEG is decoded at a fraction of its size while this many times the wanted pixels remain on each side.
_DRAFT_MARGIN = 2


@cache
def formats() -> list[str]:
    """Returns the image formats that the installed libraries can read."""
    from PIL import Image

    Image.init()
    with suppress(MissingExtraError):  # The message about a file that needs it names the extra.
        require("pillow_heif", "heic", "HEIC").register_heif_opener()
    return [name for name in _FORMATS if name in Image.OPEN]


def open_image(file: Path | IO[bytes]) -> Any:
    """Opens an image with Pillow, which reads only its header, and checks its size."""
    from PIL import Image

    limit = f"it has more pixels than the limit of {MAX_PIXELS:,}"
    try:
        image = Image.open(file, formats=formats())
    except Image.UnidentifiedImageError:
        advice = (
            "" if "HEIF" in formats() else '. For HEIC, run in your clone of dlcore: pip install ".[heic]"'
        )
        raise Unreadable(f"it is damaged, or in none of the formats {', '.join(formats())}{advice}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise Unreadable(limit) from None
    except Exception as error:
        raise _unreadable(error) from None
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Unreadable(limit)
    return image


def _unreadable(error: Exception) -> Exception:
    """Wraps whatever a Pillow decoder raised on a damaged file as `Unreadable`."""
    if isinstance(error, MemoryError | Unreadable):
        return error
    return Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__)


def decode(file: Path | IO[bytes], channels: int, preparation: Preparation | None) -> np.ndarray:
    """Returns uint8 pixels (C, H, W), at the image's own size if there is no `preparation`."""
    from PIL import Image, ImageOps

    with open_image(file) as image:
        try:
            if preparation is not None and preparation.pixel_range and pixel_depth.is_high_bit_depth(image):
                values, deep = pixel_depth.deep_values(image), image
                image = Image.fromarray(pixel_depth.as_bytes(values, preparation.pixel_range))
                image.getexif()[_ORIENTATION] = deep.getexif().get(_ORIENTATION, 1)
            size = image.size[:: -1 if image.getexif().get(_ORIENTATION) in _SIDEWAYS else 1]
            if preparation is not None:
                scale = _DRAFT_MARGIN * _scale(size, preparation)
                image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
            ImageOps.exif_transpose(image, in_place=True)
            plain = _convert(image, _MODES[channels])
            return _as_array(plain if preparation is None else _resize(plain, preparation))
        except Exception as error:
            raise _unreadable(error) from None


def resized(pixels: np.ndarray, preparation: Preparation) -> np.ndarray:
    """Converts and resizes an array (C, H, W) just as `decode` does a file."""
    from PIL import Image

    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    return _as_array(_resize(_convert(image, _MODES[preparation.input_shape[0]]), preparation))


def _as_array(image: Any) -> np.ndarray:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _convert(image: Any, mode: str) -> Any:
    from PIL import Image

    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise Unreadable("its 32-bit pixels have no standard range: save it with 8 or 16 bits")
        grey = ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data and not mode.endswith("A"):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _scale(size: tuple[int, int], preparation: Preparation) -> float:
    _, height, width = preparation.input_shape
    return max(int(width / preparation.crop) / size[0], int(height / preparation.crop) / size[1])


def _resize(image: Any, preparation: Preparation) -> Any:
    """Resizes an image to the preparation's shape, by cropping, padding or stretching it."""
    from PIL import Image

    wanted, scale = (preparation.input_shape[2], preparation.input_shape[1]), _scale(image.size, preparation)
    resampling = Image.Resampling[preparation.interpolation.upper()]
    if preparation.resize == "stretch":
        return image.resize(wanted, resampling)
    if preparation.resize == "pad":
        scale = min(wanted[0] / image.width, wanted[1] / image.height)
        width, height = (max(1, round(side * scale)) for side in image.size)
        padded, corner = Image.new(image.mode, wanted), ((wanted[0] - width) // 2, (wanted[1] - height) // 2)
        padded.paste(image.resize((width, height), resampling), corner)
        return padded
    starts, stops = [], []  # Rounded as in torchvision. Only the crop is computed.
    for side, part in zip(image.size, wanted, strict=True):
        scaled = int(side * scale + 1e-6)
        start = round((scaled - part) / 2)
        starts.append(start * side / scaled)
        stops.append((start + part) * side / scaled)
    return image.resize(wanted, resampling, (*starts, *stops))


def as_size(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    is_valid = len(sides) == 2 and all(isinstance(side, int | np.integer) and side > 0 for side in sides)
    expect(is_valid, "a side, or (height, width), as size", repr(size))
    return int(sides[0]), int(sides[1])


def image_preparation(
    size: Size | None, channels: int | None, like: Any, resize: str | None = None
) -> Preparation | None:
    """Returns the preparation that a reader's arguments ask for, or None if they give no size."""
    expect(channels in (None, 1, 3), "1 or 3 channels", repr(channels))
    given = resolve_like(like)
    if given is None:
        expect(like is None or size is not None, "a size, as this model has no preparation", "none")
        shape = None if size is None else (channels or 3, *as_size(size))
        return None if shape is None else Preparation("image", shape, resize=resize or "crop")
    expect(given.kind == "image", f"{given.kind}s, like those that were learned from", "image files")
    asked = (channels or given.input_shape[0], *(given.input_shape[1:] if size is None else as_size(size)))
    is_allowed = asked == given.input_shape or not given.is_fitted
    expect(is_allowed, f"the shape {given.input_shape} that like brings", asked)
    is_allowed = resize in (None, given.resize) or not given.is_fitted
    expect(is_allowed, f"the resize {given.resize!r} that like brings", repr(resize))
    return replace(given, input_shape=asked, resize=resize or given.resize)


def read_image(
    path: str | PathLike[str],
    size: Size | None = None,
    *,
    channels: int | None = None,
    resize: str | None = None,
    like: Any = None,
) -> np.ndarray:
    """Reads an image as uint8 (C, H, W), upright, with white behind what is transparent.

    Args:
        path: The image file.
        size: A side, or (H, W). By default, the image's own.
        channels: 3, the default, or 1 for grey.
        resize: How it gets that size: "crop" about its centre (the default), "pad" or "stretch".
        like: A model or a dataset, which sets all of these.
    """
    preparation = image_preparation(size, channels, like, resize)
    channels = (channels or 3) if preparation is None else preparation.input_shape[0]
    try:
        return decode(Path(path).expanduser(), channels, preparation).copy()
    except Unreadable as reason:
        raise FileError(f"cannot read the image {path}: {reason}") from None
