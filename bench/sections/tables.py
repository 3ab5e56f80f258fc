"""`dlcore train` on tables with its default settings, beside scikit-learn on the same split."""

import csv
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.options import Options
from bench.report import Figure, Row, Table, verdict
from dlcore import workflow
from dlcore.context import context
from dlcore.workflow import reading

MARGIN = 0.02
_SEEDS, _MANY_ROWS = 10, 5000
type Rows = list[list[Any]]


def _bundled(name: str) -> Rows:
    from sklearn import datasets

    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return np.column_stack([x, y]).tolist()


def _mixed(count: int, task: str) -> Rows:
    """Numbers with a tenth missing, categories of which many are rare, columns of no use, and noise."""
    rng = np.random.default_rng(0)
    x, shop, colour = rng.standard_normal((count, 8)), rng.zipf(1.5, count) % 60, rng.integers(4, size=count)
    y = x[:, 0] * (colour - 1.5) + np.sin(2 * x[:, 1]) + x[:, 2] + rng.standard_normal(60)[shop]
    y += rng.standard_normal(count)
    x[:, 3] = np.exp(2 * x[:, 3])
    cells = np.where(rng.random(x.shape) < 0.1, "", x.round(4).astype(str))
    targets = 1000 * y if task == "regress" else np.array(["low", "mid", "high"])[np.digitize(y, [-1, 1])]
    return np.column_stack(
        [cells, np.char.add("s", shop.astype(str)), np.array(list("rgby"))[colour], targets]
    ).tolist()


TABLES: dict[str, Callable[[], Rows]] = {
    **{
        name: lambda name=name: _bundled(name)
        for name in ("iris", "wine", "breast_cancer", "diabetes", "digits")
    },
    **{
        f"mixed-{task}-{count}": lambda count=count, task=task: _mixed(count, task)
        for count in (500, 3000, 100_000)
        for task in ("classify", "regress")
    },
}


class Contest(NamedTuple):
    """Accuracy or R2 on the held-out part, and then the seconds of dlcore and of scikit-learn's MLP."""

    ours: float
    linear: float
    mlp: float
    our_seconds: float
    mlp_seconds: float


def _peers(task: str, rows: int, seed: int) -> list[Any]:
    from sklearn import linear_model, neural_network

    options = {"max_iter": 500, "early_stopping": rows > 2000, "random_state": seed}
    if task == "classify":
        return [linear_model.LogisticRegression(max_iter=1000), neural_network.MLPClassifier(**options)]
    return [linear_model.RidgeCV(np.logspace(-2, 3, 11)), neural_network.MLPRegressor(**options)]


def contest(rows: Rows, seed: int, device: str) -> Contest:
    """scikit-learn gets the same parts and the same encoding, with numbers and targets standardised."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.preprocessing import StandardScaler

    with tempfile.TemporaryDirectory() as folder, context.using(is_quiet=True):
        table = Path(folder, "table.csv")
        with table.open("w", newline="") as file:
            csv.writer(file).writerows([[*(f"x{n}" for n in range(len(rows[0]) - 1)), "y"], *rows])
        ours = workflow.train(data=table, target="y", seed=seed, device=device, out=Path(folder, "run"))
        settings = workflow.SavedRun(ours["run_dir"]).settings
        (x, y), (held_x, held_y) = (
            part.arrays() for part in reading.divide(*reading.read(settings), settings)[:2]
        )
    numbers = ~np.isin(x, (0, 1)).all(0)
    for part in (held_x, x):
        part[:, numbers] = StandardScaler().fit(x[:, numbers]).transform(part[:, numbers])
    if ours["task"] == "regress":
        y, held_y = map(np.ravel, map(StandardScaler().fit(y).transform, (y, held_y)))
    scores = []
    for peer in _peers(ours["task"], len(x), seed):
        began = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            scores.append(peer.fit(x, y).score(held_x, held_y))
    return Contest(
        ours.get("accuracy", ours.get("r2")), *scores, ours["seconds"], time.perf_counter() - began
    )


def _row(name: str, first_seed: int, device: str) -> Row:
    rows = TABLES[name]()
    seeds = range(first_seed, first_seed + (1 if len(rows) > _MANY_ROWS else _SEEDS))
    means = Contest(*np.mean([contest(rows, seed, device) for seed in seeds], 0).tolist())
    row: Row = {"Table": name, "Rows": f"{len(rows):,}", "Splits": str(len(seeds))}
    row |= {key: Figure(x, "{:.3f}") for key, x in zip(("dlcore", "Linear", "MLP"), means, strict=False)}
    row |= {"dlcore, s": Figure(means.our_seconds, "{:.1f}"), "MLP, s": Figure(means.mlp_seconds, "{:.1f}")}
    return row | verdict(f"within {MARGIN} of the best", means.ours >= max(means.linear, means.mlp) - MARGIN)


def tables(options: Options) -> Iterator[Table]:
    """The default settings on tables, beside scikit-learn's linear models and MLP."""
    rows = [_row(name, options.seed, options.host_device) for name in TABLES]
    yield Table("Accuracy or R2 on tables, as a mean over splits", rows)
