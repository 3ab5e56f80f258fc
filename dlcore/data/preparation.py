"""Describes preprocessing, from raw data to a model's inputs and targets. It is saved with the model."""

import hashlib
import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

from dlcore.errors import UsageError
from dlcore.ops.rules import expect

KINDS, TASKS = ("image", "table", "array"), ("classify", "regress")
INTERPOLATIONS, RESIZES = ("bilinear", "bicubic"), ("crop", "pad", "stretch")
MAX_CHANNELS, LONGEST_SIDE = 4, 4096
# The rules by which readers choose columns, folders and groups. A run keeps to the version that began it.
VERSION = 2
# The inputs that each part of a date gives.
DATE_PARTS = {"trend": 32, "weekday": 7, "month": 12, "day": 1, "season": 2, "hour": 24, "time": 2}
_FORMATS = {
    "number": (None, "unknown", ".", ","),
    "date": (None, "unknown", "day first", "month first"),
    "category": (None, "digits"),
}


def _optional(default: Any) -> Any:
    """Declares a dataclass field that is saved only when it differs from its default.

    A file without it means what it always meant, and a dlcore that lacks it refuses a file that needs it.
    """
    return field(default=default, repr=False, metadata={"optional": True})


def _set_fields(value: Any) -> dict[str, Any]:
    pairs = ((f, getattr(value, f.name)) for f in fields(value))
    return {f.name: x for f, x in pairs if not f.metadata or x != f.default}


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _as_tuple(owner: Any, name: str, kinds: Any) -> None:
    value = getattr(owner, name)
    is_valid = isinstance(value, list | tuple) and all(isinstance(member, kinds) for member in value)
    expect(is_valid, f"a list of {name}", f"{value!r:.80}")
    object.__setattr__(owner, name, tuple(value))


def _as_range(owner: Any, name: str) -> None:
    _as_tuple(owner, name, int | float)
    value = getattr(owner, name)
    is_valid = not value or (len(value) == 2 and all(map(_is_finite, value)) and value[0] <= value[1])
    expect(is_valid, f"a low and a high number as {name}", f"{value!r:.80}")


@dataclass(frozen=True)
class Column:
    """Describes how a table's column is parsed, and which inputs it gives.

    A number or a date (in seconds) is read in `format`, without its `unit`. Where it is empty or one of the
    words in `missing`, it becomes `fill`. It is clipped to `bounds`, grows only logarithmically outside
    `linear`, and has `offset` subtracted. After that input come a date's calendar `parts` and, with
    `marks_missing`, an input that is 1 for a missing value.

    A category gives one input for each of `categories`, and any other value sets none of them. None holds
    the place of a category that only held-out rows have, so that a split never changes the input's width.
    """

    name: str
    kind: str = "number"
    categories: tuple[str | None, ...] = ()
    fill: float = 0.0
    offset: float = 0.0
    format: str | None = _optional(None)
    unit: str = _optional("")
    missing: tuple[str, ...] = _optional(())
    bounds: tuple[float, ...] = _optional(())
    linear: tuple[float, ...] = _optional(())
    parts: tuple[str, ...] = _optional(())
    marks_missing: bool = _optional(False)
    is_percent: bool = _optional(False)

    def __post_init__(self) -> None:
        expect(isinstance(self.name, str), "text as a column's name", f"{self.name!r:.80}")
        expect(self.kind in ("number", "date", "category"), "a known kind of column", f"{self.kind!r:.80}")
        _as_tuple(self, "categories", str | None)
        is_valid = bool(self.categories) == (self.kind == "category")
        expect(is_valid, "categories in a category column alone", f"{len(self.categories)} in a {self.kind}")
        expect(_is_finite(self.fill) and _is_finite(self.offset), "a finite fill and offset", self.name)
        expect(self.format in _FORMATS[self.kind], f"a format of a {self.kind}", f"{self.format!r:.80}")
        expect(isinstance(self.unit, str), "text as a unit", f"{self.unit!r:.80}")
        expect(isinstance(self.marks_missing, bool), "a bool as marks_missing", f"{self.marks_missing!r:.80}")
        for name in ("missing", "parts"):
            _as_tuple(self, name, str)
        for name in ("bounds", "linear"):
            _as_range(self, name)
        expect(not self.linear or self.linear[0] < self.linear[1], "a linear range with a width", self.name)
        expect(DATE_PARTS.keys() >= set(self.parts), "known parts of a date", f"{self.parts!r:.80}")

    @property
    def width(self) -> int:
        return len(self.categories) or 1 + sum(map(DATE_PARTS.__getitem__, self.parts)) + self.marks_missing


