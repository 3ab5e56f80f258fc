"""A small CNN, trained on the CUDA backend."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn

pytestmark = pytest.mark.cuda


def stripes(count):
    """Noisy images whose class is the direction of their stripes."""
    rng = np.random.default_rng(0)
    rows, columns = np.indices((8, 8))
    labels = rng.integers(0, 3, count)
    images = np.stack([rows % 2, columns % 2, (rows + columns) % 2])[labels] + rng.normal(
        0, 0.5, (count, 8, 8)
    )
    return images[:, None].astype(np.float32), labels


def new_trainer():
    dl.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 8, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32, 3)),
    )
    return dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters(), lr=0.02))


def train(steps):
    trainer, (x, y) = new_trainer(), stripes(16 * steps)
    losses = [trainer.step(x[k::steps], y[k::steps]) for k in range(steps)]
    return trainer, [loss.item() for loss in losses]


def test_a_cnn_learns_and_starts_as_it_does_on_the_reference(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "cuda")
    trainer, losses = train(30)
    assert trainer.device == "cuda"
    assert trainer.evaluate(stripes(100))["accuracy"] >= 0.95
    assert train(30)[1] == losses

    # Later steps may part ways at a ReLU's kink, as any two correct implementations do.
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    np.testing.assert_allclose(losses[:3], train(30)[1][:3], rtol=2e-5, equal_nan=False)
