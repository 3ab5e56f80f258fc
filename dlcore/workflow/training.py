"""Trains from files: reads the data, picks the recipe, creates the run's folder, fits and scores."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

from dlcore import models, nn, ranks
from dlcore.augment import parse as parse_augment
from dlcore.backends import default_device, get_backend
from dlcore.data.dataset import Dataset
from dlcore.data.loading import FASHION_MINI, kind_of_data
from dlcore.data.preparation import VERSION
from dlcore.errors import UsageError
from dlcore.models.pretrained import find_weights
from dlcore.ops.random import manual_seed
from dlcore.storage import load, save
from dlcore.storage.run_dir import MODEL_FILE, RunDir, locked
from dlcore.text import printable
from dlcore.train.progress import announce
from dlcore.workflow import reading, recipes
from dlcore.workflow.building import build_model, build_trainer, expect_pretrained
from dlcore.workflow.model_source import ModelSource
from dlcore.workflow.reading import Parts
from dlcore.workflow.run_folder import (
    SCORES_FILE,
    Settings,
    expect_own_json,
    new_run,
    read_settings,
    resume_command,
    write_json,
    write_settings,
)
from dlcore.workflow.scores import Scores, baseline_answer, outputs_of, predict_all, score
from dlcore.workflow.tuning import tuned_decay

type History = list[dict[str, float]]
# Features are found in one pass that has no checkpoints, so this bounds the work that a crash can lose.
_MAX_KEPT_FEATURES = 20_000
_MAX_NAMED_CLASSES = 8


def train(
    model: str | None = None,
    data: str | PathLike[str] = FASHION_MINI,
    *,
    target: str | None = None,
    task: str | None = None,
    size: int | None = None,
    columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
    categories: Sequence[str] = (),
    group: str | None = None,
    encoding: str | None = None,
    resize: str | None = None,
    labels: str | PathLike[str] | None = None,
    balance: bool = False,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    augment: str | None = None,
    pretrained: bool | str = False,
    freeze: bool = False,
    precision: str = "float32",
    seed: int = 0,
    device: str | None = None,
    out: str | PathLike[str] | None = None,
) -> Scores:
    """Trains a model as `dlcore train` does, and returns its held-out scores with `run_dir` and `history`.

    Each argument is the command's option of that name, and defaults to what suits the data. `pretrained` may
    also be a file or a hub name, as `--weights` is. It calls `manual_seed(seed)`.
    """
    began = time.perf_counter()
    parse_augment(augment or "none")  # A mistake there shows before the data is read.
    if out == "":
        raise UsageError("expected a folder for --out, got an empty name")
    source = ModelSource(model or recipes.default_model(recipes.FINE_TUNING)) if model or pretrained else None
    if freeze and not pretrained and (source is None or source.file is None):
        raise UsageError("--freeze would keep random weights as they are: add --pretrained")
    settings = Settings(
        model=model or "",
        data=reading.absolute_name(data),
        target=target,
        task=task,
        size=size,
        columns=list(columns),
        ignore=list(ignore),
        freeze=freeze,
        precision=precision,
        seed=seed,
        categories=list(categories),
        group=group,
        encoding=encoding,
        resize=resize or (None if pretrained else "stretch"),  # Only pretrained weights expect a centre crop.
        labels=None if labels is None else reading.labels_path(labels, data),
        version=VERSION,
    )
    with ranks.together(), default_device(device):
        if source is not None and pretrained:
            settings = _with_weights(settings, source, pretrained)
        # Messages name the files as the user did.
        whole, test = reading.read(replace(settings, data=data) if isinstance(data, str) else settings)
        if resize and whole.preparation.kind != "image":
            raise UsageError(f"--resize is for images, but the data holds {whole.preparation.kind}s")
        kind = recipes.kind_of(whole, bool(pretrained), freeze)
        settings = replace(
            settings,
            model=model or recipes.default_model(kind),
            held_out=recipes.held_out_fraction(len(whole)),
        )
        source, parts = source or ModelSource(settings.model), reading.divide(whole, test, settings)
        reading.announce_notes(parts.notes)
        notes = reading.without_folders([*reading.notes_of(whole, test), *parts.notes], data, labels)
        settings = replace(settings, notes=list(dict.fromkeys(notes)))
        _describe(whole, balance)
        given = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "weight_decay": weight_decay}
        chosen: dict[str, Any] = {
            name: value for name, value in (given | {"augment": augment}).items() if value is not None
        }
        recipe = recipes.choose(settings.model, kind, len(parts.training))
        if balance:  # Smoothed and weighted, every sample would pull hard towards a rare class.
            recipe = replace(recipe, balance=True, label_smoothing=0.0)
        settings = replace(settings, **asdict(recipe) | chosen)
        with new_run(None if out is None else Path(out).expanduser(), source.name, settings) as folder:
            return _finish(source, settings, parts, folder, settings.batch_size, began)


def resume(
    folder: str | PathLike[str],
    *,
    data: str | PathLike[str] | None = None,
    model: str | None = None,
    batch_size: int | None = None,
    device: str | None = None,
) -> Scores:
    """Finishes an interrupted run as `dlcore resume` does, and returns what `train` would have.

    Args:
        folder: The run's folder.
        data: Where the same data is now, if it has moved.
        model: The `file.py:function` of a model of your own.
        batch_size: Another batch size, with which the resume is not exact.
        device: The device to go on with.
    """
    began, folder = time.perf_counter(), Path(folder).expanduser()
    settings = ranks.on_first(lambda: read_settings(folder))
    ranks.on_first(lambda: expect_own_json(folder / SCORES_FILE))
    if model is None and settings.model not in models.BY_NAME:
        # A run's folder may come from anyone, so what it names is never imported unasked.
        raise UsageError(f"this run needs your code: pass --model file.py:function (it was {settings.model})")
    source = ModelSource(model or settings.model)
    if data is not None:
        settings = replace(settings, data=reading.absolute_name(data))
    if batch_size is None and not ranks.on_first(RunDir(folder).last_call):
        batch_size = settings.batch_size
    if ranks.on_first((folder / MODEL_FILE).exists):  # It has finished, and is only scored again.
        batch_size = None
    with ranks.together(), default_device(device):
        parts = reading.divide(*reading.read(settings), settings)
        return _finish(source, settings, parts, folder, batch_size, began)


def _with_weights(settings: Settings, source: ModelSource, origin: bool | str) -> Settings:
    expect_pretrained(source)
    if kind_of_data(settings.data) == "table":  # before anything is downloaded
        raise UsageError(f"expected images for pretrained weights, got the table {settings.data}")
    if isinstance(origin, str) and origin and Path(origin).expanduser().exists():
        origin = str(Path(origin).expanduser().resolve())
    expected = asdict(find_weights(source.name, origin).preparation)
    image_input = {name: expected[name] for name in ("input_shape", "interpolation", "crop")}
    return replace(settings, pretrained=origin, image_input=image_input)


def _describe(whole: Dataset, balance: bool) -> None:
    """Prints the task, and raises if there is nothing to learn."""
    preparation, classes = whole.preparation, whole.classes
    subject = f" {preparation.target!r}" if preparation.target else ""
    if preparation.task == "classify":
        if len(classes) < 2:
            raise UsageError(f"expected at least two classes to tell apart, got only {classes[0]!r}")
        names = ", ".join(map(printable, classes[:_MAX_NAMED_CLASSES]))
        more = ", ..." if len(classes) > _MAX_NAMED_CLASSES else ""
        line = f"task: classify{subject} into {len(classes):,} classes ({names}{more})"
    elif balance:
        raise UsageError("--balance weights classes, but the task is to regress")
    else:
        line = f"task: regress{subject}, which runs from {whole.targets.min():g} to {whole.targets.max():g}"
    announce(line)


def _finish(
    source: ModelSource, settings: Settings, parts: Parts, folder: Path, batch_size: int | None, began: float
) -> Scores:
    """Trains from the folder's last checkpoint, if any, whose batch size is the default. Then scores."""
    device, training = get_backend().name, parts.training
    with source.explaining_errors():
        try:
            if settings.weight_decay is None:
                decay = ranks.on_first(lambda: tuned_decay(source, settings, training))
                settings = replace(settings, weight_decay=decay)
                write_settings(folder, settings)
            manual_seed(settings.seed)
            model = build_model(source, settings, training, ranks.on_first(RunDir(folder).holds_a_run))
            keeps_features = _can_keep_features(settings, parts)
            on_ranks = "" if keeps_features or ranks.count() == 1 else f", on {ranks.count()} ranks"
            announce(f"training {source.name} on {_amount(training)}, on the device {device}{on_ranks}")
            if keeps_features:
                history = ranks.on_first(lambda: _fit_head(model, settings, parts, folder, batch_size))
            else:
                history = _fit(model, settings, parts, folder, batch_size)
        except (KeyboardInterrupt, SystemExit):
            code = "" if source.file is None else f" --model {shlex.quote(settings.model)}"
            announce(f"to go on, run: {resume_command(folder)}{code}")
            raise
        scores = ranks.on_first(lambda: _final_scores(model, settings, parts, folder))
    write_settings(folder, settings)  # The data may have moved.
    details = {"model": source.name, "seconds": time.perf_counter() - began, "device": device}
    return scores | details | {"notes": settings.notes, "run_dir": str(folder), "history": history}


