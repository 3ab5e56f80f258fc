"""Checks that data was preprocessed in the same way as the data that a model was trained on."""

from typing import Any

from dlcore.data.batches import Source
from dlcore.data.notes import some
from dlcore.data.preparation import Preparation, attach, preparation_of
from dlcore.errors import UsageError

_NEW_TARGETS = (
    ". To learn other targets, replace the model's last layer, or set "
    "model.preparation = model.preparation.inputs_only()"
)


def for_model(model: Any, source: Source, labelled: bool = True) -> Source:
    """Returns `source` encoded as the model expects, or raises. Targets are checked if `labelled`."""
    if source.preparation is None:
        return source
    return _matched(source, preparation_of(model), labelled, "the model", "model")


def for_fit(model: Any, training: Source, held_out: Source | None) -> tuple[Source, Source | None]:
    """Encodes both splits with the model's preparation, or fits one on `training` and attaches it."""
    own = preparation_of(model)
    if training.preparation is not None:
        training = for_model(model, training) if own else training.encoded_as(training.fitted_preparation())
    wanted = training.preparation or own
    if held_out is not None:
        held_out = _matched(held_out, wanted, True, "the training data", "train")
    attach(model, wanted)
    return training, held_out


def _matched(source: Source, wanted: Preparation | None, labelled: bool, owner: str, name: str) -> Source:
    given = source.preparation
    if wanted is None or given is None:
        return source
    advice = f"Read it with like={name}"
    if given.columns != wanted.columns and given.origin is not None and given.origin == wanted.origin:
        source = source.encoded_as(wanted)  # Another part of the same table, with other fill values.
    elif problem := _input_difference(given, wanted):
        raise UsageError(f"this data was not prepared like {owner}: {problem}. {advice}")
    if labelled and given.task and wanted.task and (problem := _target_difference(given, wanted)):
        advice += _NEW_TARGETS if name == "model" else ""
        raise UsageError(f"this data has other targets than {owner}: {problem}. {advice}")
    return source


def _input_difference(given: Preparation, wanted: Preparation) -> str | None:
    if given.kind != wanted.kind:
        return f"it holds {given.kind}s, not {wanted.kind}s"
    if given.kind == "image":
        if wanted.task is None and given.input_shape[0] == wanted.input_shape[0]:
            return None  # A new head may learn at any size.
        ways = [_image_format(given), _image_format(wanted)]
        return None if ways[0] == ways[1] else f"its images are {ways[0]}, not {ways[1]}"
    names = [[column.name for column in preparation.columns] for preparation in (given, wanted)]
    if names[0] != names[1]:
        return f"its columns are {some(names[0])}, not {some(names[1])}"
    for ours, theirs in zip(given.columns, wanted.columns, strict=True):
        if ours != theirs:
            return f"its column {ours.name!r} has other {'categories' if ours.categories else 'fill values'}"
    return None


def _image_format(preparation: Preparation) -> str:
    resize = f"crop {preparation.crop:g}" if preparation.resize == "crop" else preparation.resize
    levels = ", levels {:g} to {:g}".format(*preparation.pixel_range) if preparation.pixel_range else ""
    return f"{preparation.input_shape}, {preparation.interpolation}, {resize}{levels}"


def _target_difference(given: Preparation, wanted: Preparation) -> str | None:
    if given.task != wanted.task:
        return f"its task is to {given.task}, not to {wanted.task}"
    if given.classes != wanted.classes:
        return f"its classes are {some(given.classes)}, not {some(wanted.classes)}"
    if given.target != wanted.target and given.kind == "table":
        return f"its target is {given.target!r}, not {wanted.target!r}"
    return None
