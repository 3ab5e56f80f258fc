"""Check, layer by layer, that two devices compute the same thing."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.backends.base import Backend
from dlcore.cli import recipe
from dlcore.cli.model_source import ModelSource
from dlcore.cli.outcome import Outcome
from dlcore.cli.run_folder import MODEL_FILE
from dlcore.cli.train import build_model, positive, recipe_trainer
from dlcore.data.loading import FASHION_MINI
from dlcore.errors import FileError, UsageError
from dlcore.parity.check import REFERENCE, backends_to_try, try_on
from dlcore.parity.record import Case, Record
from dlcore.parity.report import Report
from dlcore.storage import container

# With no model named, all are checked, and the float64 reference would spend minutes on these at full size.
_SMALLER_BATCHES = {"resnet9": 8, "resnet18": 8}
_SAVED = "saved model"  # A folder's own name may differ between two machines.


class _Subject(NamedTuple):
    """A model to check: code, a file, or a file that needs code."""

    source: ModelSource | None
    file: Path | None = None
    batch_size: int = recipe.BATCH_SIZE

    @property
    def name(self) -> str:
        return self.source.name if self.source and not self.file else _SAVED

    def model(self, data: dl.data.Dataset) -> nn.Module:
        dl.manual_seed(0)
        if self.source is not None:
            model = build_model(self.source, data)
            return model if self.file is None else dl.load(self.file, into=model)
        assert self.file is not None
        _, description = container.read(self.file)
        if description is None or "own_code" in description:
            raise UsageError(f"{self.file} needs its model's code: add --model file.py:function")
        return dl.load(self.file)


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
    add("--data", default=FASHION_MINI, metavar="NAME_OR_PATH", help="gives the batch (default: %(default)s)")
    count = positive(int, "whole number")
    add("--batch-size", type=count, metavar="N", help=f"samples in the batch (default: {recipe.BATCH_SIZE})")


def _subjects(target: str | None, code: str | None) -> list[_Subject]:
    source = None if code is None else ModelSource(code)
    if target is None:
        if source is not None:
            return [_Subject(source)]
        sizes = dict.fromkeys(dl.models.BY_NAME, recipe.BATCH_SIZE) | _SMALLER_BATCHES
        return [_Subject(ModelSource(name), None, size) for name, size in sizes.items()]
    file = Path(target, MODEL_FILE)
    if file.is_file():
        return [_Subject(source, file)]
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
    # Models are built on the reference, and so are the tensors that a user's own code makes.
    os.environ["DLCORE_DEVICE"] = REFERENCE
    data, _ = dl.data.load(arguments.data)
    reports = {}
    for subject in subjects:
        x, y = (array[: arguments.batch_size or subject.batch_size] for array in data.arrays())
        print(f"checking {subject.name} on a batch of {len(x)}", file=sys.stderr)
        with subject.source.explaining_errors() if subject.source else nullcontext():
            trainer = recipe_trainer(subject.model(data), recipe.PEAK_RATE)
            reports[subject.name] = check(subject.name, Case(trainer, x, y))
    return reports


def _outcome(reports: dict[str, Report], notes: list[str]) -> Outcome:
    failed = [f"{name}: {report.verdict()}" for name, report in reports.items() if not report.passed]
    tables = [f"{name}\n{report}\n" for name, report in reports.items()]
    models = {name: report.as_json() for name, report in reports.items()}
    text = "\n".join([*tables, *notes, *(failed or ["passed"])])
    return Outcome({"passed": not failed, "models": models}, text, status=1 if failed else 0)


def run(arguments: argparse.Namespace) -> Outcome:
    subjects, backends = _subjects(arguments.target, arguments.model), _backends(arguments)
    if arguments.against:
        record = _record_to_compare(arguments.against, subjects)
        return _outcome(_reports(arguments, subjects, partial(record.compare, backend=backends[0])), [])
    if arguments.record:
        _expect_writable(arguments.record)
        record = Record.start(backends[0])
        reports = _reports(arguments, subjects, partial(record.add, backend=backends[0]))
        record.write(arguments.record)
        return _outcome(reports, [f"recorded {arguments.record}"])
    return _outcome(_reports(arguments, subjects, partial(_between_devices, backends=backends)), [])


def _expect_writable(path: Path) -> None:
    """Refuses before the long part, and replaces nothing but an earlier record."""
    if not path.parent.is_dir():
        raise FileError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and path.stat().st_size:
        try:
            Record.read(path)
        except FileError:
            raise FileError(
                f"{path} exists, and is no parity record: remove it, or name another file"
            ) from None
