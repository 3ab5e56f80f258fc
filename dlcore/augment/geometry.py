"""Geometric augmentations. Each maps output to input coordinates, so any number need one resampling."""

from collections.abc import Sequence
from functools import partial
from math import inf, isfinite, pi, radians
from typing import Any, ClassVar

import numpy as np

from dlcore.augment.base import (
    Augmentation,
    Size,
    centred_step,
    compute,
    image_size,
    pixel_places,
    uniform,
)
from dlcore.ir import formula as f
from dlcore.ir.formula import Expr
from dlcore.nn.arguments import check, fraction, is_number, pair
from dlcore.nn.layer import optional
from dlcore.ops.core import apply
from dlcore.ops.rules import expect, resampling
from dlcore.ops.tensor import Tensor

type Coordinates = tuple[Tensor, Tensor]  # rows and columns: see `ops.rules.resampling`
type Fill = float | str | None
type Range = float | tuple[float, float]
_MAX_PIXELS = 2**20  # Whole moves stay exact in float32.


def _fill(owner: str, name: str, value: Any) -> Fill:
    if is_number(value) and isfinite(value):
        return float(value)
    valid = isinstance(value, str | None) and value in resampling.BORDERS
    check(owner, name, value, valid, 'a finite number, "edge" or "reflect"')
    return value


def _pixels(owner: str, name: str, value: Any, least: int = 0) -> Size:
    sides = pair(owner, name, value, least)
    check(owner, name, value, max(sides) <= _MAX_PIXELS, f"at most {_MAX_PIXELS:,} pixels")
    return sides


def _range(owner: str, name: str, value: Any, *, most: float, floor: float, expected: str) -> Range:
    """Validates a range: a half-width below `most`, or a pair (low, high) above `floor`."""
    if is_number(value) and 0 <= value < most:
        return float(value)
    are_ends = isinstance(value, tuple | list) and len(value) == 2 and all(map(is_number, value))
    check(owner, name, value, are_ends and floor < value[0] <= value[1] < inf, expected)
    return float(value[0]), float(value[1])


def _ends(reach: Range, middle: float) -> tuple[float, float]:
    return reach if isinstance(reach, tuple) else (middle - reach, middle + reach)


class Geometric(Augmentation):
    """The base class of augmentations that move pixels.

    `fill` is the padding beyond the image: a number, "edge" or "reflect". None takes that of the other
    geometric augmentations, or else 0.
    """

    fill: Fill = None

    def output_size(self, size: Size) -> Size:
        return size

    def source_coordinates(self, rows: Tensor, columns: Tensor, size: Size) -> Coordinates:
        """Maps coordinates in the output to coordinates in an input of `size`."""
        raise NotImplementedError

    def transform(self, images: Tensor) -> Tensor:
        return Warp([self], images)(images)


class Warp:
    """A batch's sampling grid, drawn once for several geometric augmentations, for images and masks alike."""

    def __init__(self, transforms: Sequence[Geometric], images: Tensor) -> None:
        fills = list(dict.fromkeys(move.fill for move in transforms if move.fill is not None))
        expect(len(fills) < 2, "one fill for all geometric augmentations, which share a resampling", fills)
        self.fill = fills[0] if fills else 0.0
        sizes = [image_size(images)]
        for move in transforms:
            sizes.append(move.output_size(sizes[-1]))
        self.coordinates = pixel_places(images, sizes.pop())
        for move in reversed(transforms):
            self.coordinates = move.source_coordinates(*self.coordinates, sizes.pop())

    def __call__(self, images: Tensor, fill: float | None = None) -> Tensor:
        """Resamples `images` on the grid. `fill` overrides the augmentations' own number."""
        border, number = (self.fill, 0.0) if isinstance(self.fill, str) else (None, self.fill)
        number = number if fill is None else fill
        if border is None and images.dtype.kind != "f":
            expect(_holds(images.dtype, number), f"a fill that {images.dtype} can hold", f"{number:g}")
        return apply(resampling.resample, (images, *self.coordinates, number), (border,))


def _holds(dtype: Any, number: float) -> bool:
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least <= number <= most and number == int(number)


def _flipped(flipped: Expr, other: Expr, u: Expr, p: Expr) -> list[Expr]:
    return [f.where(u < p, -flipped, flipped), other]


def _direction(owner: str, name: str, value: Any) -> str:
    check(owner, name, value, value in ("horizontal", "vertical"), '"horizontal" or "vertical"')
    return value


class Flip(Geometric):
    """Mirrors each image at random.

    Args:
        p: The probability of a flip.
        direction: "horizontal" swaps left and right, and "vertical" top and bottom.
    """

    validators: ClassVar = {"p": fraction, "direction": _direction}

    def __init__(self, p: float = 0.5, direction: str = "horizontal") -> None:
        self.p, self.direction = p, direction

    def source_coordinates(self, rows: Tensor, columns: Tensor, size: Size) -> Coordinates:
        if self.direction == "vertical":
            return compute(_flipped, rows, columns, uniform(rows), self.p)
        return compute(_flipped, columns, rows, uniform(rows), self.p)[::-1]


