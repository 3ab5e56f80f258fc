"""The training loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlcore.data.batches import Arrays, Source, Subset, open_source
from dlcore.data.splits import batch_bounds, split_indices
from dlcore.nn.arguments import check, is_number, whole
from dlcore.nn.module import Module
from dlcore.nn.normalization import BatchNorm
from dlcore.nn.runner import check_batch_size
from dlcore.ops import random
from dlcore.ops.core import Device
from dlcore.ops.functions import tensor
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor
from dlcore.optim.optimizer import Optimizer
from dlcore.optim.schedules import Schedule, rate_factor
from dlcore.program.storage import Live, Storage
from dlcore.train.interrupts import deferred_interrupt
from dlcore.train.progress import Progress
from dlcore.train.standardizing import empty_layers, fit_statistics
from dlcore.train.steps import Loss, Steps, Update

# On a GPU, how many steps may be queued before the host looks whether one has failed.
_STEPS_BETWEEN_CHECKS = 256
_EVALUATION_BATCH = 128


class Trainer:
    """Trains a model. Each step is recorded as one fused program, which later steps replay.

    `loss` is any callable of (output, target) that returns the batch mean. `schedule` takes the progress
    of a `fit`, from 0 to 1, and gives a factor on each group's rate. With `device`, the model moves there.
    A step that fails, on a bad label or a loss that is not finite, changes nothing.
    """

    def __init__(
        self,
        model: Module,
        loss: Loss,
        optimizer: Optimizer,
        *,
        device: Device = None,
        seed: int | None = None,
        schedule: Schedule | None = None,
        augment: Sequence[Any] = (),
        metrics: None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        precision: str = "float32",
        callbacks: Sequence[Any] = (),
    ) -> None:
        check("Trainer", "model", model, isinstance(model, Module), "a dlcore.nn.Module")
        is_function = callable(loss) and not isinstance(loss, type)
        check("Trainer", "loss", loss, is_function, "a function, or an instance such as nn.MSELoss()")
        check("Trainer", "optimizer", optimizer, isinstance(optimizer, Optimizer), "from dlcore.optim")
        is_function = callable(schedule) and not isinstance(schedule, type)
        check("Trainer", "schedule", schedule, schedule is None or is_function, "a function, or OneCycle()")
        for name, limit in (("clip_norm", clip_norm), ("clip_value", clip_value)):
            check("Trainer", name, limit, limit is None or (is_number(limit) and limit > 0), "above 0")
        check("Trainer", "precision", precision, precision == "float32", '"float32"')
        for name, given in (("augment", augment), ("metrics", metrics), ("callbacks", callbacks)):
            check("Trainer", name, given, not given, "left out, as this version does not support it")
        self.model, self.loss, self.optimizer, self.schedule = model, loss, optimizer, schedule
        self.clip_norm, self.clip_value = clip_norm, clip_value
        self.history: list[dict[str, float]] = []
        self._own_seed = None if seed is None else random.checked_seed(seed)
        self._split_seed: int | None = None
        self._shuffles = 0
        if device is not None:
            model.to(device)
        self._steps = Steps(model, Live(0))

    @property
    def device(self) -> str:
        return self.model.placement()[0].name

    @property
    def seed(self) -> int:
        return random.initial_seed() if self._own_seed is None else self._own_seed

    def _current_steps(self) -> Steps:
        """The recorded steps, made anew if the model has moved or has been replaced."""
        steps = self._steps
        if steps.model is not self.model or steps.runner.placement(self.model) != steps.placement:
            steps.raise_failure()
            steps = self._steps = Steps(self.model, steps.count)
        if steps.loss_function is not self.loss:
            steps.use_loss(self.loss)
        return steps

    def _train(self, arrays: Sequence[np.ndarray], source: Source, factor: float) -> Storage:
        steps = self._current_steps()
        update = Update(self.optimizer, factor, self.seed, self.clip_value, self.clip_norm)
        loss = steps.train(arrays, source, update)
        if not loss.backend.is_asynchronous or steps.count.value % _STEPS_BETWEEN_CHECKS == 0:
            steps.raise_failure()
        return loss

    def step(self, x: Any, y: Any) -> Tensor:
        """One update on one batch, in the model's present mode and at the optimizer's own rates.

        Returns the loss. On a GPU, reading it waits for the step, and raises its error if it failed.
        """
        batch = Arrays(x, y)
        expect(len(batch), "a batch with at least one sample", "none")
        loss = self._train(batch.arrays, batch, 1.0)
        return _QueuedLoss(loss, self._steps) if loss.backend.is_asynchronous else Tensor(loss)

    def evaluate(self, data: Any, batch_size: int = _EVALUATION_BATCH) -> dict[str, float]:
        """The mean `loss` over all samples, in evaluation mode, and for a classifier the `accuracy`."""
        check_batch_size(batch_size)
        return self._evaluate(_not_empty(data), batch_size)

    def _evaluate(self, source: Source, batch_size: int) -> dict[str, float]:
        steps = self._current_steps()
        steps.raise_failure()
        steps.evaluation_totals.clear()
        try:
            for start in range(0, len(source), batch_size):
                steps.evaluate(source.batch(slice(start, start + batch_size)), source)
        finally:
            steps.raise_failure()
        return steps.evaluation_totals.read()

    def fit(
        self,
        data: Any,
        *,
        epochs: int,
        batch_size: int = 128,
        validation: Any = None,
        shuffle: bool = True,
        run_dir: None = None,
        resume: bool = False,
    ) -> list[dict[str, float]]:
        """Trains for `epochs` more, and returns `history`: one dict for each epoch so far.

        `validation` is data, or a fraction of `data` to hold out, the same part in every call.
        """
        epochs = whole("Trainer.fit", "epochs", epochs)
        check_batch_size(batch_size)
        for name, given in (("run_dir", run_dir), ("resume", resume)):
            check("Trainer.fit", name, given, not given, "left out, as this version does not support it")
        source = _not_empty(data)
        training, held_out = self._split(source, validation)
        has_batch_norm = any(isinstance(module, BatchNorm) for module in self.model.modules())
        bounds = batch_bounds(len(training), batch_size, join_lone_sample=has_batch_norm)
        last_epoch = len(self.history) + epochs
        with self._prepared(source, training, held_out), deferred_interrupt() as deliver_interrupt:
            for epoch in range(epochs):
                began, progress = (
                    time.perf_counter(),
                    Progress(len(self.history) + 1, last_epoch, len(bounds)),
                )
                batches = self._batches(training, bounds, shuffle)
                factor = self._epoch(batches, training, (epoch, epochs), progress, deliver_interrupt)
                row = self._steps.training_totals.read()
                if held_out is not None:
                    row |= {f"val_{name}": x for name, x in self._evaluate(held_out, batch_size).items()}
                if "lr" in self.optimizer.param_groups[0]:
                    row["lr"] = self.optimizer.param_groups[0]["lr"] * factor
                self.history.append(row | {"seconds": time.perf_counter() - began})
                progress.report(self.history[-1])
        return list(self.history)

    @contextmanager
    def _prepared(self, source: Source, training: Source, held_out: Source | None) -> Iterator[None]:
        """Gets the model ready for a `fit`, and refuses what would only fail after some weights changed."""
        steps = self._current_steps()
        steps.raise_failure()
        first_step, unfitted = steps.count.value, empty_layers(self.model)
        modes = [] if self.model.training else [(module, module.training) for module in self.model.modules()]
        try:
            fit_statistics(self.model, training)
            if held_out is not None and _form(held_out) != _form(training):
                self._evaluate(Subset(held_out, np.arange(min(len(held_out), 2))), 2)
            steps.screen_labels([part for part in (source, held_out) if part is not None])
            if modes:
                self.model.train()
            yield
        except BaseException:
            if steps.count.value == first_step:  # Statistics of refused data would spoil the next attempt.
                for layer in unfitted:
                    layer.clear_statistics()
            raise
        finally:
            steps.screen_labels([])
            for module, was_training in modes:
                module.training = was_training

    def _split(self, source: Source, validation: Any) -> tuple[Source, Source | None]:
        if not is_number(validation):
            return source, None if validation is None else _not_empty(validation)
        if validation == 0:
            return source, None
        check("Trainer.fit", "validation", validation, 0 < validation < 1, "data, or a fraction below 1")
        if self._split_seed is None:  # Kept, so that reseeding never trains on what was held out.
            self._split_seed = self.seed
        kept, held = split_indices(source.first_target(), float(validation), self._split_seed)
        return Subset(source, kept), Subset(source, held)

    def _batches(self, source: Source, bounds: list[tuple[int, int]], shuffle: bool) -> list[np.ndarray]:
        """The samples in each batch of the next epoch."""
        order = np.arange(len(source))
        if shuffle:
            order = random.permutation(len(source), self.seed, self._shuffles, random.Purpose.SHUFFLE)
            self._shuffles += 1
        return [order[start:stop] for start, stop in bounds]

    def _epoch(
        self,
        batches: list[np.ndarray],
        source: Source,
        place: tuple[int, int],
        progress: Progress,
        deliver_interrupt: Callable[[], None],
    ) -> float:
        """Trains epoch `place[0]` of `place[1]`, and returns the schedule's last factor."""
        first, total = (len(batches) * epoch for epoch in place)
        steps, factor = self._current_steps(), 1.0
        steps.training_totals.clear()
        try:
            for done, picks in enumerate(batches):
                deliver_interrupt()
                factor = rate_factor(self.schedule, first + done, total)
                self._train(source.batch(picks), source, factor)
                progress.update(done + 1, steps.training_totals.read)
        finally:
            progress.close()
            steps.raise_failure()
        return factor


def _form(source: Source) -> list[tuple[tuple[int, ...], str]]:
    """The shape of each part of a sample, and its kind of number."""
    return [(array.shape, array.dtype.kind) for array in source.batch(slice(0, 1))]


def _not_empty(data: Any) -> Source:
    source = open_source(data)
    expect(len(source), "data with at least one sample", "none")
    return source


class _QueuedLoss(Tensor):
    """The loss of a step that the device may not have run yet."""

    def __init__(self, storage: Storage, steps: Steps) -> None:
        super().__init__(storage)
        self._steps = steps

    def numpy(self) -> np.ndarray:
        self._steps.raise_failure()
        return super().numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.numpy(), self.dtype, self.device)
