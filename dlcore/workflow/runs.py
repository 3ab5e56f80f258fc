"""Opens a saved run, and scores it."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlcore import nn
from dlcore.data.dataset import Dataset
from dlcore.data.groups import seen_in_training
from dlcore.errors import Error, FileError, UsageError
from dlcore.storage import container, load, read_preparation
from dlcore.storage.run_dir import MODEL_FILE, RunDir
from dlcore.workflow import reading
from dlcore.workflow.building import model_arguments, output_layers, with_scaling
from dlcore.workflow.model_source import ModelSource
from dlcore.workflow.run_folder import (
    SCORES_FILE,
    SETTINGS_FILE,
    Settings,
    read_json,
    read_settings,
    resume_command,
)
from dlcore.workflow.scores import Scores, baseline_answer, outputs_of, score


class Scored(NamedTuple):
    data: Dataset
    outputs: np.ndarray
    scores: Scores


class SavedRun:
    """A run on disk, whose model, settings, scores and history are loaded on first use.

    Args:
        path: A run's folder, or a model's file alone.
        code: The `file.py:function` that builds a model of your own.
    """

    def __init__(self, path: str | PathLike[str], code: str | None = None) -> None:
        path = Path(path).expanduser()
        if not path.exists():
            raise FileError(f"expected a run's folder or a saved model, but {path} does not exist")
        self.file = path / MODEL_FILE if path.is_dir() else path
        # The files beside a model under another name are not about it.
        self.folder = self.file.parent if self.file.name == MODEL_FILE else None
        self.source = None if code is None else ModelSource(code)

    def _has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).exists()

    @cached_property
    def settings(self) -> Settings | None:
        """The run's settings, or None for a run that a script began."""
        return read_settings(self.file.parent) if self._has(SETTINGS_FILE) else None

    @cached_property
    def scores(self) -> Scores | None:
        """The scores that `train` saved at its end, or None."""
        return read_json(self.file.with_name(SCORES_FILE)) if self._has(SCORES_FILE) else None

    @cached_property
    def history(self) -> list[dict[str, float]]:
        return [] if self.folder is None else RunDir(self.folder).read_history()

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        with nullcontext() if self.source is None else self.source.explaining_errors():
            yield

    @cached_property
    def model(self) -> nn.Module:
        if not self.file.exists():
            if self._has(SETTINGS_FILE):
                raise FileError(
                    f"the run in {self.folder} has not finished: run `{resume_command(self.file.parent)}`"
                )
            raise FileError(f"expected a finished run in {self.folder}, but it has no {MODEL_FILE}")
        arrays, description = container.read(self.file)
        needs_code = description is None or "own_code" in description
        if self.source is None and needs_code:
            # A run's folder may come from anyone, so what it names is never imported unasked.
            hint = f" (it was {self.settings.model})" if self.settings else ""
            raise UsageError(f"{self.file} needs its model's code: add --model file.py:function{hint}")
        if self.source is None or not needs_code:
            return load(self.file)
        preparation = read_preparation(self.file)
        is_regression = preparation is not None and preparation.task == "regress"
        targets = _target_count(arrays) if is_regression else 1
        network = self.source.build({} if preparation is None else model_arguments(preparation, targets))
        if network.state_dict().keys() != arrays.keys() and arrays.keys() & {"0.mean", "1.mean"}:
            # A second Unstandardize, two layers after the first, follows the softplus.
            is_non_negative = any({f"{n}.std", f"{n + 2}.std"} <= arrays.keys() for n in (1, 2))
            scale = output_layers(np.zeros(targets), np.ones(targets), is_non_negative)
            network = with_scaling(network, nn.Standardize(), scale if is_regression else [])
        return load(self.file, into=network)

    def input_shape(self) -> tuple[int, ...]:
        if self.model.preparation is None:
            raise UsageError(
                f"{self.file} does not say what input it takes: add --input-shape, as in 1,28,28"
            )
        return tuple(self.model.preparation.input_shape)

    def trained_on(self) -> str:
        if self.settings is None:
            raise UsageError(f"{self.file} does not say what data it was trained on: add --data")
        return self.settings.data

    def _original_split(self, whole: Dataset, test: Dataset | None) -> reading.Parts | None:
        """Returns the run's split of this data, or None if the run was trained on other data."""
        if self.settings is None or self.scores is None or (test is None and len(whole) < 2):
            return None
        parts = reading.divide(whole, test, self.settings)
        return parts if reading.digest(parts.held_out) == self.scores.get("digest") else None

    def reader_options(self, place: str, **given: Any) -> dict[str, Any]:
        """Returns the arguments of `load` for the data in `place`: those `given`, or the run's own."""
        options = {"like": self.model} | {name: value for name, value in given.items() if value is not None}
        if (settings := self.settings) is None:
            return options
        if settings.labels and (place == settings.data or Path(place, Path(settings.labels).name).exists()):
            options.setdefault(
                "labels", settings.labels if place == settings.data else Path(settings.labels).name
            )
        if place == settings.data:
            options.setdefault("encoding", settings.encoding)
        return options | {"version": settings.version}

    def _training_part(self) -> Dataset | None:
        """Returns the run's training data, or None if it has moved or changed."""
        if (
            self.settings is None
            or self.settings.version < 2
            or not Path(place := self.settings.data).exists()
        ):
            return None
        with suppress(Error, OSError):
            own = self._original_split(*reading.quiet_load(place, **self.reader_options(place)))
            return own and own.training
        return None

    def _seen_in_training(self, data: Dataset) -> np.ndarray | None:
        """Returns whether each sample is in the training data, or None if that cannot be known."""
        if (training := self._training_part()) is not None:
            return seen_in_training(training, data)
        if checksums := (self.scores or {}).get("training_rows"):
            return np.isin(reading.row_checksums(data), np.frombuffer(base64.b64decode(checksums), "<u4"))
        return None

    def score(
        self,
        data: str | PathLike[str] | None = None,
        *,
        only_unseen: bool = False,
        labels: str | PathLike[str] | None = None,
        encoding: str | None = None,
    ) -> Scored:
        """Scores the test split of `data`, or else all of it; with no `data`, what the run held out.

        Samples that the training data also has are left out, unless `data` is just that. With `only_unseen`,
        the run's own data is cut as it was in training, wherever it is now.
        """
        model, place = self.model, self.trained_on() if data is None else reading.absolute_name(data)
        whole, test = reading.load(place, **self.reader_options(place, labels=labels, encoding=encoding))
        part, split = (whole, "all") if test is None else (test, "test")
        notes, remarks, seen = list(part.notes), [], 0
        if (own := self._original_split(whole, test)) is None and data is None:
            raise FileError("the run's data is no longer what it was trained on: name data with --data")
        if own is not None and (data is None or only_unseen or test is not None):
            part, split, seen, remarks = own.held_out, own.split, own.seen, list(own.notes)
        elif own is not None:
            remarks.append(
                f"The model was trained on {len(own.training):,} of these samples, so the scores flatter it. "
                "Leave out --data to score only the rest."
            )
        elif part.finds_groups and (is_seen := self._seen_in_training(part)) is not None:
            if is_seen.all():
                remarks.append("The training data has all of these samples, so the scores flatter the model.")
            elif seen := int(is_seen.sum()):
                remarks.append(reading.seen_note(seen, len(part)))
                part = part.subset(np.flatnonzero(~is_seen))
        elif test is None and self.settings is not None and place == self.settings.data:
            remarks.append(
                "The model was trained on an earlier state of this data, so the scores may flatter it."
            )
        reading.announce_notes(remarks)
        answer: Any = self.scores["baseline"]["always"] if self.scores else baseline_answer(whole)
        outputs, smoothing = outputs_of(model, part), self.settings.label_smoothing if self.settings else 0.0
        scores = score(model, outputs, part, answer, smoothing)
        return Scored(
            part, outputs, scores | {"split": split, "seen_in_training": seen, "notes": notes + remarks}
        )


def _target_count(arrays: dict[str, np.ndarray]) -> int:
    """Returns the width of the `Unstandardize` that `train` put last, or 1."""
    return next((arrays[key].size for key in ("2.mean", "1.mean") if key in arrays), 1)
