"""Which kernels run."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.backends.cuda.kernel import KERNEL_FOLDER, functions_in, read_file
from dlcore.backends.cuda.lowering import sweeps
from tests.backends import (
    test_convolution,
    test_copies,
    test_indexing,
    test_pooling,
    test_random,
    test_recurrent,
    test_reductions,
    test_resampling,
    test_softmax,
)
from tests.backends.oracle import sample
from tests.cuda import test_attention, test_implicit_gemm, test_merging, test_small_gemm
from tests.tools import require_module

pytestmark = pytest.mark.cuda


def assert_raw_elementwise(kernels):
    from dlcore.backends.cuda.runtime.gpu import cupy_kernel

    for kernel in kernels:
        built = cupy_kernel(kernel)
        assert isinstance(built, require_module("cupy").ElementwiseKernel)
        assert all(param.raw for param in built.out_params)


@pytest.mark.parametrize(
    ("layer", "forward", "backward", "products"),
    [
        (nn.ReLU, {"map"}, {"map"}, 0),
        (lambda: nn.Softmax(1), {"softmax"}, {"softmax_grad"}, 0),
        (lambda: nn.LogSoftmax(1), {"softmax"}, {"softmax_grad"}, 0),
        (lambda: nn.Conv2d(3, 4, 4, bias=False), {"gather_patches"}, {"gather_patches", "sum_patches"}, 3),
        (lambda: nn.Conv2d(3, 4, 3, bias=False), {"first_layer"}, {"gather_patches", "sum_patches"}, 2),
        (lambda: nn.Conv2d(3, 4, 1, bias=False), set(), set(), 3),
        (lambda: nn.MaxPool2d(2), {"max_pool"}, {"max_pool_grad"}, 0),
        (lambda: nn.AvgPool2d(2), {"avg_pool"}, {"avg_pool_grad"}, 0),
    ],
    ids=["relu", "softmax", "log-softmax", "convolution", "first layer", "1x1", "max-pool", "average-pool"],
)
def test_layers_are_elementwise_kernels_both_ways(recorder, layer, forward, backward, products):
    layer, x = layer(), dl.tensor(sample((2, 3, 6, 6)), requires_grad=True)
    recorder.requests.clear()
    y = layer(x)
    upstream = dl.tensor(np.ones_like(y.detach().numpy()))
    forward_kernels = recorder.kernels
    y.backward(upstream)
    backward_kernels = recorder.kernels[len(forward_kernels) :]

    for expected, kernels in ((forward, forward_kernels), (backward, backward_kernels)):
        assert {f"dlcore_{name}" for name in expected} <= {kernel.name for kernel in kernels}
        assert_raw_elementwise(kernels)
    assert recorder.count("gemm") == products


def test_the_checks_against_the_oracle_reach_every_kernel(recorder, monkeypatch):
    for name in ("grouped", "first layer", "depthwise", "depthwise, one filter each", "3x3 of odd sizes"):
        test_convolution.check_passes("cuda", test_convolution.CASES[name])
    test_implicit_gemm.check_passes(test_convolution.CASES["1x1 strided"])
    test_attention.check(test_attention.VARIANTS["plain"], 1, 1, 1, 9, 7)
    test_merging.check_more_arrays_than_a_page_holds()
    test_small_gemm.test_random_products(get_backend("cuda"), 1)
    test_recurrent.check_both_passes("cuda", 2, 3, 4, 5, reverse=False)
    test_resampling.test_wild_coordinates_give_the_fill("cuda")
    test_copies.test_slices("cuda", "float32")
    test_copies.test_gather_gives_zeros_out_of_range("cuda", "float32")
    test_copies.test_scatter_add_adds_in_order("cuda")
    test_indexing.test_argsort_is_stable("cuda", "float32", 777, 777)
    test_indexing.check_scan("cuda", "sum", (3, 200, 1))
    test_pooling.test_pooling("cuda", "overlapping")
    test_random.test_a_device_draws_the_first_known_answer("cuda")
    test_random.test_a_draw_may_be_written_in_another_order("cuda")
    test_reductions.test_floats("cuda", (3, 1001), 1)
    test_reductions.test_moments_of_large_neighbours("cuda")
    for width in (10, 1000):
        test_softmax.check_both_passes("cuda", (2, width), 1, log=False)
    monkeypatch.setattr(sweeps, "LARGE_ELEMENTS", 1)
    test_copies.test_slices("cuda", "float32")

    written = {name for file in KERNEL_FOLDER.glob("*.cu") for name in functions_in(read_file(file.name))}
    # These run only inside formulas: see test_{large_launches,inlining}.py and compiler/test_layout.py.
    written -= {"halving_max_pool_grad", "read_slice", "read_planes", "uniform_pack"}
    assert {kernel.name.removeprefix("dlcore_") for kernel in recorder.kernels} == written | {
        "map",
        "max_pool",
        "sum",
    }
