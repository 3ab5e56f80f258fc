"""Decides which of a step's writes the device checks for overflow: all that the host cannot prove safe."""

from collections.abc import Mapping

from dlcore.compiler.finite_check import StateName
from dlcore.compiler.tracer import Tracer
from dlcore.context import context
from dlcore.nn.module import Module
from dlcore.ops.tensor import Tensor
from dlcore.optim.bounds import Bounds, bounds_after_step, measure_bounds
from dlcore.optim.optimizer import Optimizer

# Once a proof has failed, measuring at every step would only add a wait for the device to the check's cost.
_STEPS_BETWEEN_ATTEMPTS = 1000
_RUNNING_STATISTICS = ("running_mean", "running_var")


def require_finite_model(model: Module, tracer: Tracer) -> None:
    """Covers the parameters that `forward` writes, and the statistics of users' own normalisation layers."""
    buffers = (pair for pair in model.named_buffers() if pair[0].rpartition(".")[2] in _RUNNING_STATISTICS)
    for key, tensor in (*model.named_parameters(), *buffers):
        if (holder := tensor._holder()) in tracer.writes:
            # By key, since assigning to a buffer makes a new tensor at each step.
            tracer.must_be_finite[holder] = StateName(key)


class UpdateCheck:
    """Keeps `optim.bounds` for an optimizer's groups, and has the update checked when they prove nothing."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._bounds: list[Bounds] | None = None  # None while updates are checked on the device
        self._versions: object = None  # of the tensors that the bounds describe
        self._checked_steps_left = 0
        self._forward_writes_weights = False

    def begin_step(self, optimizer: Optimizer) -> bool:
        """Returns whether the device must check this update. Call it after `optimizer.refresh`."""
        if self._checked_steps_left or self._forward_writes_weights:
            self._checked_steps_left, self._bounds = max(self._checked_steps_left - 1, 0), None
            return True
        is_current = self._bounds is not None and self._versions == _versions(optimizer)
        self._bounds = _advanced(optimizer, self._bounds) if self._bounds and is_current else None
        if self._bounds is None:
            groups = [[p for p in group["params"] if p.requires_grad] for group in optimizer.param_groups]
            with context.using(on_program=None):
                self._bounds = _advanced(
                    optimizer, [measure_bounds(params, optimizer.state) for params in groups]
                )
            self._checked_steps_left = 0 if self._bounds else _STEPS_BETWEEN_ATTEMPTS
        return self._bounds is None

    def record_update(self, optimizer: Optimizer, grads: Mapping[Tensor, Tensor]) -> None:
        """Records the optimizer's update on the current tracer, and marks what must stay finite."""
        tracer = context.tracer
        assert tracer is not None
        require_finite_model(self._model, tracer)
        self._forward_writes_weights |= any(
            p._holder() in tracer.writes for p in optimizer.parameters() if p.requires_grad
        )
        optimizer.record_update(grads)
        if self._bounds is None or self._forward_writes_weights:
            for param in grads:
                tracer.must_be_finite[param._holder()] = StateName(param)
                for entry, value in optimizer.state[param].items():
                    if entry != "step" and isinstance(value, Tensor):
                        tracer.must_be_finite[value._holder()] = StateName(param, entry)

    def end_step(self, optimizer: Optimizer) -> None:
        """Any later write to the weights or their state comes from elsewhere, and voids the bounds."""
        self._versions = _versions(optimizer)


def _versions(optimizer: Optimizer) -> object:
    """Differs after any write to a trainable parameter or to the state, and after any regrouping."""
    groups = optimizer.param_groups
    weights = [
        [(p._storage if p._view else p._held).version for p in g["params"] if p._requires_grad]
        for g in groups
    ]
    return weights, [storage and storage.version for storage in optimizer._recorded_state]


def _advanced(optimizer: Optimizer, before: list[Bounds]) -> list[Bounds] | None:
    after = []
    for bounds, reading in zip(before, optimizer._readings, strict=True):
        recipe = reading.recipe
        if (new := bounds_after_step(bounds, recipe.growth, *recipe.numbers, *recipe.switches)) is None:
            return None
        after.append(new)
    return after
