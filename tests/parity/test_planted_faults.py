"""Parity finds a wrong kernel, and names its layer."""

import math

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.formula import where
from dlcore.parity import check_parity
from dlcore.parity.capture import capture_step
from dlcore.parity.check import try_on
from tests.parity import faults
from tests.parity.cases import images, small_cnn
from tests.parity.faults import Faulty, a_thousandth_more, changing, is_second_conv


def first_failure(device, model=None):
    failure = check_parity(model or small_cnn(), *images(), devices=[device, "numpy"]).first_failure
    assert failure is not None
    return failure


@pytest.fixture
def step():
    model, loss = small_cnn(), nn.CrossEntropyLoss(label_smoothing=0.1)
    return capture_step(model, *images(), loss, dl.optim.AdamW(model.parameters()), True)


def test_an_error_of_a_thousandth(device):
    faulty = Faulty(changing(is_second_conv, a_thousandth_more), device)
    message = r"layer 'conv2', Conv2d, forward, on faulty: Conv .* error is (9\.9.e-04|1\.00e-03)"
    with pytest.raises(AssertionError, match=message):
        dl.testing.assert_parity(small_cnn(), *images(), devices=[faulty, "numpy"])


def test_one_nan(device):
    failure = first_failure(Faulty(changing(is_second_conv, faults.one_nan), device))
    assert (failure.layer, failure.phase) == ("conv2", "forward")
    assert math.isnan(failure.error)


def test_a_wrong_pooling_tie_rule(device):
    failure = first_failure(Faulty(faults.last_of_equals_wins, device))
    assert (failure.layer, failure.kind) == ("pool", "MaxPool2d")


def test_a_wrong_tie_rule_that_the_data_never_meets():
    x, y = np.random.default_rng(0).standard_normal((4, 1, 6, 6)), np.arange(4)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 4))
    report = check_parity(model, x, y, devices=[Faulty(faults.last_of_equals_wins), "numpy"])
    assert {(found.layer, found.trial) for found in report.findings if not found.passed} == {("1", "ties")}


def test_a_wrong_relu_rule_at_zero():
    failure = first_failure(Faulty(faults.zero_passes_relu))
    assert (failure.layer, failure.phase) == ("relu2", "backward")


def test_a_pool_that_drops_nan():
    def fault(op, inputs):
        if isinstance(op.primitive, p.MaxPool):
            inputs[0] = build.elementwise(lambda x: where(x != x, -math.inf, x), inputs[0])

    failure = first_failure(Faulty(fault))
    assert (failure.layer, failure.trial) == ("pool", "ties")


def test_a_nan_on_the_device_that_holds_the_model(monkeypatch):
    faulty = Faulty(changing(is_second_conv, faults.one_nan))
    faults.install(monkeypatch, faulty)
    assert first_failure(faulty, small_cnn().to(faulty)).layer == "conv2"


def test_the_faulty_one_of_two_devices_is_named():
    devices = [faults.Twin(), Faulty(changing(is_second_conv, a_thousandth_more))]
    report = check_parity(small_cnn(), *images(), devices=devices)
    assert {found.device for found in report.findings} == {"twin", "faulty"}
    assert {found.device for found in report.findings if not found.passed} == {"faulty"}


def test_a_thousandth_in_any_operation_of_a_layer_or_the_loss(step):
    def key(op):
        return op.primitive, *(value.spec for value in op.inputs)

    first_use = {key(op): (op, place) for op, place in reversed(step.places.items())}
    # Batch norm cancels conv1's bias, whose gradient is thus 0, and a thousandth more of that is 0 too.
    cancelled = p.Reduce, "conv1"
    tried = 0
    for wanted, (op, place) in first_use.items():
        if isinstance(op.primitive, p.Reshape):  # The layout pass replaces it, and the next test covers that.
            continue
        if op.origin and op.outputs[0].dtype == "float32" and (type(op.primitive), place.layer) != cancelled:
            faulty = Faulty(changing(lambda op, wanted=wanted: key(op) == wanted, a_thousandth_more))
            failure = try_on(step, [faulty]).first_failure
            assert failure and (failure.layer, failure.phase) == place, op
            tried += 1
    assert tried >= 40


def test_a_thousandth_in_a_copy(step):
    faulty = Faulty(
        changing(
            lambda op: isinstance(op.primitive, p.Copy) and op.outputs[0].size == 8 * 216, a_thousandth_more
        )
    )
    failure = try_on(step, [faulty]).first_failure
    assert (failure.layer, failure.phase) == ("flatten", "forward")


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_thousandth_in_a_fused_kernel_alone(step, phase):
    """Batch norm and ReLU share a kernel in both directions, and each is right by itself."""
    last = [
        op
        for op, place in step.places.items()
        if place == ("norm", phase) and op.outputs[0].shape == (8, 4, 14, 14)
    ][-1]
    faulty = Faulty(
        changing(lambda op: op.primitive == last.primitive, a_thousandth_more),
        when=lambda program, inference: bool(program.writes),
    )
    failure = try_on(step, [faulty]).first_failure
    assert (failure.trial, failure.phase) == ("fused", phase)
    assert "'norm'" in str(failure) and "'relu1'" in str(failure)
    assert failure.error == pytest.approx(1e-3, rel=0.1)


def test_a_thousandth_in_a_kernel_that_only_predict_uses():
    faulty = Faulty(changing(is_second_conv, a_thousandth_more), when=lambda program, inference: inference)
    failure = first_failure(faulty)
    assert (failure.layer, failure.phase) == ("conv2", "predict")


def test_a_fault_that_watching_hides(step):
    """A buffer that is reused too early goes wrong only while nobody reads it out."""
    traced = step.runs[0].program

    def is_unwatched(program, inference):
        return bool(program.writes) and len(program.outputs) == len(traced.outputs)

    faulty = Faulty(changing(is_second_conv, a_thousandth_more), when=is_unwatched)
    assert try_on(step, [faulty]).first_failure.trial == "whole"


def test_a_thousandth_in_the_decay_of_momentum():
    def fault(op, inputs):
        if (
            isinstance(op.primitive, p.Elementwise)
            and len(op.outputs) == 2
            and op.outputs[0].shape == (10, 216)
        ):
            momentum = [at for at, value in enumerate(inputs) if value.shape == (10, 216)][-1]
            inputs[momentum] = a_thousandth_more(inputs[momentum])

    model = small_cnn()
    optimizer = dl.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    report = check_parity(model, *images(), optimizer=optimizer, devices=[Faulty(fault), "numpy"])
    assert (report.first_failure.kind, report.first_failure.phase) == ("SGD", "update")
