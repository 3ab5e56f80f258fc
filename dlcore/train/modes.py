"""Keeps a model in training mode for the length of a `fit`."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple

from dlcore.nn.module import Module

_state_of = attrgetter("_dlcore_training", "_dlcore_version")


class Modes(NamedTuple):
    """Each module of a model with its `training` flag, at one moment."""

    modules: list[Module]
    states: list[tuple[bool, int]]  # each one's mode and version

    @staticmethod
    def of(model: Module) -> "Modes":
        modules = list(model.modules())
        return Modes(modules, list(map(_state_of, modules)))

    def is_current(self, model: Module) -> bool:
        return model is self.modules[0] and list(map(_state_of, self.modules)) == self.states

    def refreshed(self, model: Module) -> "Modes":
        """Returns the present modes. It walks the model only if some module has changed."""
        return self if self.is_current(model) else Modes.of(model)

    def restore(self) -> None:
        for module, (was_training, _) in zip(self.modules, self.states, strict=True):
            module.training = was_training

    def undo_eval(self, model: Module) -> None:
        """Undoes a callback's `eval()` if it has left no layer with weights in training mode.

        One that leaves some is a choice, such as freezing a backbone's batch norm, and stays.
        """
        if self.is_current(model):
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
