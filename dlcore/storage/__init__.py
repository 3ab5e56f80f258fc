"""Saving and loading models."""

from os import PathLike
from pathlib import Path
from typing import Any

from dlcore import ranks
from dlcore.backends import get_backend
from dlcore.data.preparation import Preparation, attach, preparation_of
from dlcore.errors import FileError, UsageError
from dlcore.nn.arguments import check
from dlcore.nn.module import Module
from dlcore.ops.core import Device
from dlcore.storage import architecture, container

__all__ = ["load", "read_preparation", "save"]


def save(model: Module, path: str | PathLike[str]) -> None:
    """Writes a safetensors file with the keys of `state_dict`. If it fails, an earlier file stays intact."""
    check("save", "model", type(model), isinstance(model, Module), "a dlcore.nn.Module")
    description = architecture.describe(model)
    if preparation := preparation_of(model):
        description["preparation"] = preparation.to_json()
    ranks.write_once(Path(path), lambda: container.write(Path(path), model.state_dict(), description))


def _preparation_in(description: Any) -> Preparation | None:
    fields = description.get("preparation") if isinstance(description, dict) else None
    return None if fields is None else Preparation.from_json(fields)


def read_preparation(path: str | PathLike[str]) -> Preparation | None:
    """The preparation in a saved model, which needs none of the model's code."""
    try:
        return _preparation_in(container.read(Path(path))[1])
    except UsageError as error:
        raise FileError(f"cannot load {path}: {error}") from None


def load(path: str | PathLike[str], device: Device = None, into: Module | None = None) -> Module:
    """The model in a file. Loading runs no code from the file.

    A model of dlcore's own layers is rebuilt as it was saved. Any other, and plain safetensors weights,
    load `into` an instance, which is returned, and of which only the parameters, the buffers and the
    preparation change.
    """
    check("load", "into", into, isinstance(into, Module | None), "an instance of dlcore.nn.Module")
    arrays, description = container.read(Path(path))
    try:
        preparation = _preparation_in(description)
        model = architecture.rebuild(description, arrays, get_backend(device)) if into is None else into
        if into is not None:
            into.load_state_dict(arrays)
    except UsageError as error:
        raise FileError(f"cannot load {path}: {error}") from None
    if description is not None:  # Another program's weights say nothing about the data.
        attach(model, preparation)
    return model if into is None or device is None else model.to(device)
