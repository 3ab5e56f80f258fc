"""How raw data becomes a model's inputs and targets, as plain data that is saved with the model."""

import hashlib
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dlcore.errors import UsageError
from dlcore.ops.rules import expect

KINDS, TASKS = ("image", "table", "array"), ("classify", "regress")
INTERPOLATIONS = ("bilinear", "bicubic")
MOST_CHANNELS, LONGEST_SIDE = 4, 4096


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _as_tuple(owner: Any, name: str, kinds: Any) -> None:
    value = getattr(owner, name)
    is_valid = isinstance(value, list | tuple) and all(isinstance(member, kinds) for member in value)
    expect(is_valid, f"a list of {name}", f"{value!r:.80}")
    object.__setattr__(owner, name, tuple(value))


@dataclass(frozen=True)
class Column:
    """A table's column. A number or a date gives one input: its value, or `fill`, less `offset`.

    A category gives one input for each of `categories`, and any other value sets none of them. None holds
    the place of a category that only held-out rows have, so that a split never changes the input's width.
    """

    name: str
    kind: str = "number"
    categories: tuple[str | None, ...] = ()
    fill: float = 0.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        expect(isinstance(self.name, str), "text as a column's name", f"{self.name!r:.80}")
        expect(self.kind in ("number", "date", "category"), "a known kind of column", f"{self.kind!r:.80}")
        _as_tuple(self, "categories", str | None)
        is_valid = bool(self.categories) == (self.kind == "category")
        expect(is_valid, "categories in a category column alone", f"{len(self.categories)} in a {self.kind}")
        expect(_is_finite(self.fill) and _is_finite(self.offset), "a finite fill and offset", self.name)

    @property
    def width(self) -> int:
        return len(self.categories) or 1


@dataclass(frozen=True)
class Preparation:
    """`input_shape` is one sample's. With no `task`, it says only how to read inputs.

    A photo is scaled until the share `crop` of it covers the input, which is then cut from its centre.
    `origin` is shared by the preparations that were fitted on parts of the same data.
    """

    kind: str
    input_shape: tuple[int, ...]
    task: str | None = None
    target: str | None = None
    classes: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    interpolation: str = "bilinear"
    crop: float = 1.0
    origin: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, kinds in (("input_shape", int), ("classes", str), ("columns", Column)):
            _as_tuple(self, name, kinds)
        for name, known in (("kind", KINDS), ("task", (*TASKS, None)), ("interpolation", INTERPOLATIONS)):
            expect(getattr(self, name) in known, f"one of {known} as {name}", f"{getattr(self, name)!r:.80}")
        for name in ("target", "origin"):
            expect(isinstance(getattr(self, name), str | None), f"text or None as {name}", "something else")
        expect(_is_finite(self.crop) and 0.1 <= self.crop <= 1, "a crop from 0.1 to 1", f"{self.crop!r:.80}")
        shape = self.input_shape
        expect(all(size > 0 for size in shape), "a sample that is not empty", f"shape {shape}")
        is_valid = bool(self.classes) == (self.task == "classify")
        expect(is_valid, 'classes with the task "classify" alone', f"{len(self.classes)} with {self.task}")
        expect(bool(self.columns) == (self.kind == "table"), "columns in a table alone", f"a {self.kind}")
        if self.kind == "table":
            width = sum(column.width for column in self.columns)
            expect(shape == (width,), f"the input shape ({width},) for these columns", shape)
        if self.kind == "image":
            expect(
                is_image_shape(shape),
                f"images (C, H, W) with up to {MOST_CHANNELS} channels and sides up to {LONGEST_SIDE}",
                shape,
            )

    @property
    def is_settled(self) -> bool:
        """False for what pretrained weights bring, and before a new head has learned its targets."""
        return self.origin is not None and self.task is not None

    def inputs_only(self) -> "Preparation":
        """The same way of reading inputs, for other classes or another target."""
        return replace(self, task=None, target=None, classes=())

    def as_origin(self) -> "Preparation":
        return replace(self, origin=hashlib.sha256(repr(self).encode()).hexdigest()[:16])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(fields: Any) -> "Preparation":
        try:
            return Preparation(**fields | {"columns": [Column(**column) for column in fields["columns"]]})
        except (TypeError, LookupError, UsageError) as error:
            raise UsageError(f"its preparation of the data is malformed ({error})") from None


def is_image_shape(shape: tuple[int, ...]) -> bool:
    return (
        len(shape) == 3 and shape[0] <= MOST_CHANNELS and math.prod(shape) > 0 and max(shape) <= LONGEST_SIDE
    )


class PreparationSlot:
    """`model.preparation`. The classes belong to the model's last parameter, so a new head has none yet."""

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        if "_preparation" not in vars(model):
            return vars(model).get("preparation")
        preparation, head = vars(model)["_preparation"]
        return preparation if _head(model) is head else preparation.inputs_only()

    def __set__(self, model: Any, value: Any) -> None:
        for name in ("_preparation", "preparation"):
            vars(model).pop(name, None)
        if isinstance(value, Preparation):
            vars(model)["_preparation"] = value, _head(model)
        elif value is not None:  # A layer of the user's own that has this name.
            vars(model)["preparation"] = value


def _head(model: Any) -> Any:
    return [None, *model.parameters()][-1]


def preparation_of(holder: Any) -> Preparation | None:
    """That of a model or a dataset."""
    found = holder if isinstance(holder, Preparation) else getattr(holder, "preparation", None)
    return found if isinstance(found, Preparation) else None


def attach(model: Any, preparation: Preparation | None) -> None:
    if isinstance(getattr(model, "preparation", None), Preparation | None):
        model.preparation = preparation


def resolve_like(like: Any) -> Preparation | None:
    """What a reader's `like=` stands for. A model that was trained on plain arrays has no preparation."""
    is_valid = like is None or preparation_of(like) is not None or hasattr(like, "named_parameters")
    expect(is_valid, "a model, a dataset or a preparation as like", type(like).__name__)
    return preparation_of(like)
