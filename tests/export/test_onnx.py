"""Whole models, the file, and what is refused."""

import sys
from unittest import mock

import numpy as np
import pytest

import dlcore as dl
from bench.random_networks import random_names, workload_named
from dlcore import nn
from dlcore.errors import MissingExtraError, UsageError
from tests.export.models import Function, Tagger, disturbed, gated_net
from tests.export.runtime import Exported, check_export
from tests.pytorch import assert_identical, cases, normal


@pytest.mark.parametrize("name", dl.models.BY_NAME)
def test_built_in_models(name):
    model = nn.Sequential(nn.Standardize([0.1, 0.2], [1, 2]), dl.models.BY_NAME[name](10, (2, 13, 16)))
    exported = check_export(disturbed(model), (2, 13, 16))
    layers = {"Conv", "Gemm", "BatchNormalization", "Relu", "MaxPool", "GlobalMaxPool", "GlobalAveragePool"}
    assert set(exported.operators) <= {*layers, "Sub", "Div", "Add", "Reshape"}
    weights = {key for key in model.state_dict() if not key.endswith("num_batches_tracked")}
    assert weights <= {initializer.name for initializer in exported.graph.initializer}


@pytest.mark.parametrize(
    "name", random_names(1)[:4] + [pytest.param(n, marks=pytest.mark.slow) for n in random_names(2)]
)
def test_random_networks(name):
    workload = workload_named(name)
    check_export(disturbed(workload.build(nn)), workload.input_shape)


def test_a_subclass(device):
    model = disturbed(gated_net(dl))
    state = model.state_dict()
    check_export(model, (3, 5, 6), batches=(1, 2, 7) if device == "numpy" else (7,))
    assert_identical(model.state_dict(), state)
    assert model.training


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}, {"bias": False}]
)
@pytest.mark.parametrize("has_lengths", [False, True])
def test_an_lstm_on_tokens(options, has_lengths):
    exported = Exported(Tagger(**options), [(9,), ()][: 1 + has_lengths])
    assert "LSTM" in exported.operators
    rng = np.random.default_rng(0)
    for batch in (1, 2, 7):
        exported.check(*[rng.integers(11, size=(batch, 9)), rng.integers(1, 10, batch)][: 1 + has_lengths])


def test_an_lstm_with_a_first_state():
    def forward(model, x, h):
        return model.lstm(x.transpose(0, 1), (h.transpose(0, 1), dl.ones(2, len(x), 3)))

    exported = check_export(Function(forward, lstm=nn.LSTM(4, 3, 2)), (5, 4), (2, 3))
    assert [port.name for port in exported.graph.output] == ["output_0", "output_1_0", "output_1_1"]


@pytest.mark.parametrize(
    ("token", "length", "message"), [(11, 9, "indices"), (-1, 9, "indices"), (0, 0, "lengths")]
)
def test_input_that_dlcore_refuses_fails_in_the_runtime_too(token, length, message):
    with pytest.raises(Exception, match=f"expected {message} from"):
        Exported(Tagger(), [(9,), ()])(np.full((2, 9), token), np.full(2, length))


def test_bytes_as_input():
    model = nn.Sequential(nn.Standardize(100, 50), nn.Conv2d(1, 2, 2))
    Exported(model, (1, 3, 3), dtypes=np.uint8).check(np.arange(200, 227, dtype=np.uint8).reshape(3, 1, 3, 3))


def test_draws_follow_the_distribution():
    (draws,) = Exported(Function(lambda m, x: x + dl.randn_like(x)), (50,))(np.full((400, 50), 3, np.float32))
    assert (draws.mean(), draws.std()) == pytest.approx((3, 1), abs=0.05)


def counting(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    return x * model.calls


def accumulating(model, x):
    model.total += x.sum()
    return x + model.total


READS, DIFFERS, DRIFTS = (
    "reads a tensor's value",
    "does other things for a batch of",
    "not in step with the batch",
)
REFUSED = {
    "if": (lambda m, x: x if x.sum() > 0 else -x, READS),
    "numpy": (lambda m, x: dl.tensor(np.sort(x.numpy())), READS),
    "mask": (lambda m, x: x[x > 0], READS),
    "loop over samples": (lambda m, x: dl.stack([row * 2 for row in x]), DIFFERS),
    "large batches": (lambda m, x: x.tanh() if len(x) > 500 else x.relu(), DIFFERS),
    "one sample": (lambda m, x: x.tanh() if len(x) == 1 else x.relu(), f"{DIFFERS} 1 "),
    "a number for one sample": (lambda m, x: x * (2 if len(x) == 1 else 3), f"{DIFFERS} 1 "),
    "first samples": (lambda m, x: x[:100].mean(0), DIFFERS),
    "reciprocal": (lambda m, x: x * (1 / len(x)), f"{DIFFERS} 1 |{DRIFTS}"),
    "identity": (lambda m, x: dl.tensor(np.eye(len(x))) @ x, DRIFTS),
    "host draws": (lambda m, x: x[:, dl.randperm(8)], DRIFTS),
    "counter": (counting, f"{DIFFERS} 1 |{DRIFTS}"),
    "state": (accumulating, "changes 'total'"),
    "no tensor": (lambda m, x: 3, "expected forward to return a tensor"),
}


@pytest.mark.parametrize(**cases(REFUSED))
def test_what_no_graph_can_hold_is_refused(case, tmp_path):
    model = Function(case[0])
    model.register_buffer("total", dl.zeros(()))
    with pytest.raises(UsageError, match=case[1]):
        dl.export_onnx(model, tmp_path / "model.onnx", (8,))
    assert not list(tmp_path.iterdir()) and float(model.total) == 0 and not hasattr(model, "calls")


def test_a_refusal_names_the_layer(tmp_path):
    for name in ("if", "identity"):
        with pytest.raises(UsageError, match=r"layer '1', Function"):
            dl.export_onnx(
                nn.Sequential(nn.ReLU(), Function(REFUSED[name][0])), tmp_path / "model.onnx", (8,)
            )


def test_a_fixed_batch_allows_a_loop_over_the_samples():
    Exported(Function(REFUSED["loop over samples"][0]), (8,), batch_size=5).check(normal(5, 8))


def test_an_unfitted_standardize_is_refused(tmp_path):
    with pytest.raises(UsageError, match="expected a mean and std"):
        dl.export_onnx(nn.Standardize(), tmp_path / "model.onnx", (3,))


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "model.onnx"
    dl.export_onnx(nn.Linear(2, 2), path, (2,))
    before = path.read_bytes()
    with (
        mock.patch("os.fsync", side_effect=OSError(28, "No space left")),
        pytest.raises(OSError, match="No space"),
    ):
        dl.export_onnx(nn.Linear(2, 2), path, (2,))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_weights_past_the_formats_limit_are_refused(tmp_path):
    with mock.patch("dlcore.export.onnx.writing._MOST_BYTES", 23), pytest.raises(UsageError, match="got 24"):
        dl.export_onnx(nn.Linear(2, 2), tmp_path / "model.onnx", (2,))


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(MissingExtraError, match=r"\.\[onnx\]"):
        dl.export_onnx(nn.ReLU(), tmp_path / "model.onnx", (2,))
