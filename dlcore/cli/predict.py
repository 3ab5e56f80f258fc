"""Print a saved model's answers for images, folders of images, tables or arrays."""

import argparse
from collections.abc import Iterable
from typing import Any

from dlcore import workflow
from dlcore.cli import tables
from dlcore.cli.arguments import add_device, add_encoding, add_run, opened_run, path
from dlcore.cli.outcome import CommandResult
from dlcore.storage.outputs import expect_replaceable
from dlcore.text import printable

_SHOWN_CLASSES, _MIN_SHOWN = 3, 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("files", nargs="+", type=path, metavar="FILE", help="raw, as the training data was")
    parser.add_argument("--csv", type=path, metavar="FILE", help="write the answers there, for a spreadsheet")
    add_encoding(parser)
    add_device(parser)


def _text(found: workflow.Predictions) -> str:
    rows: Iterable[Iterable[Any]] = found.values.tolist()
    header, align = found.value_names(), ">" * found.values.shape[1]
    if found.classes:
        header, align = ["class", "probability", "otherwise"], "<><"
        rows = (
            [best, f"{chance:.3f}", ", ".join(f"{other} ({p:.3f})" for other, p in rest if p >= _MIN_SHOWN)]
            for (best, chance), *rest in found.likeliest(_SHOWN_CLASSES)
        )
    header, *body = found.labelled(header, rows)
    return tables.table(header, body, ("<" * (1 + len(found.ids)) + align).ljust(len(header), "<"))


def run(arguments: argparse.Namespace) -> CommandResult:
    if arguments.csv:
        expect_replaceable(arguments.csv)  # Not even earlier answers, which someone may have corrected.
    with opened_run(arguments) as saved:
        found = workflow.predict(saved.model, arguments.files, encoding=arguments.encoding)
    if arguments.csv:
        found.write_csv(arguments.csv)
    # Only the form that is printed is made, since there may be millions of rows.
    if arguments.json:
        return CommandResult(
            {"classes": found.classes, "predictions": found.records(), "notes": found.notes}, ""
        )
    if arguments.csv:
        return CommandResult({}, f"wrote {len(found.names):,} predictions to {printable(arguments.csv)}")
    return CommandResult({}, _text(found))
