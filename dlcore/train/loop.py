"""The epochs of one `fit`, with its callbacks, checkpoints and interruptions."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlcore.data.batches import Source
from dlcore.data.splits import batch_bounds
from dlcore.errors import DivergenceError
from dlcore.nn.normalization import BatchNorm
from dlcore.ops import random
from dlcore.optim.schedules import rate_factor
from dlcore.train.interrupts import Interruptions
from dlcore.train.progress import Progress, announce
from dlcore.train.run import Position, Run
from dlcore.train.trail import Epoch

if TYPE_CHECKING:
    from dlcore.train.trainer import Trainer


class Course(NamedTuple):
    training: Source
    held_out: Source | None
    epochs: int
    shuffle: bool
    checkpoint_seconds: float


class Loop:
    """Between two steps, the trainer and `position` are all that it takes to go on."""

    def __init__(
        self,
        trainer: Trainer,
        course: Course,
        position: Position,
        run: Run | None,
        interruptions: Interruptions,
    ) -> None:
        self.trainer, self.position, self.run, self.interruptions = trainer, position, run, interruptions
        self.training, self.held_out, self.epochs, self.shuffle, self.checkpoint_seconds = course
        self._has_batch_norm = any(isinstance(module, BatchNorm) for module in trainer.model.modules())
        self._batches_in_epoch = len(self._bounds_from(0))
        # The first step is saved, so that a full disk shows at once.
        self._next_save = math.inf if run is None else 0.0
        self._saved_step = trainer._steps.done
        self._epoch_began = 0.0
        self._begun: dict[int, tuple[int, int]] = {}  # the bounds of this epoch's batches, by step

    def finish(self) -> None:
        position = self.position
        try:
            while position.epoch < self.epochs and not (position.is_stopping and not position.samples):
                self.interruptions.deliver()
                self._epoch()
            self.interruptions.deliver()
        except BaseException as error:
            self._save_progress(error)
            raise
        self._call("on_fit_end")
        position.is_finished = True
        self._save()

    def _call(self, hook: str, *arguments: Any) -> None:
        """An error waits until every callback has had its turn, so that a checkpoint is whole."""
        for callback in self.trainer.callbacks:
            try:
                getattr(callback, hook)(self.trainer, *arguments)
            except BaseException as error:
                self.interruptions.hold(error)

    def _epoch(self) -> None:
        trainer, position = self.trainer, self.position
        self._epoch_began = time.monotonic() - position.seconds
        number = len(trainer.history) + 1
        progress = Progress(number, number - 1 + self.epochs - position.epoch, self._batches_in_epoch)
        if not position.samples:
            trainer._current_steps().training_totals.clear()
        source, order, trail = self.training.seeded(trainer.seed, number), self._order(), trainer._steps.trail
        trail.epoch = Epoch(source, order, self._begun)
        try:
            try:
                self._steps(source, order, progress)
            finally:
                trainer._steps.raise_failure()
        finally:
            trail.epoch = None
            progress.close()
        row = trainer._steps.training_totals.read()
        if self.held_out is not None:
            row |= {f"val_{k}": x for k, x in trainer._evaluate(self.held_out, position.batch_size).items()}
        if "lr" in trainer.optimizer.param_groups[0]:
            row["lr"] = trainer.optimizer.param_groups[0]["lr"] * position.rate_factor
        row["seconds"] = time.monotonic() - self._epoch_began
        trainer.history.append(row)
        position.epoch, position.samples, position.shuffle, position.seconds = (
            position.epoch + 1,
            0,
            None,
            0.0,
        )
        self._begun.clear()
        self._call("on_epoch_end", row)
        self._save()
        progress.report(row)

    def _order(self) -> np.ndarray:
        trainer, position, count = self.trainer, self.position, len(self.training)
        if not self.shuffle:
            return np.arange(count)
        if position.shuffle is None:
            position.shuffle = trainer.seed, trainer._shuffles
            trainer._shuffles += 1
        return random.permutation(count, *position.shuffle, random.Purpose.SHUFFLE)

    def _bounds_from(self, first: int) -> list[tuple[int, int]]:
        count, size = len(self.training), self.position.batch_size
        if first == count:
            return []
        if self._has_batch_norm and size > 1 and first and first == count - 1:  # left by another batch size
            first -= 1
        bounds = batch_bounds(count - first, size, join_lone_sample=self._has_batch_norm)
        return [(first + start, first + stop) for start, stop in bounds]

    def _steps(self, source: Source, order: np.ndarray, progress: Progress) -> None:
        trainer, position, interruptions = self.trainer, self.position, self.interruptions
        bounds, steps = self._bounds_from(position.samples), trainer._steps
        first, total = self._batches_in_epoch * position.epoch, self._batches_in_epoch * self.epochs
        for done, (start, stop) in enumerate(bounds, self._batches_in_epoch - len(bounds)):
            if position.is_stopping:
                break
            factor = rate_factor(trainer.schedule, first + done, total)
            self._begun[steps.done] = start, stop
            loss = trainer._train(source.batch(order[start:stop]), source, factor)
            position.samples, position.rate_factor = stop, factor
            if trainer.callbacks:
                self._call("on_step_end", trainer._as_loss(loss))
            progress.update(done + 1, steps.training_totals.read)
            interruptions.deliver()
            if time.monotonic() >= self._next_save:
                self._save()

    def _save(self) -> None:
        if self.run is None:
            return
        steps, position = self.trainer._steps, self.position
        steps.raise_failure()
        if steps.done in self._begun:  # That step failed, and the device skipped those queued after it.
            position.samples = self._begun[steps.done][0]
        if position.samples:
            position.seconds = time.monotonic() - self._epoch_began
        self.run.save(position)
        self._saved_step, self._next_save = steps.done, time.monotonic() + self.checkpoint_seconds

    def _save_progress(self, error: BaseException) -> None:
        """Keeps the steps since the last checkpoint, unless `error` may have cut one in half."""
        if self.run is None or self.trainer._steps.done == self._saved_step:
            return
        changed_nothing = DivergenceError if self.trainer.optimizer.has_own_step else Exception
        if isinstance(error, changed_nothing):
            try:
                self._save()
            except Exception as failure:
                error.add_note(f"No checkpoint could be written after this error: {failure}")
        elif self.interruptions.has_delivered(error):
            self._save()
            announce(f"saved step {self._saved_step} in {self.run.folder.path}")
