"""The base class of built-in layers that declare their settings, and the checks that they declare."""

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import Any, ClassVar

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir.graph import MAX_ELEMENTS
from dlcore.nn.arguments import check, is_number, whole
from dlcore.nn.guards import has_built_in_forward
from dlcore.nn.module import Module
from dlcore.ops.tensor import Tensor

# Takes the layer's class name, the setting's name and a value. Returns the value in its usual form.
type Validator = Callable[[str, str, Any], Any]

# Padding, dilation and `output_size` enlarge a tensor without needing data in a model's file, so they are
# capped: for one side, and for the product of all sides.
LONGEST_SIDE, MOST_CELLS = 2**20, 2**24


class Layer(Module):
    """A module whose settings pass the same checks in its constructor, on assignment and on loading."""

    _validators: ClassVar[Mapping[str, Validator]] = {}
    _tensor_names: ClassVar[tuple[str, ...]] = ()  # attributes that hold a tensor or None

    def _init_settings(self, **settings: Any) -> None:
        """Checks a constructor's arguments, and stores each in its usual form."""
        for name, value in settings.items():
            super().__setattr__(name, self._validators[name](type(self).__name__, name, value))
        self._check_settings()

    def __setattr__(self, name: str, value: Any) -> None:
        """Stores a value as it is given. A subclass with its own `forward` may give it any meaning."""
        if name in self._validators and has_built_in_forward(self):
            self._validators[name](type(self).__name__, name, value)
        elif name in self._tensor_names and not isinstance(value, Tensor | None):
            self._expect_setting(name, value, not has_built_in_forward(self), "a tensor or None")
        super().__setattr__(name, value)

    def _validate_loaded(self) -> None:
        """Raises `UsageError` unless a layer that was built without its constructor is whole and can run."""
        expect_attributes(self, [*self._validators, *self._tensor_names])
        self._check_settings()
        self._check_tensors()

    def _check_settings(self) -> None:
        """Checks the rules that span several settings. Assignment cannot, since it changes one at a time."""

    def _check_tensors(self) -> None:
        """Checks parameters and buffers against each other, and against the settings that `forward` reads.

        Sizes that only describe a weight, such as `in_features`, go stale when that is replaced.
        """

    def _expect_setting(self, name: str, value: Any, valid: object, expected: str) -> None:
        check(type(self).__name__, name, value, valid, expected)

    def _required_tensor(self, name: str) -> Tensor:
        """The tensor `name`, which `forward` cannot do without, though it can be set to None."""
        value = getattr(self, name)
        if value is None:
            self._expect_setting(name, None, False, "a tensor")
        return value

    def _expect_floats(self, name: str, shape: tuple[int | None, ...], required: bool = True) -> Any:
        """Checks the tensor `name` and returns its shape. None in `shape` stands for any size above 0."""
        value: Any = getattr(self, name, None)
        if value is None and not required:
            return None
        expected = f"floats of shape {str(shape).replace('None', '*')}"
        self._expect_setting(name, value, isinstance(value, Tensor), expected)
        fits = value.dtype.kind == "f" and value.ndim == len(shape)
        fits = fits and all(n > 0 if m is None else n == m for n, m in zip(value.shape, shape, strict=True))
        self._expect_setting(name, f"{value.dtype} of shape {value.shape}", fits, expected)
        return value.shape


def expect_attributes(module: Module, names: Iterable[str]) -> None:
    for name in names:
        if not hasattr(module, name):
            raise UsageError(f"{type(module).__name__} lacks its {name!r}")


def _sides(value: Any) -> list[int]:
    return [side for side in (value if isinstance(value, tuple) else (value,)) if isinstance(side, int)]


def bounded(parse: Validator, most: int = MAX_ELEMENTS) -> Validator:
    """`parse`, which gives a size or a tuple of them, with an upper limit on each."""

    def checked(owner: str, name: str, value: Any) -> Any:
        sizes = parse(owner, name, value)
        check(
            owner,
            name,
            value,
            all(side <= most for side in _sides(sizes)),
            f"smaller (the limit is {most:,})",
        )
        return sizes

    return checked


def spatial_size(parse: Validator) -> Validator:
    """`parse`, for padding, dilation or an output size: see `LONGEST_SIDE`."""

    def checked(owner: str, name: str, value: Any) -> Any:
        sizes = bounded(parse, LONGEST_SIDE)(owner, name, value)
        fits = prod(_sides(sizes)) <= MOST_CELLS
        check(owner, name, value, fits, f"smaller (the limit is {MOST_CELLS:,} cells in all)")
        return sizes

    return checked


def optional(parse: Validator) -> Validator:
    """`parse`, or None."""
    return lambda owner, name, value: None if value is None else parse(owner, name, value)


def satisfying(is_valid: Callable[[Any], object], expected: str) -> Validator:
    """A check that leaves the value as it is. `expected` completes "expected NAME to be"."""

    def checked(owner: str, name: str, value: Any) -> Any:
        check(owner, name, value, is_valid(value), expected)
        return value

    return checked


count = bounded(whole)
flag = satisfying(
    lambda value: isinstance(value, bool | np.bool_ | None) or is_number(value), "True or False"
)
