"""The code that talks to a real GPU, run as far as it can go without one."""

from unittest import mock

import numpy as np
import pytest

from dlcore.backends import cuda
from dlcore.backends.cuda import cublas
from dlcore.errors import DeviceError
from tests.backends import test_convolution, test_copies, test_programs, test_reductions
from tests.backends.oracle import sample
from tests.cuda.opening import require_harness

pytestmark = pytest.mark.cuda


@pytest.fixture
def driver(monkeypatch):
    require_harness()
    from tests.cuda.harness.driver import host_driver

    monkeypatch.setattr(cuda, "driver_version", lambda: (13, 0))
    with host_driver() as driver:
        yield driver


def test_programs_run(driver):
    backend = cuda.open_cuda(0)
    test_programs.test_numbers_of_every_type_are_read_anew_on_each_run(backend)
    test_programs.test_writes_replace_inputs_in_place(backend)
    test_programs.test_upload_and_download_copy(backend, "float32", (0, 3))
    test_copies.test_concat(backend, "bool")
    test_reductions.test_moments(backend, (128, 70), 0)
    test_convolution.test_convolution(backend, "grouped")
    test_convolution.test_convolution(backend, "1x1")


def test_a_large_upload_is_not_pinned_and_may_be_changed_at_once(driver):
    backend, source = cuda.open_cuda(0), sample((100,))
    with mock.patch("dlcore.backends.cuda.gpu._MOST_PINNED_BYTES", 64):
        with mock.patch("cupy.cuda.alloc_pinned_memory", side_effect=AssertionError):
            buffer = backend.upload(source)
        source[:] = 0
    np.testing.assert_array_equal(backend.download(buffer, None), sample((100,)))


def test_cublas_keeps_its_stream_and_workspace(driver):
    assert cuda.open_cuda(0).describe()["cublas"] == "13.1.0"
    assert driver.cublas.stream == driver.ptr and driver.cublas.workspace[1] == cublas.WORKSPACE_BYTES


def test_running_out_of_memory_is_a_device_error(driver):
    with pytest.raises(DeviceError, match=r"cuda:0 is out of memory.*2,147,483,648 bytes"):
        cuda.open_cuda(0).upload(np.broadcast_to(np.uint8(0), (2**31,)))


def test_a_gpu_that_is_not_there(driver):
    with pytest.raises(DeviceError, match="there is no cuda:1: the last GPU is cuda:0"):
        cuda.open_cuda(1)


def test_a_missing_library_gives_the_fix(driver):
    absent = mock.patch.object(cublas, "load_library", side_effect=RuntimeError("no libcublas.so"))
    with absent, pytest.raises(DeviceError, match=r'no libcublas.so.*pip install ".\[cuda13\]"'):
        cuda.open_cuda(0)


def test_a_driver_that_cupy_cannot_use(monkeypatch):
    require_harness()
    monkeypatch.setattr(cuda, "driver_version", lambda: (12, 4))
    with pytest.raises(DeviceError, match=r'too new.*pip install ".\[cuda12\]"|no GPU can be used'):
        cuda.open_cuda(0)
