"""Augmentations that move pixels. Each says where a pixel comes from, so many make one resampling."""

from collections.abc import Sequence
from functools import partial
from math import inf, isfinite, pi, radians
from typing import Any, ClassVar

import numpy as np

from dlcore.augment.base import (
    Augmentation,
    Size,
    centred_step,
    choose,
    compute,
    image_size,
    pixel_places,
)
from dlcore.ir import formula as f
from dlcore.ir.formula import Expr
from dlcore.nn.arguments import check, fraction, is_number, pair
from dlcore.nn.layer import optional
from dlcore.ops.core import apply
from dlcore.ops.rules import expect, resampling
from dlcore.ops.tensor import Tensor

type Places = tuple[Tensor, Tensor]  # rows and columns: see `ops.rules.resampling`
type Fill = float | str | None
type Range = float | tuple[float, float]
_MOST_PIXELS = 2**20  # Whole moves stay exact in float32.


def _fill(owner: str, name: str, value: Any) -> Fill:
    if is_number(value) and isfinite(value):
        return float(value)
    valid = isinstance(value, str | None) and value in resampling.BORDERS
    check(owner, name, value, valid, 'a finite number, "edge" or "reflect"')
    return value


def _pixels(owner: str, name: str, value: Any, least: int = 0) -> Size:
    sides = pair(owner, name, value, least)
    check(owner, name, value, max(sides) <= _MOST_PIXELS, f"at most {_MOST_PIXELS:,} pixels")
    return sides


def _range(owner: str, name: str, value: Any, *, most: float, floor: float, expected: str) -> Range:
    """How far to go either way, below `most`; or both ends, above `floor`."""
    if is_number(value) and 0 <= value < most:
        return float(value)
    are_ends = isinstance(value, tuple | list) and len(value) == 2 and all(map(is_number, value))
    check(owner, name, value, are_ends and floor < value[0] <= value[1] < inf, expected)
    return float(value[0]), float(value[1])


def _ends(reach: Range, middle: float) -> tuple[float, float]:
    return reach if isinstance(reach, tuple) else (middle - reach, middle + reach)


class Geometric(Augmentation):
    """`fill` is what lies beyond the image: a number, "edge" or "reflect". None leaves it to the others."""

    fill: Fill = None

    def size_after(self, size: Size) -> Size:
        return size

    def sources(self, rows: Tensor, columns: Tensor, size: Size) -> Places:
        """Where these places of the result lie in an input of `size`."""
        raise NotImplementedError

    def changed(self, images: Tensor) -> Tensor:
        return Warp([self], images)(images)


class Warp:
    """One batch's choices for several geometric augmentations, which can then move any images of its size."""

    def __init__(self, moves: Sequence[Geometric], images: Tensor) -> None:
        fills = list(dict.fromkeys(move.fill for move in moves if move.fill is not None))
        expect(len(fills) < 2, "one fill for all geometric augmentations, which share a resampling", fills)
        self.fill = fills[0] if fills else 0.0
        sizes = [image_size(images)]
        for move in moves:
            sizes.append(move.size_after(sizes[-1]))
        self.places = pixel_places(images, sizes.pop())
        for move in reversed(moves):
            self.places = move.sources(*self.places, sizes.pop())

    def __call__(self, images: Tensor, fill: float | None = None) -> Tensor:
        """With `fill`, that number replaces the augmentations' own."""
        border, number = (self.fill, 0.0) if isinstance(self.fill, str) else (None, self.fill)
        number = number if fill is None else fill
        if border is None and images.dtype.kind != "f":
            expect(_holds(images.dtype, number), f"a fill that {images.dtype} can hold", f"{number:g}")
        return apply(resampling.resample, (images, *self.places, number), (border,))


def _holds(dtype: np.dtype, number: float) -> bool:
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least <= number <= most and number == int(number)


def _flipped(flipped: Expr, other: Expr, choice: Expr, p: Expr) -> list[Expr]:
    return [f.where(choice < p, -flipped, flipped), other]


def _direction(owner: str, name: str, value: Any) -> str:
    check(owner, name, value, value in ("horizontal", "vertical"), '"horizontal" or "vertical"')
    return value


