"""Predicts from files, and formats the results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.data.encoding import TableDataset
from dlcore.storage.spreadsheet import write_csv
from dlcore.workflow.reading import read_inputs
from dlcore.workflow.scores import outputs_of

_MAX_LISTED, _LIKELIEST = 100, 5


@dataclass(frozen=True)
class Predictions:
    """A model's predictions. `values` has a row for each of `names`: class probabilities, or raw outputs.

    `ids` has each sample's cell in a table's ID columns. `cautions` has a note for each row, by its index,
    with a value unlike those in training.
    """

    names: list[str]
    values: np.ndarray
    classes: list[str]
    target: str | None
    notes: list[str]
    ids: dict[str, list[str]] = field(default_factory=dict)
    cautions: dict[int, str] = field(default_factory=dict)

    def likeliest(self, count: int) -> Iterator[list[tuple[str, float]]]:
        """Yields each sample's top `count` classes with their probabilities, the likeliest first."""
        order = np.argsort(-self.values, 1, kind="stable")[:, :count]
        for places, chances in zip(order.tolist(), np.take_along_axis(self.values, order, 1), strict=True):
            yield list(zip([self.classes[place] for place in places], chances.tolist(), strict=True))

    def records(self) -> list[dict[str, Any]]:
        """Returns a JSON-ready dict for each sample. Of more than 100 classes, it lists the top five."""
        records: list[dict[str, Any]] = [{"name": name} for name in self.names]
        for row, record in enumerate(records if self.ids else ()):
            record["ids"] = {name: cells[row] for name, cells in self.ids.items()}
        if self.classes:
            ranked = self.likeliest(len(self.classes) if len(self.classes) <= _MAX_LISTED else _LIKELIEST)
            for record, best in zip(records, ranked, strict=True):
                record |= {"class": best[0][0], "probability": best[0][1], "probabilities": dict(best)}
        else:
            for record, values in zip(records, self.values.tolist(), strict=True):
                record["value"] = values[0] if len(values) == 1 else values
        for row, note in self.cautions.items():
            records[row]["note"] = note
        return records

    def labelled(self, header: list[str], rows: Iterable[Iterable[Any]]) -> list[list[Any]]:
        """Returns a table, header first, with each row between its sample's name and IDs and its note."""
        notes = ["note"] if self.cautions else []
        ids = [f"{name} (input)" if name in ("name", *header, *notes) else name for name in self.ids]
        samples = enumerate(zip(self.names, *self.ids.values(), rows, strict=True))
        body = (
            [*keys, *answers, *(self.cautions.get(row, "") for _ in notes)]
            for row, (*keys, answers) in samples
        )
        return [["name", *ids, *header, *notes], *body]

    def value_names(self) -> list[str]:
        name, width = self.target or "output", self.values.shape[1]
        return [name] if width == 1 else [f"{name} {place}" for place in range(width)]

    def write_csv(self, path: str | PathLike[str]) -> None:
        """Writes a row for each sample. Up to 100 classes each get a column with their probability."""
        rows: Iterable[Iterable[Any]]
        if self.classes:
            listed = self.classes if len(self.classes) <= _MAX_LISTED else []
            header = ["class", "probability", *(f"p({name})" for name in listed)]
            pairs = zip(self.likeliest(1), self.values[:, : len(listed)].round(6).tolist(), strict=True)
            rows = ([name, round(chance, 6), *others] for ((name, chance),), others in pairs)
        else:
            header, rows = (
                [f"predicted {name}" for name in self.value_names()],
                self.values.astype(np.float32),
            )
        write_csv(Path(path), self.labelled(header, rows))


def predict(
    model: nn.Module,
    files: str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    encoding: str | None = None,
) -> Predictions:
    """Reads files with the training data's preprocessing, and returns the model's predictions.

    Args:
        model: A trained model.
        files: One or more images, folders of images, tables or array files.
        encoding: That of the tables. It is detected if left out.
    """
    data = read_inputs(files, model, encoding)
    outputs, preparation = outputs_of(model, data), data.preparation
    classes = list(data.classes) if preparation.task == "classify" else []
    values = np.exp(outputs) if classes else outputs
    ids = {name: cells.tolist() for name, cells in data.ids.items()}
    cautions = data.cautions() if isinstance(data, TableDataset) else {}
    return Predictions(list(data.names), values, classes, preparation.target, list(data.notes), ids, cautions)
