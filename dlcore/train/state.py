"""Holds the state that the training loop advances and a checkpoint keeps, and runs one step or evaluation."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlcore import ranks
from dlcore.augment import Compose
from dlcore.compiler.claims import with_claim
from dlcore.compiler.storage import RuntimeScalar, Storage
from dlcore.context import context
from dlcore.data.batches import Source
from dlcore.data.splits import batch_bounds
from dlcore.errors import UsageError
from dlcore.nn.module import Module
from dlcore.nn.tree import placement_of, tensors_of
from dlcore.ops import random
from dlcore.ops.functions import tensor
from dlcore.ops.tensor import Tensor
from dlcore.optim.optimizer import Optimizer
from dlcore.optim.schedules import Schedule
from dlcore.train.metrics import by_name
from dlcore.train.micro_batches import divide
from dlcore.train.past_training import PastTraining
from dlcore.train.progress import announce
from dlcore.train.steps import BatchSpec, Loss, Steps, Update
from dlcore.train.totals import Metrics

# On a GPU, how many steps may be queued before the host looks whether one has failed.
_STEPS_BETWEEN_CHECKS = 256


@dataclass
class Position:
    """Records how far a `fit` has come. It counts samples, so that it holds for any batch size."""

    batch_size: int
    epoch: int = 0
    samples: int = 0
    shuffle: tuple[int, int] | None = None  # the seed and the number of this epoch's order
    seconds: float = 0.0
    rate_factor: float = 1.0
    is_stopping: bool = False
    is_finished: bool = False


class RunState(NamedTuple):
    """Records a trainer's last `fit` in a run folder."""

    call: int
    batch_size: int
    finished_as: Any  # the `RunIdentity` of that call, if it finished


class TrainState:
    """Holds a `Trainer`'s state between two steps: its model, settings, counters and compiled steps."""

    model: Module
    loss: Loss
    optimizer: Optimizer
    schedule: Schedule | None
    callbacks: list[Any]
    clip_norm: float | None
    clip_value: float | None
    micro_batch_size: int | None

    def __init__(self, seed: int | None, precision: str) -> None:
        self.history: list[dict[str, float]] = []
        self._own_seed = seed
        self._split_seed: int | None = None
        self._index: int | None = None  # among the model's trainers: see `_draw_seed`
        self._has_noted_training = False
        self._shuffles = 0
        self._has_stepped = False
        self._run_states: dict[Path, RunState] = {}
        # These two are set only while a `fit` is running.
        self.run_dir: Path | None = None
        self._position: Position | None = None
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
        """The metrics, under their names in the history. To change them, assign a new list."""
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
        """Returns the compiled steps, which are rebuilt if the model has moved or has been replaced."""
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

    def _batch_spec(self, source: Source, samples: int) -> BatchSpec:
        job = ranks.job()
        place = (job.rank, job.count) if job else (0, 1)
        return BatchSpec(
            source.input_count, source.target_is_tuple, divide(samples, self.micro_batch_size, *place)
        )

    def _train(self, arrays: Sequence[np.ndarray], batch_spec: BatchSpec, factor: float) -> Storage:
        grad_enabled = context.grad_enabled
        try:
            return with_claim(True, TrainState._tensors, self, self._update, arrays, batch_spec, factor)
        finally:
            context.grad_enabled = grad_enabled  # A second Ctrl-C can cut the end of a `no_grad` block short.

    def _tensors(self) -> list[Tensor]:
        return [*tensors_of(self.model), *self.optimizer.parameters()]

    def _update(self, arrays: Sequence[np.ndarray], batch_spec: BatchSpec, factor: float) -> Storage:
        if context.tracer is not None:  # The check of the update must see the present weights.
            context.tracer.run_deferred()
        steps = self._current_steps()
        update = Update(self.optimizer, factor, self._draw_seed, self.clip_value, self.clip_norm)
        loss = steps.train(arrays, batch_spec, update)
        is_cheap = not loss.backend.is_asynchronous or steps.recent_steps.is_split
        if is_cheap or steps.count.value % _STEPS_BETWEEN_CHECKS == 0:
            steps.raise_failure()
        if not self._has_noted_training:
            self._note_training()
        return loss

    def _as_loss(self, loss: Storage) -> Tensor:
        return _QueuedLoss(loss, self._steps) if loss.backend.is_asynchronous else Tensor(loss)

    def _evaluate(self, source: Source, batch_size: int) -> dict[str, Any]:
        return with_claim(False, tensors_of, self.model, self._scores, source, batch_size)

    def _scores(self, source: Source, batch_size: int) -> dict[str, Any]:
        batch_size = min(batch_size, self.micro_batch_size or batch_size)
        steps = self._current_steps()
        steps.raise_failure()
        steps.evaluation_totals.clear()
        bounds = batch_bounds(len(source), batch_size, join_lone_sample=False)
        parts = [np.arange(start, stop) for start, stop in bounds]
        specs = {size: self._batch_spec(source, size) for size in set(map(len, parts))}
        try:
            with closing(source.batches(specs[len(indices)].own(indices) for indices in parts)) as batches:
                for indices, arrays in zip(parts, batches, strict=True):
                    steps.evaluate(arrays, specs[len(indices)])
        finally:
            steps.raise_failure()
        return steps.evaluation_totals.read(steps.metrics)

    def stop(self) -> None:
        """Ends the running `fit` after the present step, as if the epoch were whole and the last."""
        if self._position is None:
            raise UsageError("no fit is running, so there is none to stop")
        self._position.is_stopping = True


class _QueuedLoss(Tensor):
    """Holds the loss of a queued step. Reading it waits for the device, and raises if the step failed."""

    def __init__(self, storage: Storage, steps: Steps) -> None:
        super().__init__(storage)
        self._steps = steps

    def numpy(self) -> np.ndarray:
        self._steps.raise_failure()
        return super().numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.numpy(), self.dtype, self.device)
