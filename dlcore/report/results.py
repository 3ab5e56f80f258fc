"""The report's sections on results: scores, learning curves, confusions and the worst mistakes."""

from math import nan
from pathlib import PurePath

import numpy as np

from dlcore.data.encoding import TableDataset
from dlcore.report import charts
from dlcore.report.markup import Html, join, picture, section, table, tag
from dlcore.text import number
from dlcore.workflow.runs import Scored
from dlcore.workflow.scores import Scores, baseline_words, headlines, sample_losses

_MAX_LABELLED_CLASSES, _MAX_LISTED_CLASSES = 25, 30
_MAX_PICTURES, _MAX_ROWS, _MAX_COLUMNS = 24, 15, 40
_CURVES = {"loss": "Loss", "accuracy": "Accuracy", "rmse": "RMSE"}


def overall(scores: Scores) -> Html:
    cards = (
        tag("div", tag("span", label), tag("strong", ours), tag("span", f"baseline {baseline}"))
        for label, ours, baseline in headlines(scores)
    )
    part = "" if scores["split"] == "all" else f" {scores['split']}"
    caption = f"On {scores['samples']:,}{part} samples. The baseline always says {baseline_words(scores)}."
    return section("Scores", caption, tag("div", *cards, kind="cards"))


def learning_curves(history: list[dict[str, float]], final: Scores | None) -> Html:
    keys = dict.fromkeys(key.removeprefix("val_") for row in history for key in row)
    drawn = []
    for key in (key for key in keys if key not in ("epoch", "lr", "seconds")):
        parts = {"training": key, final["split"] if final else "validation": f"val_{key}"}
        lines = {
            name: [row.get(column, nan) for row in history]
            for name, column in parts.items()
            if any(column in row for row in history)
        }
        dot = (final["split"], final[key]) if final and len(lines) == 1 and final.get(key) else None
        drawn.append(charts.curves(_CURVES.get(key, key), lines, dot))
    caption = "Training figures are means over an epoch, with dropout and augmentation at work."
    return section("Learning curves", caption, tag("div", *drawn, kind="pair"))


def _labelled_matrix(classes: list[str], counts: np.ndarray, shares: np.ndarray) -> Html:
    """Draws a confusion matrix. Errors have their own colour scale, or a good model's would be white."""
    worst = max(np.max(shares - np.diag(np.diag(shares))), 0.1)

    def cell(actual: int, predicted: int) -> Html:
        share, count = shares[actual, predicted], counts[actual, predicted]
        colour, strength = (
            ("37,99,201", 0.5 * share) if actual == predicted else ("217,102,11", 0.6 * share / worst)
        )
        hint = f"{classes[actual]} as {classes[predicted]}: {share:.1%}"
        return tag(
            "td", f"{count:,}" if count else "", style=f"background:rgba({colour},{strength:.2f})", title=hint
        )

    head = tag("tr", tag("td"), *(tag("th", tag("span", name), title=name) for name in classes))
    places = range(len(classes))
    rows = (tag("tr", tag("th", classes[a], title=classes[a]), *(cell(a, p) for p in places)) for a in places)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *rows), kind="matrix"), kind="scrolls")


def confusion(scores: Scores) -> Html:
    classes, views = [row["class"] for row in scores["per_class"]], []
    caption = f"A matrix of {len(classes):,} classes could not be read, so these are its largest entries."
    if "confusion_matrix" in scores:
        caption = "Each row is an actual class, and each column a predicted one."
        counts = np.array(scores["confusion_matrix"])
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        is_small = len(classes) <= _MAX_LABELLED_CLASSES
        views.append(_labelled_matrix(classes, counts, shares) if is_small else charts.heat_map(shares))
    if len(classes) > 3 and scores["most_confused"]:
        pairs = [(row["actual"], row["predicted"], row["samples"]) for row in scores["most_confused"]]
        views.append(table(("Most often mistaken", "For", "Samples"), pairs[: max(10, len(classes))]))
    return section("Confusion matrix", caption, tag("div", *views, kind="beside"))


