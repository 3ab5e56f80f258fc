"""The code that talks to a real GPU, run as far as it can go without one."""

from unittest import mock

import numpy as np
import pytest

import dlcore as dl
from dlcore import backends
from dlcore.backends import cuda
from dlcore.backends.cuda.runtime import cublas
from dlcore.errors import DeviceError
from dlcore.ir import build
from dlcore.ir.primitives import AllReduce
from tests.backends import test_convolution, test_copies, test_programs, test_reductions
from tests.backends.oracle import check, sample, value_like
from tests.cuda import test_feeding, test_graphs
from tests.cuda.harness.libcuda import install_driver
from tests.cuda.opening import require_harness
from tests.pytorch import assert_identical
from tests.tools import require_module
from tests.train.runs import X, Y, everything, new_trainer

pytestmark = pytest.mark.cuda


@pytest.fixture
def driver(request, monkeypatch):
    require_harness()
    from tests.cuda.harness.driver import host_driver

    install_driver(monkeypatch, (13, 0), "H100")
    with host_driver(is_side_stream_eager=getattr(request, "param", False)) as driver:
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
    with mock.patch("dlcore.backends.cuda.runtime.uploads.BUFFER_BYTES", 64):
        buffer = backend.upload(source)
        source[:] = 0
    assert driver.calls["pageable upload"] == 1
    np.testing.assert_array_equal(backend.download(buffer, value_like(source).spec), sample((100,)))


def on_both(monkeypatch, story):
    """What the story gives on the harness's own device, and then through the class for real GPUs."""
    monkeypatch.setenv("DLCORE_DEVICE", "cuda")
    expected = story()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends._opened, "cuda", cuda.open_cuda(0))
        return story(), expected


def test_a_steady_step_asks_the_driver_for_one_graph_and_never_waits(driver, monkeypatch):
    def story():
        trainer = new_trainer()
        for number in range(25):
            if number == 5:
                driver.calls.clear()
            loss = trainer.step(X, Y)
        calls.append(dict(driver.calls))
        return everything(trainer) | {"loss": float(loss)}

    calls = []
    assert_identical(*on_both(monkeypatch, story))
    assert calls[1] == {"upload": 20, "graph": 20, "copy": 20}


@pytest.mark.parametrize("driver", [False, True], indirect=True, ids=["late copies", "early copies"])
@pytest.mark.parametrize(("room", "overlap"), [(512, 1), (5000, 1), (5000, 10**6)])
def test_queued_steps_keep_their_batches_while_the_host_runs_ahead(driver, monkeypatch, room, overlap):
    def story():
        trainer = new_trainer()
        losses = test_graphs.steps(trainer, 20)
        test_graphs.load_weights(trainer)
        return everything(trainer) | {"losses": losses + test_graphs.steps(trainer, 8, size=6)}

    monkeypatch.setattr("dlcore.backends.cuda.runtime.uploads.BUFFER_BYTES", room)
    monkeypatch.setattr("dlcore.backends.cuda.runtime.uploads.OVERLAP_BYTES", overlap)
    assert_identical(*on_both(monkeypatch, story))
    assert driver.calls["graph"] > 20


def test_a_fit_with_its_data_on_the_device(driver, monkeypatch):
    assert_identical(
        *on_both(monkeypatch, lambda: test_feeding.fitted(test_feeding.samples(), validation=0.2))
    )
    assert driver.calls["graph"]


def test_a_capture_that_fails_is_ended(driver):
    device = cuda.open_cuda(0).device
    with device.current():
        with pytest.raises(DeviceError, match=r"could not be captured.*cudaErrorStreamCaptureUnsupported"):
            device.capture([device.synchronize])
        device.synchronize()


