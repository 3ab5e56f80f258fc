"""List a saved model's layers, with their shapes, parameters and arithmetic."""

import argparse

import dlcore as dl
from dlcore.cli.arguments import add_input_shape, add_run, opened_run
from dlcore.cli.outcome import CommandResult
from dlcore.text import printable_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_input_shape(parser)
    parser.set_defaults(device="numpy")  # Nothing is computed.


def run(arguments: argparse.Namespace) -> CommandResult:
    with opened_run(arguments) as saved:
        found = dl.summary(saved.model, arguments.input_shape or saved.input_shape())
    return CommandResult(found.as_dict(), printable_lines(found))