def each_class(scores: Scores) -> Html:
    rows, views = scores["per_class"], []
    caption = "Precision is the share of a class's answers that are right; recall, of its samples found."
    if len(rows) > _MAX_LISTED_CLASSES:
        present = sorted((row for row in rows if row["samples"]), key=lambda row: row["f1"])
        recalls = np.array([row["recall"] for row in present])
        views.append(
            charts.histogram(f"Recall of all {len(present):,} classes", recalls, "recall", "classes")
        )
        rows = present[:_MAX_ROWS]
        caption += f" The table has the {len(rows)} weakest."
    keys = "class", "samples", "precision", "recall", "f1"
    listed = table([key.capitalize() for key in keys], ([row[key] for key in keys] for row in rows))
    return section("Each class", caption, tag("div", listed, *views, kind="beside"))


def regression_fit(scored: Scored) -> Html:
    data, outputs, _ = scored
    targets, views = data.targets.reshape(outputs.shape), []
    for column in range(min(outputs.shape[1], 4)):
        name = data.preparation.target or (f"Target {column}" if outputs.shape[1] > 1 else "Target")
        actual, predicted = targets[:, column], outputs[:, column]
        views.append(charts.scatter(name, actual, predicted))
        views.append(charts.histogram("Errors", predicted - actual, "predicted minus actual", "samples"))
    caption = "A perfect model would put every point on the line."
    return section("Predicted and actual", caption, tag("div", *views, kind="pair"))


def as_bytes(values: np.ndarray) -> np.ndarray:
    """Stretches values (C, H, W) to fill uint8. Unless there are 1 or 3 channels, it takes their mean."""
    if values.dtype == np.uint8 and len(values) in (1, 3):
        return values
    values = values.astype(np.float64) if len(values) in (1, 3) else values.mean(0, keepdims=True)
    return np.round((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)


def _actual_and_predicted(scored: Scored, index: int) -> tuple[str, str]:
    """Returns a sample's target and prediction as text."""
    data, outputs, _ = scored
    if data.preparation.task == "classify":
        guess = outputs[index].argmax()
        return data.classes[
            data.targets[index]
        ], f"{data.classes[guess]} ({np.exp(outputs[index, guess]):.0%})"
    actual, predicted = (", ".join(map(number, np.ravel(x[index])[:4])) for x in (data.targets, outputs))
    return actual, predicted


def _short_name(scored: Scored, index: int) -> str:
    """Returns a sample's name without its folders, since the page may be shared."""
    return PurePath(scored.data.names[index]).name


def _as_figure(scored: Scored, index: int) -> Html:
    name, (actual, predicted) = _short_name(scored, index), _actual_and_predicted(scored, index)
    words = (
        tag("b", actual),
        tag("span", f"said {predicted}", kind="wrong"),
        tag("small", name),
    )
    return tag(
        "figure", picture(as_bytes(scored.data[index][0]), name), tag("figcaption", *words), title=name
    )


def _inputs(scored: Scored, index: int) -> dict[str, str]:
    data = scored.data
    if isinstance(data, TableDataset):
        cells = {
            name: text or "" for name, text in data.row(index).items() if name != data.preparation.target
        }
        return dict(list(cells.items())[:_MAX_COLUMNS])
    return {str(place): f"{value:g}" for place, value in enumerate(np.ravel(data[index][0])[:_MAX_COLUMNS])}


def worst_mistakes(scored: Scored) -> Html:
    data, outputs, _ = scored
    order, caption = np.argsort(-sample_losses(outputs, data), kind="stable"), "The largest errors first."
    if data.preparation.task == "classify":
        order = order[outputs.argmax(1)[order] != data.targets[order]]
        caption = f"Of {len(order):,} in all, those where the model gave the true class the least chance."
    if not len(order):
        return section("Worst mistakes", f"There are none: all {len(data):,} samples are right.")
    if len(data.preparation.input_shape) == 3:
        figures = join(_as_figure(scored, index) for index in order[:_MAX_PICTURES].tolist())
        return section("Worst mistakes", caption, tag("div", figures, kind="gallery"))
    worst = order[:_MAX_ROWS].tolist()
    rows = [
        [_short_name(scored, i), *_actual_and_predicted(scored, i), *_inputs(scored, i).values()]
        for i in worst
    ]
    listed = table(["Sample", "Actual", "Predicted", *_inputs(scored, worst[0])], rows)
    return section("Worst mistakes", caption, tag("div", listed, kind="rows"))
