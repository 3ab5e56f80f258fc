"""What a parity check covers, what it leaves alone, and what it refuses."""

import json

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import DeviceError, DivergenceError, UsageError
from dlcore.ir.primitives import Elementwise
from dlcore.parity import check_parity
from dlcore.parity.compare import difference, norm
from tests.parity.cases import images, small_cnn
from tests.parity.faults import Faulty, Twin, changing, is_second_conv, one_nan

X, Y = np.random.default_rng(0).standard_normal((6, 4)), np.arange(6) % 3


def check(model, x=X, y=Y, **options):
    return check_parity(model, x, y, devices=[Twin(), "numpy"], **options)


def phases(report):
    return {layer: list(row) for (layer, _), row in report.layers().items()}


def test_each_layer_is_reported_in_each_phase(capsys):
    report = dl.testing.assert_parity(small_cnn(), *images(), devices=[Twin(), "numpy"])
    trained = ["conv1", "norm", "relu1", "conv2", "relu2", "pool", "flatten", "head"]
    assert phases(report) == {
        "(input)": ["forward", "predict"],
        "scale": ["forward", "predict"],
        **{layer: ["forward", "backward", "predict"] for layer in trained},
        "dropout": ["forward", "backward"],
        "(loss)": ["forward", "backward"],
        "(optimizer)": ["update"],
    }
    header, *rows, verdict = capsys.readouterr().out.splitlines()
    assert header.split() == ["layer", "forward", "backward", "update", "predict"]
    assert rows[3].split()[:2] == ["norm", "BatchNorm2d"] and rows[3].count(" < ") == 3
    assert verdict.startswith("twin and numpy agree")


def test_it_tries_the_very_kernels_that_training_uses():
    class Counting(Twin):
        def bind(self, program):
            self.bound.append(sorted(repr(op.primitive) for op in program.ops if is_kernel(op)))
            return super().bind(program)

    def is_kernel(op):
        return not isinstance(op.primitive, Elementwise) or op.primitive.formula.cost

    device = Counting("cpu")
    device.bound = []
    model = small_cnn().to(device)
    model.scale.set_statistics(72, 90)
    dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters())).step(*images())
    in_training, device.bound = device.bound[-1], []
    check_parity(model.to("numpy"), *images(), devices=[device, "numpy"])
    assert device.bound.count(in_training) == 2  # watched, and whole


def test_a_check_changes_nothing_in_a_run():
    def run(with_checks):
        dl.manual_seed(3)
        model = small_cnn().eval()
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters()))
        for _ in range(2):
            if with_checks:
                check(model, *images(seed=1), loss=trainer.loss, optimizer=trainer.optimizer)
            trainer.fit(images(16), epochs=1, batch_size=8)
        return model.state_dict(), trainer.optimizer.state_dict(), model.training, dl.rand(3).numpy()

    np.testing.assert_equal(run(with_checks=True), run(with_checks=False))


class Restless(nn.Module):
    """Counts its calls, draws in every mode, reads a value, and makes a layer on the way."""

    def __init__(self):
        self.first, self.second, self.calls = nn.Linear(4, 5), nn.Linear(5, 3), 0

    def forward(self, x):
        self.calls += 1
        hidden = self.first(x) + dl.rand(5)
        return self.second(nn.ReLU()(hidden / hidden.abs().max().item()))


def test_a_forward_of_ones_own():
    model = Restless()
    dl.manual_seed(0)
    found = phases(check(model))
    for layer in ("first", "(Restless)", "(ReLU)", "second"):
        assert found[layer] == ["forward", "backward", "predict"]
    next_draw = dl.rand(3).numpy()
    dl.manual_seed(0)
    assert model.calls == 0 and (dl.rand(3).numpy() == next_draw).all()


