"""Check, layer by layer, that two devices compute the same thing."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dlcore.backends import default_device, get_backend
from dlcore.backends.base import Backend
from dlcore.cli.arguments import count
from dlcore.cli.outcome import CommandResult
from dlcore.cli.subjects import Subject, add_subject_arguments, subjects_named
from dlcore.data.batches import open_source
from dlcore.errors import FileError, UsageError
from dlcore.nn.runner import PRECISIONS
from dlcore.parity.check import REFERENCE, backends_to_try, try_on
from dlcore.parity.record import Case, Record
from dlcore.parity.report import Report
from dlcore.storage.outputs import Output, expect_replaceable
from dlcore.workflow.building import build_trainer
from dlcore.workflow.recipes import TrainingRecipe

# With no model named, all are checked, and the float64 reference would spend minutes on these at full size.
_SMALLER_BATCHES = {"resnet9": 8, "resnet18": 8, "resnet50": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_subject_arguments(parser)
    mode(
        "--devices", nargs=2, metavar=("A", "B"), help="what to compare (default: the best device, and numpy)"
    )
    mode("--record", type=Path, metavar="FILE", help="keep this device's results, for another machine")
    mode("--against", type=Path, metavar="FILE", help="compare this device with a record")
    add("--require", metavar="D", help="fail unless this device, such as cuda, is present and is checked")
    add("--precision", choices=PRECISIONS, default="float32", help="(default: %(default)s)")
    add(
        "--batch-size",
        type=count,
        metavar="N",
        help=f"samples in the batch (default: {TrainingRecipe.batch_size})",
    )


def _backends(arguments: argparse.Namespace) -> list[Backend]:
    """Those to try against the reference or the record."""
    required = None if arguments.require is None else get_backend(arguments.require)
    if arguments.record or arguments.against:
        return [get_backend(required)]
    devices = [get_backend(device) for device in arguments.devices or (required, REFERENCE)]
    if required is not None and required not in devices:
        raise UsageError(f"{required.name} is required, but is not among --devices")
    return backends_to_try(devices)


def _between_devices(name: str, case: Case, backends: list[Backend]) -> Report:
    return try_on(case.capture(warm_up=True), backends)


def _record_to_compare(path: Path, subjects: list[Subject]) -> Record:
    record, names = Record.read(path), [subject.name for subject in subjects]
    if missing := [name for name in names if name not in record.entries]:
        raise UsageError(
            f"{path} has no record of {', '.join(missing)}, only of {', '.join(record.entries)}: "
            "name the same model on both machines"
        )
    return record


def _reports(
    arguments: argparse.Namespace, subjects: list[Subject], check: Callable[[str, Case], Report]
) -> dict[str, Report]:
    reports = {}
    sizes = {} if arguments.target or arguments.model else _SMALLER_BATCHES
    for subject in subjects:
        size = arguments.batch_size or sizes.get(subject.name, TrainingRecipe.batch_size)
        # Models are built on the reference, and so are the tensors that a user's own code makes.
        with default_device(REFERENCE), subject.explaining_errors():
            data = subject.data(arguments.data)
            x, y = open_source(data).batch(slice(0, size))
            print(f"checking {subject.name} on a batch of {len(x)}", file=sys.stderr)
            trainer = build_trainer(subject.model(data), TrainingRecipe(), data)
            reports[subject.name] = check(subject.name, Case(trainer, x, y, arguments.precision))
    return reports


def _outcome(reports: dict[str, Report], notes: list[str]) -> CommandResult:
    failed = [f"{name}: {report.verdict()}" for name, report in reports.items() if not report.passed]
    tables = [f"{name}\n{report}\n" for name, report in reports.items()]
    models = {name: report.as_json() for name, report in reports.items()}
    text = "\n".join([*tables, *notes, *(failed or ["passed"])])
    return CommandResult({"passed": not failed, "models": models}, text, status=1 if failed else 0)


def run(arguments: argparse.Namespace) -> CommandResult:
    subjects, backends = subjects_named(arguments.target, arguments.model), _backends(arguments)
    if arguments.against:
        record = _record_to_compare(arguments.against, subjects)
        return _outcome(_reports(arguments, subjects, partial(record.compare, backend=backends[0])), [])
    if arguments.record:
        expect_replaceable(arguments.record, Output("parity record", _is_record))
        record = Record.start(backends[0])
        reports = _reports(arguments, subjects, partial(record.add, backend=backends[0]))
        record.write(arguments.record)
        return _outcome(reports, [f"recorded {arguments.record}"])
    return _outcome(_reports(arguments, subjects, partial(_between_devices, backends=backends)), [])


def _is_record(path: Path) -> bool:
    try:
        Record.read(path)
    except FileError:
        return False
    return True
