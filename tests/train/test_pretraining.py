"""Greedy layer-wise pre-training."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.train import pretraining
from tests.pytorch import as_tensor, assert_close, assert_identical, cases, normal, torch, twins

X = normal(24, 6)


def small(lib=dl):
    nn = lib.nn
    lib.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, 5), nn.Sigmoid(), nn.Sequential(nn.Linear(5, 4), nn.Tanh()), nn.Linear(4, 2)
    )


def test_each_layer_learns_as_an_autoencoder_does_in_pytorch(device):
    ours, theirs = twins(small)
    histories = dl.pretrain(ours, X, epochs=4, lr=0.05)
    x = as_tensor(torch, X)
    stages = ("0", theirs[:2], torch.nn.MSELoss()), ("2.0", theirs[2], torch.nn.BCEWithLogitsLoss())
    for name, encoder, criterion in stages:
        bias = torch.zeros(x.shape[1], dtype=x.dtype, requires_grad=True)
        optimizer = torch.optim.Adam([*encoder.parameters(), bias], 0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        for row in histories[name]:
            optimizer.zero_grad()
            loss = criterion(encoder(x) @ encoder[0].weight + bias, x)
            loss.backward()
            optimizer.step()
            schedule.step()
            assert row["loss"] == pytest.approx(loss.item(), rel=1e-4)
        x = encoder(x).detach()
    for key, expected in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], expected, key, tolerance=1e-4)


def test_a_convolution_rebuilds_its_patches(device):
    def build(lib):
        nn = lib.nn
        conv = nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, dilation=(1, 2), groups=2)
        return nn.Sequential(conv, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24, 2))

    (ours, theirs), x = twins(build), normal(3, 4, 7, 7)
    patches = torch.nn.functional.unfold(as_tensor(torch, x), (3, 2), (1, 2), 1, 2).reshape(3, 2, 12, 16)
    codes = theirs[:2](as_tensor(torch, x)).reshape(3, 2, 3, 16)
    error = theirs[0].weight.reshape(2, 3, 12).transpose(1, 2) @ codes - patches
    losses = [row["loss"] for row in dl.pretrain(ours, x, epochs=5)["0"]]
    assert losses[0] == pytest.approx(error.square().mean().item(), rel=1e-5)
    assert losses[-1] < losses[0]


def test_signals_norms_and_frozen_layers():
    first = nn.Conv1d(2, 3, 3).freeze()
    hidden = nn.Conv1d(3, 3, 3, padding="same"), nn.BatchNorm1d(3), nn.ReLU(), nn.Dropout(0.1)
    model = nn.Sequential(nn.Standardize([0], [1]), first, *hidden, nn.Flatten(), nn.Linear(18, 2)).eval()
    before = model.state_dict()
    assert list(dl.pretrain(model, normal(5, 2, 8), epochs=2, noise=0.2)) == ["2"]
    changed = {key[0] for key, array in model.state_dict().items() if (array != before[key]).any()}
    assert changed == {"2", "3"}
    assert not any(module.training for module in model.modules())


def test_data_too_large_to_encode_at_once_gives_the_same_weights(monkeypatch):
    def trained(data):
        model = nn.Sequential(nn.Standardize(), *small())
        dl.pretrain(model, data, epochs=2, batch_size=8, noise=0.1)
        return model.state_dict()

    expected = trained(X)
    monkeypatch.setattr(pretraining, "fits_in_memory", lambda size: False)
    for key, array in trained((X, np.arange(24))).items():
        assert_close(array, expected[key], key)


def test_an_interrupted_run_resumes_exactly(tmp_path, monkeypatch):
    whole, interrupted, resumed = small(), small(), small()
    options = {"epochs": 3, "batch_size": 8, "noise": 0.1}
    dl.pretrain(whole, X, **options)
    train, calls = dl.Trainer._train, iter(range(13))

    def failing(*arguments):
        next(calls)
        return train(*arguments)

    with monkeypatch.context() as patched, pytest.raises(StopIteration):
        patched.setattr(dl.Trainer, "_train", failing)
        dl.pretrain(interrupted, X, **options, run_dir=tmp_path)
    dl.pretrain(resumed, X, **options, run_dir=tmp_path, resume=True)
    assert_identical(resumed.state_dict(), whole.state_dict())


def test_it_gets_a_deep_sigmoid_net_going():
    train, test = dl.data.load("fashion-mini")

    def accuracy(is_pretrained):
        dl.manual_seed(0)
        hidden = [part for size in (784, *[64] * 5) for part in (nn.Linear(size, 64), nn.Sigmoid())]
        model = nn.Sequential(nn.Standardize(), nn.Flatten(), *hidden, nn.Linear(64, 10))
        if is_pretrained:
            dl.pretrain(model, train, epochs=5)
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), 0.05, 0.9))
        trainer.fit(train, epochs=8)
        assert model.preparation.classes == train.preparation.classes
        return trainer.evaluate(test)["accuracy"]

    assert accuracy(False) < 0.2 < 0.6 < accuracy(True)


REFUSED = {
    "no chain": (lambda: nn.Linear(6, 2), {}, "Sequential"),
    "no hidden layer": (lambda: small()[:2], {}, "before its last one"),
    "a block": (
        lambda: small().insert(2, dl.models.residual.Residual(nn.Linear(5, 5))),
        {},
        "the trainable Residual '2'",
    ),
    "another width": (lambda: small()[2:], {}, r"got shape \(2, 6\)"),
    "noise": (small, {"noise": 1}, "below 1"),
    "no folder": (small, {"resume": True}, "a folder to resume from"),
}


@pytest.mark.parametrize(**cases(REFUSED))
def test_bad_input_is_refused_before_anything_changes(case):
    build, options, message = case
    model = build()
    before = model.state_dict()
    with pytest.raises(UsageError, match=message):
        dl.pretrain(model, X, epochs=1, **options)
    assert_identical(model.state_dict(), before)
