"""Parity between two machines, through a small file.

Each machine gives its device the same inputs for each operation, since both get them from the reference.
The file holds a sketch of each result's residual, so the distance between two sketches is the distance
between the two devices' results. It follows the unfused program, whatever the backend fuses.
"""

import hashlib
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.base import Backend
from dlcore.data.batches import Arrays
from dlcore.errors import FileError, UsageError
from dlcore.ir import philox
from dlcore.ir.layout import to_memory
from dlcore.nn.module import Module
from dlcore.nn.nesting import arrays_in
from dlcore.parity.capture import Capture, capture_step
from dlcore.parity.check import try_on
from dlcore.parity.compare import norm
from dlcore.parity.report import Finding, Report
from dlcore.parity.tolerances import SUMS
from dlcore.parity.trials import ALONE, RECORDED
from dlcore.storage import container
from dlcore.train.standardizing import fit_statistics
from dlcore.train.trainer import Trainer
from dlcore.version import __version__

FORMAT = 1
_FORMAT_KEY = "parity_format"
_BUCKETS = 32  # One word of random bits gives the signs of a row.


class Case(NamedTuple):
    """A trainer whose model is on the reference device, and one batch for it."""

    trainer: Trainer
    x: np.ndarray
    y: np.ndarray
    precision: str = "float32"

    def capture(self, warm_up: bool) -> Capture:
        trainer = self.trainer
        return capture_step(
            trainer.model, self.x, self.y, trainer.loss, trainer.optimizer, warm_up, self.precision
        )


class Entry(NamedTuple):
    """What a record holds on one model."""

    batch_size: int
    program: str  # a digest of its operations
    anchors: dict[str, np.ndarray]  # sketches that show whether two machines start from the same place
    residuals: np.ndarray  # a sketch for each result of each operation
    failure: Finding | None  # the first on the recording machine, fused kernels included


