"""Remembers the steps that nobody has checked yet, and explains the one that failed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dlcore.compiler.finite_check import StateName, StateOverflowError
from dlcore.compiler.step_log import Executed, StepLog
from dlcore.compiler.storage import Storage
from dlcore.data.batches import Source
from dlcore.errors import DivergenceError, Error
from dlcore.nn.module import Module
from dlcore.train.divergence import Diagnosis, FailedBatch, investigate, overflow_of

type Convert = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

_PASSED = "the loss and the gradients are finite"
_SCALE_DOWN = "Lower the learning rate, or scale the data"


class Epoch(NamedTuple):
    """What it takes to cut any of an epoch's batches again."""

    source: Source
    order: np.ndarray
    bounds: dict[int, tuple[int, int]]  # by step


class RecentSteps:
    """Remembers recent steps, so that a NaN can be traced to its layer. Only the latest batch is kept."""

    def __init__(self, step_log: StepLog) -> None:
        self.epoch: Epoch | None = None
        self._step_log = step_log
        self._latest: tuple[int, Sequence[np.ndarray], int] = -1, (), 0  # step, batch, number of inputs
        self._queued: dict[int, Executed] = {}

    @property
    def is_split(self) -> bool:
        """Whether the latest step read a value. It has then waited for the device, and holds activations."""
        return len(self._step_log) > 1

    def begin(self, step: int, batch: Sequence[np.ndarray], input_count: int) -> None:
        if self._step_log:
            if self.epoch is not None:
                debug_info, inputs, numbers, _ = self._step_log[-1]
                self._queued[self._latest[0]] = Executed(
                    debug_info, inputs[len(self._latest[1]) :], numbers, []
                )
            self._step_log.clear()
        self._latest = step, batch, input_count

    def clear(self) -> None:
        self._step_log.clear()
        self._queued.clear()
        self._latest = -1, (), 0

    def explained(self, step: int, error: Error, model: Module, convert: Convert) -> DivergenceError:
        """Returns the error to show for a failed step, with the cause that a replay of it finds."""
        finding, told, advice = None, str(error), "Check the data for NaN, or lower the learning rate"
        suspects = error.names if isinstance(error, StateOverflowError) else ()
        with suppress(MemoryError):  # The replay needs more than the fused step did.
            finding = self._investigate(step, model, convert, suspects)
        if finding:
            told, advice = f"{finding.what}: {finding.cause}", finding.advice
        elif suspects:
            told, advice = f"{overflow_of(suspects, _names(model))}, although {_PASSED}", _SCALE_DOWN
        if finding is None and step != self._latest[0]:
            advice += ". To learn the layer, read the loss of each step before the next"
        explained = _failed_at(step, told, advice)
        explained.layer_path = finding.layer_path if finding else ""
        explained.is_from_elsewhere = finding is None
        return explained

    def _investigate(
        self, step: int, model: Module, convert: Convert, suspects: Sequence[StateName]
    ) -> Diagnosis | None:
        epoch, (latest, arrays, input_count) = self.epoch, self._latest
        indices = epoch.order[slice(*epoch.bounds[step])] if epoch and step in epoch.bounds else None
        if step == latest and self._step_log and self._step_log[-1].debug_info().watched:
            parts = self._step_log
        elif epoch and indices is not None and step in self._queued:
            parts, arrays = [self._queued[step]], convert(epoch.source.batch(indices))
        else:
            return None
        original = epoch.source.original_indices(indices) if epoch and indices is not None else None
        batch = FailedBatch(list(map(np.asarray, arrays)), input_count, original)
        return investigate(parts, batch, _names(model), suspects)


def overflow_in_own_step(step: int, error: StateOverflowError, model: Module) -> DivergenceError:
    """Returns the error to show when an optimizer's own `step` method overflowed."""
    told = f"{overflow_of(error.names, _names(model))} in the optimizer's own step, although {_PASSED}"
    return _failed_at(step, told, _SCALE_DOWN)


def _failed_at(step: int, told: str, advice: str) -> DivergenceError:
    return DivergenceError(
        f"at step {step + 1}, {told}. The weights are as the step before left them. {advice}"
    )


def _names(model: Module) -> dict[Storage, str]:
    return {value._storage: key for key, value in (*model.named_parameters(), *model.named_buffers())}
