"""Augmentation inside a trainer's steps."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.augment import Cutout, Flip, Noise, Rotate, Translate, preview
from dlcore.context import context
from dlcore.ir.resampling import Resample

X = np.random.default_rng(0).integers(256, size=(16, 1, 6, 6), dtype=np.uint8)
Y = np.arange(16) % 3


def trainer_with(augment, lr=0.0, **options):
    dl.manual_seed(0)
    model = nn.Sequential(nn.Standardize(100, 50), nn.Flatten(), nn.Linear(36, 3))
    optimizer = dl.optim.SGD(model.parameters(), lr)
    return dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, augment=augment, **options)


def loss_on(x):
    return pytest.approx(float(trainer_with([]).step(x, Y)), rel=1e-6)


def usual():
    return [Flip(), Translate(2)]


def test_a_step_trains_on_what_the_preview_shows(device):
    assert float(trainer_with(usual(), seed=4).step(X, Y)) == loss_on(preview(usual(), X, seed=4))


def test_each_micro_batch_has_its_own_choices(device):
    def loss_on_two_copies(augment):
        return float(trainer_with(augment, micro_batch_size=len(X)).step(np.r_[X, X], np.r_[Y, Y]))

    assert loss_on_two_copies([Flip(1)]) == loss_on(X[..., ::-1])
    assert loss_on_two_copies(usual()) != loss_on(preview(usual(), X))


def test_geometric_ones_share_one_resampling_in_one_program(device, monkeypatch):
    trainer, programs = trainer_with([Flip(), Cutout(), Rotate(), Translate()]), []
    monkeypatch.setattr(context, "on_program", lambda compiled, *given: programs.append(compiled.recorded))
    trainer.step(X, Y)
    (program,) = programs
    assert sum(isinstance(op.primitive, Resample) for op in program.ops) == 1


def test_epochs_differ_and_a_seed_repeats_them(device):
    def losses(seed):
        history = trainer_with(usual(), seed=seed).fit((X, Y), epochs=3, shuffle=False)
        return [epoch["loss"] for epoch in history]

    assert losses(1) == losses(1)
    assert len({*losses(1), *losses(2)}) == 6


def test_evaluation_and_standardizing_see_the_data_as_it_is(device):
    trainer = trainer_with([Translate(3)])
    trainer.model[0].clear_statistics()
    (epoch,) = trainer.fit((X, Y), epochs=1, validation=(X, Y))
    assert float(trainer.model[0].mean) == pytest.approx(X.mean())
    plain = dl.Trainer(trainer.model, trainer.loss, trainer.optimizer).evaluate((X, Y))["loss"]
    assert epoch["val_loss"] == trainer.evaluate((X, Y))["loss"] == plain != epoch["loss"]


def test_changes_take_effect_in_replays(device):
    flip, scale = Flip(0), [1]
    trainer = trainer_with([flip])
    changes = [
        (lambda: None, X),
        (lambda: setattr(flip, "p", 1), X[..., ::-1]),
        (lambda: setattr(flip, "direction", "vertical"), X[:, :, ::-1]),
        (lambda: trainer.augment.append(Flip(1)), X[:, :, ::-1, ::-1]),
        (lambda: setattr(trainer, "augment", []), X),
        (lambda: setattr(trainer, "augment", [lambda x: x * scale[0]]), X),
        (lambda: scale.insert(0, 0.5), X / 2),
    ]
    expected = [loss_on(x) for _, x in changes]
    for (change, _), loss in zip(changes, expected, strict=True):
        change()
        assert [float(trainer.step(X, Y)) for _ in range(3)] == [loss] * 3


def test_a_segmentation_target_follows_its_image(device):
    model = nn.Conv2d(1, 1, 1)
    model.load_state_dict({"weight": np.ones((1, 1, 1, 1)), "bias": np.zeros(1)})
    trainer = dl.Trainer(model, nn.MSELoss(), dl.optim.SGD(model.parameters(), 0), augment=usual())
    assert float(trainer.step(X, X.astype(np.float32))) == 0


def test_a_resumed_run_makes_the_same_choices(device, tmp_path):
    class Interrupt(dl.callbacks.Callback):
        def on_epoch_end(self, trainer, *details):
            raise KeyboardInterrupt

    def fit(run_dir, callbacks=()):
        trainer = trainer_with([*usual(), Noise()], lr=0.1, callbacks=callbacks)
        trainer.fit((X, Y), epochs=3, batch_size=8, run_dir=run_dir, resume=True)
        return trainer.model.state_dict()

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "parts", [Interrupt()])
    np.testing.assert_equal(fit(tmp_path / "parts"), fit(tmp_path / "whole"))
