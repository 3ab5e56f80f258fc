"""How much error reaches each layer in one backward pass, and where it vanishes, explodes or is cut off."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from math import hypot, isfinite, sqrt
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.data.batches import Arrays
from dlcore.nn.arguments import check
from dlcore.nn.inspecting import leaving_unchanged
from dlcore.nn.runner import host_arrays
from dlcore.nn.tree import own_parameters, placement_of
from dlcore.ops.autograd import leaf_grads
from dlcore.ops.functions import tensor
from dlcore.ops.grad_mode import enable_grad
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor
from dlcore.text import aligned, number, printable
from dlcore.train.standardizing import fit_statistics
from dlcore.train.steps import Loss

# A layer is flagged if it differs from the last one by more than this factor, or has lost more of its units.
_WIDEST_RATIO, _MOST_DEAD = 1000.0, 0.5
_UNITS_COME_LAST = nn.Linear, nn.LayerNorm, nn.Embedding


@dataclass
class LayerFlow:
    """A module that has parameters of its own. A norm is None where the backward pass had nothing to do."""

    name: str
    kind: str
    error_norm: float | None  # of the loss's gradient by the layer's output, over the whole batch
    gradient_norm: float | None  # over its trainable parameters
    # A unit, or a channel, is dead if its error is exactly 0 for every sample. Several outputs give None.
    units: int | None
    dead_units: int | None
    flags: list[str] = field(default_factory=list)  # of "vanishing", "exploding" and "dead"


@dataclass(repr=False)
class GradientFlow:
    """The layers, in the order in which they ran, and the batch's loss."""

    layers: list[LayerFlow]
    loss: float

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        rows = [("Layer", "Kind", "Error", "Gradient", "Dead units", "Flags")]
        for layer in self.layers:
            norms = number(layer.error_norm), number(layer.gradient_norm)
            dead = "-" if layer.units is None else f"{layer.dead_units}/{layer.units}"
            rows.append(
                (printable(layer.name or "(model)"), layer.kind, *norms, dead, ", ".join(layer.flags))
            )
        return "\n".join(aligned(rows, "<<>>><"))


def _squares(values: np.ndarray, axis: int) -> np.ndarray:
    """Summed over the other axes, in float64, where the square of a vanishing error is still above 0."""
    return np.einsum(values, range(values.ndim), values, range(values.ndim), [axis], dtype=np.float64)


class _Errors:
    """The squared errors at one module's outputs, by unit, over all its calls."""

    def __init__(self, module: nn.Module) -> None:
        self.units_come_last, self.has_one_output = isinstance(module, _UNITS_COME_LAST), True
        self.squares: list[np.ndarray] = []

    def tapped(self, output: Any) -> Any:
        if isinstance(output, Tensor):
            if not output.requires_grad:
                return output
            copy = output.clone()
            if copy.requires_grad:  # Each gradient is summed on its way back, so that none has to be kept.
                copy.register_hook(lambda grad: self._add(grad.numpy()))
            return copy
        self.has_one_output = False
        if isinstance(output, dict):
            return type(output)((key, self.tapped(part)) for key, part in output.items())
        if isinstance(output, tuple | list):
            return getattr(output, "_make", type(output))(map(self.tapped, output))
        return output

    def _add(self, error: np.ndarray) -> None:
        error = error if error.ndim > 1 else error.reshape(-1, 1)
        self.squares.append(_squares(error, error.ndim - 1 if self.units_come_last else 1))

    def norm(self) -> float | None:
        return sqrt(sum(part.sum() for part in self.squares)) if self.squares else None

    def units_and_dead(self) -> tuple[int, int] | tuple[None, None]:
        if not self.has_one_output or len({len(part) for part in self.squares}) != 1:
            return None, None
        return len(self.squares[0]), int(np.count_nonzero(np.sum(self.squares, 0) == 0))


