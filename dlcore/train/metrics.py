"""Loss and accuracy over many batches, summed on the device."""

from typing import Any

import numpy as np

from dlcore.backends.base import Backend
from dlcore.ir import build
from dlcore.ir.dtypes import FLOATS, INT64
from dlcore.ir.formula import Expr, where
from dlcore.ir.graph import Value
from dlcore.ir.primitives import Reduce
from dlcore.nn.loss import CrossEntropyLoss, MSELoss
from dlcore.ops.autograd import no_grad
from dlcore.ops.core import apply
from dlcore.ops.functions import tensor
from dlcore.ops.rules import Result
from dlcore.ops.rules.losses import label_weights
from dlcore.ops.tensor import Tensor

_USUALLY_IGNORED = -100


def _add_compensated(total: Expr, lost: Expr, term: Expr) -> tuple[Expr, Expr]:
    """Kahan's sum, which keeps float32 totals accurate over millions of batches."""
    term = term.to(total.dtype) + lost
    new_total = total + term
    return new_total, where(abs(new_total) < float("inf"), term - (new_total - total), 0.0)


def _tally(
    sums: Value,
    lost: Value,
    counts: Value,
    loss: Value,
    output: Value | None,
    target: Value | None,
    class_weight: Value | None,
    samples: int,
    ignore_index: int,
    is_cross_entropy: bool,
    is_sum: bool,
) -> Result:
    """Adds one batch to `sums` (loss, weight) and to `counts` (right answers, answers)."""
    weight, is_first = build.scalar(samples, loss.dtype), build.constant(np.array([True, False]))
    if output is not None and target is not None and output.ndim >= 2 and output.shape[1] > 1:
        labels = None
        if target.dtype not in FLOATS and target.shape == output.shape[:1] + output.shape[2:]:
            labels = build.reshape(target, (output.shape[0], 1, *output.shape[2:]))
            if is_cross_entropy:  # Its mean is weighted, so batches count by their weights.
                weight = build.total(label_weights(labels, class_weight, ignore_index, loss.dtype))
        elif is_cross_entropy and target.shape == output.shape:
            labels = Reduce("argmax", (1,))(target)
        if labels is not None:
            right, asked = build.maps(
                lambda guess, label, ignored: ((guess == label) & (label != ignored), label != ignored),
                *(Reduce("argmax", (1,))(output), labels, build.scalar(ignore_index, INT64)),
            )
            counts = build.map1(
                lambda n, first, a, b: n + where(first, a, b),
                counts,
                is_first,
                build.total(right),
                build.total(asked),
            )
    sums, lost = build.maps(
        lambda total, lost, first, loss, w: _add_compensated(
            total, lost, where(first, loss if is_sum else loss * w, w)
        ),
        *(sums, lost, is_first, build.view(loss, ()), weight),
    )
    return Result(sums, extras=[lost, counts])


class Totals:
    """Running totals. `add` is part of a recorded step; nothing waits for the device until `read`."""

    def __init__(self, backend: Backend, floats: str) -> None:
        self._state = [tensor(np.zeros(2), dtype, backend) for dtype in (floats, floats, INT64)]

    def add(self, loss_function: Any, loss: Tensor, output: Any, target: Any, samples: int) -> None:
        known = isinstance(loss_function, CrossEntropyLoss)
        operands: tuple[Tensor | None, ...] = None, None, None
        if (
            isinstance(output, Tensor)
            and isinstance(target, Tensor)
            and not isinstance(loss_function, MSELoss)
        ):
            operands = output, target, loss_function.weight if known else None
        is_sum = getattr(loss_function, "reduction", "mean") == "sum"
        settings = samples, loss_function.ignore_index if known else _USUALLY_IGNORED, known, is_sum
        with no_grad():
            updated = apply(_tally, (*self._state, loss, *operands), settings)
        for state, new in zip(self._state, updated, strict=True):
            state._store(new._storage)

    def state(self) -> list[np.ndarray]:
        return [state.numpy() for state in self._state]

    def load(self, arrays: list[np.ndarray]) -> None:
        # In the same storage, which recorded steps go on writing to.
        for state, array in zip(self._state, arrays, strict=True):
            storage = state._storage
            storage.buffer = storage.backend.upload(array.astype(storage.spec.dtype))

    def clear(self) -> None:
        self.load([np.zeros(2)] * len(self._state))

    def read(self) -> dict[str, float]:
        """The mean loss so far and, for a classifier, the accuracy."""
        sums, lost, (right, asked) = (array.astype(np.float64) for array in self.state())
        loss, weight = sums + lost
        metrics = {"loss": float(loss / weight) if weight else 0.0}
        return metrics | ({"accuracy": float(right / asked)} if asked else {})
