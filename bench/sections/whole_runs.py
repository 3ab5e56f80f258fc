"""The sections that measure a whole process, or a whole `fit`."""

import json
import tempfile
from collections.abc import Iterator
from statistics import median

from bench.options import Options
from bench.processes import probe, run_python
from bench.report import Figure, Row, Table, verdict

_FIRST_STEP = """
import numpy as np
import dlcore as dl

rng, model = np.random.default_rng(0), dl.models.cnn()
trainer = dl.Trainer(model, dl.nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters()))
float(trainer.step(rng.standard_normal((128, 1, 28, 28), np.float32), rng.integers(10, size=128)))
"""


def fit(options: Options) -> Iterator[Table]:
    """The share of `fit` that is spent outside the steps."""
    table = Table("Time of `fit` outside the steps")
    for network in options.networks(("cnn", "mlp")):
        limit, steps = (0.2, 400) if network == "mlp" else (0.05, 50)
        total, inside = probe(
            "fit_seconds", options.host_device, network=network, steps=options.steps or steps
        )
        share = 1 - inside / total
        row: Row = {
            "Workload": network,
            "fit, s": Figure(total, "{:.2f}"),
            "Outside": Figure(share, "{:.1%}"),
        }
        table.rows.append(row | verdict(f"under {limit:.0%}", share < limit))
    yield table


def train(options: Options) -> Iterator[Table]:
    """`dlcore train` on all of Fashion-MNIST (--data), beside the same recipe in PyTorch."""
    title = "Training on Fashion-MNIST, as a whole process"
    if not options.data.is_dir():
        yield Table(title, notes=[f"Left out: {options.data} is missing. Give the IDX folder with `--data`."])
        return
    data, epochs, device = str(options.data.resolve()), str(options.epochs), options.host_device
    run_python("-c", _FIRST_STEP, environment={"DLCORE_DEVICE": device})  # `startup` times a cold cache.
    with tempfile.TemporaryDirectory() as out:
        flags = "--data", data, "--epochs", epochs, "--device", device, "--out", out, "--json"
        runs = {f"dlcore-{device}": run_python("-m", "dlcore", "train", *flags)}
    if options.rivals(["torch-channels-last"]):
        runs["torch-channels-last"] = run_python("-m", "bench.torch_recipe", data, epochs)
    seconds = [run.seconds for run in runs.values()]
    accuracies = [json.loads(run.stdout)["accuracy"] for run in runs.values()]
    rows: list[Row] = [
        {"Contender": name, "Seconds": Figure(time, "{:.1f}"), "Accuracy": Figure(accuracy, "{:.4f}")}
        for name, time, accuracy in zip(runs, seconds, accuracies, strict=True)
    ]
    if len(runs) > 1:
        speedup = seconds[1] / seconds[0]
        rows[0]["Speed-up"] = Figure(speedup, "{:.2f}x")
        rows[0] |= verdict("2.5x, to 0.93", speedup >= 2.5 and accuracies[0] >= 0.93)
    yield Table(title, rows)


def startup(options: Options) -> Iterator[Table]:
    """From process start to the first finished `cnn` step, with an empty kernel cache and a warm one."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {"DLCORE_DEVICE": options.host_device, "DLCORE_CACHE_DIR": cache}
        cold = run_python("-c", _FIRST_STEP, environment=environment)
        turns = [
            [
                run_python("-c", code, environment=environment).seconds
                for code in (_FIRST_STEP, "import torch")
            ]
            for _ in range(options.rounds)
        ]
    warm, peer = map(median, zip(*turns, strict=True))
    rows: list[Row] = [
        {"Process": "first step, the first time ever", "Seconds": Figure(cold.seconds, "{:.2f}")}
        | verdict("under 30 s, with a progress line", cold.seconds < 30 and bool(cold.stderr.strip())),
        {"Process": "first step, warm cache", "Seconds": Figure(warm, "{:.2f}")}
        | verdict("under 1.2x `import torch`", warm < 1.2 * peer),
        {"Process": "`import torch`", "Seconds": Figure(peer, "{:.2f}")},
    ]
    yield Table("Start-up", rows)


def drift(options: Options) -> Iterator[Table]:
    """Whether memory stays flat over 10,000 steps."""
    steps = options.steps or 10_000
    table = Table(f"Memory over {steps:,} steps")
    for network in options.networks(("mlp", "lenet")):
        early, late = probe("memory_drift", options.host_device, network=network, steps=steps)
        row: Row = {
            "Workload": network,
            "Early, MB": Figure(early, "{:.1f}"),
            "At the end, MB": Figure(late, "{:.1f}"),
        }
        table.rows.append(row | verdict("grows by under 1%", late < 1.01 * early))
    yield table
