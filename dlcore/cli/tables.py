"""Formats results as plain-text tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from dlcore.text import aligned, number, printable
from dlcore.workflow.scores import Scores, baseline_words, headlines, verdict


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], align: str) -> str:
    """Formats rows as aligned text. `align` has a < or a > for each column."""
    lines = [
        [number(cell) if isinstance(cell, float | None) else printable(cell) for cell in row]
        for row in (header, *rows)
    ]
    return "\n".join(aligned(lines, align))


def overall(scores: Scores) -> str:
    """Formats each score beside the baseline's."""
    part = "" if scores["split"] == "all" else f"{scores['split']} "
    rows = [(part + label, *figures) for label, *figures in headlines(scores)]
    grid = table((f"{scores['samples']:,} samples", "model", "baseline"), rows, "<>>")
    lines = [f"the baseline always says {baseline_words(scores)}", *verdict(scores)]
    if scores.get("seen_in_training"):
        lines.append(
            f"{scores['seen_in_training']:,} test samples that the training data also has are left out."
        )
    return "\n".join([grid, *map(printable, lines)])


def by_class(scores: Scores) -> str:
    keys = "class", "samples", "precision", "recall", "f1"
    return table(keys, ([row[key] for key in keys] for row in scores["per_class"]), "<>>>>")


def confusions(scores: Scores, most: int = 5) -> str:
    rows = [(row["actual"], row["predicted"], row["samples"]) for row in scores["most_confused"][:most]]
    return table(("most often mistaken", "for", "samples"), rows, "<<>")