def _final_scores(model: nn.Module, settings: Settings, parts: Parts, folder: Path) -> Scores:
    outputs, answer = outputs_of(model, parts.held_out), baseline_answer(parts.training)
    scores = score(model, outputs, parts.held_out, answer, settings.label_smoothing)
    scores |= {"split": parts.split, "seen_in_training": parts.seen}
    known = {
        "digest": reading.digest(parts.held_out),
        "training_rows": reading.training_checksums(parts.training),
    }
    write_json(folder / SCORES_FILE, scores | known)
    return scores


def _amount(data: Dataset) -> str:
    shape = data.preparation.input_shape
    if len(shape) == 3:
        return f"{len(data):,} images of {shape[2]}x{shape[1]}"
    return f"{len(data):,} {'rows' if data.preparation.kind == 'table' else 'samples'}"


def _fit(model: nn.Module, settings: Settings, parts: Parts, folder: Path, batch_size: int | None) -> History:
    # A benchmark's test split is scored once. Any other held-out part also gets a curve.
    is_watched = parts.split == "validation" or recipes.kind_of(parts.training) != recipes.IMAGES
    return build_trainer(model, settings, parts.training, settings.precision).fit(
        parts.training,
        epochs=settings.epochs,
        batch_size=batch_size,
        validation=parts.held_out if is_watched else None,
        run_dir=folder,
        resume=True,
    )


