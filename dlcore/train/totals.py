"""The loss and the metrics over many batches, summed on the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dlcore.backends.base import Backend
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.dtypes import INT32, INT64
from dlcore.ir.formula import Expr, constant, where
from dlcore.ir.graph import Value
from dlcore.ops.autograd import no_grad
from dlcore.ops.core import apply
from dlcore.ops.functions import tensor
from dlcore.ops.rules import Result, expect
from dlcore.ops.rules.losses import label_weights
from dlcore.ops.share import batch_sums, if_counted
from dlcore.ops.tensor import Tensor
from dlcore.program.tape import recording
from dlcore.train.loss_terms import SLOTS, Term
from dlcore.train.metrics import Batch, Mean, Metric, Reading, right_and_asked

Metrics = Mapping[str, Callable[[Any, Any], Any]]
Classified = tuple[Tensor, Tensor, Reading] | None  # see `metrics.classified`

_UNKNOWN_CLASSES = (
    "the metric {} needs one output of class scores and its labels, and the loss does not show which those "
    "are. Call one loss such as F.cross_entropy on them, or write the metric as a function"
)


def _add_compensated(total: Expr, lost: Expr, term: Expr) -> tuple[Expr, Expr]:
    """Kahan's sum, which keeps float32 totals accurate over millions of batches."""
    term = term.to(total.dtype) + lost
    new_total = total + term
    return new_total, where(abs(new_total) < float("inf"), term - (new_total - total), 0.0)


def _tally(
    sums: Value, lost: Value, counts: Value, scores: Value | None, labels: Value | None, *others: Any
) -> Result:
    """Adds one batch to `sums`, a loss table, and to `counts` (right answers, answers).

    `others` are each term's value, labels and class weights, then the settings. For a part of a batch, the
    extras end with the loss table of all ranks, and this rank's factor on each term.
    """
    *operands, layouts, samples, reading, is_part = others
    dtype, factors = sums.dtype, []
    cells = dict.fromkeys((SLOTS, 2 * SLOTS), build.scalar(samples, dtype))  # No remainder is one of 0.
    for place, (slot, is_sum, denominator, ignore_index) in enumerate(layouts):
        value, own_labels, class_weight = operands[3 * place : 3 * place + 3]
        weight = build.scalar(denominator, dtype)
        if own_labels is not None:
            weight = build.cast(
                build.total(label_weights(own_labels, class_weight, ignore_index, dtype)), dtype
            )
        factors.append(build.scalar(1, dtype) if is_sum else weight)
        cells[slot] = build.map1(lambda x, factor: x.to(dtype) * factor, build.view(value, ()), factors[-1])
        cells[SLOTS + slot], cells[2 * SLOTS + slot] = weight, cells[2 * SLOTS]

    def fill(position: Expr, *values: Expr) -> Expr:
        result = constant(0, dtype)
        for place, value in zip(cells, values, strict=True):
            result = where(position == place, value, result)
        return result

    table = build.map1(fill, build.constant(np.arange(3 * SLOTS, dtype=INT32)), *cells.values())
    answers = [build.scalar(0, dtype)] * 2
    if scores is not None and labels is not None:
        batch = Batch(scores, labels, reading)
        if batch.is_one_of_many or batch.is_yes_or_no:
            answers = [build.cast(count, dtype) for count in right_and_asked(batch)]
    table, *answers = batch_sums(table, *answers)
    is_first = build.constant(np.array([True, False]))
    counts = build.map1(lambda n, first, a, b: n + where(first, a, b).to(INT64), counts, is_first, *answers)
    sums, lost = build.maps(_add_compensated, sums, lost, table)
    return Result(sums, extras=[lost, counts, *([table, *map(if_counted, factors)] if is_part else [])])


def _add_metric(output: Value, target: Value, *others: Any) -> Result:
    """The state is each of the metric's sums, and then what rounding lost of each."""
    *state, metric, reading = others
    sums, lost = state[: len(state) // 2], state[len(state) // 2 :]
    terms = metric.sums(Batch(output, target, reading), sums)
    added = [build.maps(_add_compensated, *row) for row in zip(sums, lost, terms, strict=True)]
    first, *rest = (pair[side] for side in range(2) for pair in added)
    return Result(first, extras=rest)


class Totals:
    """Running totals. `add` is part of a recorded step; nothing waits for the device until `read`.

    The loss is kept as a loss table: three rows, with a column for each slot of `split_loss`. They sum each
    term times its denominator, the denominator, and the samples in the batches that had the term.
    """

    def __init__(self, backend: Backend, floats: str) -> None:
        self._backend, self._floats = backend, floats
        parts = (3 * SLOTS, floats), (3 * SLOTS, floats), (2, INT64)
        self._core = [tensor(np.zeros(size), dtype, backend) for size, dtype in parts]
        self._sums: dict[str, list[Tensor]] = {}  # by metric, once a batch has shown their shapes

    def add(self, terms: Sequence[Term], classes: Classified, samples: int, is_part: bool) -> list[Tensor]:
        """Adds a batch. For a part of one, returns its loss table and the factor on each of its terms."""
        scores, labels, reading = classes or (None, None, Reading())
        operands = [x for term in terms for x in (term.value, term.labels, term.class_weight)]
        layouts = tuple((term.slot, term.is_sum, term.denominator, term.ignore_index) for term in terms)
        with no_grad():
            updated = apply(
                _tally, (*self._core, scores, labels, *operands), (layouts, samples, reading, is_part)
            )
        _store(self._core, updated)
        return updated[len(self._core) :]

    def add_metrics(self, metrics: Metrics, output: Any, target: Any, classes: Classified, x: Tensor) -> None:
        for name, metric in metrics.items():
            with no_grad():
                pair, reading = (output, target), Reading()
                expected = f"one output and one target for the metric {name}"
                if not isinstance(metric, Metric):
                    pair, metric = (metric(output, target), x), Mean(name)
                    expected = f"the metric {name} to return a tensor"
                elif metric.is_for_classes:
                    if classes is None:
                        raise UsageError(_UNKNOWN_CLASSES.format(name))
                    pair, reading = classes[:2], classes[2]
                expect(all(isinstance(part, Tensor) for part in pair), expected, type(pair[0]).__name__)
                state = self._state_for(name, metric.shapes(pair[0].shape) * 2)
                _store(state, apply(_add_metric, (*pair, *state), (metric, reading)))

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
        table = (sums + lost).reshape(3, SLOTS)
        weighted, weights, samples = table[:, table[1] != 0]
        found = {"loss": float(np.sum(weighted / weights * (samples / table[2, 0])))}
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
