"""Remembers the steps that nobody has checked yet, and explains the one that failed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dlcore.data.batches import Source
from dlcore.errors import DivergenceError, Error
from dlcore.nn.module import Module
from dlcore.program.journal import Executed, Journal
from dlcore.train.divergence import Batch, Finding, investigate

Convert = Callable[[Module, Sequence[np.ndarray]], list[np.ndarray]]


class Epoch(NamedTuple):
    """What it takes to cut any of an epoch's batches again."""

    source: Source
    order: np.ndarray
    bounds: dict[int, tuple[int, int]]  # by step


class Trail:
    """It holds the latest batch alone, so queued steps cost no device memory."""

    def __init__(self, journal: Journal) -> None:
        self.epoch: Epoch | None = None
        self._journal = journal
        self._latest: tuple[int, Sequence[np.ndarray], int] = -1, (), 0  # step, batch, number of inputs
        self._queued: dict[int, Executed] = {}

    @property
    def is_split(self) -> bool:
        """Whether the latest step read a value. It has then waited for the device, and holds activations."""
        return len(self._journal) > 1

    def begin(self, step: int, batch: Sequence[np.ndarray], input_count: int) -> None:
        if self._journal:
            if self.epoch is not None:
                anatomy, inputs, numbers, _ = self._journal[-1]
                self._queued[self._latest[0]] = Executed(anatomy, inputs[len(self._latest[1]) :], numbers, [])
            self._journal.clear()
        self._latest = step, batch, input_count

    def clear(self) -> None:
        self._journal.clear()
        self._queued.clear()
        self._latest = -1, (), 0

    def explained(self, step: int, error: Error, model: Module, convert: Convert) -> DivergenceError:
        finding = None
        with suppress(MemoryError):  # The replay needs more than the fused step did.
            finding = self._investigate(step, model, convert)
        told = f"{finding.what}: {finding.cause}" if finding else str(error)
        advice = finding.advice if finding else "Check the data for NaN, or lower the learning rate"
        if finding is None and step != self._latest[0]:
            advice += ". To learn the layer, read the loss of each step before the next"
        explained = DivergenceError(
            f"at step {step + 1}, {told}. The weights are as the step before left them. {advice}"
        )
        explained.layer_path = finding.layer_path if finding else ""
        explained.is_from_elsewhere = finding is None
        return explained

    def _investigate(self, step: int, model: Module, convert: Convert) -> Finding | None:
        epoch, (latest, arrays, input_count) = self.epoch, self._latest
        picks = epoch.order[slice(*epoch.bounds[step])] if epoch and step in epoch.bounds else None
        if step == latest and self._journal and self._journal[-1].anatomy.watched:
            parts = self._journal
        elif epoch and picks is not None and step in self._queued:
            parts, arrays = [self._queued[step]], convert(model, epoch.source.batch(picks))
        else:
            return None
        indices = epoch.source.original_indices(picks) if epoch and picks is not None else None
        names = {value._storage: key for key, value in (*model.named_parameters(), *model.named_buffers())}
        return investigate(parts, Batch(list(map(np.asarray, arrays)), input_count, indices), names)
