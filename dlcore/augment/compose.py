"""Applies a list of augmentations to a batch, keeping its inputs and targets aligned."""

import re
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, ClassVar

from dlcore.augment.base import Augmentation, Validated, image_size
from dlcore.augment.geometry import Crop, Flip, Geometric, Rotate, Scale, Translate, Warp
from dlcore.augment.pixels import Cutout, Noise, finite
from dlcore.compiler.storage import RuntimeScalar
from dlcore.context import context
from dlcore.data.batches import as_parts
from dlcore.errors import UsageError
from dlcore.nn.arguments import check, whole
from dlcore.nn.containers import ModuleList
from dlcore.nn.layer import optional
from dlcore.nn.module import Module
from dlcore.ops import random
from dlcore.ops.core import Device
from dlcore.ops.functions import tensor
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor

type Parts = list[Tensor]
_KEEP_TARGETS = "To leave the targets as they are, give augment=dlcore.augment.Compose([...], targets=[])"
BY_NAME: dict[str, Callable[..., Augmentation]] = {
    kind.__name__.lower(): kind for kind in (Flip, Rotate, Scale, Crop, Translate, Noise, Cutout)
}


def _positions(owner: str, name: str, value: Any) -> tuple[int, ...]:
    check(owner, name, value, isinstance(value, tuple | list), "a list of positions")
    return tuple(dict.fromkeys(whole(owner, f"each of {name}", position, 0) for position in value))


class _Function(Module):
    """Wraps a user's function as a module. As an instance attribute, `forward` is traced at each step."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.forward = function  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return "a function"


class Compose(Validated, ModuleList):
    """Applies augmentations in order. All geometric ones share one resampling, at the place of the first.

    Args:
        augmentations: Augmentations, or functions or modules from a batch of images to another.
        inputs: The positions in `x` to augment. By default, all that have four dimensions.
        targets: The positions in `y` that move with the images. By default, all that have their height and
            width.
        target_fill: A target's value beyond its edge, unless the fill is "edge" or "reflect".
    """

    validators: ClassVar = {
        "inputs": optional(_positions),
        "targets": optional(_positions),
        "target_fill": finite,
    }

    def __init__(
        self,
        augmentations: Iterable[Callable[[Tensor], Tensor]] = (),
        *,
        inputs: Sequence[int] | None = None,
        targets: Sequence[int] | None = None,
        target_fill: float = 0.0,
    ) -> None:
        valid = isinstance(augmentations, Iterable) and not isinstance(augmentations, str)
        check("Compose", "the augmentations", augmentations, valid, "a list such as [dlcore.augment.Flip()]")
        super().__init__(augmentations)  # type: ignore[arg-type]
        self.inputs, self.targets, self.target_fill = inputs, targets, target_fill

    @staticmethod
    def of(augment: Any) -> "Compose":
        """Builds a `Compose` from a trainer's `augment`: a list, one augmentation, or text for `parse`."""
        if isinstance(augment, str):
            return Compose(parse(augment))
        if isinstance(augment, Augmentation):
            return Compose([augment])
        return augment if isinstance(augment, Compose) else Compose(() if augment is None else augment)

    def add_module(self, name: str, module: Any) -> None:
        valid = callable(module) and not isinstance(module, type | Compose)
        check("Compose", "each augmentation", module, valid, "an instance such as Flip(), or a function")
        super().add_module(name, module if isinstance(module, Module) else _Function(module))

    def __repr__(self) -> str:
        listed = f"[{', '.join(map(repr, self))}]"
        return f"Compose({listed}, {settings})" if (settings := self.extra_repr()) else listed

    def forward(self, input: Tensor) -> Tensor:
        return self.batch([input], [])[0][0]

    def batch(self, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Parts, Parts]:
        """Returns the augmented inputs and targets of a batch."""
        inputs, targets = list(inputs), list(targets)
        members = [member for member in self if member.training] if self.training else []
        if not members:
            return inputs, targets
        images = [position for position, part in enumerate(inputs) if part.ndim == 4]
        chosen = _among("inputs", self.inputs, inputs, images or [0])
        expect(chosen, "at least one input to augment", "inputs=[]")
        self._refuse_unknown_moves(members, inputs[chosen[0]], targets)
        transforms = [member for member in members if isinstance(member, Geometric)]
        for member in members:
            if not isinstance(member, Geometric):
                # Integers beside floats are a mask, which only moves.
                for position in [p for p in chosen if inputs[p].dtype.kind == "f"] or chosen:
                    inputs[position] = _transform(member, inputs[position])
            elif transforms:
                self._move(transforms, chosen, inputs, targets)
                transforms = []
        return inputs, targets

    def _refuse_unknown_moves(self, members: list[Module], images: Tensor, targets: Parts) -> None:
        has_own_code = not all(isinstance(member, Augmentation) for member in members)
        if has_own_code and self.targets is None and any(_may_be_image(y, images) for y in targets):
            raise UsageError(
                "the targets look like images, and would not follow an augmentation of your own that moves "
                "pixels. If it moves none, name the targets that the others move, as in "
                "augment=dlcore.augment.Compose([...], targets=[0])"
            )

    def _move(
        self, transforms: list[Geometric], chosen: Sequence[int], inputs: Parts, targets: Parts
    ) -> None:
        first = inputs[chosen[0]]
        warp, size = Warp(transforms, first), image_size(first)
        for position in chosen:
            if image_size(inputs[position]) != size:
                raise UsageError(
                    f"expected image inputs of one size, got {size} and {inputs[position].shape[2:]}. "
                    "Name those to augment, as in augment=dlcore.augment.Compose([...], inputs=[0])"
                )
            inputs[position] = warp(inputs[position])
        images = [position for position, target in enumerate(targets) if _may_be_image(target, first)]
        for position in _among("targets", self.targets, targets, images):
            target = targets[position]
            if target.ndim not in (3, 4) or target.shape[-2:] != size:
                raise UsageError(
                    f"a target of shape {target.shape} cannot move with images of shape {first.shape}: it "
                    f"needs their height and width as its last two dimensions. {_KEEP_TARGETS}"
                )
            moved = warp(target if target.ndim == 4 else target.unsqueeze(1), self.target_fill)
            targets[position] = moved if target.ndim == 4 else moved.squeeze(1)


