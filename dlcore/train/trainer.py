"""Defines `Trainer`, which checks its arguments and provides `step`, `evaluate` and `fit`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dlcore import ranks
from dlcore.augment import Compose
from dlcore.compiler.signals import uninterrupted
from dlcore.data.batches import Arrays, Source, SubsetSource, open_source
from dlcore.data.matching import for_fit, for_model
from dlcore.data.preparation import attach, preparation_of
from dlcore.data.splits import split_indices
from dlcore.nn.arguments import check, is_number, non_negative, whole
from dlcore.nn.module import Module
from dlcore.nn.runner import PRECISIONS, check_batch_size
from dlcore.ops import random
from dlcore.ops.core import Device
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor
from dlcore.optim.optimizer import Optimizer
from dlcore.optim.schedules import Schedule, check_schedule
from dlcore.train.agreement import agree, weight_fingerprint
from dlcore.train.callbacks import BestWeights, Callback
from dlcore.train.feeding import kept_on_device
from dlcore.train.identity import Fingerprint, argument_fingerprint, data_fingerprint, identify
from dlcore.train.interrupts import deferred_signals
from dlcore.train.loop import FitConfig, Loop
from dlcore.train.modes import Modes, training_mode
from dlcore.train.past_training import PastTraining
from dlcore.train.run import Run, shared_folder
from dlcore.train.standardizing import empty_layers, fit_statistics
from dlcore.train.state import Position, TrainState
from dlcore.train.steps import Loss

_DEFAULT_BATCH = 128


class Trainer(TrainState):
    """Trains a model. Each step is recorded as one fused program, which later steps replay.

    `loss` is any callable of (output, target) that returns the batch mean. `schedule` takes the progress
    of a `fit`, from 0 to 1, and gives a factor on each group's rate. With `device`, the model moves there.
    With `micro_batch_size`, a batch runs in parts of at most so many samples, whose gradients add up.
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
        augment: Sequence[Any] | Compose = (),
        metrics: Any = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        precision: str = "float32",
        callbacks: Sequence[Callback] = (),
        micro_batch_size: int | None = None,
    ) -> None:
        check("Trainer", "model", model, isinstance(model, Module), "a dlcore.nn.Module")
        is_function = callable(loss) and not isinstance(loss, type)
        check("Trainer", "loss", loss, is_function, "a function, or an instance such as nn.MSELoss()")
        check("Trainer", "optimizer", optimizer, isinstance(optimizer, Optimizer), "from dlcore.optim")
        check_schedule("Trainer", "schedule", schedule)
        for name, limit in (("clip_norm", clip_norm), ("clip_value", clip_value)):
            check("Trainer", name, limit, limit is None or (is_number(limit) and limit > 0), "above 0")
        check("Trainer", "precision", precision, precision in PRECISIONS, f"one of {', '.join(PRECISIONS)}")
        if micro_batch_size is not None:
            whole("Trainer", "micro_batch_size", micro_batch_size)
        are_callbacks = isinstance(callbacks, Sequence) and all(isinstance(c, Callback) for c in callbacks)
        check(
            "Trainer", "callbacks", callbacks, are_callbacks, "a list of dlcore.callbacks.Callback instances"
        )
        self.model, self.loss, self.optimizer, self.schedule = model, loss, optimizer, schedule
        self.callbacks, self.augment, self.metrics = list(callbacks), augment, metrics
        self.clip_norm, self.clip_value, self.micro_batch_size = clip_norm, clip_value, micro_batch_size
        own_seed = None if seed is None else random.checked_seed(seed)
        if device is not None:
            model.to(device)
        super().__init__(own_seed, precision)

    def _agree(self, call: str, arguments: Fingerprint, batch_size: int) -> None:
        fixed, adjustable = identify(self, arguments, batch_size)
        kind = "the kind of device (each rank needs a GPU of its own, unless none has one)"
        place = {kind: self.device.partition(":")[0], "the step": str(self._steps.done)}
        agree(call, fixed | adjustable | place | weight_fingerprint(self.model))

    def step(self, x: Any, y: Any) -> Tensor:
        """Runs one update on one batch, in the model's present mode and at the optimizer's own rates.

        Returns the loss. On a GPU, reading it waits for the step, and raises its error if it failed.
        Ctrl-C and other signals take effect when the step has ended.
        """
        return uninterrupted(self._step, Arrays(x, y))

    def _step(self, batch: Arrays) -> Tensor:
        expect(len(batch), "a batch with at least one sample", "none")
        batch_spec = self._batch_spec(batch, len(batch))
        if ranks.job() is None:
            return self._as_loss(self._train(batch.arrays, batch_spec, 1.0))
        with ranks.together():
            if self._has_stepped:  # Checksums of the weights would take longer than the step.
                agree("step", {"the batch": str([array.shape for array in batch.arrays])})
            else:
                self._agree("step", data_fingerprint("batch's", batch), len(batch))
            self._has_stepped = True
            loss = self._train(batch.batch(batch_spec.own(np.arange(len(batch)))), batch_spec, 1.0)
            self._steps.raise_failure()  # Now, with all ranks here: only some may read the loss.
            return Tensor(loss)

    def evaluate(self, data: Any, batch_size: int = _DEFAULT_BATCH) -> dict[str, Any]:
        """Returns the mean `loss`, a classifier's `accuracy` and the `metrics`, in evaluation mode."""
        check_batch_size(batch_size)
        with ranks.together():
            source = for_model(self.model, _not_empty(data))
            if ranks.job():
                self._agree("evaluate", data_fingerprint("evaluation", source), batch_size)
            return self._evaluate(source, batch_size)

    def fit(
        self,
        data: Any,
        *,
        epochs: int,
        batch_size: int | None = None,
        validation: Any = None,
        shuffle: bool = True,
        run_dir: str | PathLike[str] | None = None,
        resume: bool = False,
        checkpoint_seconds: float = 180.0,
    ) -> list[dict[str, float]]:
        """Trains for `epochs` more, and returns `history`: one dict for each epoch so far.

        `batch_size` is 128, or that of the run which is resumed. `validation` is data, or a fraction of
        `data` to hold out, the same part in every call.

        With `run_dir`, a checkpoint goes there after each epoch, every `checkpoint_seconds`, and on Ctrl-C,
        SIGTERM or an error. `resume` goes on from the last one, with the very next batch.
        """
        epochs = whole("Trainer.fit", "epochs", epochs)
        position = Position(_DEFAULT_BATCH if batch_size is None else batch_size)
        check_batch_size(position.batch_size)
        check("Trainer.fit", "run_dir", run_dir, isinstance(run_dir, str | PathLike | None), "a path")
        check("Trainer.fit", "run_dir", run_dir, run_dir is not None or not resume, "a folder to resume from")
        non_negative("Trainer.fit", "checkpoint_seconds", checkpoint_seconds)
        source, validation = _not_empty(data), _checked_validation(validation)
        self._current_steps().raise_failure()
        self._has_noted_training = False
        with ExitStack() as stack:
            stack.enter_context(ranks.together())
            stack.enter_context(self._fitting())
            is_identified = run_dir is not None or ranks.job()
            arguments = argument_fingerprint(source, validation, epochs, shuffle) if is_identified else {}
            if ranks.job():
                place = {"run_dir": str(run_dir is not None), "resume": str(bool(resume))}
                self._agree("fit", arguments | place, position.batch_size)
            run = None
            if run_dir is not None:
                self.run_dir = ranks.on_first(Path(run_dir).expanduser().resolve)
                run = Run(self, stack.enter_context(shared_folder(self.run_dir)), arguments)
                with deferred_signals(with_termination=False):
                    position = run.enter(resume, batch_size, position)
            self._position = position
            for callback in self.callbacks:
                if isinstance(callback, BestWeights):  # Not in a hook, since a finished fit calls none.
                    callback._follow(self.model, source, validation)
            if not position.is_finished:
                training, held_out = stack.enter_context(self._prepared(source, validation))
                for callback in self.callbacks:
                    modes = Modes.of(self.model)
                    callback.on_fit_begin(self)
                    modes.undo_eval(self.model)
            if run is not None:
                run.finish_restoring()
            if not position.is_finished:
                interruptions = stack.enter_context(deferred_signals(with_termination=run is not None))
                may_change = not all(type(c).__module__.startswith("dlcore.") for c in self.callbacks)
                training, held_out = stack.enter_context(
                    kept_on_device(self._current_steps().placement, training, held_out, may_change)
                )
                config = FitConfig(training, held_out, epochs, shuffle, checkpoint_seconds)
                Loop(self, config, position, run, interruptions).finish()
        return list(self.history)

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        try:
            with training_mode(self.model):
                yield
        finally:
            self.run_dir = self._position = None

    @contextmanager
    def _prepared(
        self, source: Source, validation: Source | float | None
    ) -> Iterator[tuple[Source, Source | None]]:
        """Gets the model ready for a `fit`, and refuses what would only fail after some weights changed."""
        steps = self._current_steps()
        first_step, unfitted = steps.count.value, empty_layers(self.model)
        preparation = preparation_of(self.model)
        try:
            training, held_out = for_fit(self.model, *self._split(source, validation))
            fit_statistics(self.model, training)
            if held_out is not None and _sample_spec(held_out) != _sample_spec(training):
                self._evaluate(SubsetSource(held_out, np.arange(min(len(held_out), 2))), 2)
            steps.screen_labels([part for part in (source, held_out) if part is not None])
            yield training, held_out
        except BaseException:
            if steps.count.value == first_step:  # Statistics of refused data would spoil the next attempt.
                attach(self.model, preparation)
                for layer in unfitted:
                    layer.clear_statistics()
            raise
        finally:
            steps.screen_labels([])

    def _split(self, source: Source, validation: Source | float | None) -> tuple[Source, Source | None]:
        if not isinstance(validation, float):
            return source, validation
        if self._split_seed is None:  # Kept, so that reseeding never trains on what was held out.
            inherited = PastTraining(self.model, self.optimizer).split_seed
            self._split_seed = self.seed if inherited is None else inherited
        groups = None if source.origin is None else source.origin.groups
        kept, held = split_indices(source.first_target(), validation, self._split_seed, groups)
        return SubsetSource(source, kept), SubsetSource(source, held)


def _checked_validation(validation: Any) -> Source | float | None:
    if not is_number(validation):
        return None if validation is None else _not_empty(validation)
    check("Trainer.fit", "validation", validation, 0 <= validation < 1, "data, or a fraction below 1")
    return float(validation) or None


def _sample_spec(source: Source) -> list[tuple[tuple[int, ...], str]]:
    """Returns the shape and the dtype kind of each part of a sample."""
    return [(array.shape, array.dtype.kind) for array in source.batch(slice(0, 1))]


def _not_empty(data: Any) -> Source:
    source = open_source(data)
    expect(len(source), "data with at least one sample", "none")
    return source
