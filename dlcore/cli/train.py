"""Train a classifier, test it, and save it."""

import argparse
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.cli import recipe
from dlcore.cli.model_source import ModelSource
from dlcore.cli.outcome import Outcome
from dlcore.cli.run_folder import Settings, new_run
from dlcore.data.loading import FASHION_MINI
from dlcore.storage.run_dir import MODEL_FILE
from dlcore.train.progress import announce


def positive(kind: type[float], noun: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"expected a {noun} above 0, got {text!r}")
        return value

    return parse


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    choices = "auto, cuda, cuda:N, cpu or numpy (default: DLCORE_DEVICE, or auto)"
    parser.add_argument("--device", metavar="D", help=choices)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, " (default: %(default)s)"
    count, rate = positive(int, "whole number"), positive(float, "number")
    choices = f"{', '.join(dl.models.BY_NAME)} or file.py:function"
    add("model", nargs="?", default="cnn", metavar="MODEL", help=choices + default)
    add("--data", default=FASHION_MINI, metavar="NAME_OR_PATH", help="a folder of IDX files" + default)
    add("--epochs", type=count, default=recipe.EPOCHS, metavar="N", help="passes over the data" + default)
    add("--batch-size", type=count, default=recipe.BATCH_SIZE, metavar="N", help="samples a step" + default)
    add("--lr", type=rate, default=recipe.PEAK_RATE, metavar="X", help="the peak learning rate" + default)
    add("--seed", type=int, default=0, metavar="N", help="seeds every random draw" + default)
    add_device_argument(parser)
    add("--out", type=Path, metavar="DIR", help="where the run goes (default: a new folder under runs/)")


def build_model(source: ModelSource, data: dl.data.Dataset) -> nn.Module:
    model = source.build(len(data.classes), data[0][0].shape)
    if not any(isinstance(module, nn.Standardize) for module in model.modules()):
        model = nn.Sequential(nn.Standardize(), model)
    return model


def recipe_trainer(model: nn.Module, peak_rate: float) -> dl.Trainer:
    loss = nn.CrossEntropyLoss(label_smoothing=recipe.LABEL_SMOOTHING)
    optimizer = dl.optim.AdamW(model.parameters(), lr=peak_rate)
    return dl.Trainer(model, loss, optimizer, schedule=dl.optim.OneCycle())


class Job:
    """A run's data and model, ready to train in a folder, from its start or from a checkpoint."""

    def __init__(self, settings: Settings, device: str | None) -> None:
        self.began, self.settings = time.perf_counter(), settings
        self.source = ModelSource(settings.model)
        # As the default device, it also gets the tensors that a user's own code makes.
        self.device = os.environ["DLCORE_DEVICE"] = get_backend(device).name
        dl.manual_seed(settings.seed)
        self.train, test = dl.data.load(settings.data)
        self.split = "validation" if test is None else "test"
        self.train, self.held_out = (
            self.train.split(recipe.VALIDATION_FRACTION) if test is None else (self.train, test)
        )

    def finish(self, folder: Path, batch_size: int | None) -> Outcome:
        """With no `batch_size`, that of the last checkpoint holds."""
        settings, name = self.settings, self.source.name
        with self.source.explaining_errors():
            trainer = recipe_trainer(build_model(self.source, self.train), settings.lr)
            announce(f"training {name} on {len(self.train):,} images, on the device {self.device}")
            try:
                history = trainer.fit(
                    self.train,
                    epochs=settings.epochs,
                    batch_size=batch_size,
                    validation=self.held_out if self.split == "validation" else None,
                    run_dir=folder,
                    resume=True,
                )
            except (KeyboardInterrupt, SystemExit):
                announce(f"to go on, run: dlcore resume {folder}")
                raise
            scores = trainer.evaluate(self.held_out, batch_size or settings.batch_size)
        seconds = time.perf_counter() - self.began
        report = scores | {"split": self.split, "seconds": seconds, "device": self.device}
        text = (
            f"{self.split} accuracy {scores['accuracy']:.4f}, loss {scores['loss']:.4f}, "
            f"after {seconds:.1f} s\nsaved {folder / MODEL_FILE}"
        )
        return Outcome(report | {"run_dir": str(folder), "history": history}, text)


def run(arguments: argparse.Namespace) -> Outcome:
    # In full, so that a resume finds the data from any working folder.
    data = (
        FASHION_MINI if arguments.data == FASHION_MINI else str(Path(arguments.data).expanduser().resolve())
    )
    settings = Settings(
        arguments.model, data, arguments.epochs, arguments.batch_size, arguments.lr, arguments.seed
    )
    job = Job(settings, arguments.device)
    with new_run(arguments.out, job.source.name, settings) as folder:
        return job.finish(folder, settings.batch_size)
