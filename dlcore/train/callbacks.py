"""The callback interface, early stopping, and best weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from dlcore.data.batches import Source
from dlcore.nn.arguments import whole
from dlcore.nn.module import Module
from dlcore.ops.tensor import Tensor
from dlcore.optim.monitor import Best
from dlcore.storage import save
from dlcore.storage.run_dir import BEST_FILE
from dlcore.train.identity import validation_fingerprint
from dlcore.train.state import TrainState


class Callback:
    """Override what you need. If a hook raises, `fit` writes a checkpoint and then lets the error out."""

    def on_fit_begin(self, trainer: TrainState) -> None:
        """On a resume too, and then before `load_state_dict`."""

    def on_step_end(self, trainer: TrainState, loss: Tensor) -> None:
        """On a GPU, reading `loss` waits for the step."""

    def on_epoch_end(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        """`metrics` is the epoch's row of the history, and takes entries of your own."""

    def on_fit_end(self, trainer: TrainState) -> None:
        """After the last epoch or `trainer.stop()`; not after an error or an interrupt."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: numbers, strings, arrays, and lists, tuples and dicts of those."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class EarlyStopping(Callback, Best):
    """Ends a `fit` after `patience` epochs in a row that do not beat its best by more than `min_delta`."""

    def __init__(
        self, patience: int = 5, *, monitor: str = "val_loss", min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        super().__init__(type(self).__name__, monitor, mode, min_delta)
        self.patience, self.waited = whole("EarlyStopping", "patience", patience), 0

    def on_fit_begin(self, trainer: TrainState) -> None:
        self.best, self.waited = None, 0

    def on_epoch_end(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        self.waited = 0 if self.note(metrics) else self.waited + 1
        if self.waited >= self.patience:
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}


class BestWeights(Callback, Best):
    """Keeps the weights of the best epoch of any `fit`, also as `best.safetensors` in a run's folder.

    With `restore`, the model has them when a `fit` ends, whether or not it stopped early. It starts afresh
    with another model, and with other monitored data, whose scores cannot be compared.
    """

    def __init__(self, *, monitor: str = "val_loss", mode: str | None = None, restore: bool = True) -> None:
        super().__init__(type(self).__name__, monitor, mode)
        self.restore = restore
        self.epoch: int | None = None
        self.weights: dict[str, np.ndarray] = {}
        self._scored: tuple[Module, object] | None = None  # the model and the data that `best` is about

    def _follow(self, model: Module, data: Source, validation: Source | float | None) -> None:
        """Starts each `fit`, with its arguments."""
        scored = validation_fingerprint(data, validation if self.monitor.startswith("val_") else None)
        before, self._scored = self._scored, (model, scored)
        if before is not None and (before[0] is not model or before[1] != self._scored[1]):
            self._forget()

    def _forget(self) -> None:
        self.best, self.epoch, self.weights = None, None, {}

    def on_fit_begin(self, trainer: TrainState) -> None:
        if self.weights and _shapes(self.weights) != _shapes(trainer.model.state_dict()):  # a new head, say
            self._forget()

    def on_epoch_end(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        if self.note(metrics):
            self.epoch, self.weights = len(trainer.history), trainer.model.state_dict()
            if trainer.run_dir is not None:
                save(trainer.model, trainer.run_dir / BEST_FILE)

    def on_fit_end(self, trainer: TrainState) -> None:
        if self.restore and self.weights:
            trainer.model.load_state_dict(self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "epoch": self.epoch, "weights": self.weights}


def _shapes(weights: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {key: array.shape for key, array in weights.items()}
