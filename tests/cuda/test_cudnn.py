"""Convolutions in cuDNN: the real one if there is a GPU, and otherwise the harness's stand-in."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore import backends, nn
from dlcore.backends.cuda import open_cuda, tuning
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.lowering import algorithms
from dlcore.backends.cuda.lowering.timings import ConvPass
from dlcore.backends.cuda.runtime.first_use import Verdicts
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvShape
from tests.backends.oracle import reference, run
from tests.backends.test_convolution import slide, slides
from tests.cuda.conftest import Recorder
from tests.cuda.harness.libcuda import install_driver
from tests.cuda.opening import has_gpu, require_harness
from tests.tools import require_module

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error::UserWarning")]

VETTED = Verdicts.vetted  # Other tests run without it.
WIDE = ConvShape(2, 64, 64, 1, slide(5, 3, pad=1), slide(4, 3, 2, 1))
PRECISIONS = ["bfloat16", "tf32"]


@contextmanager
def new_backend(library=None):
    """Makes "cuda" a new backend with cuDNN, and gives the record of what it asks of its device."""
    if has_gpu():
        device = backends.get_backend("cuda").device
        if not device.describe()["cudnn"].startswith("9"):
            pytest.skip("cuDNN is not installed")
    else:
        from tests.cuda.harness.cudnn import HostCudnn
        from tests.cuda.harness.device import HostDevice

        device = HostDevice(cudnn=library or HostCudnn())
    recorder = Recorder(device)
    with mock.patch.dict(backends._opened, cuda=CudaBackend(recorder)):
        yield recorder


@pytest.fixture
def library():
    require_harness()
    from tests.cuda.harness.cudnn import HostCudnn

    return HostCudnn()


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    monkeypatch.setenv("DLCORE_CACHE_DIR", str(tmp_path))
    with mock.patch.object(Verdicts, "vetted", VETTED):
        yield


@pytest.fixture
def every_layer(monkeypatch):
    """Offers cuDNN all three passes of every layer, as `dlcore tune` may choose to."""
    monkeypatch.setattr(algorithms, "_prefers_library", lambda layer: True)


def check_passes(conv, precision, kinds=(Conv, ConvInputGrad, ConvWeightGrad)):
    """Small integers make the sums exact, so only the result is rounded."""
    rng = np.random.default_rng(0)
    for op in (kind(conv) for kind in kinds):
        operands = [rng.integers(-2, 3, shape).astype(np.float32) for shape in op.operand_shapes]
        (expected,) = reference(op, *operands)
        if precision == "bfloat16" and not isinstance(op, ConvWeightGrad):
            expected = expected.astype(ml_dtypes.bfloat16).astype(np.float32)
        np.testing.assert_array_equal(run("cuda", op, *operands, precision=precision)[0], expected)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_all_three_passes_match_float64(every_layer, precision):
    with new_backend() as device:
        check_passes(WIDE, precision)
    assert device.count("convolve") == 3


@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3), slides(), slides())
def test_any_evenly_padded_convolution_matches_float64(batch, inputs, outputs, groups, rows, columns):
    axes = [
        slide(max(axis.size, axis.reach), axis.kernel_size, axis.stride, axis.pad, axis.dilation)
        for axis in (rows, columns)
    ]
    conv = ConvShape(batch, inputs * groups, outputs * groups, groups, *axes)
    with new_backend() as device, mock.patch.object(algorithms, "_prefers_library", return_value=True):
        check_passes(conv, "tf32")
    assert has_gpu() or device.count("convolve") == 3


def test_a_weight_gradient_has_bfloat16_factors_and_is_not_rounded(every_layer):
    x, grad = np.full(WIDE.input, 1 + 2**-7 + 2**-10, np.float32), np.full(WIDE.output, 3, np.float32)
    with new_backend() as device:
        (found,) = run("cuda", ConvWeightGrad(WIDE), x, grad, precision="bfloat16")
    (expected,) = reference(ConvWeightGrad(WIDE), x - 2**-10, grad)
    assert device.count("convolve") == 1 and (expected != expected.astype(ml_dtypes.bfloat16)).any()
    np.testing.assert_array_equal(found, expected)


def test_float32_and_uneven_padding_never_go_to_cudnn(every_layer):
    with new_backend() as device:
        check_passes(WIDE, "float32", [Conv])
        check_passes(WIDE._replace(rows=slide(5, 2, end_pad=1)), "tf32", [Conv])
    assert device.count("cudnn_engine") == 0


def test_cudnn_takes_wide_layers_but_for_their_bfloat16_weight_gradients():
    with new_backend() as device:
        check_passes(WIDE._replace(in_channels=8), "tf32", [Conv])
        assert device.count("cudnn_engine") == 0
        check_passes(WIDE, "tf32", [Conv, Conv])
        check_passes(WIDE, "bfloat16", [ConvWeightGrad])
    assert (device.count("cudnn_engine"), device.count("convolve")) == (1, 2)


def test_the_engine_is_the_first_that_is_acceptable_and_builds(library):
    from tests.cuda.harness.cudnn import GOOD_ENGINE, RANKING, HostEngine

    scalar = HostEngine(9, notes=())
    for rankings in (
        {"A": (scalar, *RANKING, HostEngine(8))},
        {"A": RANKING[:-1], "FALLBACK": RANKING},
        {"A": (scalar, *RANKING[:-1])},
    ):
        library.rankings |= rankings
        with new_backend(library):
            check_passes(WIDE, "tf32", [Conv])
    assert library.executed == [GOOD_ENGINE, GOOD_ENGINE, scalar]


def test_with_no_acceptable_engine_our_own_kernels_run_in_silence(library):
    library.rankings["A"] = library.rankings["A"][:-1]
    with new_backend(library) as device:
        check_passes(WIDE, "tf32", [Conv])
    assert device.count("cudnn_engine") == 1 and not library.executed
    assert not library.descriptors, "descriptors were leaked"


def network(nn):
    return nn.Sequential(
        *(nn.Conv2d(2, 64, 3, padding=1), nn.Tanh(), nn.Conv2d(64, 64, 3, 2, 1, bias=False)),
        *(nn.BatchNorm2d(64), nn.Tanh(), nn.Flatten(), nn.Linear(64 * 4, 3)),
    )


X, Y = np.random.default_rng(0).standard_normal((6, 2, 4, 4), np.float32), np.arange(6) % 3


def new_trainer(precision):
    dl.manual_seed(0)
    model = network(nn).to("cuda")
    return dl.Trainer(
        model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), 0.01), precision=precision
    )


@pytest.mark.parametrize(("precision", "unit_roundoff"), [("bfloat16", 2**-8), ("tf32", 2**-11)])
def test_training_matches_float64_and_replays_as_one_graph(every_layer, precision, unit_roundoff):
    torch = require_module("torch")
    with new_backend() as device:
        trainer, twin = new_trainer(precision), network(torch.nn).double()
        before = {name: np.array(array) for name, array in trainer.model.state_dict().items()}
        twin.load_state_dict({name: torch.tensor(array) for name, array in before.items()})
        optimizer = torch.optim.SGD(twin.parameters(), 0.01)
        for step in range(6):
            device.requests.clear()
            loss = float(trainer.step(X, Y))
            assert step or device.count("convolve") == 5
            optimizer.zero_grad()
            expected = torch.nn.functional.cross_entropy(twin(torch.tensor(X).double()), torch.tensor(Y))
            expected.backward()
            optimizer.step()
            assert loss == pytest.approx(expected.item(), rel=4 * unit_roundoff)
        assert [device.count(method) for method in ("replay", "convolve", "launch", "allocate")] == [
            1,
            0,
            0,
            0,
        ]
        after = trainer.model.state_dict()
    for name, parameter in twin.named_parameters():
        change, exact = after[name] - before[name], parameter.detach().numpy() - before[name]
        assert np.linalg.norm(change - exact) <= 4 * unit_roundoff * np.linalg.norm(exact), name


def test_tuning_times_cudnn_also_where_it_is_not_the_default(monkeypatch):
    monkeypatch.setattr(algorithms, "tiles_to_time", lambda *arguments: [])
    monkeypatch.setattr(tuning, "_REPEATS", 1)
    with new_backend():
        found = tuning.measure(backends.get_backend("cuda"), ConvPass(ConvWeightGrad(WIDE), "bfloat16"))
    assert "CudnnConv" in found.microseconds and found.untuned != "CudnnConv" and not found.rejected


def test_a_right_plan_is_checked_once_on_a_machine(first_use):
    for calls in (2, 1):
        with new_backend() as device:
            check_passes(WIDE, "bfloat16", [Conv])
        assert device.count("convolve") == calls


def test_another_engine_or_version_is_checked_again(library, first_use):
    from tests.cuda.harness.cudnn import HostEngine

    for library.version, index in ((92801, 1), (92801, 2), (93000, 2)):
        library.rankings["A"] = [HostEngine(index)]
        with new_backend(library) as device:
            check_passes(WIDE, "tf32", [Conv])
        assert device.count("convolve") == 2


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_wrong_plan_is_caught_at_first_use(library, first_use, every_layer, precision):
    def miscount_the_last_element(result):
        result[-1, -1, -1, -1] += 1

    library.spoil = miscount_the_last_element
    for trials in (3, 0):
        with new_backend(library) as device, pytest.warns(UserWarning, match="cuDNN.* wrong results") as said:
            check_passes(WIDE, precision)
        assert (len(said), device.count("convolve")) == (1, trials)


@pytest.fixture
def driver(monkeypatch):
    """Runs the class for real GPUs, and with it the code that loads cuDNN."""
    require_harness()
    from tests.cuda.harness.driver import host_driver

    install_driver(monkeypatch, (13, 0), "H100")
    with host_driver() as driver, mock.patch.dict(backends._opened):
        backends._opened["cuda"] = open_cuda(0)
        yield driver


def test_on_a_gpu_a_steady_step_with_cudnn_is_one_graph(driver):
    library, trainer = driver.install_cudnn(), new_trainer("tf32")
    for _ in range(5):
        float(trainer.step(X, Y))
    driver.calls.clear()
    library.executed.clear()
    trainer.step(X, Y)
    assert driver.calls == {"upload": 1, "graph": 1, "copy": 1}
    backends.get_backend("cuda").synchronize()
    assert len(library.executed) == 3
    assert backends.get_backend("cuda").describe()["cudnn"] == "9.28.1"


@pytest.mark.parametrize("is_switched_off", [False, True])
def test_a_cudnn_that_is_missing_or_switched_off_is_no_failure(driver, monkeypatch, is_switched_off):
    if is_switched_off:
        monkeypatch.setenv("DLCORE_CUDNN", "off")
        driver.install_cudnn().failures["cudnnCreate"] = "INTERNAL_ERROR"
    check_passes(WIDE, "tf32", [Conv])
    assert backends.get_backend("cuda").describe()["cudnn"] == "none"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"version": 8907}, "cuDNN 8.9.7 was loaded, and dlcore needs version 9"),
        ({"cuda_version": 12090}, "cuDNN is for CUDA 12, and CuPy for 13"),
        ({"failures": {"cudnnCreate": "NOT_INITIALIZED"}}, "cudnnCreate: CUDNN_STATUS_NOT_INITIALIZED"),
        ({"failures": {"cudnnCreate": "NOT_SUPPORTED_ARCH_MISMATCH"}}, "ARCH_MISMATCH"),
        ({"failures": {"cudnnBackendFinalize": "SUBLIBRARY_LOADING_FAILED"}}, "SUBLIBRARY_LOADING_FAILED"),
        (
            {"failures": {"cudnnBackendExecute": "EXECUTION_FAILED"}},
            "cudnnBackendExecute: .*EXECUTION_FAILED",
        ),
    ],
)
def test_a_failure_is_said_once_and_our_own_kernels_run(driver, first_use, fault, reason):
    vars(driver.install_cudnn()).update(fault)
    with pytest.warns(UserWarning, match=reason) as said:
        check_passes(WIDE, "tf32", [Conv, ConvInputGrad])
    assert len(said) == 1


def test_the_wheels_cudnn_is_found():
    require_harness()
    from dlcore.backends.cuda.runtime import libraries

    assert libraries.describe_cudnn().startswith("9.")


def test_an_incomplete_cudnn_is_an_error_that_can_be_caught(monkeypatch, tmp_path):
    """cuDNN itself would abort the process."""
    require_harness()
    from dlcore.backends.cuda.runtime import libraries
    from tests.cuda.harness.cudnn_header import cudnn_file

    alone = Path(shutil.copy(cudnn_file("libcudnn.so.9"), tmp_path))
    monkeypatch.setattr(libraries, "_wheel_files", lambda component, pattern: [alone])
    assert re.match(r"none, because cuDNN cannot be loaded \(.*libcudnn_graph", libraries.describe_cudnn())
