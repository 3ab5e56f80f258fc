"""One batch of training or of evaluation, as a recorded program."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlcore.errors import DivergenceError, UsageError
from dlcore.nn.module import Module
from dlcore.nn.runner import Runner, evaluating, is_built_in
from dlcore.ops import random
from dlcore.ops.autograd import enable_grad, no_grad
from dlcore.ops.core import apply
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor
from dlcore.optim.optimizer import Optimizer
from dlcore.program.guard import Guard
from dlcore.program.replay import Recorded
from dlcore.program.storage import Live, Storage
from dlcore.train.gradients import checked_and_clipped
from dlcore.train.metrics import Totals

Loss = Callable[[Any, Any], Tensor]


class Steps:
    """A model's recorded steps on the device where it now is, with the totals and the guard that they write."""

    def __init__(self, model: Module, count: Live) -> None:
        self.model, self.count = model, count
        self.runner = Runner()
        self.placement = backend, floats = model.placement()
        self.guard = Guard(backend, count)
        self.training_totals, self.evaluation_totals = Totals(backend, floats), Totals(backend, floats)
        self._seed, self._clip_value, self._clip_norm = Live(0), Live(0.0), Live(0.0)

    def train(
        self,
        arrays: Sequence[Any],
        layout: tuple[int, bool],
        loss_function: Loss,
        optimizer: Optimizer,
        rate_factor: float,
        seed: int,
        clip_value: float | None,
        clip_norm: float | None,
    ) -> Storage:
        """One update. `layout` is how many of the arrays are inputs, and whether the target is a tuple."""
        batch = self.runner.host_arrays(self.model, arrays)
        self._seed.value = seed
        self._clip_value.value, self._clip_norm.value = float(clip_value or 0), float(clip_norm or 0)
        key = layout, loss_function, optimizer.refresh(rate_factor), clip_value is None, clip_norm is None
        results = self.runner.replayer.replay(batch, key)
        if results is None:
            clips = (
                None if clip_value is None else self._clip_value,
                None if clip_norm is None else self._clip_norm,
            )

            def step(tensors: list[Tensor]) -> Recorded:
                loss = self._loss(tensors, layout, loss_function, self.training_totals)
                return Recorded([loss], lambda: self._update(loss, optimizer, clips))

            with enable_grad(), random.drawing_from(random.Stream(self._seed, self.count)):
                results = self._record(step, batch, layout, key, loss_function)
        self.count.value += 1
        return results[0]

    def evaluate(self, arrays: Sequence[Any], layout: tuple[int, bool], loss_function: Loss) -> None:
        batch, key = self.runner.host_arrays(self.model, arrays), (layout, loss_function)

        def step(tensors: list[Tensor]) -> Recorded:
            self._loss(tensors, layout, loss_function, self.evaluation_totals)
            return Recorded([])

        if self.runner.replayer.replay(batch, key) is None:
            with evaluating():
                self._record(step, batch, layout, key, loss_function)

    def raise_failure(self) -> None:
        """Waits for the device, and raises the error of the first step that failed. No later step counted."""
        failure = self.guard.take_failure()
        if failure is None:
            return
        self.count.value, error = failure
        if isinstance(error, DivergenceError):
            raise DivergenceError(
                f"at step {self.count.value + 1}, {error}. The weights are as the step before left them. "
                "Check the data for NaN, or lower the learning rate"
            )
        raise error

    def _record(
        self, step: Any, batch: list[np.ndarray], layout: tuple[int, bool], key: Any, loss_function: Loss
    ) -> list[Storage]:
        is_fixed = is_built_in(self.model) and is_built_in(loss_function)
        return self.runner.record(self.model, step, batch, layout[0], key, is_fixed, self.guard)

    def _loss(
        self, tensors: list[Tensor], layout: tuple[int, bool], loss_function: Loss, totals: Totals
    ) -> Tensor:
        inputs, target_is_tuple = layout
        target = tuple(tensors[inputs:]) if target_is_tuple else tensors[inputs]
        samples = tensors[0].shape[0] if tensors[0].shape else 1
        output = self.model(*tensors[:inputs])
        loss = loss_function(output, target)
        expect(isinstance(loss, Tensor), "the loss function to return a tensor", type(loss).__name__)
        expect(
            loss.numel() == 1, "the loss function to return one number, the batch mean", f"shape {loss.shape}"
        )
        totals.add(loss_function, loss, output, target, samples)
        return loss

    def _update(self, loss: Tensor, optimizer: Optimizer, clips: tuple[Live | None, Live | None]) -> None:
        found = loss._leaf_grads() if loss.requires_grad else {}
        optimized = dict.fromkeys(param for group in optimizer.param_groups for param in group["params"])
        params = [param for param in optimized if param in found]
        if not params:
            raise UsageError(
                "the loss depends on no parameter that the optimizer can update: is the whole model frozen, "
                "or was the optimizer made for another model?"
            )
        left_out = [leaf for leaf in found if leaf not in optimized and leaf.is_parameter]
        if left_out:
            names = {param: name for name, param in self.model.named_parameters()}
            listed = ", ".join(
                names.get(p, f"one of shape {p.shape} outside model.parameters()") for p in left_out
            )
            warnings.warn(
                f"the optimizer lacks these trainable parameters, so they will not change: {listed}. "
                "Give them to it, or freeze them",
                stacklevel=2,
            )
        for leaf, grad in found.items():
            if leaf not in optimized and not leaf.is_parameter:
                leaf._add_grad(grad)
        with no_grad():
            _, *grads = apply(
                checked_and_clipped, (loss, *clips, *(Tensor(found[param]) for param in params))
            )
        optimizer.record_update(dict(zip(params, grads, strict=True)))
