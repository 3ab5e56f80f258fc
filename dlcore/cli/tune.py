"""Time the GPU's algorithms for a model's convolutions, and keep the fastest for this machine."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from dlcore.backends import default_device, get_backend
from dlcore.cli.arguments import count
from dlcore.cli.outcome import CommandResult
from dlcore.cli.subjects import Subject, add_subject_arguments, subjects_named
from dlcore.cli.tables import table
from dlcore.data.batches import Arrays, open_source
from dlcore.errors import DeviceError, UsageError
from dlcore.nn.runner import PRECISIONS
from dlcore.train.standardizing import fit_statistics
from dlcore.workflow.building import build_trainer
from dlcore.workflow.recipes import TrainingRecipe

if TYPE_CHECKING:  # Other commands start without the CUDA backend's modules.
    from dlcore.backends.cuda.backend import CudaBackend
    from dlcore.backends.cuda.tuning import Measurement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_subject_arguments(parser)
    add(
        "--batch-size",
        type=count,
        metavar="N",
        help=f"(default: a run's own, or {TrainingRecipe.batch_size})",
    )
    add("--precision", choices=PRECISIONS, help="(default: a run's own, or each that the GPU has)")
    add("--device", metavar="D", default="cuda", help="cuda or cuda:N (default: %(default)s)")
    add("--forget", action="store_true", help="delete this GPU's timings, and time nothing")


def _gpu(name: str) -> CudaBackend:
    from dlcore.backends.cuda.backend import CudaBackend

    try:
        backend = get_backend(name)
    except DeviceError as error:
        raise DeviceError(f"there is no GPU to tune: {error}") from None
    if not isinstance(backend, CudaBackend):
        raise UsageError(f"only a GPU has algorithms to tune: expected cuda or cuda:N, got {name!r}")
    return backend


def _take_steps(subject: Subject, arguments: argparse.Namespace, backend: CudaBackend) -> None:
    """Takes a training step in each precision that is asked for."""
    settings = subject.run and subject.run.settings
    precision = arguments.precision or (settings and settings.precision)
    size = arguments.batch_size or (settings or TrainingRecipe).batch_size
    with default_device(backend.name), subject.explaining_errors():
        data = subject.data(arguments.data)
        x, y = open_source(data).batch(np.arange(size) % len(data))
        for name in [precision] if precision else backend.precisions:
            model = subject.model(data)
            fit_statistics(model, Arrays(x))
            build_trainer(model, TrainingRecipe(), data, name).step(x, y).numpy()


def _row(key: str, found: Measurement) -> tuple[Any, ...]:
    fastest, time = next(iter(found.microseconds.items()), ("none could be timed", None))
    return key, fastest, time, found.microseconds.get(found.untuned)


def run(arguments: argparse.Namespace) -> CommandResult:
    from dlcore.backends.cuda import tuning

    backend = _gpu(arguments.device)
    file = backend.tuning_file
    if arguments.forget:
        paths = list(map(str, file.forget()))
        text = "\n".join(f"deleted {path}" for path in paths) or "this GPU has not been tuned"
        return CommandResult({"deleted": paths}, text)
    if arguments.precision not in (None, *backend.precisions):
        raise UsageError(f"this GPU has no {arguments.precision}, which takes compute capability 8.0")
    with tuning.noting_passes(backend) as layers:
        for subject in subjects_named(arguments.target, arguments.model):
            print(f"finding the convolutions of {subject.name}", file=sys.stderr)
            _take_steps(subject, arguments, backend)

    measured: dict[str, Measurement] = {}
    for number, (key, layer) in enumerate(layers.items(), 1):
        print(f"timing {number} of {len(layers)}: {key}", file=sys.stderr)
        if found := tuning.measure(backend, layer):
            measured[key] = found
            if found.microseconds:
                file.add({key: found.microseconds})  # At once, so that Ctrl-C loses nothing.

    is_stored = any(found.microseconds for found in measured.values())
    lines = ["there is nothing to tune: no convolution has a choice of algorithms"]
    if measured:
        rows = [_row(*item) for item in measured.items()]
        lines = [table(("pass", "fastest", "microseconds", "untuned"), rows, "<<>>")]
    lines += [
        f"left out {label} for {key}: {why}"
        for key, found in measured.items()
        for label, why in found.rejected.items()
    ]
    lines += [f"stored in {file.path}. Results may now differ from earlier runs' in rounding"] * is_stored
    passes = {key: found._asdict() for key, found in measured.items()}
    return CommandResult({"file": str(file.path) if is_stored else None, "passes": passes}, "\n".join(lines))
