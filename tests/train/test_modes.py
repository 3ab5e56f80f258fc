"""`train()` and `eval()` inside `forward` and in callbacks do what they do in a PyTorch loop."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.callbacks import Callback
from tests.pytorch import normal

X, Y = normal(40, 4), np.arange(40) % 3
EPOCHS, STEPS = 5, 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.other = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.BatchNorm1d(3)

    def forward(self, x):
        return self.other(self.norm(self.first(x)))


class Peeking(Net):
    def forward(self, x):
        was = self.norm.training
        self.norm.eval()
        self.norm(self.first(x))
        self.norm.train(was)
        return super().forward(x)


class MonteCarloDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.other = nn.Dropout(0.5), nn.Dropout(0.5)

    def forward(self, x):
        self.drop.train()
        return self.drop(x), self.other(x)


def fit(model, *callbacks):
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters()), callbacks=callbacks)
    trainer.fit((X, Y), epochs=EPOCHS, batch_size=8, validation=0.2)
    return int(model.norm.num_batches_tracked), int(model.other.num_batches_tracked)


def calling(hook, action):
    return type("Acting", (Callback,), {hook: lambda self, trainer, *_: action(trainer.model)})()


def test_a_mode_that_forward_saves_and_restores_survives_validation(device):
    model = Peeking()
    assert fit(model) == (EPOCHS * STEPS,) * 2
    model.predict(X)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("hook", ["on_fit_begin", "on_step_end", "on_epoch_end"])
def test_training_goes_on_in_training_mode_after_a_callbacks_eval(hook, device):
    model = Net()
    model.other.eval()
    assert fit(model, calling(hook, nn.Module.eval)) == (EPOCHS * STEPS, 0)


def test_a_callback_can_put_one_layer_into_evaluation_mode(device):
    freezing, peeking = (calling("on_epoch_end", f) for f in (lambda m: m.other.eval(), nn.Module.eval))
    assert fit(Net(), freezing, peeking) == (EPOCHS * STEPS, STEPS)


def test_eval_with_the_head_put_back_freezes_the_rest(device):
    assert fit(Net(), calling("on_fit_begin", lambda m: m.eval().other.train())) == (0, EPOCHS * STEPS)


def test_eval_on_the_network_inside_a_wrapper_is_undone(device):
    model = nn.Sequential(nn.Standardize(), net := Net())
    callbacks = [calling("on_epoch_end", lambda _: net.eval())]
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters()), callbacks=callbacks)
    trainer.fit((X, Y), epochs=EPOCHS, batch_size=10)
    assert int(net.norm.num_batches_tracked) == EPOCHS * STEPS


def test_eval_at_the_end_of_a_fit_stays(device):
    fit(model := Net(), calling("on_fit_end", nn.Module.eval))
    assert not model.training


@pytest.mark.parametrize("mode", [True, False])
def test_dropout_that_forward_turns_on_acts_under_predict(mode, device):
    model, ones = MonteCarloDropout().train(mode), np.ones((8, 100), np.float32)
    with ThreadPoolExecutor(1) as pool:
        (first, untouched), (second, _) = model.predict(ones), pool.submit(model.predict, ones).result()
    assert 0.4 < (first == 0).mean() < 0.6 and 0.4 < (first != second).mean() < 0.6
    assert (untouched == 1).all() and model.drop.training == mode
