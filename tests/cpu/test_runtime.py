"""The kernel cache, memory, thread limits, and the kernels at other vector widths."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dlcore as dl
from dlcore.backends import get_backend
from dlcore.backends.cpu.runtime import buffers, library
from dlcore.backends.cpu.target import SLACK
from dlcore.backends.threads import usable_cores

ROOT = Path(__file__).parents[2]
ADD = "import sys, dlcore as dl; print(float(dl.tensor(2.0, device='cpu') + 3), 'numba' in sys.modules)"


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_cached_kernels_run_without_numba_and_damaged_ones_are_built_again(tmp_path):
    assert python("-c", ADD, DLCORE_CACHE_DIR=str(tmp_path)) == "5.0 True"
    assert python("-c", ADD, DLCORE_CACHE_DIR=str(tmp_path)) == "5.0 False"
    smallest = min((tmp_path / library.cache_folder().name).iterdir(), key=lambda path: path.stat().st_size)
    smallest.write_bytes(smallest.read_bytes()[:-9])
    assert python("-c", ADD, DLCORE_CACHE_DIR=str(tmp_path)) == "5.0 True"


def test_an_array_that_ends_with_its_page_is_copied_and_not_borrowed():
    memory = np.zeros(3 * 4096, np.uint8)
    page_end = -memory.ctypes.data % 4096 + 4096
    borrow = get_backend("cpu").borrow
    assert isinstance(borrow(memory[: page_end - SLACK]), buffers.Borrowed)
    for end in (page_end - SLACK + 1, page_end):
        assert isinstance(borrow(memory[:end]), buffers.HostBuffer)


def test_idle_memory_is_reused_and_then_released(monkeypatch):
    address = buffers.HostBuffer(123_456).address
    assert buffers.HostBuffer(123_456).address == address
    monkeypatch.setattr(buffers, "_MAX_FREE_BYTES", 100_000)
    kept = buffers.HostBuffer(654_321)
    assert not any(buffers._free_lists.values())
    assert kept.address % buffers.ALIGNMENT == 0


def test_the_callers_floating_point_mode_is_left_alone():
    assert float(dl.tensor(2.0, device="cpu") * 2) == 4
    assert np.float32(1e-38) * np.float32(0.01) > 0


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "100000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_default_thread_count_respects_a_containers_quota(tmp_path, monkeypatch, files, limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(6), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (limit or 6)


AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2"}
WIDTHS = {
    "16 floats in 32 registers, as AVX-512": {"DLCORE_TEST_VECTORS": "16x32"},
    "8 floats in 16 registers, as AVX2": AVX2
    if platform.machine() in ("x86_64", "AMD64")
    else {"DLCORE_TEST_VECTORS": "8x16"},
    "4 floats in 32 registers, as NEON": {"DLCORE_TEST_VECTORS": "4x32"},
}


@pytest.mark.slow
@pytest.mark.parametrize("width", WIDTHS)
def test_the_kernels_at_each_vector_width(width):
    lanes = python("-c", "from dlcore.backends.cpu.target import LANES; print(LANES)", **WIDTHS[width])
    assert lanes == width.split()[0]
    files = "tests/backends", "tests/cpu/test_algorithms.py", "tests/cpu/test_networks.py"
    assert " passed" in python("-m", "pytest", "-q", "-m", "not slow", "-k", "cpu", *files, **WIDTHS[width])
