"""The loss and the metrics over many batches, summed on the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.base import Backend
from dlcore.context import context
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.dtypes import INT32, INT64
from dlcore.ir.formula import Expr, where
from dlcore.ir.graph import Value
from dlcore.ops.core import apply
from dlcore.ops.functions import tensor
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.rules import Result, expect
from dlcore.ops.rules.losses import label_weights
from dlcore.ops.shard import batch_sums, if_counted
from dlcore.ops.tensor import Tensor
from dlcore.train.loss_terms import (
    DENOMINATOR,
    SAMPLES,
    SLOTS,
    TABLE_SIZE,
    WEIGHTED_SUM,
    Term,
    depends_on_data,
)
from dlcore.train.metrics import Batch, Mean, Metric, ScoreFormat, right_and_asked
from dlcore.train.scoring import ScoresAndLabels

type Metrics = Mapping[str, Callable[[Any, Any], Any]]

_UNKNOWN_CLASSES = (
    "the metric {} needs one output of class scores and its labels, and the loss does not show which those "
    "are. Call one loss such as F.cross_entropy on them, or write the metric as a function"
)


def _add_compensated(total: Expr, lost: Expr, term: Expr) -> tuple[Expr, Expr]:
    """Kahan's sum, which keeps float32 totals accurate over millions of batches."""
    term = term.to(total.dtype) + lost
    new_total = total + term
    return new_total, where(abs(new_total) < float("inf"), term - (new_total - total), 0.0)


class _TermLayout(NamedTuple):
    """The part of a `Term` that is no tensor."""

    slot: int
    is_sum: bool
    denominator: int
    ignore_index: int | None


def _loss_table(
    operands: Sequence[Any], layouts: Sequence[_TermLayout], samples: int, is_data_dependent: bool, dtype: str
) -> tuple[Value, list[Value]]:
    """One batch's loss table, and the factor on each term. A term's operands are (value, labels, weights).

    A term that a batch lacks is taken to have had nothing to average if the step `is_data_dependent`, as
    under `if mask.any()`. Otherwise only some steps add it, and it stands for their samples alone.
    """
    count, factors = build.scalar(samples, dtype), []
    cells = {DENOMINATOR: count}  # Slot 0 counts every batch, even when the loss has no remainder.
    for layout, value, labels, weight in zip(layouts, *(operands[i::3] for i in range(3)), strict=True):
        denominator = build.scalar(layout.denominator, dtype)
        if labels is not None and layout.ignore_index is None:
            denominator = build.elementwise(lambda n: abs(n.to(dtype)), build.view(labels, ()))
        elif labels is not None and layout.ignore_index is not None:
            denominator = build.cast(
                build.total(label_weights(labels, weight, layout.ignore_index, dtype)), dtype
            )
        factors.append(build.scalar(1, dtype) if layout.is_sum else denominator)
        weighted = build.elementwise(
            lambda x, factor: x.to(dtype) * factor, build.view(value, ()), factors[-1]
        )
        cells |= {WEIGHTED_SUM + layout.slot: weighted, DENOMINATOR + layout.slot: denominator}
    counted = list(range(SLOTS)) if is_data_dependent else [0, *(layout.slot for layout in layouts)]
    known = np.zeros(TABLE_SIZE, dtype)
    known[SAMPLES:][counted] = samples

    def scatter(position: Expr, table: Expr, *values: Expr) -> Expr:
        for offset, value in zip(cells, values, strict=True):
            table = where(position == offset, value, table)
        return table

    positions = build.constant(np.arange(TABLE_SIZE, dtype=INT32))
    return build.elementwise(scatter, positions, build.constant(known), *cells.values()), factors