class Flip(Geometric):
    """Mirrors each image with probability `p`: left and right, or if "vertical", top and bottom."""

    checkers: ClassVar = {"p": fraction, "direction": _direction}

    def __init__(self, p: float = 0.5, direction: str = "horizontal") -> None:
        self.p, self.direction = p, direction

    def sources(self, rows: Tensor, columns: Tensor, size: Size) -> Places:
        if self.direction == "vertical":
            return compute(_flipped, rows, columns, choose(rows), self.p)
        return compute(_flipped, columns, rows, choose(rows), self.p)[::-1]


def _shifted(row: Expr, column: Expr, down: Expr, across: Expr, rows: Expr, columns: Expr) -> list[Expr]:
    return [row + centred_step(down, rows), column + centred_step(across, columns)]


class Translate(Geometric):
    """Moves each image by whole pixels, up to `pixels` either way. A pair is (vertical, horizontal)."""

    checkers: ClassVar = {"pixels": _pixels, "fill": _fill}
    pixels: Any

    def __init__(self, pixels: int | Size = 2, fill: Fill = None) -> None:
        self.pixels, self.fill = pixels, fill

    def sources(self, rows: Tensor, columns: Tensor, size: Size) -> Places:
        counts = (2 * most + 1 for most in self.pixels)
        return compute(_shifted, rows, columns, choose(rows), choose(rows), *counts)


def _cosine_and_sine(choice: Expr, low: Expr, high: Expr) -> list[Expr]:
    angle = low + choice * (high - low)
    return [f.cos(angle), f.where(angle == 0, 0.0, f.cos(angle - pi / 2))]


def _rotated(row: Expr, column: Expr, cosine: Expr, sine: Expr) -> list[Expr]:
    return [cosine * row + sine * column, cosine * column - sine * row]


class Rotate(Geometric):
    """Turns each image about its middle by up to `degrees` either way, or anticlockwise by (low, high)."""

    checkers: ClassVar = {
        "degrees": partial(_range, most=inf, floor=-inf, expected="a number of at least 0, or (low, high)"),
        "fill": _fill,
    }

    def __init__(self, degrees: Range = 15.0, fill: Fill = None) -> None:
        self.degrees, self.fill = degrees, fill

    def sources(self, rows: Tensor, columns: Tensor, size: Size) -> Places:
        turn = compute(_cosine_and_sine, choose(rows), *map(radians, _ends(self.degrees, 0.0)))
        return compute(_rotated, rows, columns, *turn)


def _scaled(row: Expr, column: Expr, choice: Expr, low: Expr, high: Expr) -> list[Expr]:
    factor = low + choice * (high - low)
    return [row / factor, column / factor]


class Scale(Geometric):
    """Zooms each image about its middle by a factor within `amount` of 1, or from (low, high)."""

    checkers: ClassVar = {
        "amount": partial(_range, most=1, floor=0, expected="a fraction below 1, or factors (low, high)"),
        "fill": _fill,
    }

    def __init__(self, amount: Range = 0.1, fill: Fill = None) -> None:
        self.amount, self.fill = amount, fill

    def sources(self, rows: Tensor, columns: Tensor, size: Size) -> Places:
        return compute(_scaled, rows, columns, choose(rows), *_ends(self.amount, 1.0))


def _cropped(row: Expr, column: Expr, row_step: Expr, column_step: Expr, *shift: Expr) -> list[Expr]:
    return _shifted(row * row_step, column * column_step, *shift)


def _flag(owner: str, name: str, value: Any) -> bool:
    check(owner, name, value, isinstance(value, bool), "True or False")
    return value


class Crop(Geometric):
    """Takes a window of `size` from anywhere in each image and its `padding`.

    Left out, `size` is the image's own if there is padding, and 7/8 of it if not. The window is stretched
    back to the image's size, which is what the model gets in evaluation, unless `resize` is false.
    """

    checkers: ClassVar = {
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

    def size_after(self, size: Size) -> Size:
        return size if self.resize else self._window(size)

    def sources(self, rows: Tensor, columns: Tensor, size: Size) -> Places:
        window = self._window(size)
        counts = [
            side + 2 * pad - part + 1 for side, pad, part in zip(size, self.padding, window, strict=True)
        ]
        check("Crop", "size", window, min(counts) > 0, f"within images of {size} and their padding")
        # Corner pixels go to corner pixels, so that nothing outside the window is read.
        steps = (
            (part - 1) / max(side - 1, 1) for part, side in zip(window, self.size_after(size), strict=True)
        )
        return compute(_cropped, rows, columns, *steps, choose(rows), choose(rows), *counts)