@dataclass(frozen=True)
class Preparation:
    """Describes how raw data is preprocessed into a model's inputs and targets.

    `kind` is "image", "table" or "array", and `input_shape` is the shape of one sample. `task` is "classify",
    with its `classes`, or "regress". With no `task`, only the inputs are described.

    With `resize` "crop", a photo is scaled until the share `crop` of it covers the input, which is then cut
    from its centre. "pad" and "stretch" keep all of it. `pixel_range` is black and white in photos of more
    than 8 bits.

    A table's `encoding` is that of its training file, unless that was Unicode, and `target_format` is the
    format of a regression's target there. `ids` are its columns that identify rows, and `groups` those of
    them whose rows stay on one side of a split.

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
    resize: str = _optional("crop")
    pixel_range: tuple[float, ...] = _optional(())
    encoding: str | None = _optional(None)
    target_format: str | None = _optional(None)
    ids: tuple[str, ...] = _optional(())
    groups: tuple[str, ...] = _optional(())
    has_semicolons: bool = _optional(False)  # between the cells of the training file
    headerless_width: int = _optional(0)  # its columns, if it had no header

    def __post_init__(self) -> None:
        members = {"input_shape": int, "classes": str, "columns": Column, "ids": str, "groups": str}
        for name, kinds in members.items():
            _as_tuple(self, name, kinds)
        _as_range(self, "pixel_range")
        width = self.headerless_width
        expect(type(width) is int and 0 <= width <= 2**15, "a number of columns", f"{width!r:.80}")
        expect(
            self.target_format in _FORMATS["number"], "a format of a number", f"{self.target_format!r:.80}"
        )
        expect(self.resize in RESIZES, f"one of {RESIZES} as resize", f"{self.resize!r:.80}")
        for name, known in (("kind", KINDS), ("task", (*TASKS, None)), ("interpolation", INTERPOLATIONS)):
            expect(getattr(self, name) in known, f"one of {known} as {name}", f"{getattr(self, name)!r:.80}")
        for name in ("target", "origin", "encoding"):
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
                f"images (C, H, W) with up to {MAX_CHANNELS} channels and sides up to {LONGEST_SIDE}",
                shape,
            )

    @property
    def is_fitted(self) -> bool:
        """Whether it was fitted on data with targets. That of pretrained weights, or a new head, was not."""
        return self.origin is not None and self.task is not None

    def inputs_only(self) -> "Preparation":
        """Returns a copy without the task and the targets, for learning other ones."""
        return replace(self, task=None, target=None, classes=(), target_format=None)

    def as_origin(self) -> "Preparation":
        """Returns a copy whose `origin` is a hash of its own fields."""
        return replace(self, origin=hashlib.sha256(repr(self).encode()).hexdigest()[:16])

    def to_json(self) -> dict[str, Any]:
        return _set_fields(self) | {"columns": [_set_fields(column) for column in self.columns]}

    @staticmethod
    def from_json(saved: Any) -> "Preparation":
        try:
            return Preparation(**saved | {"columns": [Column(**column) for column in saved["columns"]]})
        except (TypeError, LookupError, UsageError) as error:
            raise UsageError(f"its preparation of the data is malformed ({error})") from None


def is_image_shape(shape: tuple[int, ...]) -> bool:
    return (
        len(shape) == 3 and shape[0] <= MAX_CHANNELS and math.prod(shape) > 0 and max(shape) <= LONGEST_SIDE
    )


class PreparationSlot:
    """The descriptor behind `model.preparation`.

    The targets are tied to the model's last parameter, so replacing the head leaves only the inputs.
    """

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        if "_dlcore_preparation" not in vars(model):
            return vars(model).get("preparation")
        preparation, head = vars(model)["_dlcore_preparation"]
        return preparation if _head(model) is head else preparation.inputs_only()

    def __set__(self, model: Any, value: Any) -> None:
        for name in ("_dlcore_preparation", "preparation"):
            vars(model).pop(name, None)
        if isinstance(value, Preparation):
            vars(model)["_dlcore_preparation"] = value, _head(model)
        elif value is not None:  # A layer of the user's own that has this name.
            vars(model)["preparation"] = value


def _head(model: Any) -> Any:
    return [None, *model.parameters()][-1]


def preparation_of(holder: Any) -> Preparation | None:
    """Returns the preparation of a model or a dataset, or None."""
    found = holder if isinstance(holder, Preparation) else getattr(holder, "preparation", None)
    return found if isinstance(found, Preparation) else None


def attach(model: Any, preparation: Preparation | None) -> None:
    """Sets `model.preparation`, unless the user's model has something else under that name."""
    if isinstance(getattr(model, "preparation", None), Preparation | None):
        model.preparation = preparation


def resolve_like(like: Any) -> Preparation | None:
    """Returns the preparation behind a reader's `like=`. A model trained on plain arrays has none."""
    is_valid = like is None or preparation_of(like) is not None or hasattr(like, "named_parameters")
    expect(is_valid, "a model, a dataset or a preparation as like", type(like).__name__)
    return preparation_of(like)
