"""The gradient-flow report: its figures, its flags, and that it leaves no trace."""

import json

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.nn import functional as F
from dlcore.ops import random
from tests.pytorch import as_tensor, assert_identical, normal, torch, twins

X, Y = normal(32, 16), np.arange(32) % 16


def deep(activation, gain=None):
    dl.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(16, 16), activation())))[:-1]
    for layer in model[::2] if gain else ():
        nn.init.orthogonal_(layer.weight, gain)
    return model


def flags(model, x=X):
    return [layer.flags for layer in dl.gradient_flow(model, nn.CrossEntropyLoss(), x, Y).layers]


def test_norms_are_pytorchs(device):
    def build(lib):
        nn = lib.nn
        start = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(inplace=True)
        return nn.Sequential(*start, nn.Flatten(), nn.Linear(36, 3))

    (ours, theirs), x, y = twins(build), normal(6, 2, 5, 5), np.arange(6) % 3
    outputs = [as_tensor(torch, x)]
    for layer in theirs:
        outputs.append(layer(outputs[-1].clone()))
        outputs[-1].retain_grad()
    loss = torch.nn.functional.cross_entropy(outputs[-1], torch.tensor(y))
    loss.backward()
    flow = dl.gradient_flow(ours, nn.CrossEntropyLoss(), x, y)
    assert flow.loss == pytest.approx(loss.item(), rel=1e-5)
    assert [(layer.name, layer.units) for layer in flow.layers] == [("0", 4), ("1", 4), ("4", 3)]
    for layer in flow.layers:
        grads = torch.cat([p.grad.flatten() for p in theirs[int(layer.name)].parameters()])
        expected = [float(outputs[int(layer.name) + 1].grad.norm()), float(grads.norm())]
        assert [layer.error_norm, layer.gradient_norm] == pytest.approx(expected, rel=1e-5)
    assert json.loads(json.dumps(flow.as_dict()))["layers"][1]["kind"] == "GroupNorm"


def test_a_deep_sigmoid_net_vanishes_and_a_well_started_one_does_not(device):
    found = flags(deep(nn.Sigmoid))
    assert (found[:3], found[-3:]) == ([["vanishing"]] * 3, [[]] * 3)
    assert flags(deep(nn.Tanh, gain=1)) == [[]] * 8


def test_large_weights_explode(device):
    found = flags(deep(nn.Identity, gain=4))
    assert (found[:3], found[3:]) == ([["exploding"]] * 3, [[]] * 5)
    assert flags(deep(nn.Identity, gain=1e7)) == [["exploding"]] * 8


def test_dead_units_are_counted_where_they_die(device):
    model = deep(nn.Tanh, gain=1)
    model[7] = nn.Pointwise(F.relu)
    for dead, expected in ((3, [[]] * 4), (12, [[]] * 3 + [["dead"]])):
        model[6].bias.data = np.where(np.arange(16) < dead, -100, 1)
        layers = dl.gradient_flow(model, nn.CrossEntropyLoss(), X, Y).layers
        assert (layers[3].dead_units, [layer.flags for layer in layers[:4]]) == (dead, expected)
    model[6].bias.data = np.full(16, -100)
    assert flags(model)[:4] == [["vanishing"]] * 3 + [["vanishing", "dead"]]


def test_batch_norm_after_raw_input_is_no_false_alarm():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16))
    assert flags(model, X * 1e5) == [[]] * 3


class Restless(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(nn.Standardize(), nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout())
        self.calls, self.seen, self.total = 0, [], dl.zeros(())

    def forward(self, x):
        self.calls += 1
        self.last = self.layers(x)
        self.seen.append(self.last)
        self.total += self.last.sum()
        return self.last


def test_nothing_changes(device):
    model = Restless()
    before = model.state_dict(), random.global_state()
    with dl.no_grad():
        first, second = (dl.gradient_flow(model, nn.CrossEntropyLoss(), X, Y) for _ in range(2))
    assert first == second
    assert first.layers[0].gradient_norm > 0
    assert_identical((model.state_dict(), random.global_state()), before)
    assert (model.calls, model.seen, float(model.total), hasattr(model, "last")) == (0, [], 0, False)
    assert [parameter.grad for parameter in model.parameters()] == [None] * 4


def test_training_goes_on_as_if_nobody_had_looked(device):
    def trained(looks):
        dl.manual_seed(0)
        model = Restless().layers[1:]
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.Adam(model.parameters()))
        for _ in range(3):
            trainer.step(X, Y)
            if looks:
                dl.gradient_flow(model, trainer.loss, X, Y)
        return model.state_dict()

    assert_identical(trained(True), trained(False))


class Reader(nn.Module):
    def __init__(self):
        self.unused, self.head, self.twice = nn.Linear(1, 1), nn.Linear(4, 2), nn.Linear(4, 4)
        self.words, self.lstm = nn.Embedding(5, 3).freeze(), nn.LSTM(3, 4, batch_first=True)

    def forward(self, words, shift):
        _, (last, _) = self.lstm(self.words(words))
        return self.head(self.twice(self.twice(last[0]))) + shift


def test_frozen_unused_shared_and_recurrent_layers():
    x, y = (np.arange(12).reshape(4, 3) % 5, normal(4, 2)), normal(4, 2, seed=1)
    flow = dl.gradient_flow(Reader(), nn.MSELoss(), x, y)
    found = [
        (layer.name, bool(layer.error_norm), bool(layer.gradient_norm), layer.units) for layer in flow.layers
    ]
    assert found == [
        ("words", False, False, None),
        ("lstm", True, True, None),
        ("twice", True, True, 4),
        ("head", True, True, 2),
        ("unused", False, False, None),
    ]
    assert str(flow).splitlines()[1].split() == ["words", "Embedding", "-", "-", "-"]


@pytest.mark.parametrize(
    "loss, y, message",
    [
        (nn.MSELoss, X, "an instance"),
        (nn.MSELoss(reduction="none"), X, "one number"),
        (nn.MSELoss(), X[:3], "same number of samples"),
        (nn.CrossEntropyLoss(), Y + 1, "got label 16"),
    ],
)
def test_bad_input_is_refused(loss, y, message):
    with pytest.raises(UsageError, match=message):
        dl.gradient_flow(nn.Linear(16, 16), loss, X, y)
