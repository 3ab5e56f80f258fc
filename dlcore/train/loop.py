"""The epochs of one `fit`, with its callbacks, checkpoints and interruptions."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from dlcore import ranks
from dlcore.compiler.signals import uninterrupted
from dlcore.compiler.storage import Storage
from dlcore.data.batches import Source
from dlcore.data.splits import batch_bounds
from dlcore.errors import DivergenceError
from dlcore.nn.guards import is_built_in
from dlcore.nn.normalization import BatchNorm
from dlcore.ops import random
from dlcore.optim.scheduled_rates import showing_rates
from dlcore.optim.schedules import Factors, FitProgress, rate_factors
from dlcore.train.interrupts import Interruptions
from dlcore.train.modes import Modes
from dlcore.train.progress import Progress, announce
from dlcore.train.recent_steps import Epoch
from dlcore.train.run import Run
from dlcore.train.state import Position, TrainState
from dlcore.train.steps import BatchSpec


class FitConfig(NamedTuple):
    training: Source
    held_out: Source | None
    epochs: int
    shuffle: bool
    checkpoint_seconds: float


class _Batch(NamedTuple):
    start: int  # in the epoch's order
    stop: int
    indices: np.ndarray  # the samples that this rank runs
    batch_spec: BatchSpec


def _epoch_of(source: Source, batches: list[_Batch], first_step: int) -> Epoch:
    edges = accumulate((len(batch.indices) for batch in batches), initial=0)
    order = np.concatenate([np.arange(0), *(batch.indices for batch in batches)])
    return Epoch(source, order, dict(enumerate(pairwise(edges), first_step)))


class Loop:
    """Between two steps, the trainer and `position` are all that it takes to go on."""

    def __init__(
        self,
        trainer: TrainState,
        config: FitConfig,
        position: Position,
        run: Run | None,
        interruptions: Interruptions,
    ) -> None:
        self.trainer, self.position, self.run, self.interruptions = trainer, position, run, interruptions
        self.training, self.held_out, self.epochs, self.shuffle, self.checkpoint_seconds = config
        self._has_batch_norm = any(isinstance(module, BatchNorm) for module in trainer.model.modules())
        self._batches_in_epoch = len(self._bounds_from(0))
        # The first step is saved, so that a full disk shows at once.
        self._next_save = math.inf if run is None else 0.0
        self._saved_step = trainer._steps.done
        self._epoch_began = 0.0
        self._modes = Modes.of(trainer.model)
        may_draw = not (is_built_in(trainer.model) and is_built_in(trainer.loss))
        self._generators = run.generators if run is not None and may_draw else None
        self._begun: dict[int, _Batch] = {}  # this epoch's, by step

    def finish(self) -> None:
        position = self.position
        try:
            while position.epoch < self.epochs and not self._has_stopped():
                self._epoch()
            self.interruptions.deliver()
        except BaseException as error:
            self._save_progress(error)
            raise
        self._call("on_fit_end")
        position.is_finished = True
        self._save()

    def _has_stopped(self) -> bool:
        self.interruptions.deliver()
        return self._is_stopping() and not self.position.samples

    def _call(self, hook: str, *arguments: Any) -> None:
        """An error waits until every callback has had its turn, so that a checkpoint is whole."""
        trainer = self.trainer
        is_training = hook != "on_fit_end"
        for callback in trainer.callbacks:
            self._modes = self._modes.refreshed(trainer.model)
            try:
                with showing_rates(
                    trainer.optimizer.param_groups, self.position.rate_factor if is_training else 1
                ):
                    getattr(callback, hook)(trainer, *arguments)
            except BaseException as error:
                self.interruptions.hold(error)
            if is_training:
                self._modes.undo_eval(trainer.model)

    def _with_rng_rollback[T](self, work: Callable[[], T]) -> T:
        """Runs a step or a validation pass. If it fails, a resume repeats it from the same host draws."""
        if self._generators is None:
            return work()
        before = self._generators.state()
        try:
            return work()
        except BaseException:
            self._generators.load(before)
            raise

    def _epoch(self) -> None:
        trainer, position = self.trainer, self.position
        self._epoch_began = time.monotonic() - position.seconds
        number = len(trainer.history) + 1
        progress = Progress(number, number - 1 + self.epochs - position.epoch, self._batches_in_epoch)
        if not position.samples:
            trainer._current_steps().training_totals.clear()
        source, recent_steps = self.training.seeded(trainer._draw_seed, number), trainer._steps.recent_steps
        batches = self._batches()
        recent_steps.epoch = _epoch_of(source, batches, trainer._steps.done)
        try:
            try:
                with closing(source.batches(batch.indices for batch in batches)) as arrays:
                    self._steps(arrays, batches, progress)
            finally:
                trainer._steps.raise_failure()
        finally:
            recent_steps.epoch = None
            progress.close()
        row = self._scores()
        if self.held_out is not None:
            scores = self._with_rng_rollback(partial(trainer._evaluate, self.held_out, position.batch_size))
            row |= {f"val_{name}": score for name, score in scores.items() if isinstance(score, float)}
        if "lr" in trainer.optimizer.param_groups[0]:
            row["lr"] = trainer.optimizer.param_groups[0]["lr"] * position.rate_factor
        row["seconds"] = ranks.on_first(lambda: time.monotonic() - self._epoch_began)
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
            position.shuffle = trainer._draw_seed, trainer._shuffles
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

    def _batches(self) -> list[_Batch]:
        """Those that remain of this epoch."""
        order, bounds = self._order(), self._bounds_from(self.position.samples)
        specs = {size: self.trainer._batch_spec(self.training, size) for size in {b - a for a, b in bounds}}
        return [_Batch(a, b, specs[b - a].own(order[a:b]), specs[b - a]) for a, b in bounds]

    def _scores(self) -> dict[str, float]:
        steps = self.trainer._steps
        return steps.training_totals.read(steps.training_metrics)

    def _is_stopping(self) -> bool:
        """A callback may have asked on one rank alone."""
        self.position.is_stopping = ranks.on_any(self.position.is_stopping)
        return self.position.is_stopping

    def _rate_factors(self) -> Factors:
        history = self.trainer.history
        stage = FitProgress(
            self.epochs, self._batches_in_epoch, history[len(history) - self.position.epoch :]
        )
        return rate_factors(self.trainer.schedule, stage)

    def _steps(self, arrays: Iterator[list[np.ndarray]], batches: list[_Batch], progress: Progress) -> None:
        trainer, position, interruptions = self.trainer, self.position, self.interruptions
        steps, first = trainer._steps, self._batches_in_epoch * position.epoch
        schedule, factors = trainer.schedule, self._rate_factors()
        for done, batch in enumerate(batches, self._batches_in_epoch - len(batches)):
            if self._is_stopping():
                break
            if trainer.schedule is not schedule:  # A callback has changed it.
                schedule, factors = trainer.schedule, self._rate_factors()
            factor = factors(first + done)
            self._begun[steps.done] = batch
            loss = uninterrupted(self._step, batch, next(arrays), factor)
            if trainer.callbacks:
                self._call("on_step_end", trainer._as_loss(loss))
            progress.update(done + 1, self._scores)
            interruptions.deliver()
            if time.monotonic() >= self._next_save:
                self._save()

    def _step(self, batch: _Batch, arrays: list[np.ndarray], factor: float) -> Storage:
        loss = self._with_rng_rollback(partial(self.trainer._train, arrays, batch.batch_spec, factor))
        self.position.samples, self.position.rate_factor = batch.stop, factor
        return loss

    def _save(self) -> None:
        if self.run is None:
            return
        steps, position = self.trainer._steps, self.position
        steps.raise_failure()
        if steps.done in self._begun:  # That step failed, and the device skipped those queued after it.
            position.samples = self._begun[steps.done].start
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
