"""A step that diverges is traced to a sample, a weight or a layer."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.errors import DivergenceError, UsageError
from tests.pytorch import assert_identical, cases
from tests.train.runs import X, Y, everything, new_trainer

MANY_X, MANY_Y = np.tile(X, (5, 1)), np.tile(Y, 5)


class Apply(nn.Module):
    def __init__(self, function):
        self.function, self.calls = function, 0

    def forward(self, x):
        self.calls += 1
        return self.function(x, self.calls)


def around(function):
    return new_trainer(lambda lib: nn.Sequential(nn.Linear(4, 4), Apply(function), nn.Linear(4, 3)))


def from_call_3(bad):
    """Goes wrong on the third call alone, so that running `forward` again would not find it."""
    return lambda x, calls: bad(x) if calls == 3 else x


def _reads_a_value(x):
    y = (-x.abs()).log()
    y.numpy()
    return y


FAULTS = {
    "forward": (
        lambda x: (-x.abs()).log(),
        "the loss is .*first NaN came from the forward pass of layer '1'",
    ),
    "overflow": (lambda x: (x + 1000).exp(), "first infinity came from the forward pass of layer '1', Apply"),
    "backward": (lambda x: (x - x.detach()).sqrt(), "a gradient is .*the backward pass of layer '1', Apply"),
    "split step": (_reads_a_value, "the loss is .*first NaN came from the forward pass of layer '1'"),
}


@pytest.mark.parametrize(**cases(FAULTS))
def test_the_first_layer_is_named_and_nothing_changes(case, device):
    bad, message = case
    trainer, expected = around(from_call_3(bad)), around(lambda x, calls: x)
    with pytest.raises(DivergenceError, match=f"at step 3, .*{message}") as caught:
        trainer.fit((MANY_X, MANY_Y), epochs=1, batch_size=8, shuffle=False)
    assert caught.value.layer_path == "1"
    for _ in range(2):
        expected.step(X, Y)
    assert_identical(everything(trainer), everything(expected))
    is_queued = get_backend(device).is_asynchronous and bad is not _reads_a_value
    assert trainer.model[1].calls == (5 if is_queued else 3)


def test_a_bad_sample_is_named_by_its_place_in_the_users_data(device):
    x = MANY_X.copy()
    x[29, 2] = np.inf
    with pytest.raises(DivergenceError, match=r"sample 29 of the data has infinity in input 0, at \[2\]"):
        new_trainer().fit((x, MANY_Y), epochs=1, batch_size=8, validation=0.2)


@pytest.mark.usefixtures("reference_device")
class TestCauses:
    def test_a_bad_target(self):
        trainer, targets = new_trainer(), X[:, :3].copy()
        trainer.loss, targets[5, 1] = nn.MSELoss(), np.nan
        with pytest.raises(DivergenceError, match="sample 5 of the batch has NaN in target 0"):
            trainer.step(X, targets)

    def test_a_bad_sample_in_front_of_an_empty_standardize(self):
        x = MANY_X.copy()
        x[29, 2] = np.nan
        trainer = new_trainer(lambda lib: nn.Sequential(nn.Standardize(), nn.Linear(4, 3)))
        with pytest.raises(UsageError, match="in channel 2 of sample 29"):
            trainer.fit((x, MANY_Y), epochs=1, validation=0.2)

    def test_a_bad_weight(self):
        trainer = new_trainer()
        trainer.model[4].bias.data = np.array([0, np.nan, 0])
        with pytest.raises(DivergenceError, match=r"'4\.bias' held NaN before the step"):
            trainer.step(X, Y)

    def test_the_loss_function(self):
        trainer = new_trainer()
        trainer.loss = lambda output, _: output.log().mean()
        with pytest.raises(DivergenceError, match="forward pass of the loss function"):
            trainer.step(X, Y)

    def test_missing_values_and_masks_that_the_model_handles_are_not_blamed(self):
        def build(lib):
            filled = Apply(lambda x, _: dl.where(x.isnan(), 0.0, x))
            masked = Apply(lambda x, _: dl.where(x > -0.5, x, -np.inf).exp())
            return nn.Sequential(filled, nn.Linear(4, 3), masked, Apply(lambda x, _: (-1 - x).sqrt()))

        with pytest.raises(DivergenceError, match="forward pass of layer '3'"):
            new_trainer(build).step(np.where(X > 1, np.nan, X), Y)

    def test_an_earlier_queued_step_says_how_to_learn_more(self, monkeypatch):
        monkeypatch.setattr(get_backend("numpy"), "is_asynchronous", True)
        trainer = new_trainer()
        trainer.step(X * np.nan, Y)
        with pytest.raises(DivergenceError, match=r"at step 1, the loss .*read the loss of each step"):
            float(trainer.step(X, Y))


def test_a_huge_finite_gradient_is_not_called_infinite(device):
    trainer = new_trainer(lambda lib: nn.Sequential(nn.Linear(4, 3)))
    trainer.loss = lambda output, _: output.sum() * 1e25
    message = r"finite, but too large to square in float32: the largest, 8e\+25, is in layer '0'"
    with pytest.raises(DivergenceError, match=message):
        float(trainer.step(X, Y))


def test_healthy_steps_never_wait_for_an_asynchronous_device(monkeypatch, reference_device):
    backend, reads = get_backend("numpy"), []
    download = backend.download
    monkeypatch.setattr(backend, "is_asynchronous", True)
    monkeypatch.setattr(backend, "download", lambda *arguments: reads.append(1) or download(*arguments))

    def reads_in(batches):
        reads.clear()
        new_trainer().fit((np.tile(X, (batches, 1)), np.tile(Y, batches)), epochs=1, batch_size=8)
        return len(reads)

    assert reads_in(2) == reads_in(100)
