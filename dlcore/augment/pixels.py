"""Augmentations that change values, and leave every pixel in its place."""

from math import isfinite
from typing import Any, ClassVar

from dlcore.augment.base import (
    Augmentation,
    Size,
    centred_step,
    choose,
    compute,
    image_size,
    pixel_places,
)
from dlcore.ir.formula import Expr
from dlcore.nn.arguments import check, fraction, is_number, non_negative, pair
from dlcore.nn.layer import optional
from dlcore.ops.functions import randn_like, where
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor

_USUAL_LEVEL = 0.1


def finite(owner: str, name: str, value: Any) -> float:
    check(owner, name, value, is_number(value) and isfinite(value), "a finite number")
    return float(value)


def _level(owner: str, name: str, value: Any) -> float:
    expected = "a fraction of each image's deviation, up to 1 (std= takes the data's own units)"
    check(owner, name, value, is_number(value) and 0 <= value <= 1, expected)
    return float(value)


class Noise(Augmentation):
    """Adds normal noise, whose deviation is `level` (0.1) times that of each channel of each image.

    So a level means the same for bytes and for floats. `std` instead gives the deviation in the data's own
    units, and takes samples of any shape.
    """

    checkers: ClassVar = {"level": optional(_level), "std": optional(non_negative)}

    def __init__(self, level: float | None = None, *, std: float | None = None) -> None:
        self.level, self.std = level, std
        self._check_one_is_given()

    def _check_one_is_given(self) -> None:
        check("Noise", "level", self.level, None in (self.level, self.std), "None, since std is given")

    def changed(self, images: Tensor) -> Tensor:
        self._check_one_is_given()
        if self.std is not None:
            return images + self.std * randn_like(images)
        expect(
            images.ndim == 4, "images of shape (N, C, H, W), or else Noise(std=...)", f"shape {images.shape}"
        )
        level = _USUAL_LEVEL if self.level is None else self.level
        return images + level * images.std((2, 3), correction=0, keepdim=True) * randn_like(images)


def _is_near(place: Expr, choice: Expr, places: Expr, side: Expr) -> Expr:
    """Whether it is among the `side` pixels about a chosen one. With an even side, more lie before it."""
    distance = place - centred_step(choice, places)
    return (distance >= -0.5 * side) & (distance < 0.5 * side)


def _in_patch(row: Expr, column: Expr, choice: Expr, p: Expr, *axes: Expr) -> Expr:
    return (choice < p) & _is_near(row, *axes[:3]) & _is_near(column, *axes[3:])


class Cutout(Augmentation):
    """With probability `p`, sets a patch of each image to `fill` (DeVries and Taylor, 2017).

    The patch lies about any pixel, so an edge may cut it off. Left out, `size` is a quarter of each side.
    """

    checkers: ClassVar = {"size": optional(pair), "p": fraction, "fill": finite}
    size: Any

    def __init__(self, size: int | Size | None = None, p: float = 1.0, fill: float = 0.0) -> None:
        self.size, self.p, self.fill = size, p, fill

    def changed(self, images: Tensor) -> Tensor:
        height, width = image_size(images)
        tall, wide = self.size or (max(height // 4, 1), max(width // 4, 1))
        axes = choose(images), height, tall, choose(images), width, wide
        covered = compute(_in_patch, *pixel_places(images, (height, width)), choose(images), self.p, *axes)
        return where(covered, self.fill, images)
