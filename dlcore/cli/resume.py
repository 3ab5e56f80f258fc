"""Go on with an interrupted run, from the very next batch, on any device."""

import argparse
from dataclasses import replace
from pathlib import Path

from dlcore import models
from dlcore.cli import train
from dlcore.cli.outcome import Outcome
from dlcore.cli.run_folder import read_settings
from dlcore.errors import UsageError
from dlcore.storage.run_dir import RunDir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, train.positive(int, "whole number")
    add("folder", type=Path, metavar="DIR", help="the folder of a run that `dlcore train` began")
    add("--data", metavar="NAME_OR_PATH", help="where the same data is now (default: where it was)")
    add("--model", metavar="FILE.py:FUNCTION", help="needed if the run trains a model of your own")
    add(
        "--batch-size", type=count, metavar="N", help="another batch size, with which the resume is not exact"
    )
    train.add_device_argument(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    settings = read_settings(arguments.folder)
    if arguments.model is None and settings.model not in models.BY_NAME:
        # A run's folder may come from anyone, so what it names is never imported unasked.
        raise UsageError(f"this run needs your code: pass --model file.py:function (it was {settings.model})")
    settings = replace(
        settings,
        model=arguments.model or settings.model,
        data=arguments.data or settings.data,
    )
    batch_size = arguments.batch_size or (
        None if RunDir(arguments.folder).last_call() else settings.batch_size
    )
    return train.Job(settings, arguments.device).finish(arguments.folder, batch_size)
