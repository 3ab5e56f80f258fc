"""The arguments that several commands share."""

import argparse
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dlcore.backends import default_device
from dlcore.workflow import SavedRun


def _above(floor: float, kind: type[float], noun: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not floor < value < math.inf:
            raise argparse.ArgumentTypeError(f"expected {noun}, got {text!r}")
        return value

    return parse


count, rate = _above(0, int, "a whole number above 0"), _above(0, float, "a number above 0")
amount = _above(-math.ulp(0), float, "a number of at least 0")


def path(text: str) -> Path:
    """Parses a path. An empty one, as from an unset shell variable, is refused."""
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty one")
    return Path(text).expanduser()


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(count(size)) for size in text.replace("x", ",").split(","))


def add_device(parser: argparse.ArgumentParser) -> None:
    choices = "auto, cuda, cuda:N, cpu or numpy (default: DLCORE_DEVICE, or auto)"
    parser.add_argument("--device", metavar="D", help=choices)


def add_encoding(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--encoding", metavar="NAME", help="of a table, as in gbk or cp1250 (default: detected)"
    )


def add_labels(parser: argparse._ActionsContainer) -> None:
    meaning = "a table of the photos' file names and targets (default: one that lies beside them)"
    parser.add_argument("--labels", type=path, metavar="TABLE", help=meaning)


def add_run(parser: argparse.ArgumentParser, what: str = "a run's folder, or a saved model") -> None:
    parser.add_argument("folder", type=path, metavar="DIR", help=what)
    parser.add_argument("--model", metavar="FILE.py:FUNCTION", help="needed for a model of your own")


def add_input_shape(parser: argparse.ArgumentParser) -> None:
    meaning = "of one sample, as in 3,224,224 (default: that of the training data)"
    parser.add_argument("--input-shape", type=_shape, metavar="C,H,W", help=meaning)


@contextmanager
def opened_run(arguments: argparse.Namespace) -> Iterator[SavedRun]:
    run = SavedRun(arguments.folder, arguments.model)
    with default_device(arguments.device), run.explaining_errors():
        yield run
