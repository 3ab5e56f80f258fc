"""Each layer against its namesake in PyTorch: signature, state, outputs and gradients, in both modes."""

import inspect

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.pytorch import (
    as_tensor,
    assert_close,
    assert_same_state,
    cases,
    normal,
    positive,
    torch,
    twins,
)

ROWS, IMAGES = (6, 4), (2, 4, 7, 6)

LAYERS = {
    "Linear": (lambda nn: nn.Linear(4, 3), ROWS),
    "Linear, no bias": (lambda nn: nn.Linear(4, 3, False), ROWS),
    "Conv2d": (lambda nn: nn.Conv2d(4, 6, (3, 2), 2, 1, 2, 2), IMAGES),
    "Conv2d, same": (lambda nn: nn.Conv2d(4, 5, 3, padding="same", bias=False), IMAGES),
    "MaxPool2d": (lambda nn: nn.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGES),
    "AvgPool2d": (lambda nn: nn.AvgPool2d(3, 2, 1, True, False), IMAGES),
    "AdaptiveMaxPool2d": (lambda nn: nn.AdaptiveMaxPool2d(3), IMAGES),
    "AdaptiveAvgPool2d": (lambda nn: nn.AdaptiveAvgPool2d((2, None)), IMAGES),
    "BatchNorm1d": (lambda nn: nn.BatchNorm1d(4), ROWS),
    "BatchNorm1d, sequences": (lambda nn: nn.BatchNorm1d(4, 1e-2, 0.3), (3, 4, 5)),
    "BatchNorm2d": (lambda nn: nn.BatchNorm2d(4), IMAGES),
    "BatchNorm2d, cumulative": (lambda nn: nn.BatchNorm2d(4, momentum=None, affine=False), IMAGES),
    "BatchNorm2d, untracked": (lambda nn: nn.BatchNorm2d(4, track_running_stats=False), IMAGES),
    "ReLU": (lambda nn: nn.ReLU(inplace=True), IMAGES),
    "LayerNorm": (lambda nn: nn.LayerNorm([7, 6], 1e-2, bias=False), IMAGES),
    "GroupNorm": (lambda nn: nn.GroupNorm(2, 4), IMAGES),
    "GroupNorm, plain": (lambda nn: nn.GroupNorm(1, 4, 1e-2, affine=False), ROWS),
    "LeakyReLU": (lambda nn: nn.LeakyReLU(0.2, inplace=True), ROWS),
    "ELU": (lambda nn: nn.ELU(0.5, inplace=True), ROWS),
    "GELU": (lambda nn: nn.GELU("tanh"), ROWS),
    "SiLU": (lambda nn: nn.SiLU(inplace=True), ROWS),
    "Softplus": (lambda nn: nn.Softplus(2, 3), ROWS),
    "Softsign": (lambda nn: nn.Softsign(), ROWS),
    "Sigmoid": (lambda nn: nn.Sigmoid(), IMAGES),
    "Tanh": (lambda nn: nn.Tanh(), IMAGES),
    "Softmax": (lambda nn: nn.Softmax(1), ROWS),
    "LogSoftmax": (lambda nn: nn.LogSoftmax(dim=0), ROWS),
    "Dropout": (lambda nn: nn.Dropout(0.0), ROWS),
    "Flatten": (lambda nn: nn.Flatten(1, 2), IMAGES),
    "Identity": (lambda nn: nn.Identity(4, unused=True), ROWS),
}


@pytest.mark.parametrize(**cases(LAYERS))
def test_layers(case, device):
    build, shape = case
    ours, theirs = twins(lambda lib: build(lib.nn))
    for seed, training in enumerate([True, True, False]):
        found = []
        for lib, layer in ((dl, ours), (torch, theirs)):
            x = as_tensor(lib, normal(*shape, seed=seed) + 1).requires_grad_()
            y = layer.train(training)(x.clone())
            y.backward(as_tensor(lib, normal(*y.shape, seed=9)))
            found.append([y, x.grad, *(parameter.grad for parameter in layer.parameters())])
        for got, expected in zip(*found, strict=True):
            assert_close(got, expected)
        assert_same_state(ours, theirs)


def test_loss_modules(device):
    logits, labels = normal(*ROWS), np.array([0, 3, 1, 1, 2, 0])
    found = []
    for lib in (dl, torch):
        x, y, weight = (as_tensor(lib, array) for array in (logits, labels, positive(4)))
        weighted = lib.nn.CrossEntropyLoss(weight, ignore_index=1, reduction="sum", label_smoothing=0.1)
        found.append([weighted(x, y), lib.nn.CrossEntropyLoss()(x, y), lib.nn.MSELoss()(x, x * 2)])
    for got, expected in zip(*found, strict=True):
        assert_close(got, expected)
    assert_close(nn.CrossEntropyLoss()(dl.tensor(logits), labels.astype(np.uint8)), found[1][1])


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


SHARED = [
    name for name in nn.__all__ if name[0].isupper() and name != "Parameter" and hasattr(torch.nn, name)
]


@pytest.mark.parametrize("name", SHARED)
def test_signatures_are_pytorchs(name):
    expected = _signature(getattr(torch.nn, name))
    if name == "LSTM":  # It passes its arguments on, after the kind of cell.
        expected = _signature(torch.nn.RNNBase)[1:]
    assert _signature(getattr(nn, name)) == expected


INITIALISERS = {
    "uniform": lambda init, w: init.uniform_(w, -1, 3),
    "normal": lambda init, w: init.normal_(w, 1, 0.5),
    "constant": lambda init, w: init.constant_(w, 0.25),
    "kaiming uniform": lambda init, w: init.kaiming_uniform_(w, a=5**0.5),
    "kaiming normal": lambda init, w: init.kaiming_normal_(w, mode="fan_out", nonlinearity="relu"),
    "xavier uniform": lambda init, w: init.xavier_uniform_(w, init.calculate_gain("tanh")),
    "xavier normal": lambda init, w: init.xavier_normal_(w.data),
    "default": lambda init, w: w,
}


@pytest.mark.parametrize(**cases(INITIALISERS))
def test_initialisers_have_pytorchs_distributions(case, device):
    quantiles = []
    for lib in (dl, torch):
        lib.manual_seed(0)
        weight = lib.nn.Conv2d(32, 64, 3).weight
        case(lib.nn.init, weight)
        assert weight.requires_grad
        quantiles.append(np.quantile(weight.detach().numpy(), [0.02, 0.25, 0.5, 0.75, 0.98]))
    assert_close(*quantiles, tolerance=0.04)  # sampling noise of 18,432 draws on each side


@pytest.mark.parametrize("offset", [0, 1000])
def test_batch_norm_of_long_sequences(offset):
    ours, theirs = twins(lambda lib: lib.nn.BatchNorm1d(3))
    x, upstream, found = normal(5, 3, 41) + offset, normal(5, 3, 41, seed=1), []
    for lib, layer in ((dl, ours), (torch, theirs)):
        given = as_tensor(lib, x).requires_grad_()
        (output := layer(given)).backward(as_tensor(lib, upstream))
        found.append([output, given.grad, layer.weight.grad, layer.running_mean, layer.running_var])
    for got, expected in zip(*found, strict=True):
        # At 1000, float32 holds the mean itself only to 3e-5.
        assert_close(got, expected, tolerance=2e-4 if offset else 2e-5)
