"""DLPack and the CUDA array interface, through CuPy's own arrays on the host's stand-in for the driver."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import dlcore as dl
from dlcore import backends
from dlcore.backends import cuda
from dlcore.errors import UsageError
from tests.backends.oracle import sample
from tests.cuda.opening import has_gpu
from tests.cuda.test_gpu import driver  # noqa: F401
from tests.tools import require_module

pytestmark = pytest.mark.cuda
IMAGES = sample((2, 3, 4, 5))


@pytest.fixture
def gpu(driver):  # noqa: F811
    """The stand-in does queued work only when it is waited for, so a missing wait shows."""
    backend = cuda.open_cuda(0)
    apart = mock.patch("cupy.cuda.Memory", side_effect=lambda nbytes: _memory(driver, nbytes))
    with mock.patch.dict(backends._opened, {"cuda": backend, "cuda:0": backend}), apart as allocations:
        yield allocations


def _memory(driver, nbytes):  # noqa: F811
    pointer = driver.allocate(nbytes)
    return require_module("cupy").cuda.UnownedMemory(pointer.ptr, nbytes, pointer, device_id=0)


def seen_at(address, shape, strides):
    memory = (ctypes.c_char * IMAGES.nbytes).from_address(address)
    return np.ndarray(shape, np.float32, memory, strides=strides)


def through_interface(tensor):
    interface = tensor.__cuda_array_interface__
    assert (interface["typestr"], interface["stream"]) == ("<f4", None)
    return seen_at(interface["data"][0], interface["shape"], interface["strides"])


def test_the_interface_describes_a_finished_copy_outside_the_pool(gpu):
    tensor = dl.tensor(IMAGES, device="cuda") * 2
    theirs = through_interface(tensor)
    np.testing.assert_array_equal(theirs, IMAGES * 2)
    assert theirs.strides == (240, 4, 60, 12) == through_interface(tensor).strides and gpu.call_count == 1
    theirs[:] = 7
    np.testing.assert_array_equal(tensor.numpy(), IMAGES * 2)
    tensor += 1
    with pytest.raises(UsageError, match="has changed since"):
        through_interface(tensor)
    assert (theirs == 7).all()
    np.testing.assert_array_equal(through_interface(again := tensor.detach()), again.numpy())


def test_dlpack_is_given_a_finished_copy(gpu):
    """CuPy makes the capsule itself, which takes a driver."""
    tensor, backend = dl.tensor(IMAGES, device="cuda") * 2, backends.get_backend("cuda")
    lend = backend.lend

    def lend_openly(*arguments):
        return SimpleNamespace(__dlpack__=lambda stream, max_version: (lend(*arguments), stream))

    assert tensor.__dlpack_device__() == (2, 0)
    with mock.patch.object(backend, "lend", lend_openly):
        lent, stream = tensor.__dlpack__(stream=12345)
    del tensor
    assert stream == -1 and lent.strides == (240, 4, 60, 12)
    np.testing.assert_array_equal(seen_at(lent.data.ptr, lent.shape, lent.strides), IMAGES * 2)


def test_an_array_on_the_gpu_is_copied_before_its_owner_goes_on(gpu):
    rows = dl.tensor(IMAGES.ravel(), device="cuda")
    backend = backends.get_backend("cuda")
    theirs = backend.lend(rows._storage.buffer, rows._storage.spec).reshape(IMAGES.shape)
    with mock.patch("cupy.from_dlpack", return_value=theirs):
        ours = dl.from_dlpack(rows)
    seen_at(theirs.data.ptr, IMAGES.shape, None)[:] = 0
    assert ours.device == "cuda"
    np.testing.assert_array_equal(ours.numpy(), IMAGES)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_float_is_held_and_lent_as_its_bits(gpu, dtype):
    rounded = dl.tensor(IMAGES.ravel(), dtype, "numpy").numpy()
    tensor = dl.tensor(rounded, dtype, "cuda") * 2
    np.testing.assert_array_equal(tensor.numpy(), rounded + rounded, strict=True)
    lent = backends.get_backend("cuda").lend(tensor._storage.buffer, tensor._storage.spec)
    assert (lent.dtype.kind, lent.itemsize) in (("i", 2), ("u", 2))
    assert ctypes.string_at(lent.data.ptr, lent.nbytes) == tensor.numpy().tobytes()


def test_with_cupy_on_a_real_gpu():
    if not has_gpu():
        pytest.skip("the harness cannot run CuPy's own kernels")
    cupy = require_module("cupy")
    for convert in (cupy.asarray, cupy.from_dlpack):
        with cupy.cuda.Stream(non_blocking=True):
            theirs = convert(dl.tensor(IMAGES, device="cuda") * 2).astype(np.float64)[:, ::2] + 1
            np.testing.assert_allclose(dl.from_dlpack(theirs).numpy(), IMAGES[:, ::2] * 2 + 1, rtol=1e-6)