def _tally(
    sums: Value, lost: Value, counts: Value, scores: Value | None, labels: Value | None, *others: Any
) -> Result:
    """Adds one batch to `sums`, a loss table, and to `counts` (right answers, answers).

    `others` are the operands of `_loss_table`, then the settings. For a part of a batch, the extras end with
    the loss table of all ranks, and this rank's factor on each term.
    """
    *operands, layouts, samples, is_data_dependent, score_format, is_part = others
    dtype = sums.dtype
    table, factors = _loss_table(operands, layouts, samples, is_data_dependent, dtype)
    answers = [build.scalar(0, dtype)] * 2
    if scores is not None and labels is not None:
        batch = Batch(scores, labels, score_format)
        if batch.is_one_of_many or batch.is_yes_or_no:
            answers = [build.cast(count, dtype) for count in right_and_asked(batch)]
    table, *answers = batch_sums(table, *answers)
    is_first = build.constant(np.array([True, False]))
    counts = build.elementwise(
        lambda n, first, a, b: n + where(first, a, b).to(INT64), counts, is_first, *answers
    )
    sums, lost = build.elementwise_multi(_add_compensated, sums, lost, table)
    return Result(sums, None, extras=[lost, counts, *([table, *map(if_counted, factors)] if is_part else [])])


def _add_metric(output: Value, target: Value, *others: Any) -> Result:
    """The state is each of the metric's sums, and then what rounding lost of each."""
    *state, metric, score_format = others
    sums, lost = state[: len(state) // 2], state[len(state) // 2 :]
    terms = metric.sums(Batch(output, target, score_format), sums)
    added = [build.elementwise_multi(_add_compensated, *row) for row in zip(sums, lost, terms, strict=True)]
    first, *rest = (pair[side] for side in range(2) for pair in added)
    return Result(first, None, extras=rest)


class Totals:
    """Running totals. `add` is part of a recorded step; nothing waits for the device until `read`."""

    def __init__(self, backend: Backend, floats: str) -> None:
        self._backend, self._floats = backend, floats
        parts = (TABLE_SIZE, floats), (TABLE_SIZE, floats), (2, INT64)
        self._core = [tensor(np.zeros(size), dtype, backend) for size, dtype in parts]
        self._sums: dict[str, list[Tensor]] = {}  # by metric, once a batch has shown their shapes

    def add(
        self, terms: Sequence[Term], scored: ScoresAndLabels | None, samples: int, is_part: bool
    ) -> list[Tensor]:
        """Adds a batch. For a part of one, returns its loss table and the factor on each of its terms."""
        scores, labels, score_format = scored or (None, None, ScoreFormat())
        operands = [x for term in terms for x in (term.value, term.labels, term.class_weight)]
        layouts = tuple(
            _TermLayout(term.slot, term.is_sum, term.denominator, term.ignore_index) for term in terms
        )
        with no_grad():
            updated = apply(
                _tally,
                (*self._core, scores, labels, *operands),
                (layouts, samples, depends_on_data(), score_format, is_part),
            )
        _store(self._core, updated)
        return updated[len(self._core) :]

    def add_metrics(
        self, metrics: Metrics, output: Any, target: Any, scored: ScoresAndLabels | None, x: Tensor
    ) -> None:
        for name, metric in metrics.items():
            with no_grad():
                pair, score_format = (output, target), ScoreFormat()
                expected = f"one output and one target for the metric {name}"
                if not isinstance(metric, Metric):
                    pair, metric = (metric(output, target), x), Mean(name)
                    expected = f"the metric {name} to return a tensor"
                elif metric.is_for_classes:
                    if scored is None:
                        raise UsageError(_UNKNOWN_CLASSES.format(name))
                    pair, score_format = (scored.scores, scored.labels), scored.score_format
                expect(all(isinstance(part, Tensor) for part in pair), expected, type(pair[0]).__name__)
                state = self._state_for(name, metric.shapes(pair[0].shape) * 2)
                _store(state, apply(_add_metric, (*pair, *state), (metric, score_format)))

    def _state_for(self, name: str, shapes: list[tuple[int, ...]]) -> list[Tensor]:
        if [part.shape for part in self._sums.get(name, ())] != shapes:
            self._sums[name] = [tensor(np.zeros(shape), self._floats, self._backend) for shape in shapes]
            if (tracer := context.tracer) is not None:
                for part in self._sums[name]:
                    tracer.adopt(part)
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
        table = sums + lost
        used = np.flatnonzero(table[DENOMINATOR:SAMPLES])
        means = table[WEIGHTED_SUM + used] / table[DENOMINATOR + used]
        found = {"loss": float(np.sum(means * (table[SAMPLES + used] / table[SAMPLES])))}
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
