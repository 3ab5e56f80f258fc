"""Keeps a model in training mode for the length of a `fit`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dlcore.compiler.replay import changes
from dlcore.nn.module import Module


class Modes(NamedTuple):
    """Each module of a model with its `training` flag, at one moment."""

    version: int
    flags: list[tuple[Module, bool]]

    @staticmethod
    def of(model: Module) -> "Modes":
        return Modes(changes.version, [(module, module.training) for module in model.modules()])

    def refreshed(self, model: Module) -> "Modes":
        """The present modes. It walks the model only if some module has changed."""
        return self if self.version == changes.version else Modes.of(model)

    def restore(self) -> None:
        for module, was_training in self.flags:
            module.training = was_training

    def undo_eval(self, model: Module) -> None:
        """Undoes a callback's `eval()` if it has left no layer with weights in training mode.

        One that leaves some is a choice, such as freezing a backbone's batch norm, and stays.
        """
        if self.version == changes.version:
            return
        weighted = [module for module in model.modules() if list(module.parameters(recurse=False))]
        if not any(module.training for module in weighted or [model]):
            model.train()
            self.restore()


@contextmanager
def training_mode(model: Module) -> Iterator[None]:
    """Puts a model that is in evaluation mode into training mode, and afterwards puts it back."""
    if model.training:
        yield
        return
    before = Modes.of(model)
    try:
        model.train()
        yield
    finally:
        before.restore()
