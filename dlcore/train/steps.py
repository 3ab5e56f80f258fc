"""Runs one batch of training or of evaluation as a compiled program."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dlcore import ranks
from dlcore.augment import Compose
from dlcore.compiler.failure_flag import FailureFlag
from dlcore.compiler.jit import Jit, Results
from dlcore.compiler.signals import uninterrupted
from dlcore.compiler.storage import RuntimeScalar, Storage
from dlcore.context import context
from dlcore.data.batches import Source
from dlcore.errors import DivergenceError, UsageError
from dlcore.nn.guards import ModelGuards, guards_for
from dlcore.nn.loss_calls import observing_losses
from dlcore.nn.module import Module
from dlcore.nn.runner import evaluating, host_arrays, replay_batch, run_batch
from dlcore.nn.tree import placement_of
from dlcore.ops import autograd, random
from dlcore.ops.core import apply
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.hooks import AfterAccumulation
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor
from dlcore.optim.optimizer import Optimizer
from dlcore.train.gradients import checked_and_clipped, gradients_of, note_root, with_inner_gradients
from dlcore.train.labels import check_labels, labels_at_hand
from dlcore.train.loss_terms import LossSplitter, Term
from dlcore.train.metrics import Metric
from dlcore.train.micro_batches import MicroBatchPlan, Pooled
from dlcore.train.recent_steps import RecentSteps
from dlcore.train.rollback import Rollback
from dlcore.train.scoring import scores_and_labels
from dlcore.train.taints import INPUT, OUTPUT, TARGET, taint
from dlcore.train.totals import Metrics, Totals
from dlcore.train.update_check import UpdateCheck

type Loss = Callable[[Any, Any], Tensor]
type Outputs = tuple[list[Tensor], None]
type Grads = dict[Tensor, Tensor]


class Update(NamedTuple):
    """Holds the trainer's settings for one step."""

    optimizer: Optimizer
    rate_factor: float
    seed: int
    clip_value: float | None
    clip_norm: float | None


class BatchSpec(NamedTuple):
    """Says which arrays of a batch are inputs and targets, and how it splits into micro-batches."""

    input_count: int
    target_is_tuple: bool
    micro_batch_plan: MicroBatchPlan | None

    def own(self, indices: np.ndarray) -> np.ndarray:
        """Returns the indices of the samples that this rank runs."""
        return indices if self.micro_batch_plan is None else self.micro_batch_plan.own(indices)


