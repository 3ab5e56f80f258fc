"""The base class of augmentations, and the operations that they are built from."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from dlcore.errors import GradientError
from dlcore.ir import formula as f
from dlcore.nn.layer import Validator
from dlcore.nn.module import Module
from dlcore.ops import random
from dlcore.ops.core import apply
from dlcore.ops.rules import expect, resampling
from dlcore.ops.tensor import Tensor

type Size = tuple[int, int]


class Validated(Module):
    """A module that validates each setting on assignment, and stores it as an immutable value.

    Assignment is then the only way to change one, which the guards of a compiled step notice.
    """

    validators: ClassVar[Mapping[str, Validator]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.validators:
            value = self.validators[name](type(self).__name__, name, value)
        super().__setattr__(name, value)


class Augmentation(Validated):
    """Transforms each sample of a batch at random in training mode, and does nothing in evaluation."""

    def forward(self, input: Tensor) -> Tensor:
        return self.transform(input) if self.training else input

    def transform(self, images: Tensor) -> Tensor:
        raise NotImplementedError


def image_size(images: Tensor) -> Size:
    valid = images.ndim == 4 and all(images.shape[1:])
    expect(valid, "a batch of images, of shape (N, C, H, W)", f"shape {images.shape}")
    if images.requires_grad:
        raise GradientError("no gradient flows through this augmentation: apply it to data, or detach()")
    return images.shape[2], images.shape[3]


def uniform(images: Tensor) -> Tensor:
    """Draws one uniform random number in [0, 1) for each image."""
    return apply(resampling.choice, (*random.next_draw(), images))


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """Evaluates an elementwise formula. Numbers are run-time scalars, so new values compile nothing."""
    numbers_as_floats = [value if isinstance(value, Tensor) else float(value) for value in operands]
    return apply(resampling.formula, numbers_as_floats, (function,))


def pixel_places(images: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """Returns the row and column coordinates of every pixel in an output of `size`."""
    return apply(resampling.pixel_places, (images,), size)


def centred_step(u: f.Expr, count: f.Expr) -> f.Expr:
    """Maps a uniform `u` to one of `count` equally likely offsets, 1 apart and centred on 0."""
    return f.floor(u * count.to(u.dtype)) - 0.5 * (count - 1)
