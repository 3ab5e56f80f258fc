"""A resume is exact when the user's code draws from Python's or NumPy's generators."""

import random
from functools import partial

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.callbacks import Callback
from tests.pytorch import assert_identical, cases
from tests.train.resumable import Losses, fit, network, outcome

SHARED = np.random.default_rng(0)


class Noisy(nn.Module):
    """Draws in training and in validation, and can fail right after a draw."""

    def __init__(self, draw, fail_at):
        super().__init__()
        self.inner, self.rng, self.draw, self.calls_left = network(), random.Random(3), draw, fail_at

    def forward(self, x):
        factor = self.draw(self)
        self.calls_left -= 1
        if not self.calls_left:
            raise RuntimeError("a fault")
        return self.inner(x) * (1 + factor)


class Drawing(Callback):
    def on_fit_begin(self, trainer):
        np.random.rand(), dl.rand(1)
        self.rng = np.random.default_rng(1)

    def on_step_end(self, trainer, loss):
        trainer.optimizer.param_groups[0]["lr"] = 0.01 * (
            1 + np.random.rand() + self.rng.random() + dl.rand(1).item()
        )


def mixed(output, target, rng):
    return nn.functional.cross_entropy(output, target) * rng.beta(2, 2)


def with_closure():
    rng = np.random.RandomState(1)
    return {"loss": lambda output, target: mixed(output, target, rng)}


class Mixup:
    def __init__(self):
        self.rngs = [np.random.default_rng(0)]

    def __call__(self, output, target):
        return mixed(output, target, self.rngs[0])


SOURCES = {
    "a helper object": lambda: {"loss": lambda output, target, helper=Mixup(): helper(output, target)},  # noqa: B008
    "np.random in the loss": lambda: {"loss": lambda output, target: mixed(output, target, np.random)},
    "np.random in forward": lambda: {"draw": lambda model: np.random.normal(0, 0.1)},
    "random in forward": lambda: {"draw": lambda model: random.gauss(0, 0.1)},
    "an attribute": lambda: {"draw": lambda model: model.rng.random()},
    "a global": lambda: {"loss": lambda output, target: mixed(output, target, SHARED)},
    "a closure": with_closure,
    "a partial": lambda: {"loss": partial(mixed, rng=np.random.Generator(np.random.Philox(1)))},
    "a callback": lambda: {"callbacks": [Drawing()]},
}


def attempt(folder, limit=None, fail_at=0, draw=lambda model: 0, loss=None, callbacks=()):
    """The script, from its first line."""
    dl.manual_seed(0), random.seed(0), np.random.seed(0)
    SHARED.bit_generator.state = np.random.default_rng(0).bit_generator.state
    model = Noisy(draw, fail_at)
    optimizer, callbacks = dl.optim.Adam(model.parameters(), 0.01), [Losses(limit), *callbacks]
    trainer = dl.Trainer(model, loss or nn.CrossEntropyLoss(), optimizer, callbacks=callbacks)
    fit(trainer, folder, resume=True)
    return outcome(trainer), np.random.rand(), random.random()


@pytest.mark.parametrize(**cases(SOURCES))
def test_an_interrupted_run_ends_bit_identical(case, device, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        attempt(tmp_path, limit=7, **case())
    assert_identical(attempt(tmp_path, **case()), attempt(tmp_path / "unbroken", **case()))


@pytest.mark.parametrize("fail_at", range(5, 11))
def test_a_step_or_a_validation_that_fails_takes_its_draws_back(fail_at, reference_device, tmp_path):
    options = SOURCES["np.random in forward"]()
    with pytest.raises(RuntimeError, match="a fault"):
        attempt(tmp_path, fail_at=fail_at, **options)
    assert_identical(attempt(tmp_path, **options), attempt(tmp_path / "unbroken", **options))
