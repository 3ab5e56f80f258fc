"""Check, layer by layer, that two devices compute the same thing."""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dlcore as dl
from dlcore import nn
from dlcore.backends import default_device, get_backend
from dlcore.backends.base import Backend
from dlcore.cli.arguments import count
from dlcore.cli.outcome import CommandResult
from dlcore.data.batches import open_source
from dlcore.data.loading import FASHION_MINI
from dlcore.errors import FileError, UsageError
from dlcore.parity.capture import PRECISIONS
from dlcore.parity.check import REFERENCE, backends_to_try, try_on
from dlcore.parity.record import Case, Record
from dlcore.parity.report import Report
from dlcore.storage.outputs import Output, expect_replaceable
from dlcore.storage.run_dir import MODEL_FILE
from dlcore.workflow import SavedRun, reading
from dlcore.workflow.building import build_model, build_trainer
from dlcore.workflow.model_source import ModelSource
from dlcore.workflow.recipes import TrainingRecipe
from dlcore.workflow.run_folder import Settings

# With no model named, all are checked, and the float64 reference would spend minutes on these at full size.
_SMALLER_BATCHES = {"resnet9": 8, "resnet18": 8, "resnet50": 2}
_SAVED = "saved model"  # A folder's own name may differ between two machines.


class _Subject(NamedTuple):
    """A model to check: code, a file, or a file that needs code."""

    source: ModelSource | None
    run: SavedRun | None = None
    batch_size: int = TrainingRecipe.batch_size

    @property
    def name(self) -> str:
        return self.source.name if self.source and not self.run else _SAVED

    def data(self, given: str | None) -> dl.data.Dataset:
        """By default, what a run was trained on."""
        if self.run is None:
            return reading.load(given or FASHION_MINI)[0]
        usual = self.run.settings.data if self.run.settings else FASHION_MINI
        return reading.load(given or usual, **self.run.reader_options(given or usual))[0]

    def model(self, data: dl.data.Dataset) -> nn.Module:
        dl.manual_seed(0)
        if self.run is not None:
            return self.run.model
        assert self.source is not None
        return build_model(self.source, Settings(model=self.source.name, data=""), data)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    choices = f"a run's folder, {', '.join(dl.models.BY_NAME)} or file.py:function"
    add("target", nargs="?", metavar="DIR_OR_MODEL", help=f"{choices} (default: every built-in model)")
    mode(
        "--devices", nargs=2, metavar=("A", "B"), help="what to compare (default: the best device, and numpy)"
    )
    mode("--record", type=Path, metavar="FILE", help="keep this device's results, for another machine")
    mode("--against", type=Path, metavar="FILE", help="compare this device with a record")
    add("--require", metavar="D", help="fail unless this device, such as cuda, is present and is checked")
    add("--model", metavar="file.py:function", help="the code that builds the model")
    add("--data", metavar="NAME_OR_PATH", help=f"gives the batch (default: a run's own, or {FASHION_MINI})")
    add("--precision", choices=PRECISIONS, default="float32", help="(default: %(default)s)")
    add(
        "--batch-size",
        type=count,
        metavar="N",
        help=f"samples in the batch (default: {TrainingRecipe.batch_size})",
    )


def _subjects(target: str | None, code: str | None) -> list[_Subject]:
    source = None if code is None else ModelSource(code)
    if target is None:
        if source is not None:
            return [_Subject(source)]
        sizes = {name: _SMALLER_BATCHES.get(name, TrainingRecipe.batch_size) for name in dl.models.BY_NAME}
        return [_Subject(ModelSource(name), None, size) for name, size in sizes.items()]
    file = Path(target, MODEL_FILE)
    if file.is_file():
        return [_Subject(source, SavedRun(file, code))]
    if target not in dl.models.BY_NAME and ".py:" not in target:
        raise FileError(
            f"expected a folder with a {MODEL_FILE}, {', '.join(dl.models.BY_NAME)} or file.py:function, "
            f"got {target!r}"
        )
    if source is not None:
        raise UsageError(f"--model gives the code for a run's folder, but {target!r} is itself a model")
    return [_Subject(ModelSource(target))]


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


def _record_to_compare(path: Path, subjects: list[_Subject]) -> Record:
    record, names = Record.read(path), [subject.name for subject in subjects]
    if missing := [name for name in names if name not in record.entries]:
        raise UsageError(
            f"{path} has no record of {', '.join(missing)}, only of {', '.join(record.entries)}: "
            "name the same model on both machines"
        )
    return record


def _reports(
    arguments: argparse.Namespace, subjects: list[_Subject], check: Callable[[str, Case], Report]
) -> dict[str, Report]:
    reports = {}
    for subject in subjects:
        # Models are built on the reference, and so are the tensors that a user's own code makes.
        with (
            default_device(REFERENCE),
            subject.source.explaining_errors() if subject.source else nullcontext(),
        ):
            data = subject.data(arguments.data)
            x, y = open_source(data).batch(slice(0, arguments.batch_size or subject.batch_size))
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
    subjects, backends = _subjects(arguments.target, arguments.model), _backends(arguments)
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
