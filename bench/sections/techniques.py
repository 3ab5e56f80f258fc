"""What each training technique does to a small MLP."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import mean, stdev

from bench.options import Options
from bench.report import Row, Table
from bench.trials import Trial
from dlcore import nn
from dlcore.errors import DivergenceError

_SEEDS = 3
_DEEP = Trial(depth=8, activation=nn.Sigmoid, lr=0.05, momentum=0.9, epochs=20)
_WIDE = Trial(width=256, epochs=60)
_SGD = Trial(lr=0.01, momentum=0.0)
_BATCHES = Trial(lr=0.03, momentum=0.9)

COMPARISONS = {
    "Eight hidden layers": {
        "Sigmoid": _DEEP,
        "Sigmoid, batch norm": replace(_DEEP, batch_norm=True),
        "Sigmoid, pre-trained": replace(_DEEP, pretraining_epochs=5),
        "ReLU": replace(_DEEP, activation=nn.ReLU),
        "ReLU, He's initial weights": replace(_DEEP, activation=nn.ReLU, he_weights=True),
    },
    "Over-fitting": {
        "No remedy": _WIDE,
        "Dropout of 0.5": replace(_WIDE, dropout=0.5),
        "L2 of 0.001": replace(_WIDE, l2=1e-3),
        "Flips, and moves of 1 pixel": replace(_WIDE, augment="flip,translate=1"),
    },
    "Momentum": {
        "SGD at 0.01": _SGD,
        "SGD at 0.01, momentum 0.9": replace(_SGD, momentum=0.9),
        "SGD at 0.1": replace(_SGD, lr=0.1),
    },
    "Batch size": {
        "32": replace(_BATCHES, batch_size=32),
        "128": _BATCHES,
        "All 6,000": replace(_BATCHES, batch_size=6000),
        "All 6,000, for as many updates as 128": replace(_BATCHES, batch_size=6000, epochs=_BATCHES.updates),
    },
    "Standardised input": {
        "SGD, standardised": _BATCHES,
        "SGD, raw": replace(_BATCHES, standardize=False),
        "SGD at a hundredth of the rate, raw": replace(_BATCHES, standardize=False, lr=_BATCHES.lr / 100),
        "Adam, standardised": Trial(),
        "Adam, raw": Trial(standardize=False),
    },
}
_SIZES, _DEPTHS, _GRID_UPDATES = (200, 600, 2000, 6000), (0, 1, 2, 4), 1200


def _spread(values: Sequence[float]) -> str:
    return f"{mean(values):.3f} ± {stdev(values):.3f}"


def _outcome(trial: Trial, options: Options) -> Row:
    if options.steps:
        epochs = max(1, trial.epochs * options.steps // trial.updates)
        trial = replace(trial, epochs=epochs, pretraining_epochs=min(epochs, trial.pretraining_epochs))
    runs = []
    for seed in range(options.seed, options.seed + _SEEDS):
        with contextlib.suppress(DivergenceError), contextlib.redirect_stderr(io.StringIO()):
            runs.append(trial.scores(seed, options.host_device))
    row: Row = {"Updates": f"{trial.updates:,}"}
    if len(runs) < _SEEDS:
        return row | {"Test accuracy": f"diverged in {_SEEDS - len(runs)} of {_SEEDS}"}
    for part, score in ("training", "accuracy"), ("test", "accuracy"), ("test", "loss"):
        row[f"{part.capitalize()} {score}"] = _spread([run[part][score] for run in runs])
    return row


def techniques(options: Options) -> Iterator[Table]:
    """What each training technique does on `fashion-mini`: the mean and deviation over three seeds."""
    for title, trials in COMPARISONS.items():
        yield Table(title, [{"Trial": name, **_outcome(trial, options)} for name, trial in trials.items()])
    grid = Table("Test accuracy by data size and hidden layers")
    for samples in _SIZES:
        row: Row = {"Images": f"{samples:,}"}
        for depth in _DEPTHS:
            trial = Trial(samples=samples, depth=depth, batch_size=100, epochs=_GRID_UPDATES * 100 // samples)
            row[f"{depth} hidden"] = _outcome(trial, options)["Test accuracy"]
        grid.rows.append(row)
    yield grid
