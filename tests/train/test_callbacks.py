"""The callback interface, early stopping and best weights."""

from math import nan

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.callbacks import BestWeights, Callback, EarlyStopping
from dlcore.errors import UsageError
from tests.pytorch import assert_identical
from tests.train.resumable import Losses, fit, new_trainer

pytestmark = pytest.mark.usefixtures("reference_device")


class Scripted(Callback):
    """Replaces each epoch's validation loss, and keeps each epoch's weights."""

    def __init__(self, *losses):
        self.losses, self.weights = losses, {}

    def on_epoch_end(self, trainer, metrics):
        metrics["val_loss"] = self.losses[len(trainer.history) - 1]
        self.weights[len(trainer.history)] = trainer.model.state_dict()


def test_hooks_run_in_order_and_stop_ends_the_fit_after_the_step():
    class Log(Callback):
        def on_fit_begin(self, trainer):
            events.append("begin")

        def on_step_end(self, trainer, loss):
            events.append("step")
            if events.count("step") == 7:
                trainer.stop()

        def on_epoch_end(self, trainer, metrics):
            events.append("epoch")
            metrics["note"] = "mine"

        def on_fit_end(self, trainer):
            events.append("end")

    events = []
    history = fit(new_trainer(Log()))
    assert events == ["begin", *["step"] * 5, "epoch", "step", "step", "epoch", "end"]
    assert [row["note"] for row in history] == ["mine", "mine"]


@pytest.mark.parametrize(("losses", "best"), [((1, 2, 3), 1), ((nan, 0.9, 0.5), 3), ((2, 1, 1), 2)])
def test_the_best_weights_are_restored_although_nothing_stopped_early(losses, best, tmp_path):
    script, keeper = Scripted(*losses), BestWeights()
    trainer = new_trainer(script, EarlyStopping(patience=5), keeper)
    assert len(fit(trainer, tmp_path)) == 3
    assert (keeper.epoch, keeper.best) == (best, losses[best - 1])
    for model in (trainer.model, *(dl.load(tmp_path / f"{name}.safetensors") for name in ("best", "model"))):
        assert_identical(model.state_dict(), script.weights[best])


def test_a_worse_epoch_after_a_resume_leaves_the_best_file_alone(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(new_trainer(Scripted(0.2), BestWeights(), Losses(6)), tmp_path)
    before = (tmp_path / "best.safetensors").read_bytes()
    trainer = new_trainer(Scripted(0.2, 0.5, 0.5), BestWeights(), Losses())
    fit(trainer, tmp_path, resume=True)
    assert (tmp_path / "best.safetensors").read_bytes() == before
    assert_identical(trainer.model.state_dict(), dl.load(tmp_path / "best.safetensors").state_dict())


def test_patience_counts_across_a_resume_and_a_stopped_fit_is_finished(tmp_path):
    def attempt(limit):
        trainer = new_trainer(Scripted(3, 2, 1.95, nan, 0, 0), EarlyStopping(2, min_delta=0.1), Losses(limit))
        return fit(trainer, tmp_path, epochs=6, resume=True)

    with pytest.raises(KeyboardInterrupt):
        attempt(17)
    assert len(attempt(None)) == len(attempt(None)) == 4


def test_accuracy_is_best_when_highest():
    keeper = BestWeights(monitor="accuracy", restore=False)
    history = fit(new_trainer(keeper, lr=0.1))
    assert keeper.best == max(row["accuracy"] for row in history) > history[0]["accuracy"]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UsageError, match=r"need validation data.*got 'val_loss'"):
        fit(new_trainer(EarlyStopping()), validation=None)
    with pytest.raises(UsageError, match="Callback instances"):
        new_trainer(EarlyStopping)
    with pytest.raises(UsageError, match="a folder to resume from"):
        fit(new_trainer(), resume=True)
    with pytest.raises(UsageError, match="no fit is running"):
        new_trainer().stop()
    unsavable = Losses()
    unsavable.losses.append({1})
    with pytest.raises(UsageError, match=r"'callbacks.Losses.losses.0' is a set"):
        fit(new_trainer(unsavable), tmp_path)


def rates_seen(change):
    """The rate that a callback reads after each of four steps, and the one that each step really used."""

    class Watch(dl.callbacks.Callback):
        def on_step_end(self, trainer, loss):
            group = trainer.optimizer.param_groups[0]
            read.append(group["lr"])
            weights.append(model.weight.item())
            if len(read) == 2:
                group["lr"] = change(group["lr"])

        def on_epoch_end(self, trainer, metrics):
            assert trainer.optimizer.param_groups[0]["lr"] == metrics["lr"]

    model = nn.Linear(1, 1, bias=False)
    read, weights, optimizer = [], [model.weight.item()], dl.optim.SGD(model.parameters(), 0.8)
    trainer = dl.Trainer(
        model, lambda y, _: y.mean(), optimizer, schedule=lambda t: 1 - t, callbacks=[Watch()]
    )
    trainer.fit((np.ones((4, 1)), np.ones(4)), epochs=1, batch_size=1)
    return read, -np.diff(weights), optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("change", "base"),
    [
        (lambda lr: lr, 0.8),
        (float, 0.8),
        (lambda lr: lr * 0.5, 0.4),
        (lambda lr: np.float64(0.5) * lr, 0.4),
        (lambda lr: max(lr / 4, 1e-6), 0.2),
        (lambda lr: np.clip(round(float(lr) / 2, 6), 0, 1), 0.4),
        (lambda lr: np.maximum(lr / 100, 0.3), 0.4),
        (lambda lr: 0.1, 0.1),
    ],
)
def test_a_callback_reads_the_rate_in_use_and_changes_the_base_rate(change, base, device):
    read, used, afterwards = rates_seen(change)
    assert afterwards == pytest.approx(base)
    assert read == pytest.approx([0.8, 0.6, base / 2, base / 4])
    assert read == pytest.approx(used, abs=1e-6)


def test_an_optimizers_state_saved_in_a_callback_holds_the_base_rate():
    class Rewind(Callback):
        def on_epoch_end(self, trainer, metrics):
            trainer.optimizer.load_state_dict(vars(self).setdefault("saved", trainer.optimizer.state_dict()))

    history = fit(new_trainer(Rewind(), schedule=lambda t: 1 - t / 2))
    assert [row["lr"] for row in history] == [
        row["lr"] for row in fit(new_trainer(schedule=lambda t: 1 - t / 2))
    ]
