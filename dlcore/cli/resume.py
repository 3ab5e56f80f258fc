"""Go on with an interrupted run, from the very next batch, on any device."""

import argparse

from dlcore import workflow
from dlcore.cli import train
from dlcore.cli.arguments import add_device, add_run, count
from dlcore.cli.outcome import CommandResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_run(parser, "the folder of a run that `dlcore train` began")
    add("--data", metavar="NAME_OR_PATH", help="where the same data is now (default: where it was)")
    add(
        "--batch-size", type=count, metavar="N", help="another batch size, with which the resume is not exact"
    )
    add_device(parser)


def run(arguments: argparse.Namespace) -> CommandResult:
    options = {name: getattr(arguments, name) for name in ("data", "model", "batch_size", "device")}
    return train.outcome(workflow.resume(arguments.folder, **options))
