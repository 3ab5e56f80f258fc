"""The `dlcore` command. Results go to standard output, and everything else to standard error."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from typing import Any

import dlcore
from dlcore import ranks
from dlcore.cli import doctor, evaluate, export, parity, predict, report, resume, summary, train, tune
from dlcore.text import printable_lines

_COMMANDS = train, resume, evaluate, predict, summary, report, export, parity, tune, doctor
_ON_EVERY_RANK = train.run, resume.run
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # What shells report for Ctrl-C and for SIGPIPE.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dlcore", description=dlcore.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"dlcore {dlcore.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=module.run)
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        if module is not doctor:
            module.add_arguments(command)
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"dlcore: warning: {printable_lines(message)}", file=sys.stderr)


def _print(text: str) -> None:
    """Prints text, escaping what the output's encoding lacks, as in a pipe on Windows."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    if ranks.is_first():
        return _run(_parser().parse_args(argv))
    # Under MPI, the other ranks only help to train, in silence. Their errors reach the first.
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
    ):
        arguments = _parser().parse_args(argv)
        return _run(arguments) if arguments.run in _ON_EVERY_RANK else 0


def _run(arguments: argparse.Namespace) -> int:
    scope = nullcontext() if arguments.run in _ON_EVERY_RANK else ranks.alone()
    try:
        # A user's model may print, and must not spoil the JSON.
        with scope, redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            outcome = arguments.run(arguments)
    except (dlcore.Error, OSError, MemoryError) as error:
        print(f"dlcore: error: {printable_lines(error) or 'out of memory'}", file=sys.stderr)
        for note in getattr(error, "__notes__", ()):
            print(printable_lines(note), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dlcore: interrupted", file=sys.stderr)
        return _INTERRUPTED
    try:
        _print(json.dumps(outcome.report) if arguments.json else outcome.text)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        return _PIPE_CLOSED
    return outcome.status
