"""Whole models, written once against `lib.nn`, train as they do in PyTorch."""

import numpy as np
import pytest

import dlcore as dl
from tests.pytorch import assert_close, assert_identical, assert_same_state, cases, normal, twins
from tests.train.runs import Loop, Pair, X, Y, built_in, everything, sgd

pytestmark = pytest.mark.usefixtures("device")

IMAGES = normal(8, 2, 6, 6)


def cnn(lib):
    nn = lib.nn
    block = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*block, nn.Conv2d(4, 4, 2), nn.Sigmoid(), nn.Flatten(), nn.Linear(16, 3))


def residual(lib):
    nn, F = lib.nn, lib.nn.functional

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(2, 4, 3, 2, 1)
            self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
            self.head = nn.Linear(4 * 9 + 4, 3)

        def forward(self, x):
            skip = F.relu(self.stem(x))
            out = self.norm(self.conv(skip))
            out += skip
            out = F.relu(out, inplace=True)
            return self.head(lib.cat([out.view(out.size(0), -1), F.avg_pool2d(out, 3).flatten(1)], 1))

    return Net()


def shared_layers(lib):
    linear, norm = lib.nn.Linear(4, 4, False), lib.nn.BatchNorm1d(4)
    return lib.nn.Sequential(linear, norm, lib.nn.Tanh(), linear, norm, lib.nn.Linear(4, 3))


def tied_weights(lib):
    model = lib.nn.Sequential(lib.nn.Linear(4, 4), lib.nn.Tanh(), lib.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


MODELS = {
    "mlp": (built_in, X),
    "cnn": (cnn, IMAGES),
    "residual": (residual, IMAGES),
    "shared layers": (shared_layers, X),
    "tied weights": (tied_weights, X),
}


@pytest.mark.parametrize(**cases(MODELS))
def test_recorded_steps_and_an_eager_loop_follow_pytorch(case):
    build, x = case
    pair, eager = Pair(build), twins(build)[0]
    loop = Loop(dl, eager, dl.nn.CrossEntropyLoss(), sgd(dl, eager.parameters()))
    for _ in range(4):
        pair.step(x)
        loop.step(x, Y)
    pair.evaluate(x)
    assert_same_state(eager, pair.theirs.model)
    assert_same_state(eager, pair.ours.model)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_adam_counts_its_steps_in_replays(name):
    pair = Pair(built_in, optimizer=lambda lib, p: getattr(lib.optim, name)(p, 0.01, weight_decay=0.1))
    pair.step(times=5)
    assert {int(state["step"]) for state in pair.ours.optimizer.state_dict()["state"].values()} == {5}


def test_tuples_of_inputs_targets_and_outputs():
    def two_headed(lib):
        class Net(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.classes, self.amount = lib.nn.Linear(4, 3), lib.nn.Linear(4, 4)

            def forward(self, a, b):
                return self.classes(a + b), self.amount(a)

        return Net()

    def both(lib):
        F = lib.nn.functional
        return lambda out, target: F.cross_entropy(out[0], target[0]) + F.mse_loss(out[1], target[1])

    pair, x, y = Pair(two_headed, both), (X, X[::-1]), (Y, X * 2)
    pair.step(x, y, times=3)
    outputs, loss = pair.theirs.evaluate(x, y)
    found = pair.ours.model.predict(x, batch_size=5)
    assert type(found) is tuple
    for got, expected in zip(found, outputs, strict=True):
        assert_close(got, expected)
    assert pair.ours.evaluate((x, y)) == {"loss": pytest.approx(float(loss), rel=2e-5)}


def test_a_rerun_is_bit_identical_and_another_seed_is_not():
    def run(seed):
        dl.manual_seed(seed)
        model = cnn(dl).insert(7, dl.nn.Dropout(0.3))
        trainer = dl.Trainer(model, dl.nn.CrossEntropyLoss(), sgd(dl, model.parameters()))
        trainer.fit((np.tile(IMAGES, (2, 1, 1, 1)), np.tile(Y, 2)), epochs=2, batch_size=8)
        return everything(trainer)

    first = run(1)
    assert_identical(run(1), first)
    assert (run(2)["model"]["0.weight"] != first["model"]["0.weight"]).all()
