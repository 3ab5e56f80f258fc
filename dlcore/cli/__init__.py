"""The `dlcore` command. Results go to standard output, and everything else to standard error."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import dlcore
from dlcore.cli import doctor, parity, resume, train

_INTERRUPTED = 130  # What shells report for Ctrl-C.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dlcore", description=dlcore.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"dlcore {dlcore.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in (("train", train), ("resume", resume), ("parity", parity), ("doctor", doctor)):
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=module.run)
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
    train.add_arguments(commands.choices["train"])
    resume.add_arguments(commands.choices["resume"])
    parity.add_arguments(commands.choices["parity"])
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"dlcore: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        # A user's model may print, and must not spoil the JSON.
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            outcome = arguments.run(arguments)
    except (dlcore.Error, OSError, MemoryError) as error:
        print(f"dlcore: error: {str(error) or 'out of memory'}", file=sys.stderr)
        for note in getattr(error, "__notes__", ()):
            print(note, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dlcore: interrupted", file=sys.stderr)
        return _INTERRUPTED
    print(json.dumps(outcome.report) if arguments.json else outcome.text)
    return outcome.status
