"""Augmentations that change values, and leave every pixel in its place."""

from math import isfinite
from typing import Any, ClassVar

from dlcore.augment.base import (
    Augmentation,
    Size,
    centred_step,
    compute,
    image_size,
    pixel_places,
    uniform,
)
from dlcore.ir.formula import Expr
from dlcore.nn.arguments import check, fraction, is_number, non_negative, pair
from dlcore.nn.layer import optional
from dlcore.ops.functions import randn_like, where
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor

_DEFAULT_LEVEL = 0.1


def finite(owner: str, name: str, value: Any) -> float:
    check(owner, name, value, is_number(value) and isfinite(value), "a finite number")
    return float(value)


def _level(owner: str, name: str, value: Any) -> float:
    expected = "a fraction of each image's deviation, up to 1 (std= takes the data's own units)"
    check(owner, name, value, is_number(value) and 0 <= value <= 1, expected)
    return float(value)


class Noise(Augmentation):
    """Adds Gaussian noise. Give one of the two arguments, or neither.

    Args:
        level: The noise's standard deviation, relative to that of each channel of each image, so that it
            means the same for bytes and floats. The default is 0.1.
        std: The standard deviation in the data's own units. Samples may then have any shape.
    """

    validators: ClassVar = {"level": optional(_level), "std": optional(non_negative)}

    def __init__(self, level: float | None = None, *, std: float | None = None) -> None:
        self.level, self.std = level, std
        self._check_one_is_given()

    def _check_one_is_given(self) -> None:
        check("Noise", "level", self.level, None in (self.level, self.std), "None, since std is given")

    def transform(self, images: Tensor) -> Tensor:
        self._check_one_is_given()
        if self.std is not None:
            return images + self.std * randn_like(images)
        expect(
            images.ndim == 4, "images of shape (N, C, H, W), or else Noise(std=...)", f"shape {images.shape}"
        )
        level = _DEFAULT_LEVEL if self.level is None else self.level
        return images + level * images.std((2, 3), correction=0, keepdim=True) * randn_like(images)


def _is_near(coordinate: Expr, u: Expr, size: Expr, side: Expr) -> Expr:
    """Tests for the `side` pixels about a random centre. With an even side, more lie before it."""
    distance = coordinate - centred_step(u, size)
    return (distance >= -0.5 * side) & (distance < 0.5 * side)


def _in_patch(row: Expr, column: Expr, u: Expr, p: Expr, *axes: Expr) -> Expr:
    return (u < p) & _is_near(row, *axes[:3]) & _is_near(column, *axes[3:])


class Cutout(Augmentation):
    """Erases a random patch of each image (DeVries and Taylor, 2017).

    Args:
        size: The patch's side, or (H, W). By default, a quarter of each side. Any pixel may be its centre, so
            an edge may cut it off.
        p: The probability that an image gets a patch.
        fill: The patch's value.
    """

    validators: ClassVar = {"size": optional(pair), "p": fraction, "fill": finite}
    size: Any

    def __init__(self, size: int | Size | None = None, p: float = 1.0, fill: float = 0.0) -> None:
        self.size, self.p, self.fill = size, p, fill

    def transform(self, images: Tensor) -> Tensor:
        height, width = image_size(images)
        tall, wide = self.size or (max(height // 4, 1), max(width // 4, 1))
        axes = uniform(images), height, tall, uniform(images), width, wide
        covered = compute(_in_patch, *pixel_places(images, (height, width)), uniform(images), self.p, *axes)
        return where(covered, self.fill, images)