def _norm(grads: list[Tensor]) -> float | None:
    norms = [sqrt(_squares(grad.numpy().reshape(-1, 1), 1)[0]) for grad in grads]
    return hypot(*norms) if norms else None


def _flag(layers: list[LayerFlow]) -> None:
    """Each trainable layer is held against the last one, whose error comes straight from the loss."""
    judged = [
        (layer, (layer.gradient_norm if layer.error_norm is None else layer.error_norm, layer.gradient_norm))
        for layer in reversed(layers)
        if layer.gradient_norm is not None
    ]
    last = next((norms for _, norms in judged if all(norms)), None)
    if last is None:  # The loss is flat here, as a perceptron's is once it makes no mistake.
        return
    is_reached = True
    for layer, norms in judged:
        ratios = [norm / scale for norm, scale in zip(norms, last, strict=True)]
        # Both must be small: a batch norm that shrinks the error also follows an input as much too large.
        vanishes = all(ratio < 1 / _WIDEST_RATIO for ratio in ratios)
        found = {
            "vanishing": vanishes,
            "exploding": any(ratio > _WIDEST_RATIO or not isfinite(ratio) for ratio in ratios),
            "dead": is_reached and (layer.dead_units or 0) > _MOST_DEAD * (layer.units or 0),
        }
        layer.flags = [flag for flag, applies in found.items() if applies]
        is_reached = not vanishes  # Before such a layer, an error of 0 says nothing about a unit.


def gradient_flow(model: nn.Module, loss: Loss, x: Any, y: Any) -> GradientFlow:
    """Each layer's error signal and gradient norm on one batch, in the model's present mode.

    Nothing changes: no weight, `grad`, running statistic or random draw. An empty `Standardize` uses the
    batch's statistics. A layer is "vanishing" if both norms are below a thousandth of the last layer's,
    "exploding" if one is above a thousand times that or not finite, and "dead" if most of its units are.
    """
    check("gradient_flow", "model", type(model), isinstance(model, nn.Module), "a dlcore.nn.Module")
    is_function = callable(loss) and not isinstance(loss, type)
    check("gradient_flow", "loss", loss, is_function, "a function, or an instance such as nn.MSELoss()")
    batch = Arrays(x, y)
    expect(len(batch), "a batch with at least one sample", "none")
    paths = {module: path for path, module in model.named_modules() if own_parameters(module)}
    errors: dict[nn.Module, _Errors] = {}

    def see(module: nn.Module, args: Any, output: Any) -> Any:
        return errors.setdefault(module, _Errors(module)).tapped(output)

    backend, floats = placement_of(model)
    arrays = host_arrays((backend, floats), batch.arrays)
    targets = [tensor(array, array.dtype, backend) for array in arrays[batch.input_count :]]
    loss_module = loss if isinstance(loss, nn.Module) else nn.Identity()
    with leaving_unchanged(loss_module), leaving_unchanged(model), enable_grad():
        loss_module.to(backend, floats)
        fit_statistics(model, batch)
        with ExitStack() as hooks:
            for module in paths:
                hooks.enter_context(module.register_forward_hook(see))
            output = model(*arrays[: batch.input_count])
        value = loss(output, tuple(targets) if batch.target_is_tuple else targets[0])
        expect(isinstance(value, Tensor), "the loss function to return a tensor", type(value).__name__)
        expect(value.numel() == 1, "the loss to be one number, the batch mean", f"shape {value.shape}")
        grads = leaf_grads(value) if value.requires_grad else {}
    errors |= {module: _Errors(module) for module in paths if module not in errors}
    layers = [
        LayerFlow(
            paths[module],
            type(module).__name__,
            found.norm(),
            _norm([grads[parameter] for parameter in module.parameters(recurse=False) if parameter in grads]),
            *found.units_and_dead(),
        )
        for module, found in errors.items()
    ]
    _flag(layers)
    return GradientFlow(layers, float(value))
