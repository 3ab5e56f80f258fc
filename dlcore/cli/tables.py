"""Results as text."""

from collections.abc import Iterable, Sequence
from typing import Any

from dlcore.text import number, printable
from dlcore.workflow.scores import HEADLINES, Scores, baseline_words

_WIDEST_PADDING = 60


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], align: str) -> str:
    """`align` has a < or a > for each column."""
    lines = [
        [number(cell) if isinstance(cell, float | None) else printable(cell) for cell in row]
        for row in (header, *rows)
    ]
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*lines, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(align, widths, strict=True))
    return "\n".join(layout.format(*line).rstrip() for line in lines)


def overall(scores: Scores) -> str:
    """Each score beside the baseline's."""
    part = "" if scores["split"] == "all" else f"{scores['split']} "
    rows = [
        (part + label, scores[key], scores["baseline"][key])
        for key, label in HEADLINES.items()
        if key in scores
    ]
    grid = table((f"{scores['samples']:,} samples", "model", "baseline"), rows, "<>>")
    return f"{grid}\nthe baseline always says {printable(baseline_words(scores))}"


def by_class(scores: Scores) -> str:
    keys = "class", "samples", "precision", "recall", "f1"
    return table(keys, ([row[key] for key in keys] for row in scores["per_class"]), "<>>>>")


def confusions(scores: Scores, most: int = 5) -> str:
    rows = [(row["actual"], row["predicted"], row["samples"]) for row in scores["most_confused"][:most]]
    return table(("most often mistaken", "for", "samples"), rows, "<<>")
