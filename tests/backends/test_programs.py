"""Bound programs: numbers, writes in place, reused memory and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dlcore.backends import get_backend
from dlcore.ir import build
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.primitives import MatMul, Softmax
from tests.backends.oracle import (
    DTYPES,
    assert_close,
    bind,
    check,
    download,
    floats,
    sample,
    upload,
    value_like,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4, 5)], ids=str)
def test_upload_and_download_copy(device, dtype, shape):
    backend, original = get_backend(device), sample(shape, dtype)
    source = original.copy()
    buffer = backend.upload(source)
    source[...] = 0
    backend.download(buffer, Spec(shape, dtype))[...] = 0
    np.testing.assert_array_equal(backend.download(buffer, Spec(shape, dtype)), original.ravel(), strict=True)


def test_numbers_of_every_type_are_read_anew_on_each_run(device):
    numbers = [Value(Spec((), dtype)) for dtype in DTYPES]
    outputs = [build.expand(number, (2,)) for number in numbers]
    execute = bind(device, Program([], numbers, outputs))
    runs = [(True, 255, -(2**31), 2**62 + 1, 0.5), (False, 1, 7, -1, -np.inf)]
    for given, buffers in [(given, execute([], given)) for given in runs]:
        results = [download(device, buffer, value) for buffer, value in zip(buffers, outputs, strict=True)]
        assert [result.tolist() for result in results] == [[number] * 2 for number in given]


def test_writes_replace_inputs_in_place(device):
    weight, momentum, grad = (Value(Spec((1031,), "float32")) for _ in range(3))
    rate = Value(Spec((), "float32"))
    before = build.total(weight, "max")
    new_weight, new_momentum = build.elementwise_multi(
        lambda w, m, g, rate: (w - rate * (m + g), m + g), weight, momentum, grad, rate
    )
    change = build.elementwise(lambda new, old: new - old, new_weight, before)
    writes = {weight: new_weight, momentum: new_momentum}
    execute = bind(device, Program([weight, momentum, grad], [rate], [change], writes))

    buffers = [upload(device, np.full(1031, start, np.float32)) for start in (0, 0, 1)]
    changes = [execute(buffers, [rate])[0] for rate in (0.5, 0.125)]
    assert [set(download(device, buffer, weight)) for buffer in buffers] == [{-0.75}, {2}, {1}]
    assert [set(download(device, buffer, change)) for buffer in changes] == [{-0.5}, {-0.25}]


def test_one_map_can_swap_two_inputs(device):
    a, b = Value(Spec((2,), "float32")), Value(Spec((2,), "float32"))
    writes = dict(zip((a, b), build.elementwise_multi(lambda a, b: (b, a), a, b), strict=True))
    buffers = [upload(device, floats([1, 2])), upload(device, floats([3, 4]))]
    bind(device, Program([a, b], [], [], writes))(buffers, [])
    assert [download(device, buffer, a).tolist() for buffer in buffers] == [[3, 4], [1, 2]]


def residual_layers(x, weight):
    """Values of many lifetimes, one of them never read."""
    kept = []
    for _ in range(4):
        hidden, _unused = build.elementwise_multi(lambda h: (h * 0.5, -h), MatMul()(x, weight))
        kept.append(x)
        x = build.elementwise(lambda a, b: a + b, Softmax(1, log=False)(hidden), kept[len(kept) // 2])
    return x


def test_values_that_share_memory_do_not_meet(device):
    check(device, residual_layers, sample((37, 19)), sample((19, 19)))


def bound_layers(device, x, weight):
    inputs = [value_like(x), value_like(weight)]
    output = residual_layers(*inputs)
    execute = bind(device, Program(inputs, [], [output]))
    return lambda x: download(device, execute([upload(device, x), upload(device, weight)], [])[0], output)


def test_a_program_repeats_its_bits_after_a_larger_one_has_run(device):
    x, larger, weight = sample((5, 19)), sample((3001, 19)), sample((19, 19))
    small = bound_layers(device, x, weight)
    first = small(x)
    bound_layers(device, larger, weight)(larger)
    np.testing.assert_array_equal(small(x), first)


def test_threads_can_share_a_program(device):
    batches, weight = [sample((64, 19), seed=seed) for seed in range(12)], sample((19, 19))
    layers = bound_layers(device, batches[0], weight)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layers, batches))
    for batch, result in zip(batches, results, strict=True):
        assert_close(result, layers(batch), scale=0)