def sketch(array: np.ndarray) -> np.ndarray:
    """Sums of all the elements under fixed random signs. They keep norms and distances, to about 13%."""
    rows = -(-array.size // _BUCKETS)
    flat = np.zeros(rows * _BUCKETS)
    flat[: array.size] = to_memory(array)
    bits = np.unpackbits(philox.words(rows, 0, 0, 0).astype("<u4").view(np.uint8))
    flat *= 1 - 2 * bits.view(np.int8)
    return flat.reshape(rows, _BUCKETS).sum(0).astype(np.float32)


def _digest(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _identity(backend: Backend) -> str:
    return _digest([platform.node(), backend.name, backend.describe()])


class _Trial:
    """One case, ready to be tried."""

    def __init__(self, case: Case) -> None:
        model = case.trainer.model
        fit_statistics(model, Arrays(case.x))
        # Machines round a first step differently, and would then start the second from different places.
        self.step = case.capture(warm_up=False)
        described = [(place, op, op.primitive) for op, place in self.step.places.items()]
        self.program = _digest(("tf32", described) if case.precision == "tf32" else described)
        predicted = np.concatenate([part.ravel() for part in arrays_in(Module.predict(model, case.x))])
        anchors = {"the batch": case.x, "the targets": case.y}
        anchors |= {f"'{key}'": array for key, array in model.state_dict().items()}
        anchors |= {"the reference's predictions": predicted}
        self.anchors = {name: sketch(array) for name, array in anchors.items()}

    def run(self, backend: Backend) -> tuple[Report, list[Finding], np.ndarray]:
        """The report against the reference, and the findings for operations alone with their sketches."""
        findings, sketches = [], []

        def note(finding: Finding, residual: np.ndarray) -> None:
            if finding.trial == ALONE:
                findings.append(finding)
                sketches.append(sketch(residual))

        return try_on(self.step, [backend], note), findings, np.array(sketches)


class Record:
    """One device's results for some models."""

    def __init__(self, device: str, identity: str, entries: dict[str, Entry], version: str | None) -> None:
        self.device, self.identity, self.entries = device, identity, entries
        self.version = version  # of the dlcore that made it. The first release did not record this.

    @staticmethod
    def start(backend: Backend) -> "Record":
        return Record(backend.name, _identity(backend), {}, __version__)

    def add(self, name: str, case: Case, backend: Backend) -> Report:
        trial = _Trial(case)
        report, _, residuals = trial.run(backend)
        self.entries[name] = Entry(len(case.x), trial.program, trial.anchors, residuals, report.first_failure)
        return report

    def compare(self, name: str, case: Case, backend: Backend) -> Report:
        """Checks `backend` against the reference, and against the recorded device."""
        if _identity(backend) == self.identity:
            raise UsageError(
                f"the record was made by this machine's {self.device}, and a device always agrees with "
                "itself: use another machine, or choose another device with DLCORE_DEVICE"
            )
        entry, trial = self.entries[name], _Trial(case)
        _expect_same_start(name, entry, trial, len(case.x), self.version)
        report, alone, residuals = trial.run(backend)
        if residuals.shape != entry.residuals.shape:
            raise FileError(f"the record is damaged: it lacks a sketch for each result of {name}")
        recorded = f"{self.device} (recorded)"
        with np.errstate(invalid="ignore"):
            distances = map(norm, residuals - entry.residuals)
        between = [
            finding._replace(device=recorded, trial=RECORDED, error=distance, kinks=0, kink_error=0.0)
            for finding, distance in zip(alone, distances, strict=True)
        ]
        failures = [entry.failure._replace(device=recorded)] if entry.failure else []
        return Report([backend.name, recorded], report.findings + failures + between)

    def write(self, path: Path) -> None:
        arrays, models = {}, {}
        for name, entry in self.entries.items():
            arrays[f"{name}/anchors"] = np.array(list(entry.anchors.values()))
            arrays[f"{name}/residuals"] = entry.residuals
            models[name] = {
                "batch_size": entry.batch_size,
                "program": entry.program,
                "anchors": list(entry.anchors),
                "failure": entry.failure and entry.failure.as_json(),
            }
        description = {
            _FORMAT_KEY: FORMAT,
            "device": self.device,
            "identity": self.identity,
            "version": self.version,
            "models": models,
        }
        container.write(path, arrays, description)

    @staticmethod
    def read(path: Path) -> "Record":
        arrays, description = container.read(path)
        if not isinstance(description, dict) or _FORMAT_KEY not in description:
            raise FileError(f"{path} is no parity record: make one with `dlcore parity --record FILE`")
        if description[_FORMAT_KEY] != FORMAT:
            raise FileError(
                f"{path} is a parity record of format {description[_FORMAT_KEY]}, and this dlcore reads "
                f"format {FORMAT}: use the same version of dlcore on both machines"
            )
        try:
            entries = {name: _entry(name, model, arrays) for name, model in description["models"].items()}
            device, identity = str(description["device"]), str(description["identity"])
            return Record(device, identity, entries, description.get("version"))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise FileError(f"{path} is damaged: its description is malformed ({error!r})") from None


def _entry(name: str, model: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Entry:
    anchors, residuals = (arrays[f"{name}/{part}"].reshape(-1, _BUCKETS) for part in ("anchors", "residuals"))
    named = dict(zip(model["anchors"], anchors, strict=True))
    failure = model["failure"] and Finding.from_json(model["failure"])
    return Entry(int(model["batch_size"]), model["program"], named, residuals, failure)


def _expect_same_start(name: str, entry: Entry, trial: _Trial, batch_size: int, version: str | None) -> None:
    if entry.batch_size != batch_size:
        raise UsageError(f"the record of {name} has a batch of {entry.batch_size}, and this one {batch_size}")
    has_same_state = entry.anchors.keys() == trial.anchors.keys()
    if has_same_state and entry.program != trial.program and version != __version__:
        raise UsageError(
            f"the record of {name} was made by another version of dlcore ({version or 'an earlier one'}; "
            f"this is {__version__}) and has other operations: the two versions' programs cannot be "
            "compared. Record it again, with the same version on both machines"
        )
    if entry.program != trial.program or not has_same_state:
        raise UsageError(
            f"the record of {name} has other operations: use the same model, the same kind of data, "
            "the same precision and the same version of dlcore on both machines"
        )
    for part, ours in trial.anchors.items():
        if not norm(ours - entry.anchors[part]) <= SUMS * norm(ours):
            raise UsageError(
                f"the record of {name} differs in {part}: use the same weights and data on both machines"
            )
