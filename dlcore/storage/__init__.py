"""Saving and loading models."""

from os import PathLike
from pathlib import Path

from dlcore.backends import get_backend
from dlcore.errors import FileError, UsageError
from dlcore.nn.arguments import check
from dlcore.nn.module import Module
from dlcore.ops.core import Device
from dlcore.storage import architecture, container

__all__ = ["load", "save"]


def save(model: Module, path: str | PathLike[str]) -> None:
    """Writes a safetensors file with the keys of `state_dict`. If it fails, an earlier file stays intact."""
    check("save", "model", type(model), isinstance(model, Module), "a dlcore.nn.Module")
    container.write(Path(path), model.state_dict(), architecture.describe(model))


def load(path: str | PathLike[str], device: Device = None, into: Module | None = None) -> Module:
    """The model in a file. Loading runs no code from the file.

    A model of dlcore's own layers is rebuilt as it was saved. Any other, and plain safetensors weights,
    load `into` an instance, which is returned, and of which only the parameters and buffers change.
    """
    check("load", "into", into, isinstance(into, Module | None), "an instance of dlcore.nn.Module")
    arrays, description = container.read(Path(path))
    try:
        if into is None:
            return architecture.rebuild(description, arrays, get_backend(device))
        into.load_state_dict(arrays)
    except UsageError as error:
        raise FileError(f"cannot load {path}: {error}") from None
    return into if device is None else into.to(device)
