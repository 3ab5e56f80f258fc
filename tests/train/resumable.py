"""A run with dropout, batch norm, Adam, a schedule, shuffling and validation.

As a script, it resumes that run in a folder: `python -m tests.train.resumable FOLDER EPOCHS`.
"""

import random
import sys

import numpy as np

import dlcore as dl
from dlcore import nn
from dlcore.callbacks import BestWeights, Callback

# Whole numbers, so that the data is the same under any version of NumPy.
X = (np.arange(50 * 4).reshape(50, 4) ** 2 % 23).astype(np.float32)
Y = X[:, :3].argmax(1)
STEPS_IN_EPOCH = 5


class Losses(Callback):
    """Keeps each step's loss, and raises `error` once it has `limit` of them."""

    def __init__(self, limit=None, error=KeyboardInterrupt):
        self.limit, self.error, self.losses = limit, error, []

    def on_step_end(self, trainer, loss):
        self.losses.append(float(loss))
        if len(self.losses) == self.limit:
            raise self.error

    def state_dict(self):
        return {"losses": self.losses}


def network(width=4):
    return nn.Sequential(
        *(nn.Standardize(), nn.Linear(4, width, bias=False), nn.BatchNorm1d(width), nn.Tanh()),
        *(nn.Dropout(0.25), nn.Linear(width, 3)),
    )


def new_trainer(*callbacks, build=network, global_seed=0, lr=0.01, **options):
    dl.manual_seed(global_seed)
    model = build()
    optimizer = dl.optim.Adam(model.parameters(), lr=lr)
    options = {"schedule": dl.optim.OneCycle(), "callbacks": callbacks} | options
    return dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, **options)


def fit(trainer, run_dir=None, data=(X, Y), **options):
    return trainer.fit(data, run_dir=run_dir, **{"epochs": 3, "batch_size": 8, "validation": 0.2} | options)


def outcome(trainer):
    """All that must be the same, bit for bit, as after an unbroken run."""
    return {
        "model": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "history": [{name: x for name, x in row.items() if name != "seconds"} for row in trainer.history],
        "callbacks": [callback.state_dict() for callback in trainer.callbacks],
    }


class _Announcing(Losses):
    def on_step_end(self, trainer, loss):
        super().on_step_end(trainer, loss)
        print(len(self.losses), flush=True)


if __name__ == "__main__":
    random.seed(0)  # Checkpoints hold these two generators, and a test compares them whole.
    np.random.seed(0)
    trainer = new_trainer(_Announcing(), BestWeights())
    fit(trainer, sys.argv[1], epochs=int(sys.argv[2]), resume=True, checkpoint_seconds=0.003)
