"""Scores of a model's outputs. Each is a few sums over the samples, which a step adds up on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import nan
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dlcore.ir import build
from dlcore.ir.dtypes import FLOAT64, FLOATS, INT64
from dlcore.ir.formula import Expr, where
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Reduce, ScatterAdd
from dlcore.nn.arguments import check, whole
from dlcore.nn.loss_calls import ScoreKind
from dlcore.nn.loss_functions import USUALLY_IGNORED
from dlcore.ops.conversion import as_array
from dlcore.ops.core import apply
from dlcore.ops.functions import tensor
from dlcore.ops.rules import Result, expect
from dlcore.ops.shard import batch_sums


class ScoreFormat(NamedTuple):
    """How a classifier's scores are to be read. `kind` is None where no built-in loss has said."""

    kind: ScoreKind | None = None
    ignore_index: int = USUALLY_IGNORED


class Batch(NamedTuple):
    output: Value
    target: Value
    score_format: ScoreFormat

    @property
    def has_class_labels(self) -> bool:
        shape = self.output.shape
        is_integer = self.target.dtype not in FLOATS
        return len(shape) > 1 and shape[1] > 1 and is_integer and self.target.shape == shape[:1] + shape[2:]

    @property
    def is_yes_or_no(self) -> bool:
        """Whether each output is a decision of its own."""
        return self.score_format.kind in ("logits", "probabilities") and self.output.size == self.target.size

    @property
    def is_one_of_many(self) -> bool:
        output = self.output
        is_soft = (
            self.score_format.kind == "classes" and output.ndim > 1 and self.target.shape == output.shape
        )
        return is_soft or self.has_class_labels

    def mismatch(self) -> str:
        return (
            f"an output of shape {self.output.shape} and a target of {self.target.dtype} {self.target.shape}"
        )

    def labels(self) -> tuple[Value, Value]:
        """The true class, with size 1 along the classes, and whether it counts."""
        expect(self.is_one_of_many, "scores of shape (N, classes, ...) and class labels", self.mismatch())
        shape = self.output.shape
        if self.has_class_labels:
            labels = build.reshape(self.target, (shape[0], 1, *shape[2:]))
        else:
            labels = Reduce("argmax", (1,))(build.cast(self.target, self.output.dtype))
        # A hand-written loss that accepts a label outside the classes must be ignoring it.
        return labels, build.elementwise(
            lambda label, ignored, classes: (label != ignored) & (label >= 0) & (label < classes),
            *(labels, build.scalar(self.score_format.ignore_index, INT64), build.scalar(shape[1], INT64)),
        )

    def decisions(self) -> tuple[Value, Value]:
        """Whether each output says yes, and whether its target does."""
        threshold = 0.5 if self.score_format.kind == "probabilities" else 0.0
        target = build.reshape(self.target, self.output.shape)
        return build.elementwise(lambda y: y > threshold, self.output), build.elementwise(
            lambda t: t > 0.5, target
        )

    def columns(self) -> tuple[Value, Value]:
        """The output and the target as matrices of floats, with a row for each sample."""
        output = self.output
        same = output.size == self.target.size and output.shape[:1] == self.target.shape[:1]
        expect(same and output.size, "an output and a target with the same values", self.mismatch())
        shape = output.shape[:1] or (1,)
        shape += (output.size // shape[0],)
        return build.reshape(output, shape), build.reshape(build.cast(self.target, output.dtype), shape)

    def how_many(self, condition: Callable[..., Expr], *inputs: Value) -> Value:
        return build.total(build.elementwise(lambda *x: condition(*x).to(self.output.dtype), *inputs))


def _ratio(part: np.ndarray, total: np.ndarray) -> float:
    return float(part / total) if total else nan


class Metric:
    """Call one on outputs and targets to score them on the host, in float64."""

    name: str
    is_one_number: ClassVar[bool] = True
    is_for_classes: ClassVar[bool] = False  # A trainer gives it the scores and labels that the loss got.

    def shapes(self, output: Shape) -> list[Shape]:
        """The shape of each sum."""
        return [(), ()]

    def sums(self, batch: Batch, so_far: Sequence[Value]) -> Sequence[Value]:
        """What this batch adds to each sum."""
        raise NotImplementedError

    def value(self, *sums: np.ndarray) -> Any:
        return _ratio(*sums)

    def __call__(self, output: Any, target: Any) -> Any:
        output, target = as_array(output, FLOAT64), as_array(target, floats=FLOAT64)
        arrays = output, target, *map(np.zeros, self.shapes(output.shape))
        score_format = ScoreFormat("logits" if output.size == target.size else None)
        sums = apply(
            _on_its_own, [tensor(array, array.dtype, "numpy") for array in arrays], (self, score_format)
        )
        return self.value(*(part.numpy() for part in sums[1:]))


def _on_its_own(output: Value, target: Value, *others: Any) -> Result:
    *so_far, metric, score_format = others
    return Result(output, None, extras=metric.sums(Batch(output, target, score_format), so_far))


def right_and_asked(batch: Batch) -> list[Value]:
    if batch.is_yes_or_no:
        right = batch.how_many(lambda said, wanted: said == wanted, *batch.decisions())
        return [right, build.scalar(batch.output.size, right.dtype)]
    (labels, counts), guesses = batch.labels(), Reduce("argmax", (1,))(batch.output)
    right = batch.how_many(lambda guess, label, counts: counts & (guess == label), guesses, labels, counts)
    return [right, batch.how_many(lambda counts: counts, counts)]


@dataclass(frozen=True)
class Accuracy(Metric):
    """The share of right classes, or of right yes-or-no decisions. A trainer reports it unasked."""

    name = "accuracy"
    is_for_classes = True

    def sums(self, batch: Batch, so_far: Sequence[Value]) -> Sequence[Value]:
        return batch_sums(*right_and_asked(batch))


@dataclass(frozen=True)
class TopK(Metric):
    """The share of samples whose class is among the `k` highest scores. A tie goes to the first."""

    k: int = 5
    is_for_classes = True

    def __post_init__(self) -> None:
        whole("TopK", "k", self.k)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"top{self.k}_accuracy"

    def sums(self, batch: Batch, so_far: Sequence[Value]) -> Sequence[Value]:
        (labels, counts), scores = batch.labels(), batch.output
        classes = build.positions(scores.shape, 1)
        picked = build.elementwise(
            lambda y, here, label: where(here == label, y, 0.0), scores, classes, labels
        )
        own = build.reduce("sum", picked, (1,))
        is_ahead = build.elementwise(
            lambda y, own, here, label: ((y > own) | ((y == own) & (here < label))).to(y.dtype),
            *(scores, own, classes, labels),
        )
        ahead, k = build.reduce("sum", is_ahead, (1,)), build.scalar(self.k, scores.dtype)
        right = batch.how_many(
            lambda ahead, k, own, counts: counts & (ahead < k) & (own == own), ahead, k, own, counts
        )
        return batch_sums(right, batch.how_many(lambda counts: counts, counts))


@dataclass(frozen=True)
class ConfusionMatrix(Metric):
    """Counts by true class (rows) and predicted class (columns). Only `evaluate` reports it."""

    name = "confusion_matrix"
    is_one_number = False
    is_for_classes = True

    def shapes(self, output: Shape) -> list[Shape]:
        return [(max((*output[1:2], 2)),) * 2]

    def sums(self, batch: Batch, so_far: Sequence[Value]) -> Sequence[Value]:
        classes, dtype = so_far[0].shape[0], batch.output.dtype
        if batch.is_yes_or_no:
            expect(batch.output.size == batch.output.shape[0], "one label a sample", batch.mismatch())
            (guesses, labels), counts = batch.decisions(), build.scalar(1, dtype)
        else:
            (labels, counts), guesses = batch.labels(), Reduce("argmax", (1,))(batch.output)
        cells = build.elementwise(
            lambda label, guess, n: label * n + guess, labels, guesses, build.scalar(classes, INT64)
        )
        ones = build.view(build.expand(build.cast(counts, dtype), cells.shape), (cells.size, 1))
        counted = ScatterAdd(classes * classes)(ones, build.view(cells, (cells.size,)))
        return batch_sums(build.view(counted, (classes, classes)))

    def value(self, *sums: np.ndarray) -> np.ndarray:
        return sums[0].round().astype(np.int64)


@dataclass(frozen=True)
class F1(Metric):
    """The harmonic mean of precision and recall, over all yes-or-no decisions together."""

    name = "f1"
    is_for_classes = True

    def sums(self, batch: Batch, so_far: Sequence[Value]) -> Sequence[Value]:
        expected = "yes-or-no outputs, with a loss such as BCEWithLogitsLoss"
        expect(batch.is_yes_or_no, expected, batch.mismatch())
        said, wanted = batch.decisions()
        return batch_sums(*(batch.how_many(both, said, wanted) for both in (Expr.__and__, Expr.__ne__)))

    def value(self, *sums: np.ndarray) -> float:
        found, wrong = sums
        return _ratio(2 * found, 2 * found + wrong)


def _mean_error(batch: Batch, size_of: Callable[[Expr], Expr]) -> list[Value]:
    sizes = build.elementwise(lambda y, t: size_of(y - t), *batch.columns())
    return batch_sums(build.total(sizes), build.scalar(sizes.size, sizes.dtype))


@dataclass(frozen=True)
class MAE(Metric):
    """The mean absolute error."""

    name = "mae"

    def sums(self, batch: Batch, so_far: Sequence[Value]) -> Sequence[Value]:
        return _mean_error(batch, abs)


@dataclass(frozen=True)
class RMSE(Metric):
    """The root of the mean squared error."""

    name = "rmse"

    def sums(self, batch: Batch, so_far: Sequence[Value]) -> Sequence[Value]:
        return _mean_error(batch, lambda error: error * error)

    def value(self, *sums: np.ndarray) -> float:
        return _ratio(*sums) ** 0.5


@dataclass(frozen=True)
class R2(Metric):
    """The share of the target's variance that the output explains, averaged over the target's columns."""

    name = "r2"

    def shapes(self, output: Shape) -> list[Shape]:
        return [(), *[(1, int(np.prod(output[1:])))] * 3]

    def sums(self, batch: Batch, so_far: Sequence[Value]) -> Sequence[Value]:
        output, target = batch.columns()
        count, total = batch_sums(
            build.scalar(target.shape[0], target.dtype), build.reduce("sum", target, (0,))
        )
        squares = build.elementwise_multi(
            lambda y, t, total, n: ((t - total / n) * (t - total / n), (y - t) * (y - t)),
            *(output, target, total, count),
            sum_axes=(0,),
        )
        spread, errors = batch_sums(*squares)
        return (
            count,
            total,
            build.elementwise(_added_spread, spread, total, count, so_far[1], so_far[0]),
            errors,
        )

    def value(self, *sums: np.ndarray) -> float:
        *_, spread, errors = sums
        return float(np.mean(1 - errors / spread)) if spread.all() else nan


def _added_spread(spread: Expr, total: Expr, count: Expr, old_total: Expr, old_count: Expr) -> Expr:
    """Chan's update, since plain squares would lose a small spread round a large mean."""
    shift = total / count - old_total / old_count
    return spread + where(old_count == 0, 0.0, shift * shift * (count * old_count / (count + old_count)))


@dataclass(frozen=True)
class Mean(Metric):
    """A user's function of (output, target), whose result for each batch takes the output's place here."""

    name: str

    def sums(self, batch: Batch, so_far: Sequence[Value]) -> Sequence[Value]:
        mean, dtype = batch.output, so_far[0].dtype
        expect(
            mean.size == 1, f"the metric {self.name} to be one number, the batch mean", f"shape {mean.shape}"
        )
        count = build.scalar(batch.target.shape[0], dtype)
        return batch_sums(
            build.elementwise(lambda mean, n: mean.to(dtype) * n, build.view(mean, ()), count), count
        )


def by_name(metrics: Any) -> dict[str, Callable[[Any, Any], Any]]:
    """`Trainer(metrics=)`: a list of metrics and functions, or a dict that names them."""
    check("Trainer", "metrics", metrics, isinstance(metrics, list | tuple | dict | None), "a list or a dict")
    given = list(metrics.values() if isinstance(metrics, dict) else metrics or ())
    for metric in given:
        expected = "instances such as dlcore.metrics.TopK(5), or functions of (output, target)"
        check("Trainer", "metrics", metric, callable(metric) and not isinstance(metric, type), expected)
    names = list(metrics) if isinstance(metrics, dict) else [_name_of(metric) for metric in given]
    for name, metric in zip(names, given, strict=True):
        taken = ("loss", "lr", "seconds", "<lambda>", *["accuracy"] * (metric != Accuracy()))
        is_free = isinstance(name, str) and name not in taken and names.count(name) == 1
        check("Trainer", "a metric's name", name, is_free, "new in the history: name metrics with a dict")
    return {name: metric for name, metric in zip(names, given, strict=True) if name != "accuracy"}


def _name_of(metric: Any) -> str:
    return metric.name if isinstance(metric, Metric) else getattr(metric, "__name__", type(metric).__name__)
