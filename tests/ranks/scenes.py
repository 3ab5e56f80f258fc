"""What the ranks of a test run: `python -m tests.ranks.scenes FOLDER SCENE...`.

Apart from planting faults, no scene knows that there are ranks, so one process can play it for comparison.
"""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np

import dlcore as dl
from dlcore import nn, ranks

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(23, 2, 6, 6)) + np.arange(23)[:, None, None, None] / 9).astype(np.float32)
Y = RNG.integers(0, 3, 23)


def network():
    dl.manual_seed(1)
    return nn.Sequential(
        *(nn.Conv2d(2, 5, 3, bias=False), nn.BatchNorm2d(5), nn.Tanh(), nn.Dropout(0.3), nn.Flatten()),
        *(nn.Linear(80, 7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 3)),
    )


def trainer_for(model, loss=None, **options):
    optimizer = dl.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return dl.Trainer(model, loss or nn.CrossEntropyLoss(), optimizer, **options)


def outcome(trainer, **figures):
    rows = [{key: x for key, x in row.items() if key != "seconds"} for row in trainer.history]
    history = {f"{key} in epoch {n}": x for n, row in enumerate(rows) for key, x in row.items()}
    return figures | history | trainer.model.state_dict()


def steps(folder):
    """An even batch, an uneven one, and ones that leave some ranks nothing."""
    trainer = trainer_for(network(), clip_norm=1.0)
    return outcome(trainer, losses=[float(trainer.step(X[:n], Y[:n])) for n in (6, 7, 2, 1, 7)])


def weighted_labels(folder):
    """The first rank's labels are all ignored."""
    trainer = trainer_for(network(), nn.CrossEntropyLoss([0.1, 1.0, 4.0], label_smoothing=0.1))
    return outcome(trainer, loss=float(trainer.step(X[:8], np.where(np.arange(8) < 4, -100, Y[:8]))))


def loss_of_several_terms(folder):
    def loss(output, target):
        labels = nn.functional.cross_entropy(output, target, ignore_index=0)
        weighted = nn.functional.cross_entropy(output, target, dl.tensor([0.1, 1.0, 4.0]))
        return labels + 0.5 * weighted + nn.functional.mse_loss(output, output.tanh())

    trainer = trainer_for(network(), loss)
    losses = [float(trainer.step(X[:8], np.sort(Y[:8])))]
    trainer.micro_batch_size = 4
    losses.append(float(trainer.step(X[:8], np.sort(Y[:8]))))
    return outcome(trainer, losses=losses, **trainer.evaluate((X[:12], Y[:12]), batch_size=4))


def fit(folder):
    """The last batch of training has two samples, and that of evaluation one."""
    augment = [dl.augment.Flip(), dl.augment.Translate(1), dl.augment.Noise(0.1)]
    metrics = [dl.metrics.TopK(2), dl.metrics.ConfusionMatrix()]
    trainer = trainer_for(network(), schedule=dl.optim.Cosine(), augment=augment, metrics=metrics)
    trainer.fit((X, Y), epochs=2, batch_size=7, validation=(X[:8], Y[:8]))
    return outcome(trainer, **trainer.evaluate((X, Y), batch_size=11))


class Regressor(nn.Module):
    def __init__(self):
        dl.manual_seed(2)
        self.first, self.norm, self.last = nn.Linear(72, 9, bias=False), nn.BatchNorm1d(9), nn.Linear(9, 1)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        hidden = self.norm(self.first(x.view(x.size(0), -1)))
        return self.last(nn.functional.dropout(hidden.tanh(), 0.25, self.training))


def own_code_in_micro_batches(folder):
    """Three samples of the last batch leave batch norm one on each rank."""
    metrics = {"r2": dl.metrics.R2(), "mean": lambda output, target: output.mean()}
    trainer = trainer_for(
        Regressor(), lambda y, t: (y - t).square().mean(), micro_batch_size=5, metrics=metrics
    )
    trainer.fit((X, X[:, :1, 0, 0]), epochs=1, batch_size=10)
    return outcome(trainer)


SAME_AS_ONE_PROCESS = steps, weighted_labels, loss_of_several_terms, fit, own_code_in_micro_batches


def raised(function):
    try:
        function()
    except dl.Error as error:
        return f"{type(error).__name__}: {error}"
    return None


