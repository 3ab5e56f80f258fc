"""A tensor-core kernel that is wrong on this machine is found out before it is used."""

from dataclasses import replace
from functools import cache
from math import prod

import numpy as np
import pytest

from dlcore import backends
from dlcore.backends.base import AllocationError
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.lowering import implicit_gemm
from dlcore.backends.cuda.lowering.algorithms import algorithm_for
from dlcore.backends.cuda.runtime import first_use
from dlcore.backends.cuda.runtime.first_use import Verdicts
from dlcore.errors import DeviceError
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvShape
from tests.backends.oracle import reference, run
from tests.backends.test_convolution import CASES, slide

pytestmark = pytest.mark.cuda

VETTED = Verdicts.vetted  # Other tests run without it.
CONV = CASES["1x1 strided"]
X, WEIGHT, GRAD = (
    np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32)
    for shape in (CONV.input, CONV.weight, CONV.output)
)
PASSES = [(Conv(CONV), X, WEIGHT), (ConvInputGrad(CONV), GRAD, WEIGHT), (ConvWeightGrad(CONV), X, GRAD)]


@pytest.fixture
def new_process(recorder, monkeypatch, tmp_path):
    """Runs the three passes on a new backend. Gives the names of the tensor-core kernels that it launched."""
    monkeypatch.setenv("DLCORE_CACHE_DIR", str(tmp_path / "cache"))

    def launched(precision="bfloat16"):
        recorder.requests.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Verdicts, "vetted", VETTED)
            patch.setitem(backends._opened, "cuda", CudaBackend(recorder))
            for case in PASSES:
                np.testing.assert_array_equal(run("cuda", *case, precision=precision), reference(*case))
        return [kernel.name for kernel in recorder.kernels if kernel.name.startswith("dlcore_conv_")]

    return launched


@pytest.mark.filterwarnings("error")
def test_a_right_kernel_is_checked_once_on_a_machine(new_process):
    assert len(new_process()) == 6
    assert len(new_process()) == 3


def test_another_driver_checks_again(new_process, monkeypatch):
    new_process()
    monkeypatch.setattr(first_use, "driver_version", lambda: (99, 0))
    assert len(new_process()) == 6


def test_without_a_cache_each_process_checks(new_process, tmp_path):
    (tmp_path / "cache").touch()
    assert [len(new_process()), len(new_process())] == [6, 6]


def plant(monkeypatch, right, wrong):
    original = implicit_gemm.kernel_of

    @cache
    def planted(how):
        kernel = original(how)
        assert right in kernel.preamble
        return replace(kernel, preamble=kernel.preamble.replace(right, wrong))

    for module in (implicit_gemm, first_use):
        monkeypatch.setattr(module, "kernel_of", planted)


def test_wrong_batch_norm_sums_are_found(monkeypatch):
    how, backend = algorithm_for(Conv(CONV), "bfloat16", wants_moments=True), backends.get_backend("cuda")
    assert first_use.trial_of(how).passes(backend)
    plant(monkeypatch, "FOR_EACH(row, DOWN) total", "FOR_EACH(row, DOWN - 1) total")
    assert not first_use.trial_of(how).passes(backend)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_a_wrong_kernel_gives_way_to_the_general_path(new_process, monkeypatch, precision):
    plant(monkeypatch, "index >= rows", "index >= rows - 1")
    for checks in (3, 0):
        with pytest.warns(UserWarning, match="gives wrong results on cuda") as said:
            assert len(new_process(precision)) == checks
        assert len(said) == 1


def test_a_check_that_fails_to_run_is_not_remembered(new_process, monkeypatch):
    def fail(how, backend):
        raise DeviceError("too many resources")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="fails .too many resources"):
        patch.setattr(first_use, "agrees_with_general_path", fail)
        assert not new_process()
    assert len(new_process()) == 6


def test_the_check_is_small_whatever_the_images():
    conv = ConvShape(64, 8, 8, 1, slide(1200, 15, pad=7), slide(1200, 15, pad=7))
    small = first_use._small(conv)
    assert prod(small.output) // 8 * prod(conv.weight[1:]) < 4e6
    large = algorithm_for(Conv(conv), "bfloat16")
    assert implicit_gemm.kernel_of(large) is implicit_gemm.kernel_of(replace(large, op=Conv(small)))


def test_a_check_that_has_no_room_is_put_off(new_process, monkeypatch):
    def no_room(how, backend):
        raise AllocationError.of("cuda", 2, 1)

    with monkeypatch.context() as patch:
        patch.setattr(first_use, "agrees_with_general_path", no_room)
        assert len(new_process()) == 3
    assert len(new_process()) == 6
