"""A model's answers for new files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.storage.spreadsheet import write_csv
from dlcore.workflow.reading import read_inputs
from dlcore.workflow.scores import outputs_of

_MOST_LISTED, _LIKELIEST = 100, 5


@dataclass(frozen=True)
class Predictions:
    """A row of `values` for each name: the probability of each of `classes`, or else the model's outputs."""

    names: list[str]
    values: np.ndarray
    classes: list[str]
    target: str | None
    notes: list[str]

    def likeliest(self, count: int) -> Iterator[list[tuple[str, float]]]:
        """For each sample, so many classes with their probabilities, the likeliest first."""
        order = np.argsort(-self.values, 1, kind="stable")[:, :count]
        for places, chances in zip(order.tolist(), np.take_along_axis(self.values, order, 1), strict=True):
            yield list(zip([self.classes[place] for place in places], chances.tolist(), strict=True))

    def records(self) -> list[dict[str, Any]]:
        """Plain data. Of more than 100 classes, only each sample's likeliest five are listed."""
        if not self.classes:
            values = self.values[:, 0] if self.values.shape[1] == 1 else self.values
            return [{"name": n, "value": value} for n, value in zip(self.names, values.tolist(), strict=True)]
        ranked = self.likeliest(len(self.classes) if len(self.classes) <= _MOST_LISTED else _LIKELIEST)
        return [
            {"name": name, "class": best[0][0], "probability": best[0][1], "probabilities": dict(best)}
            for name, best in zip(self.names, ranked, strict=True)
        ]

    def value_names(self) -> list[str]:
        name, width = self.target or "output", self.values.shape[1]
        return [name] if width == 1 else [f"{name} {place}" for place in range(width)]

    def write_csv(self, path: str | PathLike[str]) -> None:
        """A row for each sample. Up to 100 classes each get a column with their probability."""
        rows: list[list[Any]] = [[name] for name in self.names]
        if self.classes:
            listed = self.classes if len(self.classes) <= _MOST_LISTED else []
            header = ["name", "class", "probability", *(f"p({name})" for name in listed)]
            chances = self.values[:, : len(listed)].round(6).tolist()
            for row, ((name, chance),), others in zip(rows, self.likeliest(1), chances, strict=True):
                row += [name, round(chance, 6), *others]
        else:
            header = ["name", *(f"predicted {name}" for name in self.value_names())]
            for row, values in zip(rows, self.values.astype(np.float32), strict=True):
                row += list(values)
        write_csv(Path(path), [header, *rows])


def predict(model: nn.Module, files: str | PathLike[str] | Sequence[str | PathLike[str]]) -> Predictions:
    """Reads images, folders of them, tables or arrays just as the training data was read, and predicts."""
    data = read_inputs(files, model)
    outputs, preparation = outputs_of(model, data), data.preparation
    classes = list(data.classes) if preparation.task == "classify" else []
    values = np.exp(outputs) if classes else outputs
    return Predictions(list(data.names), values, classes, preparation.target, list(data.notes))