def _among(name: str, given: Sequence[int] | None, parts: Parts, usual: list[int]) -> Sequence[int]:
    if given is None or not parts:
        return usual
    check("Compose", name, given, all(p < len(parts) for p in given), f"positions below {len(parts)}")
    return given


def _may_be_image(target: Tensor, images: Tensor) -> bool:
    """Returns whether a target looks like an image, even a flattened one as in an autoencoder."""
    if target.ndim == 2 and images.ndim == 4:
        return target.shape[1] in (prod(images.shape[1:]), prod(images.shape[2:]))
    return target.ndim > 2 and min(target.shape[-2:]) > 1


def _transform(member: Module, images: Tensor) -> Tensor:
    result = member(images)
    expect(isinstance(result, Tensor), "an augmentation to return a tensor", type(result).__name__)
    return result


def preview(augment: Any, x: Any, y: Any = None, *, seed: int = 0, device: Device = None) -> Any:
    """Augments a batch as a trainer's first step would, and returns NumPy arrays: `x`, or `(x, y)`.

    Args:
        augment: Whatever `Trainer(augment=)` takes.
        x: A batch of images (N, C, H, W), or a tuple of inputs.
        y: Targets, such as masks, that may move with the images.
        seed: The trainer's seed.
        device: Where to compute.
    """
    inputs = [tensor(part, device=device) for part in as_parts(x)]
    targets = [] if y is None else [tensor(part, device=device) for part in as_parts(y)]
    inputs = [part.float() if part.dtype == "uint8" else part for part in inputs]
    with context.using(
        random_stream=random.Stream(RuntimeScalar(random.checked_seed(seed)), RuntimeScalar(0))
    ):
        results = Compose.of(augment).batch(inputs, targets)
    new_x, new_y = (_like(given, parts) for given, parts in zip((x, y), results, strict=True))
    return new_x if y is None else (new_x, new_y)


def _like(given: Any, parts: Parts) -> Any:
    arrays = tuple(part.numpy() for part in parts)
    return arrays[0] if len(arrays) == 1 and not isinstance(given, tuple) else arrays


def parse(text: str) -> list[Augmentation]:
    """Parses text such as "flip,translate=2", where a number is the first argument. "none" gives []."""
    entries = [entry.strip() for entry in text.lower().split(",")]
    return [] if entries in (["none"], [""]) else [_one(entry) for entry in entries]


def _one(entry: str) -> Augmentation:
    name, *values = re.split(r"\s*[=:]\s*", entry, maxsplit=1)
    expect(name in BY_NAME, f"none, or augmentations from {', '.join(BY_NAME)}", repr(entry))
    try:
        numbers = [int(value) if value.isdecimal() else float(value) for value in values]
    except ValueError:
        raise UsageError(f"expected a number after {name}=, got {values[0]!r}") from None
    return BY_NAME[name](*numbers)
