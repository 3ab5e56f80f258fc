"""The trainer: its settings, single steps, evaluation, and the way into a `fit`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dlcore import ranks
from dlcore.augment import Compose
from dlcore.compiler.claims import with_claim
from dlcore.compiler.signals import uninterrupted
from dlcore.compiler.storage import RuntimeScalar, Storage
from dlcore.context import context
from dlcore.data.batches import Arrays, Source, SubsetSource, open_source
from dlcore.data.matching import for_fit, for_model
from dlcore.data.preparation import attach, preparation_of
from dlcore.data.splits import batch_bounds, split_indices
from dlcore.errors import UsageError
from dlcore.nn.arguments import check, is_number, non_negative, whole
from dlcore.nn.module import Module
from dlcore.nn.runner import PRECISIONS, check_batch_size
from dlcore.nn.tree import placement_of, tensors_of
from dlcore.ops import random
from dlcore.ops.core import Device
from dlcore.ops.functions import tensor
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor
from dlcore.optim.optimizer import Optimizer
from dlcore.optim.schedules import Schedule, check_schedule
from dlcore.train.agreement import agree, weight_facts
from dlcore.train.callbacks import BestWeights, Callback
from dlcore.train.feeding import kept_on_device
from dlcore.train.identity import Fingerprint, argument_facts, data_facts, identify
from dlcore.train.interrupts import deferred_signals
from dlcore.train.loop import FitConfig, Loop
from dlcore.train.metrics import by_name
from dlcore.train.micro_batches import divide
from dlcore.train.modes import Modes, training_mode
from dlcore.train.past_training import PastTraining
from dlcore.train.progress import announce
from dlcore.train.run import Position, Run, RunState, shared_folder
from dlcore.train.standardizing import empty_layers, fit_statistics
from dlcore.train.steps import BatchSpec, Loss, Steps, Update
from dlcore.train.totals import Metrics

# On a GPU, how many steps may be queued before the host looks whether one has failed.
_STEPS_BETWEEN_CHECKS = 256
_DEFAULT_BATCH = 128


class Trainer:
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
        self.callbacks, self.augment = list(callbacks), augment
        self.model, self.loss, self.optimizer, self.schedule = model, loss, optimizer, schedule
        self.clip_norm, self.clip_value = clip_norm, clip_value
        self.metrics, self.micro_batch_size = metrics, micro_batch_size
        self.history: list[dict[str, float]] = []
        self._own_seed = None if seed is None else random.checked_seed(seed)
        self._split_seed: int | None = None
        self._index: int | None = None  # among the model's trainers: see `_draw_seed`
        self._has_noted_training = False
        self._shuffles = 0
        self._has_stepped = False
        self._visits: dict[Path, RunState] = {}
        # Those of the `fit` that is running.
        self.run_dir: Path | None = None
        self._position: Position | None = None
        if device is not None:
            model.to(device)
        self._precision = precision
        self._steps = self._new_steps(RuntimeScalar(0))

    @property
    def device(self) -> str:
        return placement_of(self.model)[0].name

    @property
    def seed(self) -> int:
        return random.initial_seed() if self._own_seed is None else self._own_seed

    @property
    def _draw_seed(self) -> int:
        """The seed of shuffles, masks and noise. Under the global seed, it is new for each trainer."""
        if self._index is None:
            self._index = (
                PastTraining(self.model, self.optimizer).trainer_count if self._own_seed is None else 0
            )
        return random.seed_for_trainer(self.seed, self._index)

    def _note_training(self) -> None:
        PastTraining(self.model, self.optimizer).add(self._index or 0, self._split_seed)
        self._has_noted_training = True

    @property
    def augment(self) -> Compose:
        return self._augment

    @augment.setter
    def augment(self, augment: Sequence[Any] | Compose) -> None:
        self._augment = Compose.of(augment)

    @property
    def precision(self) -> str:
        """The precision that was asked for. A device that lacks it computes in float32."""
        return self._precision

    @property
    def metrics(self) -> Metrics:
        """By their names in the history. To change them, assign a new list."""
        return dict(self._metrics)

    @metrics.setter
    def metrics(self, metrics: Any) -> None:
        self._metrics = by_name(metrics)

    def _new_steps(self, count: RuntimeScalar) -> Steps:
        backend = placement_of(self.model)[0]
        if self.precision in backend.precisions:
            return Steps(self.model, count, self.precision)
        announce(f'the device "{backend.name}" has no {self.precision}, so it trains in float32')
        return Steps(self.model, count, "float32")

    def _current_steps(self) -> Steps:
        """The recorded steps, made anew if the model has moved or has been replaced."""
        steps = self._steps
        if steps.model is not self.model or placement_of(self.model) != steps.placement:
            steps.raise_failure()
            steps = self._steps = self._new_steps(steps.count)
        if steps.loss_function is not self.loss:
            steps.use_loss(self.loss)
        if steps.augment is not self._augment:
            steps.use_augment(self._augment)
        if steps.metrics is not self._metrics:
            steps.use_metrics(self._metrics)
        return steps

    def _form(self, source: Source, samples: int) -> BatchSpec:
        job = ranks.job()
        place = (job.rank, job.count) if job else (0, 1)
        return BatchSpec(
            source.input_count, source.target_is_tuple, divide(samples, self.micro_batch_size, *place)
        )

    def _agree(self, call: str, arguments: Fingerprint, batch_size: int) -> None:
        fixed, adjustable = identify(self, arguments, batch_size)
        kind = "the kind of device (each rank needs a GPU of its own, unless none has one)"
        place = {kind: self.device.partition(":")[0], "the step": str(self._steps.done)}
        agree(call, fixed | adjustable | place | weight_facts(self.model))

    def _train(self, arrays: Sequence[np.ndarray], batch_spec: BatchSpec, factor: float) -> Storage:
        grad_enabled = context.grad_enabled
        try:
            return with_claim(True, Trainer._tensors, self, self._update, arrays, batch_spec, factor)
        finally:
            context.grad_enabled = grad_enabled  # A second Ctrl-C can cut the end of a `no_grad` block short.

    def _tensors(self) -> list[Tensor]:
        return [*tensors_of(self.model), *self.optimizer.parameters()]

    def _update(self, arrays: Sequence[np.ndarray], batch_spec: BatchSpec, factor: float) -> Storage:
        steps = self._current_steps()
        update = Update(self.optimizer, factor, self._draw_seed, self.clip_value, self.clip_norm)
        loss = steps.train(arrays, batch_spec, update)
        is_cheap = not loss.backend.is_asynchronous or steps.recent_steps.is_split
        if is_cheap or steps.count.value % _STEPS_BETWEEN_CHECKS == 0:
            steps.raise_failure()
        if not self._has_noted_training:
            self._note_training()
        return loss

    def step(self, x: Any, y: Any) -> Tensor:
        """One update on one batch, in the model's present mode and at the optimizer's own rates.

        Returns the loss. On a GPU, reading it waits for the step, and raises its error if it failed.
        Ctrl-C and other signals take effect when the step has ended.
        """
        return uninterrupted(self._step, Arrays(x, y))

    def _step(self, batch: Arrays) -> Tensor:
        expect(len(batch), "a batch with at least one sample", "none")
        batch_spec = self._form(batch, len(batch))
        if ranks.job() is None:
            return self._as_loss(self._train(batch.arrays, batch_spec, 1.0))
        with ranks.together():
            if self._has_stepped:  # Checksums of the weights would take longer than the step.
                agree("step", {"the batch": str([array.shape for array in batch.arrays])})
            else:
                self._agree("step", data_facts("batch's", batch), len(batch))
            self._has_stepped = True
            loss = self._train(batch.batch(batch_spec.own(np.arange(len(batch)))), batch_spec, 1.0)
            self._steps.raise_failure()  # Now, with all ranks here: only some may read the loss.
            return Tensor(loss)

    def _as_loss(self, loss: Storage) -> Tensor:
        return _QueuedLoss(loss, self._steps) if loss.backend.is_asynchronous else Tensor(loss)

    def evaluate(self, data: Any, batch_size: int = _DEFAULT_BATCH) -> dict[str, Any]:
        """In evaluation mode: the mean `loss`, a classifier's `accuracy`, and the `metrics`."""
        check_batch_size(batch_size)
        with ranks.together():
            source = for_model(self.model, _not_empty(data))
            if ranks.job():
                self._agree("evaluate", data_facts("evaluation", source), batch_size)
            return self._evaluate(source, batch_size)

    def _evaluate(self, source: Source, batch_size: int) -> dict[str, Any]:
        return with_claim(False, tensors_of, self.model, self._scores, source, batch_size)

    def _scores(self, source: Source, batch_size: int) -> dict[str, Any]:
        batch_size = min(batch_size, self.micro_batch_size or batch_size)
        steps = self._current_steps()
        steps.raise_failure()
        steps.evaluation_totals.clear()
        bounds = batch_bounds(len(source), batch_size, join_lone_sample=False)
        parts = [np.arange(start, stop) for start, stop in bounds]
        forms = {size: self._form(source, size) for size in set(map(len, parts))}
        try:
            with closing(source.batches(forms[len(indices)].own(indices) for indices in parts)) as batches:
                for indices, arrays in zip(parts, batches, strict=True):
                    steps.evaluate(arrays, forms[len(indices)])
        finally:
            steps.raise_failure()
        return steps.evaluation_totals.read(steps.metrics)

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
            arguments = argument_facts(source, validation, epochs, shuffle) if is_identified else {}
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
                course = FitConfig(training, held_out, epochs, shuffle, checkpoint_seconds)
                Loop(self, course, position, run, interruptions).finish()
        return list(self.history)

    def stop(self) -> None:
        """Ends the running `fit` after the present step, as if the epoch were whole and the last."""
        if self._position is None:
            raise UsageError("no fit is running, so there is none to stop")
        self._position.is_stopping = True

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
            if held_out is not None and _sample_form(held_out) != _sample_form(training):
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


def _sample_form(source: Source) -> list[tuple[tuple[int, ...], str]]:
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