def _can_keep_features(settings: Settings, parts: Parts) -> bool:
    is_fixed = bool(settings.pretrained) and settings.freeze and not parse_augment(settings.augment)
    return is_fixed and len(parts.training) <= _MAX_KEPT_FEATURES


def _fit_head(
    model: nn.Module, settings: Settings, parts: Parts, folder: Path, batch_size: int | None
) -> History:
    """Trains only the head, on features that the frozen backbone computes once."""
    with locked(folder) as run_dir:
        if (folder / MODEL_FILE).exists():
            announce(f"this fit has already finished in {folder}")
            load(folder / MODEL_FILE, into=model)
            return [{k: x for k, x in row.items() if k != "epoch"} for row in run_dir.read_history()]
        assert isinstance(model, nn.Sequential)  # Pretrained networks are.
        layers: list[Any] = list(model) if isinstance(model[-1], nn.Unstandardize) else [model]
        network, *scale = layers
        body, head = network[:-1], nn.Sequential(network[-1], *scale)
        training, held_out = ((predict_all(body, part), part.targets) for part in parts[:2])
        trainer = build_trainer(head, settings, parts.training, settings.precision)
        history = trainer.fit(training, epochs=settings.epochs, batch_size=batch_size, validation=held_out)
        model.preparation = parts.training.preparation
        run_dir.write_history(history)
        save(model, folder / MODEL_FILE)
    return history
