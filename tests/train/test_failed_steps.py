"""A step that fails changes nothing, and training goes on as if it had never been tried."""

import signal

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.errors import DivergenceError, UsageError
from tests.pytorch import assert_identical, cases
from tests.train.runs import X, Y, built_in, everything, new_trainer


@pytest.fixture(params=[False, True], ids=["waiting", "queued"], autouse=True)
def is_asynchronous(request, device, monkeypatch):
    """Both ways of learning of a failure, on every device: after each step, or only on reading a result."""
    monkeypatch.setattr(get_backend(device), "is_asynchronous", request.param)
    return request.param


def with_dropout(lib):
    model = built_in(lib)
    model[3].p = 0.25
    return model


class Stateful(nn.Module):
    """Changes state in every way that `forward` can, and then fails on request."""

    def __init__(self):
        self.net, self.fails, self.reads = with_dropout(dl), False, False
        self.register_buffer("added", dl.zeros(3))
        self.register_buffer("rebound", dl.zeros(3))

    def forward(self, x):
        y = self.net(x)
        self.added += y.detach().mean(0)
        self.rebound = self.rebound + self.added
        if self.reads:
            y.numpy()
        if self.fails:
            raise ZeroDivisionError
        return y + self.rebound


def reading(lib):
    model = Stateful()
    model.reads = True
    return model


BAD_BATCHES = {
    "label": (X, Y + 1, UsageError, "for 3 classes, got label 3"),
    "nan": (X * np.nan, Y, DivergenceError, "the loss is NaN or infinite"),
    "shape": (X[:, :3], Y, UsageError, "expected an input with 4 features"),
}


@pytest.mark.parametrize("build", [with_dropout, lambda lib: Stateful(), reading])
@pytest.mark.parametrize(**cases(BAD_BATCHES))
def test_a_bad_batch_leaves_no_trace(case, build):
    x, y, error, message = case
    trainer, undisturbed = new_trainer(build), new_trainer(build)
    for _ in range(3):
        before = everything(trainer)
        with pytest.raises(error, match=message):
            float(trainer.step(x, y))
        assert_identical(everything(trainer), before)
        assert float(trainer.step(X, Y)) == float(undisturbed.step(X, Y))
    assert_identical(everything(trainer), everything(undisturbed))


@pytest.mark.parametrize("build", [lambda lib: Stateful(), reading])
def test_an_exception_in_forward_leaves_no_trace(build):
    trainer, undisturbed = new_trainer(build), new_trainer(build)
    for _ in range(2):
        trainer.model.fails = True
        with pytest.raises(ZeroDivisionError):
            trainer.step(X, Y)
        trainer.model.fails = False
        assert float(trainer.step(X, Y)) == float(undisturbed.step(X, Y))
    assert_identical(everything(trainer), everything(undisturbed))


def test_an_exception_puts_back_tensors_that_were_replaced():
    class Growing(nn.Linear):
        def forward(self, x):
            self.seen = dl.cat([self.seen, x])
            self.log.data = dl.cat([self.log, x])
            return super().forward(x)

    trainer = new_trainer(lambda lib: Growing(4, 3))
    trainer.model.seen, trainer.model.log = dl.zeros(0), dl.zeros(0)
    with pytest.raises(UsageError, match="4 features"):
        trainer.step(X[:, :3], Y)
    trainer.step(X, Y)
    assert trainer.model.seen.tolist() == trainer.model.log.tolist() == X.tolist()


def test_a_finite_loss_with_an_infinite_gradient():
    trainer = new_trainer(lambda lib: nn.Linear(4, 3))
    trainer.loss = lambda output, _: (output - output.detach()).sum().sqrt()
    before = everything(trainer)
    with pytest.raises(DivergenceError, match="at step 1, a gradient is NaN or infinite"):
        float(trainer.step(X, Y))
    assert_identical(everything(trainer), before)


def test_fit_stops_at_the_first_bad_step_although_later_ones_were_queued():
    x, y = np.concatenate([X, X, X * np.inf, X]), np.tile(Y, 4)
    trainer, expected = new_trainer(with_dropout), new_trainer(with_dropout)
    with pytest.raises(DivergenceError, match="at step 3, the loss"):
        trainer.fit((x, y), epochs=1, batch_size=8, shuffle=False)
    for run, steps in ((trainer, 1), (expected, 3)):
        for _ in range(steps):
            run.step(X, Y)
    assert_identical(everything(trainer), everything(expected))
    assert trainer.history == []


LATE_MISTAKES = {
    "a label in the last batch": ({"data": (np.tile(X, (2, 1)), np.append(Y, Y + 1))}, "got label 3"),
    "a negative label": ({"data": (np.tile(X, (2, 1)), np.append(Y, Y * -2 + 2))}, "got label -2"),
    "a validation label": ({"data": (X, Y), "validation": (X, Y + 5)}, "got label 7"),
    "a validation shape": ({"data": (X, Y), "validation": (X[:, :3], Y)}, "4 features"),
    "validation floats": ({"data": (X, Y), "validation": (X, Y * 1.0)}, "expected integer labels"),
}


@pytest.mark.parametrize(**cases(LATE_MISTAKES))
def test_fit_refuses_a_late_mistake_before_any_weight_changes(case):
    arguments, message = case
    trainer = new_trainer()
    trainer.fit((X, Y), epochs=2)
    before = everything(trainer)
    with pytest.raises(UsageError, match=message):
        trainer.fit(**arguments, epochs=1, batch_size=8, shuffle=False)
    assert_identical(everything(trainer), before)
    assert len(trainer.fit((X, np.append(Y[1:], -100)), epochs=1)) == 3


def test_refused_data_does_not_fit_a_standardize_layer():
    trainer = new_trainer(lambda lib: nn.Sequential(nn.Standardize(), nn.Linear(4, 3)))
    with pytest.raises(UsageError, match="4 features"):
        trainer.fit((X[:, :3], Y), epochs=1)
    trainer.fit((X, Y), epochs=1)
    assert trainer.model[0].mean.shape == (4,)


def test_ctrl_c_waits_for_the_step_and_leaves_the_trainer_usable():
    def interrupting(output, target):
        calls.append(None)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return nn.functional.cross_entropy(output, target)

    calls, trainer, expected = [], new_trainer(), new_trainer()
    trainer.loss = interrupting
    # A process that was started in the background ignores SIGINT.
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit((np.tile(X, (4, 1)), np.tile(Y, 4)), epochs=1, batch_size=8, shuffle=False)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, outer)
    trainer.step(X, Y)
    for _ in range(3):
        expected.step(X, Y)
    assert_identical(everything(trainer), everything(expected))
