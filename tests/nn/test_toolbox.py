"""Layers and losses together: in the recorded step beside PyTorch, saved with no code, and resumed."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.nn import functional as F
from tests.pytorch import as_tensor, assert_close, assert_identical, assert_same_state, normal, torch, twins

pytestmark = pytest.mark.usefixtures("device")

X, LABELS = normal(8, 2, 5, 5), np.arange(8) % 3


def network(lib, p=0.0):
    layers = lib.nn
    mish = nn.Pointwise(lambda x: x * F.softplus(x).tanh()) if lib is dl else layers.Mish()
    return layers.Sequential(
        *(layers.Conv2d(2, 4, 3), layers.GroupNorm(2, 4), layers.GELU(), layers.Dropout2d(p), layers.SiLU()),
        *(layers.Flatten(2), layers.Dropout1d(p), layers.ELU(0.5), layers.LayerNorm([4, 9]), mish),
        *(layers.Flatten(), layers.LeakyReLU(0.2), layers.Linear(36, 5), layers.Softplus(2)),
        *(layers.GELU("tanh"), layers.Softsign(), layers.Linear(5, 3)),
    )


def assert_trains_alike(ours, theirs, loss, x, y):
    trainer = dl.Trainer(ours, loss(nn), dl.optim.SGD(ours.parameters(), 0.1, 0.9))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    for _ in range(3):
        optimizer.zero_grad()
        expected = loss(torch.nn)(theirs(as_tensor(torch, x)), as_tensor(torch, y))
        expected.backward()
        optimizer.step()
        assert_close(trainer.step(x, y), expected)
    assert_same_state(ours, theirs)


def test_the_layers_train_as_pytorchs_do():
    assert_trains_alike(*twins(network), lambda nn: nn.CrossEntropyLoss(), X, LABELS)


@pytest.mark.parametrize("name", ["BCEWithLogits", "BCE", "L1", "Huber", "SmoothL1", "NLL"])
def test_the_losses_train_as_pytorchs_do(name):
    models = twins(lambda lib: lib.nn.Sequential(lib.nn.Linear(4, 3), lib.nn.Sigmoid()))
    y = LABELS if name == "NLL" else np.float32(normal(8, 3) > 0)
    assert_trains_alike(*models, lambda nn: getattr(nn, f"{name}Loss")(), normal(8, 4), y)


def test_a_loaded_model_needs_no_code_and_trains_on_alike(tmp_path):
    model = network(dl, 0.25)
    dl.save(model, tmp_path / "model.safetensors")
    loaded = dl.load(tmp_path / "model.safetensors")
    assert_identical(loaded.predict(X), model.predict(X))
    for each in (model, loaded):
        dl.Trainer(each, nn.CrossEntropyLoss(), dl.optim.SGD(each.parameters(), 0.1)).step(X, LABELS)
    assert_identical(loaded.state_dict(), model.state_dict())


class Failing(dl.callbacks.Callback):
    def on_epoch_end(self, trainer, row):
        raise RuntimeError("stopped")


def test_a_resumed_run_ends_with_the_same_bits(tmp_path):
    def fit(callbacks=(), **options):
        dl.manual_seed(0)
        model = network(dl, 0.25)
        optimizer = dl.optim.SGD(model.parameters(), 0.1)
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, callbacks=callbacks)
        trainer.fit((X, LABELS), epochs=2, **options)
        return model.state_dict()

    with pytest.raises(RuntimeError, match="stopped"):
        fit([Failing()], run_dir=tmp_path)
    assert_identical(fit(run_dir=tmp_path, resume=True), fit())
