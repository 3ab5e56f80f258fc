"""Train a classifier, test it, and save it."""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.cli import recipe
from dlcore.cli.model_source import ModelSource
from dlcore.cli.outcome import Outcome
from dlcore.cli.run_folder import MODEL_FILE, run_folder
from dlcore.data.loading import FASHION_MINI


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
    add("--device", metavar="D", help="auto, cuda, cuda:N, cpu or numpy (default: DLCORE_DEVICE, or auto)")
    add("--out", type=Path, metavar="DIR", help="where the model goes (default: a new folder under runs/)")


def build_model(source: ModelSource, data: dl.data.Dataset) -> nn.Module:
    model = source.build(len(data.classes), data[0][0].shape)
    if not any(isinstance(module, nn.Standardize) for module in model.modules()):
        model = nn.Sequential(nn.Standardize(), model)
    return model


def recipe_trainer(model: nn.Module, peak_rate: float) -> dl.Trainer:
    loss = nn.CrossEntropyLoss(label_smoothing=recipe.LABEL_SMOOTHING)
    optimizer = dl.optim.AdamW(model.parameters(), lr=peak_rate)
    return dl.Trainer(model, loss, optimizer, schedule=dl.optim.OneCycle())


def run(arguments: argparse.Namespace) -> Outcome:
    began = time.perf_counter()
    source = ModelSource(arguments.model)
    # As the default device, it also gets the tensors that a user's own code makes.
    device = os.environ["DLCORE_DEVICE"] = get_backend(arguments.device).name
    dl.manual_seed(arguments.seed)
    train, held_out = dl.data.load(arguments.data)
    split = "validation" if held_out is None else "test"
    if held_out is None:
        train, held_out = train.split(recipe.VALIDATION_FRACTION)
    with run_folder(arguments.out, source.name) as folder, source.explaining_errors():
        trainer = recipe_trainer(build_model(source, train), arguments.lr)
        print(f"training {source.name} on {len(train):,} images, on the device {device}", file=sys.stderr)
        validation = held_out if split == "validation" else None
        history = trainer.fit(
            train, epochs=arguments.epochs, batch_size=arguments.batch_size, validation=validation
        )
        dl.save(trainer.model, folder / MODEL_FILE)
        scores = trainer.evaluate(held_out, arguments.batch_size)
    seconds = time.perf_counter() - began
    report = scores | {"split": split, "seconds": seconds, "device": device, "run_dir": str(folder)}
    text = (
        f"{split} accuracy {scores['accuracy']:.4f}, loss {scores['loss']:.4f}, after {seconds:.1f} s\n"
        f"saved {folder / MODEL_FILE}"
    )
    return Outcome(report | {"history": history}, text)
