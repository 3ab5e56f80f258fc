"""Whole steps at batch sizes where kernels chain and threads share the work, against float64."""

import copy

import numpy as np
import pytest

import dlcore as dl
from bench.random_networks import workload_named
from dlcore import nn
from dlcore.backends.cpu import backend
from dlcore.compiler.passes import fold


def smooth_network():
    """With no kink to fall on either side of, float32 follows float64 closely."""

    def block(*arguments, **options):
        return nn.Conv2d(*arguments, **options), nn.BatchNorm2d(arguments[1]), nn.Tanh()

    return nn.Sequential(
        *block(3, 20, 5, padding=2, bias=False),
        *block(20, 36, 3, padding=1, bias=False),
        nn.AvgPool2d(2),
        *block(36, 36, 3, padding=1, groups=36, bias=False),
        nn.Conv2d(36, 70, 3, stride=2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(70 * 5 * 5, 10),
    )


def gradients_of_a_step(model, x, y):
    before = {name: parameter.numpy() for name, parameter in model.named_parameters()}
    rate = 64.0  # So large that rounding the weights does not hide the gradient.
    dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), lr=rate), seed=3).step(x, y)
    return {name: (before[name] - parameter.numpy()) / rate for name, parameter in model.named_parameters()}


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def on_both_devices(build):
    dl.manual_seed(1)
    model = build().to("cpu")
    return model, copy.deepcopy(model).to("numpy", np.float64)


@pytest.mark.parametrize("batch", [5, 37])
def test_a_chained_step_and_prediction_follow_float64(batch):
    rng = np.random.default_rng(batch)
    x, y = rng.standard_normal((batch, 3, 24, 23), np.float32), rng.integers(0, 10, batch)
    model, reference = on_both_devices(smooth_network)
    assert relative_error(model.predict(x), reference.predict(x)) < 2e-5
    actual, expected = gradients_of_a_step(model, x, y), gradients_of_a_step(reference, x, y)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 2e-5, name


@pytest.mark.slow
@pytest.mark.parametrize("number", range(10))
def test_random_networks_pass_parity(number):
    workload, rng = workload_named(f"random-99-{number}"), np.random.default_rng(number)
    x, y = rng.standard_normal((12, *workload.input_shape), np.float32), rng.integers(0, 2, 12)
    dl.testing.assert_parity(workload.build(nn), x, y, loss=nn.CrossEntropyLoss(), devices=("cpu", "numpy"))


def test_batch_sizes_share_prepared_weights_and_all_see_new_ones():
    model, reference = on_both_devices(smooth_network)
    x = np.random.default_rng(0).standard_normal((39, 3, 24, 23), np.float32)
    model.predict(x)
    kept = set(fold._shared)
    model.predict(x[:38])
    assert kept
    assert set(fold._shared) <= kept
    for network in (model, reference):
        with dl.no_grad():
            network[3].weight.mul_(-2)
    for count in (38, 39, 1):
        assert relative_error(model.predict(x[:count]), reference.predict(x[:count])) < 2e-5


def test_a_large_value_is_not_made_again_from_a_buffer_that_has_changed_since():
    class Rescaling(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1)
            self.register_buffer("scale", dl.tensor(3.0))

        def forward(self, x):
            x = self.first(x)
            scaled = x * self.scale
            early = self.first(scaled)
            self.scale.mul_(2)
            return self.second(scaled) + early + x

    x = np.random.default_rng(0).standard_normal((20, 16, 64, 64), np.float32)
    model, reference = on_both_devices(Rescaling)
    assert relative_error(model.predict(x), reference.predict(x)) < 2e-5


def test_recomputing_large_activations_changes_no_bit(monkeypatch):
    def trained():
        dl.manual_seed(0)
        rng, model = np.random.default_rng(0), dl.models.cnn().to("cpu")
        return gradients_of_a_step(model, rng.standard_normal((48, 1, 28, 28)), rng.integers(0, 10, 48))

    recomputed = trained()
    monkeypatch.setattr(backend, "repeat_cheap_ops", lambda program: program)
    np.testing.assert_equal(recomputed, trained())
