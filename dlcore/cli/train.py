"""Train a model on images, a table or arrays, score it, and save it."""

import argparse
import csv
from pathlib import Path

from dlcore import augment, data, models, workflow
from dlcore.cli import tables
from dlcore.cli.arguments import add_device, add_encoding, add_labels, amount, count, path, rate
from dlcore.cli.outcome import CommandResult
from dlcore.data.loading import FASHION_MINI
from dlcore.data.preparation import RESIZES
from dlcore.nn.runner import PRECISIONS
from dlcore.storage.run_dir import MODEL_FILE
from dlcore.text import printable
from dlcore.workflow.scores import Scores


def _names(text: str) -> list[str]:
    """Parses a list of column names as a line of CSV, so that a quoted name may have a comma."""
    return next(csv.reader([text.replace("\n", " ").replace("\r", " ")], skipinitialspace=True))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choices = f"{', '.join(models.BY_NAME)} or file.py:function"
    usual = "cnn for images, mlp for tables, resnet18 with --pretrained"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{choices} (default: {usual})")
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="seeds every random draw (default: 0)"
    )
    add_device(parser)
    parser.add_argument(
        "--out", type=path, metavar="DIR", help="the run's folder (default: a new one in runs/)"
    )

    group = parser.add_argument_group("data")
    add = group.add_argument
    sources = f"a folder of images or IDX files, a table, arrays, or one of {', '.join(data.NAMES)}"
    add("--data", default=FASHION_MINI, metavar="NAME_OR_PATH", help=sources + " (default: %(default)s)")
    add("--target", metavar="COLUMN", help="the column of a table to predict")
    add("--task", choices=("classify", "regress"), help="(default: guessed from the target)")
    add(
        "--columns",
        type=_names,
        default=[],
        metavar="LIST",
        help="those to learn from (default: all but IDs)",
    )
    add("--ignore", type=_names, default=[], metavar="LIST", help="columns not to learn from")
    add("--categories", type=_names, default=[], metavar="LIST", help="columns whose numbers are only labels")
    add("--group", metavar="COLUMN", help="keep rows with the same value on one side of the split")
    add_encoding(group)
    add_labels(group)
    add("--size", type=count, metavar="N", help="the side that photos are resized to")
    add(
        "--resize", choices=RESIZES, help="how photos get there (default: stretch, or crop with --pretrained)"
    )

    add = parser.add_argument_group("recipe", "What is left out suits the model and the data.").add_argument
    add("--epochs", type=count, metavar="N", help="passes over the data")
    add("--batch-size", type=count, metavar="N", help="samples a step")
    add("--lr", type=rate, metavar="X", help="the peak learning rate")
    add("--weight-decay", type=amount, metavar="X", help="AdamW's weight decay")
    add(
        "--augment",
        metavar="LIST",
        help=f"as in flip,translate=2, from {', '.join(augment.BY_NAME)}; or none",
    )
    add("--balance", action="store_true", help="weight the classes so that rare ones count as much")
    add("--precision", choices=PRECISIONS, default="float32", help="(default: %(default)s)")

    add = parser.add_argument_group("fine-tuning").add_argument
    add("--pretrained", action="store_true", help="start from ImageNet weights, with a new head")
    add(
        "--weights",
        metavar="FILE_OR_NAME",
        help="or from a safetensors file, or a name on the Hugging Face hub",
    )
    add("--freeze", action="store_true", help="train only the head, which is many times faster")


def outcome(result: Scores) -> CommandResult:
    saved = printable(Path(result["run_dir"], MODEL_FILE))
    return CommandResult(result, f"{tables.overall(result)}\nsaved {saved} after {result['seconds']:.1f} s")


def run(arguments: argparse.Namespace) -> CommandResult:
    options = {
        name: value for name, value in vars(arguments).items() if name not in ("run", "json", "weights")
    }
    if arguments.weights is not None:
        options["pretrained"] = arguments.weights
    return outcome(workflow.train(**options))
