"""Scores a model against a constant baseline: the commonest class, or the mean."""

from contextlib import closing
from math import isfinite, prod, sqrt
from typing import Any

import numpy as np

from dlcore import metrics, nn
from dlcore.data.dataset import Dataset
from dlcore.data.notes import counted, some
from dlcore.errors import UsageError
from dlcore.text import number
from dlcore.train.progress import Meter
from dlcore.workflow.building import last_layer

type Scores = dict[str, Any]
_HEADLINES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
}
_MAX_MATRIX_CLASSES, _MAX_CONFUSIONS = 100, 20
_BATCH_ELEMENTS, _BATCHES_PER_CHUNK = 2**21, 8
_FEW_SAMPLES = 50
_TINY = np.finfo(np.float32).tiny


def batch_size_for(data: Dataset) -> int:
    """Returns a batch size for prediction, smaller for large samples to bound the activations' memory."""
    shape = data.preparation.input_shape
    return int(np.clip(_BATCH_ELEMENTS // prod(shape), 1, 2048 if len(shape) == 1 else 256))


def predict_all(model: nn.Module, data: Dataset) -> np.ndarray:
    """Calls `model.predict` on a dataset, with a progress bar."""
    size = batch_size_for(data)
    chunk, parts = size * _BATCHES_PER_CHUNK, []
    with closing(Meter("predicting", len(data), "sample")) as meter:
        for start in range(0, len(data), chunk):
            indices = np.arange(start, min(start + chunk, len(data)))
            parts.append(nn.Module.predict(model, data.subset(indices), size))
            if not isinstance(parts[-1], np.ndarray):
                raise UsageError(f"expected a model with one output, got {len(parts[-1])}")
            meter.update(indices[-1] + 1)
    return np.concatenate(parts)


def outputs_of(model: nn.Module, data: Dataset) -> np.ndarray:
    return postprocess(predict_all(model, data), model, data)


def postprocess(raw: np.ndarray, model: nn.Module, data: Dataset) -> np.ndarray:
    """Returns a float64 row for each sample: a classifier's log-probabilities, or the raw outputs."""
    outputs = raw.reshape(len(data), -1).astype(np.float64)
    if not (is_finite := np.isfinite(outputs).all(1)).all():
        raise UsageError(f"the model's output is not finite for {data.names[int(is_finite.argmin())]}")
    if data.preparation.task != "classify":
        return outputs
    classes, last = len(data.classes), last_layer(model)
    are_probabilities = isinstance(last, nn.Softmax | nn.Sigmoid)
    if outputs.shape[1] == 1 and classes == 2:  # A single output is that of the positive class.
        outputs = np.hstack([1 - outputs if are_probabilities else np.zeros_like(outputs), outputs])
    if outputs.shape[1] != classes:
        raise UsageError(f"expected an output for each of {classes} classes, got {outputs.shape[1]}")
    logits = np.log(np.maximum(outputs, _TINY)) if are_probabilities else outputs
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def _targets(data: Dataset, outputs: np.ndarray) -> np.ndarray:
    targets = data.targets.reshape(len(data), -1)
    if targets.shape != outputs.shape:
        raise UsageError(f"expected an output for each of {targets.shape[1]} targets, got {outputs.shape[1]}")
    return targets


def sample_losses(outputs: np.ndarray, data: Dataset) -> np.ndarray:
    """Returns each sample's cross-entropy, or its squared error."""
    if data.preparation.task == "classify":
        return -outputs[np.arange(len(data)), data.targets]
    return ((outputs - _targets(data, outputs)) ** 2).mean(1)


def baseline_answer(data: Dataset) -> str | list[float]:
    """Returns the best constant prediction: the commonest class, or each target's mean."""
    if data.preparation.task == "classify":
        return data.classes[np.bincount(data.targets).argmax()]
    return data.targets.reshape(len(data), -1).mean(0).tolist()


def headlines(scores: Scores) -> list[tuple[str, str, str]]:
    """Returns each main metric's name, with the model's figure and the baseline's as text."""

    def shown(key: str, value: float | None) -> str:
        return number(value) if value is None or key in ("rmse", "mae") else f"{value:z.4f}"

    keys = [key for key in _HEADLINES if key in scores]
    return [(_HEADLINES[key], shown(key, scores[key]), shown(key, scores["baseline"][key])) for key in keys]


def baseline_words(scores: Scores) -> str:
    answer = scores["baseline"]["always"]
    if isinstance(answer, str):
        return f"{answer}, the commonest class"
    return f"{number(answer[0])}, the mean" if len(answer) == 1 else "each target's mean"


def verdict(scores: Scores) -> list[str]:
    """Says in a few plain sentences how good the model is. A gain must exceed two standard errors."""
    samples, baseline = scores["samples"], scores["baseline"]
    count: int = scores.get("groups") or samples  # The samples of one group are not independent.
    if scores["task"] != "classify":
        ours, theirs = scores["rmse"], baseline["rmse"]
        if ours is None or theirs is None:
            return []
        is_better = ours < theirs * (1 - 2 / (count + 2))
        quality = "better than" if is_better else "no better than"
        sentences = [
            f"The model is {quality} always answering the mean: it is off by {number(scores['mae'])} on "
            f"average, against {number(baseline['mae'])}."
        ]
    else:
        ours, theirs = scores["accuracy"], baseline["accuracy"]
        present = [row for row in scores["per_class"] if row["samples"]]
        chance = 1 / len(present)
        spread = (
            sqrt(chance * (1 - chance) * sum(samples / count / row["samples"] for row in present)) * chance
        )
        finds_more = scores["balanced_accuracy"] > chance + 2 * spread
        is_better = ours > theirs + 2 * sqrt(theirs * (1 - theirs) / count)
        quality = "better than" if is_better else "not clearly more accurate than"
        sentences = [
            f"The model is {quality} always answering {baseline['always']!r}: it is right on {ours:.1%} of "
            f"the samples, against {theirs:.1%}."
        ]
        if finds_more and not is_better:
            sentences.append(
                f"But it finds {scores['balanced_accuracy']:.1%} of an average class, against {chance:.1%}."
            )
        if never := [row["class"] for row in present if row["precision"] is None]:
            sentences.append(
                f"It never predicts {some(never)}. Rare classes get more weight under --balance."
            )
        elif rarely := [
            r["class"] for r in present if r["recall"] < 0.25 and r["samples"] < samples * chance / 4
        ]:
            sentences.append(
                f"It misses most of {some(rarely)}. Rare classes get more weight under --balance."
            )
    if count < _FEW_SAMPLES:
        scored = counted(count, "sample" if count == samples else "group")
        sentences.append(f"With only {scored} scored, the figures are rough.")
    return sentences


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _class_scores(outputs: np.ndarray, data: Dataset, answer: Any, label_smoothing: float) -> Scores:
    # Counts of pairs, since the whole matrix of many thousand classes would not fit in memory.
    classes, labels, predictions = list(data.classes), data.targets, outputs.argmax(1)
    count, is_right = len(classes), predictions == labels
    actual, guessed, right = (
        np.bincount(x, minlength=count) for x in (labels, predictions, labels[is_right])
    )
    pairs, times = np.unique((labels * count + predictions)[~is_right], return_counts=True)
    losses = (1 - label_smoothing) * sample_losses(outputs, data) - label_smoothing * outputs.mean(1)
    scores: Scores = {
        "accuracy": float(is_right.mean()),
        "loss": float(losses.mean()),
        "balanced_accuracy": float(np.mean(right[actual > 0] / actual[actual > 0])),
    }
    its_samples = actual[classes.index(answer)] if answer in classes else 0
    scores["baseline"] = {
        "always": answer,
        "accuracy": float(its_samples / len(labels)),
        "balanced_accuracy": float(bool(its_samples) / np.count_nonzero(actual)),
    }
    scores["per_class"] = [
        {"class": name, "samples": n, "precision": _ratio(hits, calls), "recall": _ratio(hits, n)}
        | {"f1": _ratio(2 * hits, n + calls)}
        for name, n, calls, hits in zip(
            classes, actual.tolist(), guessed.tolist(), right.tolist(), strict=True
        )
    ]
    scores["most_confused"] = [
        {
            "actual": classes[pairs[i] // count],
            "predicted": classes[pairs[i] % count],
            "samples": int(times[i]),
        }
        for i in np.argsort(-times, kind="stable")[:_MAX_CONFUSIONS]
    ]
    if count <= _MAX_MATRIX_CLASSES:
        matrix = np.diag(right)
        matrix.flat[pairs] = times
        scores["confusion_matrix"] = matrix.tolist()
    return scores


def _regression_scores(outputs: np.ndarray, data: Dataset, answer: Any, model: nn.Module) -> Scores:
    targets, last = _targets(data, outputs), last_layer(model)

    def figures(predictions: np.ndarray) -> Scores:
        found = {"rmse": metrics.RMSE(), "mae": metrics.MAE(), "r2": metrics.R2()}
        values = {name: float(metric(predictions, targets)) for name, metric in found.items()}
        return {name: value if isfinite(value) else None for name, value in values.items()}

    unit = last.std.numpy() if isinstance(last, nn.Unstandardize) else 1.0
    return figures(outputs) | {
        "loss": float(np.mean(((outputs - targets) / unit) ** 2)),
        "baseline": {"always": answer} | figures(np.broadcast_to(answer, targets.shape)),
    }


def score(
    model: nn.Module, outputs: np.ndarray, data: Dataset, answer: Any, label_smoothing: float = 0.0
) -> Scores:
    scores = {"task": data.preparation.task, "samples": len(data)}
    if data.preparation.task == "classify":
        scores |= _class_scores(outputs, data, answer, label_smoothing)
    else:
        scores |= _regression_scores(outputs, data, answer, model)
    if data._groups is not None:  # Known once a split has needed them.
        scores["groups"] = len(np.unique(data._groups))
    return scores | {"verdict": " ".join(verdict(scores))}


def evaluate(model: nn.Module, data: Dataset, training: Dataset | None = None) -> Scores:
    """Returns a model's scores, overall and for each class, as a JSON-ready dict. Undefined ones are None.

    Args:
        model: A trained model.
        data: The dataset to score.
        training: The data whose commonest class, or mean, the baseline predicts. By default, `data`.
    """
    return score(
        model, outputs_of(model, data), data, baseline_answer(data if training is None else training)
    )
