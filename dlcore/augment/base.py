"""What all augmentations share: checked settings, and a random choice for each sample."""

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


class Checked(Module):
    """Checks a setting whenever it is assigned. What it keeps is immutable, so a replay misses no change."""

    checkers: ClassVar[Mapping[str, Validator]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.checkers:
            value = self.checkers[name](type(self).__name__, name, value)
        super().__setattr__(name, value)


class Augmentation(Checked):
    """Called on a batch, it changes each sample in its own way. In evaluation mode it changes nothing."""

    def forward(self, input: Tensor) -> Tensor:
        return self.changed(input) if self.training else input

    def changed(self, images: Tensor) -> Tensor:
        raise NotImplementedError


def image_size(images: Tensor) -> Size:
    valid = images.ndim == 4 and all(images.shape[1:])
    expect(valid, "a batch of images, of shape (N, C, H, W)", f"shape {images.shape}")
    if images.requires_grad:
        raise GradientError("no gradient flows through this augmentation: apply it to data, or detach()")
    return images.shape[2], images.shape[3]


def choose(images: Tensor) -> Tensor:
    """The next draw: a float in [0, 1) for each image."""
    return apply(resampling.choice, (*random.next_draw(), images))


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """The results of a formula. Numbers are inputs, so other settings compile nothing."""
    numbers_as_floats = [value if isinstance(value, Tensor) else float(value) for value in operands]
    return apply(resampling.formula, numbers_as_floats, (function,))


def pixel_places(images: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    return apply(resampling.pixel_places, (images,), size)


def centred_step(choice: f.Expr, count: f.Expr) -> f.Expr:
    """One of `count` numbers that lie 1 apart, evenly about 0, all equally likely."""
    return f.floor(choice * count.to(choice.dtype)) - 0.5 * (count - 1)
