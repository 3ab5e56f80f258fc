"""Parity in tf32 allows any way of rounding the factors, and still finds errors of that size."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends.numpy.arrays import compute
from dlcore.errors import UsageError
from dlcore.ir import build, casts
from dlcore.ir import primitives as p
from dlcore.ir.graph import Op
from dlcore.parity import check_parity
from dlcore.parity.record import Case, Record
from dlcore.parity.reference import as_tf32
from dlcore.parity.trials import ALONE, FUSED
from tests.parity.cases import images, small_cnn
from tests.parity.faults import Faulty, Twin, a_thousandth_more, changing, is_second_conv


class Truncate(p.Primitive):
    def specs(self, x):
        return [x.spec]


@compute.register
def _truncate(op: Truncate, x):
    return [as_tf32(x)]


def rounding_factors(rounded):
    def fault(op, inputs):
        is_product = isinstance(op.primitive, casts.PRODUCTS)
        return Op(op.primitive, list(map(rounded, inputs))).outputs if is_product else None

    return Faulty(fault)


def report_on(device, precision="tf32"):
    return check_parity(small_cnn(), *images(), devices=[device, "numpy"], precision=precision)


def test_a_correct_device_passes(device):
    report = report_on(device if device == "cuda" else Twin(device))
    assert report.passed, report.verdict()
    of_conv2 = [f for f in report.findings if f.layer == "conv2" and f.operation.startswith("Conv")]
    assert (max(f.error for f in of_conv2 if f.trial == FUSED) > 5e-5) == (device == "cuda")
    assert max(f.error for f in of_conv2 if f.trial == ALONE) < 1e-5


def test_a_device_that_truncates_its_factors_passes_only_in_tf32():
    truncating = rounding_factors(Truncate())
    assert report_on(truncating).passed
    assert not report_on(truncating, "float32").passed


def test_an_error_of_a_thousandth_is_found():
    """Truncation alone may move a product by two thousandths."""
    failure = report_on(Faulty(changing(is_second_conv, a_thousandth_more))).first_failure
    assert (failure.layer, failure.phase, failure.trial) == ("conv2", "forward", ALONE)


def test_factors_that_are_rounded_to_bfloat16_are_found():
    coarse = rounding_factors(lambda x: build.cast(build.cast(x, "bfloat16"), "float32"))
    assert report_on(coarse).first_failure.layer == "conv1"


def test_a_record_is_of_one_precision():
    def case(precision):
        dl.manual_seed(0)
        model = small_cnn().to("numpy")
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), 0.1))
        return Case(trainer, *images(), precision)

    workstation = rounding_factors(Truncate())
    record = Record.start(workstation)
    assert record.add("model", case("tf32"), workstation).passed
    assert record.compare("model", case("tf32"), Twin()).passed
    with pytest.raises(UsageError, match="the same precision"):
        record.compare("model", case("float32"), Twin())


def test_cutting_keeps_what_is_not_finite():
    x = np.array([0x7F800001, 0xFF800000, 0x3F803FFF], np.uint32).view(np.float32)
    np.testing.assert_array_equal(as_tf32(x), [np.nan, -np.inf, 1 + 2**-10])