def _shifted(row: Expr, column: Expr, down: Expr, across: Expr, rows: Expr, columns: Expr) -> list[Expr]:
    return [row + centred_step(down, rows), column + centred_step(across, columns)]


class Translate(Geometric):
    """Shifts each image by a random whole number of pixels.

    Args:
        pixels: The largest shift either way, or a pair (vertical, horizontal).
        fill: The padding beyond the image: a number, "edge" or "reflect".
    """

    validators: ClassVar = {"pixels": _pixels, "fill": _fill}
    pixels: Any

    def __init__(self, pixels: int | Size = 2, fill: Fill = None) -> None:
        self.pixels, self.fill = pixels, fill

    def source_coordinates(self, rows: Tensor, columns: Tensor, size: Size) -> Coordinates:
        counts = (2 * most + 1 for most in self.pixels)
        return compute(_shifted, rows, columns, uniform(rows), uniform(rows), *counts)


def _cosine_and_sine(u: Expr, low: Expr, high: Expr) -> list[Expr]:
    angle = low + u * (high - low)
    return [f.cos(angle), f.where(angle == 0, 0.0, f.cos(angle - pi / 2))]


def _rotated(row: Expr, column: Expr, cosine: Expr, sine: Expr) -> list[Expr]:
    return [cosine * row + sine * column, cosine * column - sine * row]


class Rotate(Geometric):
    """Rotates each image about its centre by a random angle.

    Args:
        degrees: The largest angle either way, or an anticlockwise range (low, high).
        fill: The padding beyond the image: a number, "edge" or "reflect".
    """

    validators: ClassVar = {
        "degrees": partial(_range, most=inf, floor=-inf, expected="a number of at least 0, or (low, high)"),
        "fill": _fill,
    }

    def __init__(self, degrees: Range = 15.0, fill: Fill = None) -> None:
        self.degrees, self.fill = degrees, fill

    def source_coordinates(self, rows: Tensor, columns: Tensor, size: Size) -> Coordinates:
        turn = compute(_cosine_and_sine, uniform(rows), *map(radians, _ends(self.degrees, 0.0)))
        return compute(_rotated, rows, columns, *turn)


def _scaled(row: Expr, column: Expr, u: Expr, low: Expr, high: Expr) -> list[Expr]:
    factor = low + u * (high - low)
    return [row / factor, column / factor]


class Scale(Geometric):
    """Zooms each image about its centre by a random factor.

    Args:
        amount: The factor's largest distance from 1, or a range of factors (low, high).
        fill: The padding beyond the image: a number, "edge" or "reflect".
    """

    validators: ClassVar = {
        "amount": partial(_range, most=1, floor=0, expected="a fraction below 1, or factors (low, high)"),
        "fill": _fill,
    }

    def __init__(self, amount: Range = 0.1, fill: Fill = None) -> None:
        self.amount, self.fill = amount, fill

    def source_coordinates(self, rows: Tensor, columns: Tensor, size: Size) -> Coordinates:
        return compute(_scaled, rows, columns, uniform(rows), *_ends(self.amount, 1.0))


def _cropped(row: Expr, column: Expr, row_step: Expr, column_step: Expr, *shift: Expr) -> list[Expr]:
    return _shifted(row * row_step, column * column_step, *shift)


def _flag(owner: str, name: str, value: Any) -> bool:
    check(owner, name, value, isinstance(value, bool), "True or False")
    return value


class Crop(Geometric):
    """Crops a random window from each padded image.

    Args:
        size: The window's side, or (H, W). By default, the image's size if there is padding, and 7/8 of it if
            not.
        padding: The pixels added on each side first, or a pair (vertical, horizontal).
        resize: Whether to stretch the window back to the image's size, which the model gets in evaluation.
        fill: The padding's value: a number, "edge" or "reflect".
    """

    validators: ClassVar = {
        "size": optional(partial(_pixels, least=1)),
        "padding": _pixels,
        "resize": _flag,
        "fill": _fill,
    }
    size: Any
    padding: Any

    def __init__(
        self, size: int | Size | None = None, padding: int | Size = 0, resize: bool = True, fill: Fill = None
    ) -> None:
        self.size, self.padding, self.resize, self.fill = size, padding, resize, fill

    def _window(self, size: Size) -> Size:
        return self.size or (size if any(self.padding) else (size[0] - size[0] // 8, size[1] - size[1] // 8))

    def output_size(self, size: Size) -> Size:
        return size if self.resize else self._window(size)

    def source_coordinates(self, rows: Tensor, columns: Tensor, size: Size) -> Coordinates:
        window = self._window(size)
        counts = [
            side + 2 * pad - part + 1 for side, pad, part in zip(size, self.padding, window, strict=True)
        ]
        check("Crop", "size", window, min(counts) > 0, f"within images of {size} and their padding")
        # Corner pixels go to corner pixels, so that nothing outside the window is read.
        steps = (
            (part - 1) / max(side - 1, 1) for part, side in zip(window, self.output_size(size), strict=True)
        )
        return compute(_cropped, rows, columns, *steps, uniform(rows), uniform(rows), *counts)