def failed_steps(folder):
    """The last sample is the last rank's."""
    trainer = trainer_for(network())
    trainer.step(X[:6], Y[:6])
    before, spoilt = trainer.model.state_dict(), X[:6].copy()
    spoilt[5, 1, 2, 3] = np.nan
    errors = [raised(lambda: float(trainer.step(X[:6], [0, 0, 0, 0, 0, 9])))]
    errors.append(raised(lambda: float(trainer.step(spoilt, Y[:6]))))
    spoilt[5, 1, 2, 3] = 1e21
    errors.append(raised(lambda: float(trainer.step(spoilt, Y[:6]))))
    (group,) = trainer.optimizer.param_groups
    rate, group["lr"] = group["lr"], 1e39
    errors.append(raised(lambda: float(trainer.step(X[:6], Y[:6]))))
    group["lr"] = rate
    is_unchanged = all(np.array_equal(before[key], x) for key, x in trainer.model.state_dict().items())
    return {"errors": errors, "is_unchanged": is_unchanged, "next loss": float(trainer.step(X[:6], Y[:6]))}


class Branching(nn.Module):
    def __init__(self):
        self.branches = nn.ModuleList(nn.Linear(72, 3) for _ in range(2))

    def forward(self, x):
        return self.branches[ranks.rank() % 2](x.flatten(1))


def disagreements(folder):
    is_last = ranks.rank() == ranks.count() - 1
    other = network()
    if is_last:
        other[5].bias.data = other[5].bias.numpy() + 1
    return {
        "weights": raised(lambda: trainer_for(other).fit((X, Y), epochs=1)),
        "layers": raised(lambda: trainer_for(nn.Sequential(network(), nn.Dropout(is_last / 2))).step(X, Y)),
        "data": raised(lambda: trainer_for(network()).fit((X + is_last, Y), epochs=1)),
        "batch": raised(lambda: trainer_for(network()).fit((X, Y), epochs=1, batch_size=8 + is_last)),
        "calls": raised(
            lambda: trainer_for(network()).step(X, Y) if is_last else trainer_for(network()).evaluate((X, Y))
        ),
        "branches": raised(lambda: float(trainer_for(Branching()).step(X, Y))),
    }


class StopOnLastRank(dl.callbacks.Callback):
    def on_step_end(self, trainer, loss):
        if ranks.rank() == ranks.count() - 1:
            trainer.stop()


def housekeeping(folder):
    trainer = trainer_for(network(), callbacks=[StopOnLastRank()])
    trainer.fit((X, Y), epochs=3, batch_size=7, run_dir=folder / "stopped")
    writes, write = [], dl.storage.container.write
    dl.storage.container.write = lambda path, *others: (writes.append(path.name), write(path, *others))
    if ranks.is_first():
        dl.save(trainer.model, folder / "first.safetensors")
    trainer.step(X, Y)
    dl.save(trainer.model, folder / "all.safetensors")
    child = [sys.executable, "-c", "import dlcore; print(dlcore.ranks.count())"]
    return {
        "epochs": len(trainer.history),
        "writes": writes,
        "loads": np.array_equal(dl.load(folder / "all.safetensors").predict(X), trainer.model.predict(X)),
        "taken folder": raised(
            lambda: trainer_for(network()).fit((X, Y), epochs=1, run_dir=folder / "stopped")
        ),
        "threads": dl.get_num_threads(),
        "ranks in a child": subprocess.run(child, capture_output=True, text=True).stdout.strip(),
    }


FAULTS = {
    "raise": lambda: 1 / 0,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: sys.exit(0),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
}


def resumable(folder):
    """With FAULT set, the last rank has that fault while it records its sixth step."""
    calls = iter(range(1, 1000))

    def loss(output, target):
        if next(calls) == 6 and "FAULT" in os.environ and ranks.rank() == ranks.count() - 1:
            FAULTS[os.environ["FAULT"]]()
        return nn.functional.cross_entropy(output, target)

    trainer = trainer_for(network(), loss, schedule=dl.optim.OneCycle())
    trainer.fit((X, Y), epochs=3, batch_size=7, run_dir=folder / "run", resume=True)
    return outcome(trainer)


def evaluation_on_the_first_rank(folder):
    if ranks.is_first():
        trainer_for(network()).evaluate((X, Y))


def _device():
    if os.environ["DLCORE_DEVICE"] != "cuda":
        return nullcontext()
    from tests.cuda.opening import cuda_device

    return cuda_device()


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with _device():
        returned = {name: globals()[name](out) for name in sys.argv[2:]}
    (out / f"rank{ranks.rank()}.pickle").write_bytes(pickle.dumps(returned))
