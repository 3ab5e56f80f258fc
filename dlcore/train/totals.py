"""The loss and the metrics over many batches, summed on the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dlcore.backends.base import Backend
from dlcore.ir import build
from dlcore.ir.dtypes import INT64
from dlcore.ir.formula import Expr, where
from dlcore.ir.graph import Value
from dlcore.ops.autograd import no_grad
from dlcore.ops.core import apply
from dlcore.ops.functions import tensor
from dlcore.ops.rules import Result, expect
from dlcore.ops.rules.losses import label_weights
from dlcore.ops.share import batch_sums, if_counted
from dlcore.ops.tensor import Tensor
from dlcore.program.tape import recording
from dlcore.train.metrics import Batch, Mean, Metric, Reading, right_and_asked

Metrics = Mapping[str, Callable[[Any, Any], Any]]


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
    reading: Reading,
    is_sum: bool,
    is_part: bool,
) -> Result:
    """Adds one batch to `sums` (loss, weight) and to `counts` (right answers, answers).

    For a part of a batch, it has three more extras: see `Totals.add`.
    """
    weight, is_first = build.scalar(samples, loss.dtype), build.constant(np.array([True, False]))
    answers: list[Value] = []
    if output is not None and target is not None:
        batch = Batch(output, target, reading)
        if reading.answers == "classes" and batch.has_class_labels:  # Its mean is weighted.
            weights = label_weights(batch.labels()[0], class_weight, reading.ignore_index, loss.dtype)
            weight = build.total(weights)
        if batch.is_one_of_many or batch.is_yes_or_no:
            answers = [build.cast(count, loss.dtype) for count in right_and_asked(batch)]
    factor = build.scalar(1, loss.dtype) if is_sum else weight
    weighted = build.map1(lambda loss, factor: loss * factor, build.view(loss, ()), factor)
    weighted, weight, *answers = batch_sums(weighted, weight, *answers)
    if answers:
        counts = build.map1(
            lambda n, first, a, b: n + where(first, a, b).to(INT64), counts, is_first, *answers
        )
    sums, lost = build.maps(
        lambda total, lost, first, a, b: _add_compensated(total, lost, where(first, a, b)),
        *(sums, lost, is_first, weighted, weight),
    )
    return Result(sums, extras=[lost, counts, *([if_counted(factor), weighted, weight] if is_part else [])])


def _add_metric(output: Value, target: Value, *others: Any) -> Result:
    """The state is each of the metric's sums, and then what rounding lost of each."""
    *state, metric, reading = others
    sums, lost = state[: len(state) // 2], state[len(state) // 2 :]
    terms = metric.sums(Batch(output, target, reading), sums)
    added = [build.maps(_add_compensated, *row) for row in zip(sums, lost, terms, strict=True)]
    first, *rest = (pair[side] for side in range(2) for pair in added)
    return Result(first, extras=rest)


def sums_its_samples(loss_function: Any) -> bool:
    return getattr(loss_function, "reduction", "mean") == "sum"


class Totals:
    """Running totals. `add` is part of a recorded step; nothing waits for the device until `read`."""

    def __init__(self, backend: Backend, floats: str) -> None:
        self._backend, self._floats = backend, floats
        self._core = [tensor(np.zeros(2), dtype, backend) for dtype in (floats, floats, INT64)]
        self._sums: dict[str, list[Tensor]] = {}  # by metric, once a batch has shown their shapes

    def add(
        self, loss_function: Any, loss: Tensor, output: Any, target: Any, samples: int, is_part: bool
    ) -> list[Tensor]:
        """For a part of a batch, gives the factor on its loss, and all ranks' weighted loss and weight."""
        reading = Reading.of(loss_function)
        operands: tuple[Tensor | None, ...] = None, None, None
        if isinstance(output, Tensor) and isinstance(target, Tensor) and reading.answers != "numbers":
            operands = output, target, loss_function.weight if reading.answers == "classes" else None
        settings = samples, reading, sums_its_samples(loss_function), is_part
        with no_grad():
            updated = apply(_tally, (*self._core, loss, *operands), settings)
        _store(self._core, updated)
        return updated[len(self._core) :]

    def add_metrics(self, metrics: Metrics, loss_function: Any, output: Any, target: Any, x: Tensor) -> None:
        for name, metric in metrics.items():
            with no_grad():
                if isinstance(metric, Metric):
                    pair = output, target
                    expected = f"one output and one target for the metric {name}"
                else:
                    pair, metric = (metric(output, target), x), Mean(name)
                    expected = f"the metric {name} to return a tensor"
                expect(all(isinstance(part, Tensor) for part in pair), expected, type(pair[0]).__name__)
                state = self._state_for(name, metric.shapes(pair[0].shape) * 2)
                _store(state, apply(_add_metric, (*pair, *state), (metric, Reading.of(loss_function))))

    def _state_for(self, name: str, shapes: list[tuple[int, ...]]) -> list[Tensor]:
        if [part.shape for part in self._sums.get(name, ())] != shapes:
            self._sums[name] = [tensor(np.zeros(shape), self._floats, self._backend) for shape in shapes]
            if (tape := recording.tape) is not None:
                for part in self._sums[name]:
                    tape.adopt(part)
        return self._sums[name]

    def state(self) -> dict[str, Any]:
        metrics = {name: [part.numpy() for part in parts] for name, parts in self._sums.items()}
        return {"totals": [part.numpy() for part in self._core], "metrics": metrics}

    def load(self, state: Mapping[str, Any]) -> None:
        self.clear()
        _overwrite(self._core, state["totals"])
        for name, arrays in state.get("metrics", {}).items():
            _overwrite(self._state_for(name, [array.shape for array in arrays]), arrays)

    def clear(self) -> None:
        for parts in (self._core, *self._sums.values()):
            _overwrite(parts, [np.zeros(part.shape) for part in parts])

    def read(self, metrics: Metrics) -> dict[str, Any]:
        """The mean loss so far, a classifier's accuracy, and the `metrics`."""
        sums, lost, (right, asked) = _as_float64(self._core)
        loss, weight = sums + lost
        found = {"loss": float(loss / weight) if weight else 0.0}
        found |= {"accuracy": float(right / asked)} if asked else {}
        for name, metric in metrics.items():
            if parts := _as_float64(self._sums.get(name, [])):
                totals = map(np.add, parts, parts[len(parts) // 2 :])
                found[name] = (metric if isinstance(metric, Metric) else Mean(name)).value(*totals)
        return found


def _as_float64(parts: Sequence[Tensor]) -> list[np.ndarray]:
    return [part.numpy().astype(np.float64) for part in parts]


def _store(state: Sequence[Tensor], updated: Sequence[Tensor]) -> None:
    for old, new in zip(state, updated, strict=False):
        old._store(new._storage)


def _overwrite(parts: Sequence[Tensor], arrays: Sequence[np.ndarray]) -> None:
    """In the same storage, which recorded steps go on writing to."""
    for part, array in zip(parts, arrays, strict=True):
        part._storage.overwrite(array)
