"""Parity in bfloat16 raises no false alarm, and still finds errors far smaller than one rounding."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.ir import build, casts
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.graph import Op
from dlcore.parity import check_parity
from tests.parity.cases import images, small_cnn
from tests.parity.faults import Faulty, Twin, changing, is_second_conv


def report_on(device, model=None, precision=BFLOAT16):
    return check_parity(model or small_cnn(), *images(), devices=[device, "numpy"], precision=precision)


def test_a_correct_device_passes(device):
    report = report_on(Twin(device))
    assert report.passed, report.verdict()
    assert any("Conv giving bfloat16" in finding.operation for finding in report.findings)


@pytest.mark.parametrize("dtype", [dl.bfloat16, dl.float16])
def test_a_model_of_narrow_floats_passes(dtype):
    model = nn.Sequential(nn.Standardize(), nn.Conv2d(1, 2, 5, 4), nn.ReLU(), nn.Flatten(), nn.Linear(72, 10))
    optimizer = dl.optim.SGD(model.to(dtype).parameters(), 0.01)
    report = check_parity(model, *images(), optimizer=optimizer, devices=[Twin(), "numpy"])
    assert report.passed, report.verdict()


def test_an_error_of_a_thousandth_is_found(device):
    """Rounding alone moves an element by up to four thousandths."""

    def fault(op, inputs):
        if not is_second_conv(op):
            return None
        exact = op.primitive(*map(casts.widened, inputs))
        return [build.elementwise(lambda y: (y * 1.001).to(op.outputs[0].dtype), exact)]

    failure = report_on(Faulty(fault, device)).first_failure
    assert (failure.layer, failure.phase) == ("conv2", "forward")


def test_a_cast_that_rounds_towards_zero_is_found():
    def fault(op, inputs):
        if not (casts.is_cast(op) and op.outputs[0].dtype == BFLOAT16):
            return None
        return Op(op.primitive, [build.elementwise(lambda x: x * (1 - 2**-9), *inputs)]).outputs

    assert report_on(Faulty(fault)).first_failure.layer == "conv1"


def test_a_product_that_rounds_its_sums_is_found():
    fault = changing(
        lambda op: isinstance(op.primitive, p.MatMul), lambda y: build.cast(build.cast(y, BFLOAT16), FLOAT32)
    )
    assert report_on(Faulty(fault)).first_failure.layer == "head"


@pytest.mark.cuda
def test_the_reference_trains_as_a_gpu_does():
    def change(device, precision):
        dl.manual_seed(0)
        model = small_cnn()
        model.scale = nn.Standardize(70.0, 90.0)
        model.to(device)
        before = model.state_dict()["conv2.weight"]
        optimizer = dl.optim.SGD(model.parameters(), 1.0)
        dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, precision=precision).step(*images())
        return model.state_dict()["conv2.weight"] - before

    on_gpu = change("cuda", BFLOAT16)
    rounded, plain = (np.linalg.norm(change("numpy", name) - on_gpu) for name in (BFLOAT16, FLOAT32))
    assert rounded < plain / 20
