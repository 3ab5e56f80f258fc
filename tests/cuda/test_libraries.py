"""Which NVRTC CuPy gets when another major version is in the process, as PyTorch's may be."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.opening import require_harness

OTHER_NVRTC = 'extern "C" int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 9; return 0; }'


@pytest.fixture
def beside_nvrtc_12(tmp_path):
    """Runs a program after a stand-in for NVRTC 12 has been loaded, which cuda-pathfinder then prefers."""
    require_harness()
    from tests.cuda.harness.build import run_compiler

    other = tmp_path / "libnvrtc.so.12"
    run_compiler(
        "-shared", "-fPIC", f"-Wl,-soname,{other.name}", "-xc++", "-", "-o", other, source=OTHER_NVRTC
    )
    start = f"import ctypes; ctypes.CDLL('{other}'); import cupy; "
    start += "from dlcore.backends.cuda.runtime import libraries"
    return lambda program: subprocess.run(
        [sys.executable, "-c", f"{start}; {program}"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


def test_cupy_gets_the_nvrtc_of_its_own_version(beside_nvrtc_12):
    done = beside_nvrtc_12("libraries.load_nvrtc(); print(cupy.cuda.nvrtc.getVersion()[0])")
    assert done.stdout.strip() == "13", done.stderr


def test_cupys_lookup_is_answered_when_the_other_version_would_win(beside_nvrtc_12):
    """CuPy 14.2, which the `cuda12` extra installs, looks NVRTC up so. Later lookups are as before."""
    done = beside_nvrtc_12(
        "from cuda import pathfinder as p; "
        "version = lambda: int(p.load_nvidia_dynamic_lib('nvrtc').abs_path[-2:]); "
        "cupy.cuda.nvrtc.getVersion = lambda: (version(), 0); "
        "print(version()); libraries.load_nvrtc(); print(version())"
    )
    assert done.stdout.split() == ["12", "12"] and done.returncode == 0, done.stderr


def test_it_is_an_error_if_cupy_has_linked_to_the_other_already(beside_nvrtc_12):
    done = beside_nvrtc_12("cupy.cuda.nvrtc.getVersion(); libraries.load_nvrtc()")
    assert "DeviceError: NVRTC 12 was loaded, and CuPy needs version 13" in done.stderr


def test_kernels_get_the_headers_of_cupys_own_version():
    require_harness()
    from dlcore.backends.cuda import kernel
    from dlcore.backends.cuda.runtime import gpu

    (option,) = gpu.cupy_kernel(kernel.load_kernel("merged.cu", "merged")).options
    assert "#define CUDART_VERSION  13" in Path(option.removeprefix("-I"), "cuda_runtime_api.h").read_text()
