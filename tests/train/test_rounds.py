"""Several trainers in one script: folds, rounds and phases."""

import copy

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.callbacks import BestWeights
from tests.pytorch import assert_identical, normal
from tests.train.resumable import Losses

X, Y = normal(40, 4), np.arange(40) % 3
NUMBERED = np.repeat(np.arange(1.0, 41), 4).reshape(40, 4)


class Spy(nn.Module):
    """Keeps what each training step saw: its samples, their noise and a dropout mask."""

    def __init__(self):
        super().__init__()
        self.layer, self.drop, self.seen = nn.Linear(4, 3), nn.Dropout(0.5), []

    def forward(self, x):
        if self.training:
            self.seen.append((x.numpy(), self.drop(dl.ones(64)).numpy()))
        return self.layer(x)


class Jittered:
    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return np.float32([index + 1, np.random.rand(), 0, 0]), Y[index]


def one_round(model, spy=None, data=(NUMBERED, Y), run_dir=None, **options):
    spy = spy or model
    spy.seen.clear()
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), 1e-4), **options)
    trainer.fit(data, epochs=1, batch_size=16, validation=0.2, run_dir=run_dir, resume=bool(run_dir))
    return [np.concatenate(part) for part in zip(*spy.seen, strict=True)]


def script(rounds=3, **options):
    dl.manual_seed(1)
    model = Spy()
    return [one_round(model, **options) for _ in range(rounds)]


def test_each_round_has_new_draws_and_the_same_split(device):
    rounds = script(data=Jittered())
    for place, (samples, masks) in enumerate(rounds):
        others, other_masks = rounds[place - 1]
        assert set(samples[:, 0]) == set(others[:, 0]) and list(samples[:, 0]) != list(others[:, 0])
        assert not set(samples[:, 1]) & set(others[:, 1]) and (masks != other_masks).mean() > 0.3
    assert_identical(rounds, script(data=Jittered()))


@pytest.mark.usefixtures("reference_device")
class TestOnTheReference:
    def test_a_wrapper_or_a_copy_goes_on_from_the_model(self):
        expected = script(2)[1]
        dl.manual_seed(1)
        one_round(model := Spy())
        assert_identical(one_round(copy.deepcopy(model)), expected)
        assert_identical(one_round(nn.Sequential(model, nn.Identity()), model), expected)

    def test_seeding_again_repeats_the_draws(self):
        dl.manual_seed(1)
        first = one_round(model := Spy())
        dl.manual_seed(1)
        assert_identical(one_round(model), first)
        assert_identical(*script(2, seed=5))

    def test_another_seed_never_trains_a_model_on_what_it_held_out(self):
        first, second = (one_round(model, seed=seed)[0][:, 0] for model in [Spy()] for seed in (1, 2))
        assert set(first) == set(second) != set(one_round(Spy(), seed=2)[0][:, 0])

    def test_a_new_head_keeps_the_split_of_its_frozen_backbone(self):
        first = one_round(body := Spy(), seed=1)[0][:, 0]
        second = one_round(nn.Sequential(body.freeze(), nn.Linear(3, 3)), body, seed=2)[0][:, 0]
        assert set(first) == set(second)

    def test_a_script_of_rounds_resumes_exactly(self, tmp_path):
        def attempt(folder, limit=None):
            dl.manual_seed(1)
            model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3))
            for number in range(3):
                optimizer, stop = (
                    dl.optim.SGD(model.parameters(), 0.1),
                    Losses(limit if number == 1 else None),
                )
                trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, callbacks=[stop])
                trainer.fit((X, Y), epochs=2, batch_size=8, run_dir=folder / str(number), resume=True)
            return model.state_dict()

        with pytest.raises(KeyboardInterrupt):
            attempt(tmp_path, 3)
        assert_identical(attempt(tmp_path), attempt(tmp_path / "unbroken"))


def fit_with(best, model, validation, lr=0.5, **options):
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), lr), callbacks=[best])
    trainer.fit((X, X[:, :3].argmax(1)), epochs=3, validation=validation, **options)
    return min(row["val_loss"] for row in trainer.history), trainer.evaluate(validation)["loss"]


EASY, HARD = (X, X[:, :3].argmax(1)), (X, X[:, :3].argmin(1))


@pytest.mark.parametrize("is_rerun", [False, True])
def test_best_weights_of_one_model_never_reach_another(is_rerun, device, tmp_path):
    for _ in range(1 + is_rerun):  # The second time, the first fold's state comes from its checkpoint.
        best = BestWeights()
        first, _ = fit_with(best, nn.Linear(4, 3), EASY, run_dir=tmp_path, resume=True)
    own_best, final = fit_with(best, nn.Linear(4, 3), EASY, lr=1e-3)
    assert first < own_best == final == best.best


def test_best_weights_go_on_with_one_model_until_its_validation_data_changes(device):
    best, model = BestWeights(), nn.Linear(4, 3)
    first, _ = fit_with(best, model, EASY)
    model.load_state_dict({key: -array for key, array in model.state_dict().items()})
    own_best, final = fit_with(best, model, EASY, lr=1e-3)
    assert final == first < own_best
    own_best, final = fit_with(best, model, HARD)
    assert first < own_best == final == best.best
