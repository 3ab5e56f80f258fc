"""Chooses a run's sections, and assembles the page."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from dlcore.atomic import write_atomically
from dlcore.errors import Error, MissingExtraError, UsageError
from dlcore.report import charts, diagnostics, results
from dlcore.report.markup import Html, tag
from dlcore.storage.outputs import expect_replaceable, marked
from dlcore.train.progress import announce
from dlcore.workflow.reading import digest, without_folders
from dlcore.workflow.runs import SavedRun, Scored
from dlcore.workflow.scores import verdict

REPORT_FILE = "report.html"
_GENERATOR = tag("meta", name="generator", content="dlcore report")
# The page needs nothing from outside, and runs no script.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _left_out(what: str, reason: object) -> Html:
    announce(f"note: the report lacks {what}: {reason}")
    return tag("p", f"This page lacks {what}: {reason}", kind="note")


def _details(run: SavedRun) -> dict[str, object]:
    details: dict[str, object] = {}
    if (settings := run.settings) is not None:
        details |= {"Model": Path(settings.model).name, "Data": Path(settings.data).name}
        if settings.pretrained:
            origin = "ImageNet" if settings.pretrained is True else Path(settings.pretrained).name
            details["Pretrained"] = origin + (", frozen" if settings.freeze else "")
        details |= {"Batch size": settings.batch_size, "Peak rate": f"{settings.lr:g}"}
        details |= {
            "Weight decay": f"{settings.weight_decay or 0:.3g}",
            "Label smoothing": settings.label_smoothing,
        }
        details |= {"Augmentation": settings.augment, "Precision": settings.precision, "Seed": settings.seed}
    if run.history:
        details["Epochs"] = len(run.history)
        details["Time in epochs"] = f"{sum(row.get('seconds', 0) for row in run.history):,.1f} s"
    if run.file.exists():
        details["Parameters"] = f"{sum(parameter.numel() for parameter in run.model.parameters()):,}"
        if run.model.preparation is not None:
            details["Input shape"] = " x ".join(map(str, run.input_shape()))
    return details


def _score(run: SavedRun, data: str | PathLike[str] | None) -> Scored | None:
    """Scores the run, or returns None if its own data has moved. Data that the user named must load."""
    try:
        return run.score(data, only_unseen=True)
    except (Error, OSError) as error:
        if data is not None or isinstance(error, MissingExtraError):
            raise
        announce(f"note: {error}")
        return None


def _data_notes(run: SavedRun, scored: Scored | None, data: str | PathLike[str] | None) -> Html | None:
    """Returns the section on what the readers left out or changed, in training and now."""
    notes = list(run.settings.notes) if run.settings else []
    is_own = scored is not None and run.scores is not None and digest(scored.data) == run.scores.get("digest")
    if scored is not None and not (is_own and notes):
        notes += without_folders(scored.scores["notes"], str(data or run.trained_on()))
    items = [tag("li", note) for note in dict.fromkeys(notes)]
    return tag("section", tag("h3", "What was left out or changed"), tag("ul", *items)) if items else None


def _sections(run: SavedRun, data: str | PathLike[str] | None) -> Iterator[Html | None]:
    if not run.file.exists() and run.history:
        yield _left_out("all but the curves", "the run has not finished")
        yield results.learning_curves(run.history, None)
        return
    model = run.model
    scored = _score(run, data)
    scores = scored.scores if scored else run.scores
    yield tag("p", " ".join(verdict(scores)), kind="verdict") if scores else None
    yield None if scored else _left_out("the parts that need the data", "give its place with --data")
    yield results.overall(scores) if scores else None
    yield _data_notes(run, scored, data)
    yield results.learning_curves(run.history, run.scores) if run.history else None
    if scores and scores["task"] == "classify":
        yield from (results.confusion(scores), results.each_class(scores))
    elif scored:
        yield results.regression_fit(scored)
    yield results.worst_mistakes(scored) if scored else None
    yield diagnostics.importance(model, scored.data) if scored else None
    yield diagnostics.first_layer(model)
    if scored:
        try:
            yield diagnostics.gradients(
                model, scored.data, run.settings.label_smoothing if run.settings else 0.0
            )
        except UsageError as error:  # A script's model may need a loss of its own.
            yield _left_out("the gradient flow", error)


def write_report(
    run: SavedRun | str | PathLike[str],
    path: str | PathLike[str] | None = None,
    data: str | PathLike[str] | None = None,
) -> Path:
    """Writes a run's HTML report, and returns its path.

    Args:
        run: A run's folder, a model's file, or a `SavedRun`.
        path: The file to write. By default, report.html beside the model.
        data: The run's data in a new place, or other data to score. By default, what the run held out.
    """
    run = run if isinstance(run, SavedRun) else SavedRun(run)
    charts.matplotlib("figure")  # If it is missing, that is said before the long part.
    page = run.file.with_name(REPORT_FILE) if path is None else Path(path).expanduser()
    expect_replaceable(page, marked("report", _GENERATOR.encode()))
    title = run.file.name if run.folder is None else run.folder.resolve().name
    sections = [part for part in _sections(run, data) if part is not None]
    details = (tag("div", tag("dt", name), tag("dd", value)) for name, value in _details(run).items())
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        _GENERATOR,
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title}: dlcore report"),
        tag("style", Html(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))),
    )
    body = tag("body", tag("h1", title), *sections[:1], tag("dl", *details), *sections[1:])
    write_atomically(page, f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n".encode())
    return page