def test_a_loss_and_an_optimizer_of_ones_own():
    class Descent(dl.optim.SGD):
        @dl.no_grad()
        def step(self):
            for param in self.parameters():
                param -= 0.1 * param.grad

    def distance(output, target):
        return (output - target).abs().mean()

    model = nn.Linear(4, 3)
    report = check(model, y=X[:, :3], loss=distance, optimizer=Descent(model.parameters(), lr=0.1))
    assert report.passed
    assert list(report.layers()[("(loss)", "distance")]) == ["forward", "backward"]
    assert list(report.layers()[("(optimizer)", "Descent")]) == ["update"]


@pytest.mark.filterwarnings("error")
def test_a_loss_that_names_the_model_gets_the_copy():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    weights, before = list(model.parameters()), model.state_dict()

    def penalised(output, target, strength=0.1):
        penalty = sum(weight.abs().sum() for weight in weights) + model(X).exp().mean()
        return nn.functional.cross_entropy(output, target) + strength * penalty

    assert check(model, loss=penalised).passed
    np.testing.assert_equal(model.state_dict(), before)


def test_tuples_of_inputs_outputs_and_targets():
    class TwoHeads(nn.Module):
        def __init__(self):
            self.classes, self.amount = nn.Linear(4, 3), nn.Linear(4, 1)

        def forward(self, a, b):
            return self.classes(a), self.amount(b)

    def both(outputs, targets):
        return nn.CrossEntropyLoss()(outputs[0], targets[0]) + nn.MSELoss()(outputs[1], targets[1])

    report = check(TwoHeads(), (X, -X), (Y, X[:, 0]), loss=both)
    assert report.passed
    assert phases(report)["classes"] == phases(report)["amount"] == ["forward", "backward", "predict"]


def test_the_default_loss_follows_the_targets():
    assert ("(loss)", "MSELoss") in check(nn.Linear(4, 1), y=X[:, 0]).layers()
    assert ("(loss)", "CrossEntropyLoss") in check(nn.Linear(4, 3)).layers()


def test_the_default_devices_are_all_that_are_present():
    assert check_parity(small_cnn(), *images()).devices == dl.available_devices()


@pytest.mark.parametrize("devices", [[], ["cpu"], ["numpy"], ["numpy", "numpy"], ["cpu", "numpy", "cpu"]])
def test_a_device_against_itself_is_refused(devices):
    with pytest.raises(UsageError, match="two different devices"):
        check_parity(nn.Linear(4, 3), X, Y, devices=devices)


def test_a_missing_device_is_an_error():
    with pytest.raises(DeviceError):
        check_parity(nn.Linear(4, 3), X, Y, devices=["cuda:99", "numpy"])


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (X[:0], Y[:0], UsageError, "at least one sample"),
        (X, Y + 5, UsageError, "labels from 0 to 2"),
        (X[:, :2], Y, UsageError, "4 features"),
        (X * np.nan, Y, DivergenceError, "NaN"),
    ],
)
def test_a_step_that_cannot_be_taken_does_not_pass(x, y, error, message):
    with pytest.raises(error, match=message):
        check(nn.Linear(4, 3), x, y)


def test_a_prediction_of_nan_does_not_pass():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model[1].running_var.data = np.full(3, -100.0)
    with pytest.raises(DivergenceError, match="prediction"):
        check(model)


def test_a_report_with_nan_is_strict_json():
    report = check_parity(
        small_cnn(), *images(), devices=[Faulty(changing(is_second_conv, one_nan)), "numpy"]
    )
    found = json.loads(json.dumps(report.as_json(), allow_nan=False))
    assert not found["passed"] and found["first_failure"]["error"] is None
    assert found["worst"]["layer"] == "conv2"


@pytest.mark.parametrize("tolerance", [0.0, 1e-4])
@pytest.mark.parametrize("actual", [1.0, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("expected", [1.0, np.nan, np.inf, -np.inf])
def test_what_is_not_finite_must_match_whatever_the_slack(actual, expected, tolerance):
    with np.errstate(all="ignore"):
        found = difference(np.float32([2, actual]), np.float64([2, expected]), tolerance, np.full(2, 1e30))
    assert (norm(found.residual) <= tolerance) == (str(actual) == str(expected))
