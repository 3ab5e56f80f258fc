"""Score a saved model on labelled data, overall and for each class."""

import argparse

from dlcore.cli import tables
from dlcore.cli.arguments import add_device, add_encoding, add_labels, add_run, opened_run
from dlcore.cli.outcome import CommandResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    meaning = "its test split is scored, or else all of it (default: what the run held out)"
    parser.add_argument("--data", metavar="NAME_OR_PATH", help=meaning)
    add_labels(parser)
    add_encoding(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> CommandResult:
    with opened_run(arguments) as saved:
        scores = saved.score(arguments.data, labels=arguments.labels, encoding=arguments.encoding).scores
    parts = [tables.overall(scores)]
    if scores["task"] == "classify":
        parts.append(tables.by_class(scores))
        parts += [tables.confusions(scores)] if scores["most_confused"] else []
    return CommandResult(scores, "\n\n".join(parts))
