"""Write one HTML page about a run: curves, confusions, the worst mistakes, filters and gradient flow."""

import argparse

from dlcore.cli.arguments import add_device, add_run, opened_run, path
from dlcore.cli.outcome import CommandResult
from dlcore.report import REPORT_FILE, write_report
from dlcore.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    meaning = "the run's data in its new place, or other data to score (default: what the run held out)"
    parser.add_argument("--data", metavar="NAME_OR_PATH", help=meaning)
    parser.add_argument("--out", type=path, metavar="FILE", help=f"the page (default: DIR/{REPORT_FILE})")
    add_device(parser)


def run(arguments: argparse.Namespace) -> CommandResult:
    with opened_run(arguments) as saved:
        page = write_report(saved, arguments.out, arguments.data)
    return CommandResult({"report": str(page)}, f"wrote {printable(page)}")