class Steps:
    """Owns a model's compiled steps on one device, with the totals and the failure flag that they write."""

    def __init__(self, model: Module, count: RuntimeScalar, precision: str) -> None:
        self.model, self.count = model, count
        self.loss_function: Any = None
        self._splitter = LossSplitter(None)
        self.augment = Compose()
        self.metrics: Metrics = {}
        self.training_metrics: Metrics = {}
        self.jit, self.precision = Jit(), precision
        self.placement = backend, floats = placement_of(model)
        self.failure_flag = FailureFlag(backend, count)
        self.recent_steps, self.update_check = RecentSteps(self.failure_flag.step_log), UpdateCheck(model)
        self.training_totals, self.evaluation_totals = Totals(backend, floats), Totals(backend, floats)
        self._seed, self._clip_value, self._clip_norm = (
            RuntimeScalar(0),
            RuntimeScalar(0.0),
            RuntimeScalar(0.0),
        )
        self._unchecked_labels: list[np.ndarray] = []

    @property
    def done(self) -> int:
        """The number of steps so far, queued ones included."""
        return int(self.count.value)

    def use_loss(self, loss_function: Loss) -> None:
        if isinstance(loss_function, Module):
            loss_function.to(*self.placement)
        self.loss_function, self._splitter = loss_function, LossSplitter(loss_function)
        self.jit.forget_replays()

    def use_augment(self, augment: Compose) -> None:
        self.augment = augment
        self.jit.forget_replays()

    def screen_labels(self, sources: list[Source]) -> None:
        """Makes the next step check all labels in `sources`, once its output shows the number of classes."""
        self._unchecked_labels = labels_at_hand(self.loss_function, sources)
        if self._unchecked_labels:
            self.jit.forget_replays()  # A replay would skip the check.

    def use_metrics(self, metrics: Metrics) -> None:
        self.metrics = metrics
        # Only numbers have a place in the history.
        self.training_metrics = {k: m for k, m in metrics.items() if getattr(m, "is_one_number", True)}
        self.jit.forget_replays()

    def train(self, arrays: Sequence[np.ndarray], batch_spec: BatchSpec, update: Update) -> Storage:
        """Runs one update, and returns the loss."""
        optimizer, rate_factor, self._seed.value, clip_value, clip_norm = update
        batch = host_arrays(self.placement, arrays)
        self.recent_steps.begin(self.done, batch, batch_spec.input_count)
        self._clip_value.value, self._clip_norm.value = float(clip_value or 0), float(clip_norm or 0)
        if optimizer.has_own_step:
            return self._train_with_own_step(batch, batch_spec, update)
        settings = optimizer.refresh(rate_factor), self.update_check.begin_step(optimizer)
        key = batch_spec, settings, clip_value is None, clip_norm is None
        results = replay_batch(self.jit, batch, key)
        if results is None:

            def step(tensors: list[Tensor]) -> Outputs:
                loss, backward = self._forward(tensors, batch_spec, update)
                context.tracer.defer(lambda: self.update_check.record_update(optimizer, backward()), None)
                return [loss], None

            with context.using(grad_enabled=True, random_stream=random.Stream(self._seed, self.count)):
                results = self._trace(step, batch, batch_spec, key, self._guards())
        self.update_check.end_step(optimizer)
        self.count.value += 1
        return results[0][0]

    def _train_with_own_step(self, batch: list[np.ndarray], batch_spec: BatchSpec, update: Update) -> Storage:
        """Runs a step with the user's own `Optimizer.step`, called only after the gradient check."""
        grads: dict[Tensor, Tensor] = {}
        rollback = Rollback(self.model)

        def step(tensors: list[Tensor]) -> Outputs:
            loss, backward = self._forward(tensors, batch_spec, update)
            grads.update(backward())
            rollback.keep_recorded_writes()
            return [loss], None

        with context.using(grad_enabled=True, random_stream=random.Stream(self._seed, self.count)):
            (loss,), _ = self._trace(step, batch, batch_spec, None, None)
        self.raise_failure()
        with rollback.on_failure(update.optimizer, self.done):
            update.optimizer.step_with(grads, update.rate_factor)
        self.count.value += 1
        return loss

    def evaluate(self, arrays: Sequence[np.ndarray], batch_spec: BatchSpec) -> None:
        batch = host_arrays(self.placement, arrays)

        def step(tensors: list[Tensor]) -> Outputs:
            for part, shard in (
                batch_spec.micro_batch_plan.cut(tensors) if batch_spec.micro_batch_plan else [(tensors, None)]
            ):
                with context.using(shard=shard):
                    self._loss(part, batch_spec, is_training=False)
            return [], None

        def record() -> None:
            with evaluating():
                self._trace(step, batch, batch_spec, batch_spec, self._guards())

        if replay_batch(self.jit, batch, batch_spec) is None:
            uninterrupted(record)

    def raise_failure(self) -> None:
        """Waits for the device, and raises the error of the first failed step.

        Later steps changed nothing.
        """
        try:
            if (failure := self.failure_flag.take_failure()) is not None:
                self.count.value, error = failure
                if isinstance(error, DivergenceError):
                    with ranks.alone():  # Each rank looks at its own samples.
                        error = self.recent_steps.explained(
                            failure[0], error, self.model, partial(host_arrays, self.placement)
                        )
                raise error
        finally:
            self.recent_steps.clear()

    def _guards(self) -> ModelGuards | None:
        is_fixed = all(isinstance(metric, Metric) for metric in self.metrics.values())
        return (
            guards_for(self.model, self.loss_function, self.augment, tracks_gradients=True)
            if is_fixed
            else None
        )

    def _trace(
        self,
        step: Callable[[list[Tensor]], Outputs],
        batch: list[np.ndarray],
        batch_spec: BatchSpec,
        key: Hashable,
        guards: ModelGuards | None,
    ) -> Results:
        call = self.jit, self.model, self.placement, step, batch, batch_spec.input_count, key, guards
        return run_batch(*call, failure_flag=self.failure_flag, precision=self.precision)

    def _forward(
        self, tensors: list[Tensor], batch_spec: BatchSpec, update: Update
    ) -> tuple[Tensor, Callable[[], Grads]]:
        """Returns the batch's loss, and a function that records the backward pass for its gradients."""
        micro_batch_plan, params = batch_spec.micro_batch_plan, update.optimizer.parameters()
        if micro_batch_plan is None:
            (loss, *_), inner = with_inner_gradients(params, self._loss, tensors, batch_spec, True)
            note_root(loss)
            return loss, lambda: self._checked(loss, gradients_of(loss, onto=inner), update)
        pooled = Pooled()
        for (part, shard), fraction in zip(
            micro_batch_plan.cut(tensors), micro_batch_plan.fractions, strict=True
        ):
            pooled.run_backward()
            with context.using(shard=shard):
                (_, terms, (table, *factors)), inner = with_inner_gradients(
                    params, self._loss, part, batch_spec, True
                )
            pooled.add(terms, table, factors)
            pooled.add_inner(inner, fraction)
        shared = [p for p in params if p.requires_grad] if micro_batch_plan.has_ranks else []
        loss, gradients = pooled.finish(shared)
        return loss, lambda: self._checked(loss, gradients(), update)

    def _loss(
        self, tensors: list[Tensor], batch_spec: BatchSpec, is_training: bool
    ) -> tuple[Tensor, list[Term], list[Tensor]]:
        """Adds a batch to the totals. Returns its loss, the terms of that, and what `Totals.add` returned."""
        inputs, targets = tensors[: batch_spec.input_count], tensors[batch_spec.input_count :]
        if is_training:
            inputs, targets = self.augment.batch(inputs, targets)
        targets = [Tensor(x._storage) for x in targets]  # No views of the whole batch: see `LossCall`.
        target = tuple(targets) if batch_spec.target_is_tuple else targets[0]
        taint(inputs, INPUT)
        taint(targets, TARGET)
        with observing_losses(is_training) as calls:
            output = self.model(*inputs)
            in_forward = len(calls)  # Losses inside `forward` may be auxiliary, so accuracy ignores them.
            taint(output, OUTPUT)
            loss = self.loss_function(output, target)
        expect(isinstance(loss, Tensor), "the loss function to return a tensor", type(loss).__name__)
        if loss.numel() != 1:
            raise UsageError(f"expected the loss to be one number, the batch mean, got shape {loss.shape}")
        while self._unchecked_labels:
            check_labels(self.loss_function, self._unchecked_labels.pop(0), output)
        totals = self.training_totals if is_training else self.evaluation_totals
        scored, samples = scores_and_labels(output, target, calls[in_forward:]), len(inputs[0])
        metrics = self.training_metrics if is_training else self.metrics
        totals.add_metrics(metrics, output, target, scored, inputs[0])
        if batch_spec.target_is_tuple:  # With several targets, `accuracy` is undefined.
            scored = None
        terms = self._splitter.split(loss, calls, targets, samples)
        return (
            loss,
            terms,
            totals.add(terms, scored, samples, is_training and batch_spec.micro_batch_plan is not None),
        )

    def _checked(self, loss: Tensor, found: Grads, update: Update) -> Grads:
        """Returns the checked and clipped gradients of the optimizer's parameters that the loss uses."""
        params = [param for param in update.optimizer.parameters() if param in found]
        if not params:
            raise UsageError(
                "the loss depends on no parameter that the optimizer can update: is the whole model frozen, "
                "or was the optimizer made for another model?"
            )
        clip_value = None if update.clip_value is None else self._clip_value
        clip_norm = None if update.clip_norm is None else self._clip_norm
        operands = loss, clip_value, clip_norm, *map(found.pop, params)
        self._warn_of_missing([leaf for leaf in found if leaf.is_parameter])
        if any(type(hook) is AfterAccumulation for p in params for hook in (p._hooks or {}).values()):
            raise UsageError(
                "a Trainer fills in no `grad`, so it cannot call post-accumulate hooks: use register_hook"
            )
        with no_grad():
            for leaf, grad in found.items():
                if not leaf.is_parameter:
                    autograd.accumulate(leaf, grad)
        assert context.tracer is not None
        context.tracer.update_start = len(context.tracer.calls)  # Later shapes do not depend on the batch.
        with no_grad():
            _, *grads = apply(checked_and_clipped, operands)
        return dict(zip(params, grads, strict=True))

    def _warn_of_missing(self, params: list[Tensor]) -> None:
        if params:
            names: dict[Tensor, str] = {param: name for name, param in self.model.named_parameters()}
            listed = [name for param, name in names.items() if param in set(params)]
            listed += [f"one of shape {p.shape} outside model.parameters()" for p in params if p not in names]
            warnings.warn(
                f"the optimizer lacks these trainable parameters, so they will not change: "
                f"{', '.join(listed)}. Give them to it, or freeze them",
                stacklevel=2,
            )
