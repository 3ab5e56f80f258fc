"""The models that `dlcore parity` and `dlcore tune` work on: built-in ones, code, or a run's folder."""

import argparse
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import dlcore as dl
from dlcore import nn
from dlcore.data.loading import FASHION_MINI
from dlcore.errors import FileError, UsageError
from dlcore.storage.run_dir import MODEL_FILE
from dlcore.workflow import SavedRun, reading
from dlcore.workflow.building import build_model
from dlcore.workflow.model_source import ModelSource
from dlcore.workflow.run_folder import Settings

_SAVED = "saved model"  # A folder's own name may differ between two machines.


class Subject(NamedTuple):
    """A model that a command names: code, a file, or a file that needs code."""

    source: ModelSource | None
    run: SavedRun | None = None

    @property
    def name(self) -> str:
        return self.source.name if self.source and not self.run else _SAVED

    def explaining_errors(self) -> AbstractContextManager[object]:
        return self.source.explaining_errors() if self.source else nullcontext()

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


def add_subject_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    choices = f"a run's folder, {', '.join(dl.models.BY_NAME)} or file.py:function"
    add("target", nargs="?", metavar="DIR_OR_MODEL", help=f"{choices} (default: every built-in model)")
    add("--model", metavar="file.py:function", help="the code that builds the model")
    add("--data", metavar="NAME_OR_PATH", help=f"gives the batch (default: a run's own, or {FASHION_MINI})")


def subjects_named(target: str | None, code: str | None) -> list[Subject]:
    source = None if code is None else ModelSource(code)
    if target is None:
        if source is not None:
            return [Subject(source)]
        return [Subject(ModelSource(name)) for name in dl.models.BY_NAME]
    file = Path(target, MODEL_FILE)
    if file.is_file():
        return [Subject(source, SavedRun(file, code))]
    if target not in dl.models.BY_NAME and ".py:" not in target:
        raise FileError(
            f"expected a folder with a {MODEL_FILE}, {', '.join(dl.models.BY_NAME)} or file.py:function, "
            f"got {target!r}"
        )
    if source is not None:
        raise UsageError(f"--model gives the code for a run's folder, but {target!r} is itself a model")
    return [Subject(ModelSource(target))]
