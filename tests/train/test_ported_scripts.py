"""Ordinary PyTorch scripts give the same results with dlcore in the place of `torch`."""

import copy

import numpy as np
import pytest

import dlcore as dl
from tests import pytorch
from tests.pytorch import as_tensor, assert_close, assert_same_state, normal, twins
from tests.train.runs import X, Y, built_in

pytestmark = pytest.mark.usefixtures("device")


def classify(torch, model):
    """Epochs over a loader, a decaying rate, a moving average of the weights, and a test pass."""
    criterion = torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(filter(lambda p: p.requires_grad, model.parameters()), lr=0.1, momentum=0.9)
    inputs, labels, average = as_tensor(torch, X), torch.from_numpy(Y).long(), copy.deepcopy(model)
    running_loss = 0.0
    for _ in range(2):
        model.train()
        for data, target in zip(inputs.split(4), labels.split(4), strict=True):
            optimizer.zero_grad()
            loss = criterion(model(data), target) + 1e-3 * sum(p.pow(2).sum() for p in model.parameters())
            loss.backward()
            optimizer.step()
            running_loss += loss.item() * data.size(0)
            for kept, param in zip(average.parameters(), model.parameters(), strict=True):
                kept.data.mul_(0.9).add_(param.data, alpha=0.1)
        for group in optimizer.param_groups:
            group["lr"] *= 0.5
    average.eval()
    with torch.no_grad():
        output = average(inputs)
        _, predicted = torch.max(output.data, 1)
        correct = predicted.eq(labels.view_as(predicted)).type(torch.float).sum().item()
    return running_loss, correct, output.cpu().numpy()


def test_a_classifier():
    ours, theirs = twins(built_in)
    for got, expected in zip(classify(dl, ours), classify(pytorch.torch, theirs), strict=True):
        assert_close(got, expected)


def fit_a_parabola(torch, dtype):
    """Bare tensors, and updates by hand."""
    x = torch.linspace(-1, 1, 20, dtype=dtype)
    a, b = (torch.full((), 0.5, dtype=dtype, requires_grad=True) for _ in range(2))
    for _ in range(5):
        (a + b * x**2 - torch.exp(x)).pow(2).mean().backward()
        with torch.no_grad():
            a -= 0.3 * a.grad
            b -= 0.3 * b.grad
            a.grad = None
            b.grad.zero_()
    return np.array([a.item(), b.item()])


def test_a_regression():
    assert_close(fit_a_parabola(dl, dl.float), fit_a_parabola(pytorch.torch, pytorch.torch.double))


def train_adversaries(torch, models):
    """Two optimizers, one of which steps while the other's graph is alive."""
    generator, critic = models
    generating, judging = (torch.optim.SGD(model.parameters(), lr=0.1) for model in models)
    for step in range(3):
        fake = generator(as_tensor(torch, normal(8, 4, seed=step + 1)))
        critic.zero_grad()
        for batch, label in ((as_tensor(torch, X), torch.ones_like), (fake.detach(), torch.zeros_like)):
            scores = critic(batch)
            torch.nn.functional.mse_loss(scores, label(scores)).backward()
        judging.step()
        generator.zero_grad()
        (critic(fake) - 1).square().mean().backward()
        generating.step()
    return models


def test_adversarial_training():
    ours, theirs = twins(lambda lib: lib.nn.ModuleList([lib.nn.Linear(4, 4), lib.nn.Linear(4, 1)]))
    assert_same_state(train_adversaries(dl, ours), train_adversaries(pytorch.torch, theirs))
