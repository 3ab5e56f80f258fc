"""Memory, limits and processes."""

import gc
import os
import weakref
from types import SimpleNamespace

import pytest

from dlcore.backends import get_backend
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.errors import DeviceError
from dlcore.ir import build
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.primitives import Softmax
from tests.backends.oracle import bind, check, sample, upload
from tests.cuda.opening import require_harness

pytestmark = pytest.mark.cuda


def test_devices_are_named_by_index():
    devices = [SimpleNamespace(index=index, capability=lambda: (9, 0)) for index in (0, 2)]
    assert [CudaBackend(device).name for device in devices] == ["cuda", "cuda:2"]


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
            lambda x, y: build.elementwise(lambda a, b: a - b, x, y),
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
    stepped = build.elementwise(lambda x: x + 1, state)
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