def test_cupy_has_what_the_stand_in_for_the_driver_offers():
    """They cannot be called without a driver, but their signatures can be read."""
    cuda = require_module("cupy").cuda
    for function, parameters in [
        (cuda.Event.__init__, "self, block=False, disable_timing=False"),
        (cuda.Event.synchronize, "self)"),
        (cuda.Stream.__init__, "self, null=False, non_blocking=False"),
        (cuda.Stream.record, "self, event=None)"),
        (cuda.Stream.wait_event, "self, event)"),
        (cuda.Stream.begin_capture, "self, mode=None)"),
        (cuda.Stream.end_capture, "self)"),
        (cuda.Graph.launch, "self, stream=None)"),
        (cuda.Graph.upload, "self, stream=None)"),
        (cuda.PinnedMemory.__init__, "self, size_t size, unsigned int flags=0)"),
        (cuda.MemoryPool.free_all_blocks, "self, stream=None)"),
        (cuda.MemoryPool.get_limit, "self)"),
        (cuda.MemoryPool.used_bytes, "self)"),
        (cuda.MemoryPool.free_bytes, "self)"),
        (cuda.runtime.memsetAsync, "intptr_t ptr, int value, size_t size, intptr_t stream)"),
        (cuda.runtime.memcpyAsync, "intptr_t dst, intptr_t src, size_t size, int kind, intptr_t stream)"),
    ]:
        assert f"({parameters}" in function.__doc__.splitlines()[0]


def test_cublas_keeps_its_stream_and_workspace(driver):
    assert cuda.open_cuda(0).describe()["cublas"] == "13.1.0"
    assert driver.cublas.stream == driver.main.ptr and driver.cublas.workspace[1] == cublas.WORKSPACE_BYTES


def test_running_out_of_memory_is_a_device_error(driver):
    with pytest.raises(DeviceError, match=r"cuda:0 is out of memory: 2.0 GiB more are needed"):
        cuda.open_cuda(0).upload(np.broadcast_to(np.uint8(0), (2**31,)))


def test_a_gpu_that_is_not_there(driver):
    with pytest.raises(DeviceError, match="there is no cuda:1: the last GPU is cuda:0"):
        cuda.open_cuda(1)


def test_a_missing_library_gives_the_fix(driver):
    absent = mock.patch(
        "dlcore.backends.cuda.runtime.libraries.load_cublas", side_effect=OSError("no libcublas.so")
    )
    with absent, pytest.raises(DeviceError, match=r'no libcublas.so.*pip install ".\[cuda13\]"'):
        cuda.open_cuda(0)


def test_a_cublas_of_another_major_version_is_refused(driver):
    driver.cublas.version = 120901
    with pytest.raises(DeviceError, match=r"cuBLAS 12 was loaded, and CuPy needs version 13.*pip install"):
        cuda.open_cuda(0)


@pytest.mark.parametrize(("version", "card", "part"), [((12, 4), "T4", "driver"), ((13, 0), "V100", "V100")])
def test_a_cupy_that_is_too_new_gives_the_fix(monkeypatch, version, card, part):
    require_harness()
    install_driver(monkeypatch, version, card)
    with pytest.raises(DeviceError, match=rf'{part}: .*uninstall cupy-cuda13x.*install ".\[cuda12\]"'):
        cuda.open_cuda(0)


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
@pytest.mark.parametrize(("major", "minor"), [(7, 5), (8, 0)])
def test_reduced_precision_needs_capability_8(driver, major, minor, precision):
    driver.properties |= {"major": major, "minor": minor}
    model = dl.nn.Linear(8191, 2).to(cuda.open_cuda(0))  # Too long a sum for the small GEMM.
    with mock.patch.object(cublas.Cublas, "gemm", autospec=True, side_effect=cublas.Cublas.gemm) as gemm:
        trainer = dl.Trainer(
            model, dl.nn.MSELoss(), dl.optim.SGD(model.parameters(), 0.1), precision=precision
        )
        float(trainer.step(sample((4, 8191)), sample((4, 2))))
    assert {call.args[1].precision for call in gemm.call_args_list} == {
        precision if major == 8 else "float32"
    }


def test_a_sum_over_ranks_is_queued_on_the_stream(driver):
    """With one rank the sum changes nothing, but it must find what was queued before it."""
    check(cuda.open_cuda(0), lambda x: AllReduce()(build.elementwise(lambda x: x * 2, x)), sample((50,)))
