"""Finding the driver, and saying what to install."""

import subprocess
import sys
from pathlib import Path

import pytest

from dlcore import available_devices
from dlcore.backends import cuda, get_backend
from dlcore.backends.cuda.runtime import installation
from dlcore.errors import DeviceError
from tests.cuda.harness.libcuda import install_driver
from tests.cuda.opening import cuda_device, has_gpu
from tests.tools import missing


@pytest.mark.parametrize(
    ("version", "cards", "extra"),
    [
        (None, [], None),
        ((11, 8), ["T4"], None),
        ((12, 4), ["H100"], "cuda12"),
        ((13, 0), ["T4"], "cuda13"),
        ((14, 1), ["H100"], "cuda13"),
        ((13, 0), ["V100"], "cuda12"),
        ((13, 0), ["H100", "V100"], "cuda12"),
        ((13, 0), ["GTX 1080", "H100"], "cuda13"),
        ((13, 0), ["GTX 1080"], None),
        ((13, 0), [], None),
    ],
)
def test_the_extra_follows_the_driver_and_the_cards(monkeypatch, version, cards, extra):
    install_driver(monkeypatch, version, *cards)
    assert installation.cupy_extra() == extra


@pytest.mark.parametrize(
    ("version", "cards", "message"),
    [
        (None, [], "no NVIDIA driver was found"),
        ((11, 8), ["T4"], "supports only CUDA 11.8: update it"),
        ((13, 0), [], r"no GPU can be used \(no CUDA-capable device"),
        ((13, 0), ["GTX 1080"], "GTX 1080 has compute capability 6.1, and dlcore needs 7.0"),
        ((12, 4), ["T4"], r'CuPy package is not installed: run `pip install ".\[cuda12\]"`'),
        ((13, 0), ["V100"], r'CuPy package is not installed: run `pip install ".\[cuda12\]"`'),
    ],
)
def test_the_error_gives_the_fix(monkeypatch, version, cards, message):
    install_driver(monkeypatch, version, *cards)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "dlcore.backends.cuda.runtime.gpu", raising=False)
    with pytest.raises(DeviceError, match=message):
        cuda.open_cuda(0)


def test_looking_for_a_driver_does_not_import_cupy():
    script = "import sys, dlcore.backends.cuda.runtime.installation as i; i.cupy_extra()"
    script += "; print('cupy' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).strip()
        == b"False"
    )


def test_the_harness_is_gone_after_a_cuda_test():
    with cuda_device():
        assert get_backend("auto").name == "cuda"
    assert ("cuda" in available_devices()) == (get_backend("auto").name == "cuda") == has_gpu()


@pytest.mark.parametrize(
    ("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)], ids=["ci", "elsewhere"]
)
def test_a_missing_tool_fails_only_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        missing("there is no compiler")
    assert raised.type is outcome.Exception
