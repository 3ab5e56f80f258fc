"""Which algorithm a convolution gets, and what its workspace takes."""

import pytest

from dlcore.backends.cuda.lowering import gemm
from dlcore.backends.cuda.lowering.algorithms import algorithm_for
from dlcore.errors import DeviceError
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvShape
from tests.backends.oracle import bind, check_sums, sample
from tests.backends.test_convolution import CASES, check_passes, slide

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [
        ("first layer", "float32", "DirectConv Im2col Im2col"),
        ("depthwise", "bfloat16", "DirectConv DirectConv DirectConv"),
        ("3x3", "float32", "WinogradConv WinogradConv WinogradConv"),
        ("3x3", "bfloat16", "ImplicitGemmConv ImplicitGemmConv ImplicitGemmConv"),
        ("each axis its own", "bfloat16", "ImplicitGemmConv Im2col ImplicitGemmConv"),
        ("3x3", "tf32", "ImplicitGemmConv ImplicitGemmConv ImplicitGemmConv"),
        ("7x7 strided", "float32", "Im2col Im2col Im2col"),
    ],
)
def test_the_choice(name, precision, expected):
    chosen = [algorithm_for(kind(CASES[name]), precision) for kind in (Conv, ConvInputGrad, ConvWeightGrad)]
    assert [type(algorithm).__name__ for algorithm in chosen] == expected.split()


def test_a_1x1_filter_launches_only_products(recorder):
    check_passes("cuda", CASES["1x1"])
    assert (recorder.count("gemm"), recorder.count("launch")) == (3, 0)


@pytest.mark.parametrize(("name", "elements"), [("3x3 of odd sizes", 7000), ("grouped", 1), ("5x5", 1)])
def test_a_batch_in_chunks(recorder, monkeypatch, name, elements):
    monkeypatch.setattr(gemm, "WORKSPACE_ELEMENTS", elements)
    check_passes("cuda", CASES[name])
    assert recorder.count("gemm") >= 6


@pytest.mark.parametrize(("name", "kernel"), [("3x3 of odd sizes", "cut_tiles"), ("5x5", "gather_patches")])
def test_the_weight_gradient_reads_the_forward_workspace_within_a_budget(recorder, monkeypatch, name, kernel):
    conv = CASES[name]

    def launches():
        recorder.requests.clear()
        arrays = sample(conv.input), sample(conv.weight), sample(conv.output)
        check_sums("cuda", lambda x, w, grad: [Conv(conv)(x, w), ConvWeightGrad(conv)(x, grad)], *arrays)
        return [launched.name for launched in recorder.kernels].count(f"dlcore_{kernel}")

    with_room = launches()
    monkeypatch.setattr(gemm, "_MOST_KEPT_BYTES", 0)
    assert launches() == with_room + 1


def bound(conv):
    inputs = [Value(Spec(shape, "float32")) for shape in (conv.input, conv.weight)]
    return bind("cuda", Program(inputs, [], [Conv(conv)(*inputs)]))


@pytest.mark.parametrize("kernel_size", [3, 5])
def test_the_workspace_does_not_grow_with_the_batch(kernel_size):
    conv = ConvShape(1024, 64, 64, 1, slide(56, kernel_size, pad=1), slide(56, kernel_size, pad=1))
    workspace = bound(conv).bytes_needed - Spec(conv.output, "float32").nbytes
    assert 0 < workspace <= 513 << 20


def test_an_image_whose_workspace_cannot_be_indexed_is_refused():
    with pytest.raises(DeviceError, match="use smaller images"):
        bound(ConvShape(1, 8, 8, 1, slide(4000, 7), slide(4000, 7)))
