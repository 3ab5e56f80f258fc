"""The harness must catch what a GPU would get wrong."""

import numpy as np
import pytest

from dlcore.backends.cuda.kernel import KernelParameter, make_kernel
from dlcore.backends.cuda.target import Gemm, Grid, Matrix
from dlcore.errors import DeviceError
from tests.cuda.opening import require_harness

pytestmark = pytest.mark.cuda

PARAMETERS = (KernelParameter("x", "float32", "input"), KernelParameter("y", "float32", "output"))
SHARED = "constexpr int MAX_THREADS = 4;\n#define START __shared__ float cells[4]; const int t = threadIdx.x;"


@pytest.fixture
def host():
    require_harness()
    from tests.cuda.harness.device import HostDevice

    device = HostDevice()
    with device.current():
        yield device


def launch(host, body, cooperative=False, dtype="float32"):
    """Four threads, on neighbouring arrays of one arena."""
    arena = host.allocate(48, "uint8")
    x, y = host.carve(arena, 16, 4, dtype), host.carve(arena, 32, 4, dtype)
    host.write(x, np.arange(4, dtype=dtype))
    kernel = make_kernel("test", PARAMETERS, SHARED, f"START {body}", cooperative)
    host.launch(kernel, Grid(1, (4, 1, 1)) if cooperative else 4, [x, y])
    return host.read(y)


@pytest.mark.parametrize(
    ("body", "cooperative", "fault"),
    [
        ("y[i] = x[i - 1];", False, r"a load out of bounds, in thread \(0,"),
        ("y[i + 1] = x[i];", False, r"a store outside the outputs, in thread \(3,"),
        ("y[i - 4] = 0;", False, "a store outside the outputs"),
        ("y[t] = *(const float*)((const char*)x + t);", True, "a misaligned access"),
        ("cells[t] = x[t]; y[t] = cells[t / 2];", True, "a race on shared memory"),
        ("if (t < 2) __syncthreads(); y[t] = 0;", True, "a barrier that not all threads reach"),
    ],
)
def test_a_fault_stops_the_launch_and_the_next_one_works(host, body, cooperative, fault):
    with pytest.raises(AssertionError, match=fault):
        launch(host, body, cooperative)
    assert launch(host, "cells[t] = x[t]; __syncthreads(); y[t] = cells[3 - t];", True).tolist() == [
        3,
        2,
        1,
        0,
    ]


def test_fresh_memory_is_poisoned(host):
    result = launch(host, "if (t == 0) cells[t] = x[1]; __syncthreads(); if (t < 2) y[t] = cells[t];", True)
    np.testing.assert_array_equal(result, [1, np.nan, np.nan, np.nan])


def test_code_that_only_the_host_accepts_is_refused(host):
    with pytest.raises(Exception, match=r"kernel\.cu.*__builtin_popcount"):
        launch(host, "y[i] = __builtin_popcount(i);")


def test_an_argument_of_another_type_is_refused(host):
    with pytest.raises(AssertionError, match="float32"):
        launch(host, "y[i] = x[i];", dtype="int32")


@pytest.mark.parametrize("a", [Matrix(2, 0), Matrix(3, 0, offset=1)], ids=["short rows", "past the end"])
def test_a_matrix_that_does_not_fit_is_refused(host, a):
    arrays = [host.allocate(size, "float32") for size in (6, 12, 8)]
    host.gemm(Gemm(1, 2, 3, 4, Matrix(3, 0), Matrix(4, 0), Matrix(4, 0)), *arrays)
    with pytest.raises(AssertionError, match="cuBLAS would refuse"):
        host.gemm(Gemm(1, 2, 3, 4, a, Matrix(4, 0), Matrix(4, 0)), *arrays)


def doubling(host):
    """Two arrays, and a call that sets the second to twice the first. It has run once."""
    arrays = [host.allocate(4, "float32") for _ in range(2)]
    kernel = make_kernel("test", PARAMETERS, "", "y[i] = 2 * x[i];", False)
    host.launch(kernel, 4, arrays)
    return arrays, lambda: host.launch(kernel, 4, arrays)


def test_a_graph_runs_only_when_replayed_and_on_the_addresses_that_it_captured(host):
    arrays, call = doubling(host)
    x, y = arrays
    host.write(x, np.ones(4, "float32"))
    graph = host.capture([call])
    assert np.isnan(host.read(y)).all()
    arrays[0] = host.allocate(4, "float32")
    host.replay(graph)
    assert host.read(y).tolist() == [2] * 4
    del x
    with pytest.raises(AssertionError, match="has been freed"):
        host.replay(graph)


@pytest.mark.parametrize("method", ["allocate", "read", "write", "synchronize", "launch"])
def test_a_capture_refuses_memory_copies_waits_and_new_kernels(host, method):
    (x, y), call = doubling(host)
    new_kernel = make_kernel("test", PARAMETERS, "", "y[i] = x[i];", False)
    arguments = {"allocate": (4, "uint8"), "read": (x,), "write": (x, np.ones(4, "float32"))}
    arguments |= {"synchronize": (), "launch": (new_kernel, 4, [x, y])}
    with pytest.raises(DeviceError, match="could not be captured"):
        host.capture([call, lambda: getattr(host, method)(*arguments[method])])
    host.synchronize()
