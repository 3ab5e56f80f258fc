"""Memory, limits and processes."""

import gc
import os
import weakref
from math import prod
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlcore.backends import get_backend
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.kernel import read_file
from dlcore.backends.cuda.rules import plan_program, products
from dlcore.backends.cuda.rules.lines import MAX_THREADS, Lines
from dlcore.errors import DeviceError
from dlcore.ir import build
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.primitives import Conv, Softmax
from dlcore.ir.windows import ConvShape
from tests.backends.oracle import bind, check, sample, upload
from tests.backends.test_convolution import check_passes, slide
from tests.cuda.opening import require_harness

pytestmark = pytest.mark.cuda


def test_devices_are_named_by_index():
    assert [CudaBackend(SimpleNamespace(index=index)).name for index in (0, 2)] == ["cuda", "cuda:2"]


@pytest.mark.parametrize(("images_that_fit", "chunks"), [(0, 5), (2, 3)])
def test_convolution_takes_the_batch_in_chunks(recorder, monkeypatch, images_that_fit, chunks):
    conv = ConvShape(5, 4, 6, 2, slide(6, 3, pad=1), slide(5, 2))
    per_image = (6 * 4) * (3 * 2) * 4
    monkeypatch.setattr(products, "PATCH_ELEMENTS", images_that_fit * per_image + 1)
    check_passes("cuda", conv)
    assert recorder.count("gemm") == 3 * chunks


def plan_convolution(conv):
    inputs = [Value(Spec(shape, "float32")) for shape in (conv.input, conv.weight)]
    return plan_program(Program(inputs, [], [Conv(conv)(*inputs)]))


def test_patches_stay_bounded_when_all_of_them_would_pass_32_bits():
    plan = plan_convolution(ConvShape(256, 64, 64, 1, slide(224, 3, pad=1), slide(224, 3, pad=1)))
    sizes = [launch.extent for launch in plan.steps[::2]]
    assert sum(sizes) == 256 * 224 * 224 * 9 * 64 > 2**31
    assert max(sizes) <= products.PATCH_ELEMENTS


def test_one_image_with_too_many_patches_is_refused():
    with pytest.raises(DeviceError, match=r"shape \(64, 2048, 2048\).*use smaller images"):
        plan_convolution(ConvShape(1, 64, 1, 1, slide(2048, 3, pad=1), slide(2048, 3, pad=1)))


@settings(max_examples=300)
@given(st.lists(st.floats(0, 1), min_size=2, max_size=2).map(sorted), st.floats(0, 30.99))
def test_any_grid_is_within_the_limits_of_cuda(cuts, bits):
    outer, along, inner = (int(2 ** (bits * part)) for part in (cuts[0], cuts[1] - cuts[0], 1 - cuts[1]))
    blocks, block = Lines(outer, along, inner).split().grid
    assert 0 < blocks < 2**31 and prod(block) <= MAX_THREADS and block[2] <= 64
    assert block[1].bit_count() == 1


def test_python_and_cuda_agree_on_the_largest_block():
    assert f"MAX_THREADS = {MAX_THREADS};" in read_file("lines.cuh")


def softmax_thrice(x):
    return Softmax(1, False)(Softmax(1, False)(Softmax(1, False)(x)))


def test_programs_share_one_arena(recorder):
    for rows in (200, 100, 50):
        check("cuda", softmax_thrice, sample((rows, 10)))
    arenas = {id(request.arguments[0]) for request in recorder.requests if request.method == "carve"}
    assert len(arenas) == 1


def test_sizes_do_not_make_new_kernels(recorder):
    for shape in [(3, 5, 4, 4), (2, 7, 9, 3)]:
        check(
            "cuda",
            lambda x, y: build.map1(lambda a, b: a - b, x, y),
            sample(shape),
            sample((1, shape[1], 1, 1)),
        )
    first, second = recorder.kernels
    assert first is second


def test_a_dropped_program_is_freed(recorder):
    x = Value(Spec((4, 10), "float32"))
    execute = bind("cuda", Program([x], [], [softmax_thrice(x)]))
    execute([upload("cuda", sample(x.shape))], [])
    layout = weakref.ref(execute._layout)
    del execute
    gc.collect()
    assert layout() is None


def test_running_out_of_memory_changes_nothing():
    require_harness()
    from tests.cuda.harness.device import HostDevice

    backend = CudaBackend(HostDevice(capacity=2 << 20))
    check(backend, softmax_thrice, sample((4, 10)))
    state = Value(Spec((), "float32"))
    stepped = build.map1(lambda x: x + 1, state)
    program = Program([state], [], [build.total(build.expand(stepped, (1 << 20,)))], {state: stepped})
    buffer = upload(backend, sample(()))
    with pytest.raises(DeviceError, match="out of memory"):
        backend.bind(program)([buffer], [])
    assert backend.download(buffer, state.spec) == sample(())
    check(backend, softmax_thrice, sample((4, 10)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_gets_a_clear_error():
    backend = get_backend("cuda")
    child = os.fork()
    if child == 0:
        try:
            backend.upload(sample((3,)))
        except DeviceError as error:
            os._exit(0 if '"spawn"' in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
