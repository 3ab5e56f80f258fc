"""Data stays on the device while it fits, and gives way when a step needs the memory."""

import gc
import re

import numpy as np
import pytest

import dlcore as dl
from dlcore import backends, nn
from dlcore.backends.cuda import backend as cuda_backend
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.runtime.executable import BoundProgram
from dlcore.backends.rows import Rows, Table
from dlcore.compiler import footprint
from dlcore.errors import DivergenceError, OutOfMemoryError
from dlcore.ir import build
from dlcore.ir.graph import Program, Spec, Value
from tests.cuda.opening import has_gpu
from tests.pytorch import assert_identical, normal
from tests.train.runs import everything, new_trainer

pytestmark = pytest.mark.cuda


def network(width):
    return lambda lib: nn.Sequential(nn.Flatten(), nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 3))


def samples(count=60, width=40, dtype="float32"):
    return np.random.default_rng(0).uniform(0, 3, (count, width)).astype(dtype), np.arange(count) % 3


def fitted(data, callbacks=(), **options):
    trainer = new_trainer(network(data[0][0].size), callbacks=callbacks)
    history = trainer.fit(data, **{"epochs": 2, "batch_size": 8} | options)
    return everything(trainer) | {"history": [row | {"seconds": 0} for row in history]}


def streamed(monkeypatch, story):
    with monkeypatch.context() as patch:
        patch.setattr(cuda_backend, "_SHARE_FOR_DATA", 0)
        return story()


def gathers(recorder):
    return sum(kernel.name == "dlcore_gather_rows" for kernel in recorder.kernels)


@pytest.mark.parametrize(
    ("width", "dtype", "form"),
    [
        (40, "uint8", np.asarray),
        (41, "uint8", np.asarray),
        (41, "float32", np.asfortranarray),
        (40, "float64", lambda x: x[::-1].reshape(-1, 2, 4, 5)),
    ],
)
def test_data_on_the_device_trains_as_streamed_data_does(recorder, monkeypatch, width, dtype, form):
    monkeypatch.setattr(cuda_backend, "_CHUNK_BYTES", 1000)
    x, y = samples(width=width, dtype=dtype)
    kept = fitted((form(x), y), validation=0.2)
    assert gathers(recorder)
    recorder.requests.clear()
    assert_identical(kept, streamed(monkeypatch, lambda: fitted((form(x), y), validation=0.2)))
    assert not gathers(recorder)


def test_a_steady_epoch_sends_only_indices_and_launches_only_graphs(recorder):
    class Watch(dl.callbacks.Callback):
        def on_epoch_end(self, trainer, row):
            seen.append(list(recorder.requests))
            recorder.requests.clear()

    seen, data = [], samples(64, 4000, "uint8")
    Watch.__module__ = "dlcore.callbacks"  # It changes no data.
    recorder.send = lambda target, *rest: (sent.append(target.size), recorder._device.send(target, *rest))
    sent = []
    fitted(data, [Watch()], epochs=3)
    methods = [request.method for request in seen[-1]]
    assert methods.count("replay") == 8
    assert not {"launch", "gemm", "capture", "allocate"} & set(methods)
    assert max(sent) < data[0][0].nbytes


def test_arrays_changed_between_fits_or_by_a_callback_are_seen(recorder, monkeypatch):
    def story():
        class Reverse(dl.callbacks.Callback):
            def on_epoch_end(self, trainer, row):
                x[:], y[:] = x[::-1] * 0.5, y[::-1]

        (x, y), trainer = samples(), new_trainer(network(40))
        trainer.fit((x, y), epochs=1, batch_size=8)
        x += 1
        trainer.callbacks.append(Reverse())
        trainer.fit((x, y), epochs=3, batch_size=8, validation=(x[:9], y[:9]))
        return everything(trainer) | {"losses": [row.get("val_loss", 0) for row in trainer.history]}

    assert_identical(story(), streamed(monkeypatch, story))


@pytest.mark.parametrize("sample", [3, 59])
def test_a_failed_step_names_its_sample(recorder, sample):
    x, y = samples()
    x[sample, 7] = np.nan
    with pytest.raises(DivergenceError, match=rf"sample {sample} of the data has NaN in input 0, at \[7\]"):
        fitted((x, y), shuffle=False)


def test_a_table_may_have_more_elements_than_a_tensor():
    """Only the pages that are touched take memory on the host."""
    if not has_gpu():
        from tests.cuda.harness.launching import HostArray

    backend, width = backends.get_backend("cuda"), 1001
    array = np.zeros((2**31 // width + 9, width), np.uint8)
    array[-1] = np.arange(width) % 251
    table = Table(array, np.asarray)
    if has_gpu():
        backend.keep([table])
    else:
        table.buffer = HostArray(array.reshape(-1))
    assert table.buffer.size > 2**31
    x = Value(Spec((2 * width,), "uint8"))
    run: BoundProgram = backend.bind(Program([x], [], [build.copy(x)]))
    (picked,) = run([Rows(table, np.array([len(array) - 1, 0]))], [])
    np.testing.assert_array_equal(backend.download(picked, x.spec), array[[-1, 0]].reshape(-1))


@pytest.fixture
def limit_memory(monkeypatch):
    """A new backend as the default device, and a function that leaves it this many more bytes."""
    if has_gpu():
        import cupy

        device, pool = backends.get_backend("cuda").device, cupy.get_default_memory_pool()
    else:
        from tests.cuda.harness.device import HostDevice

        device = HostDevice()

    def limit(nbytes):
        gc.collect()
        if has_gpu():
            pool.free_all_blocks()
            pool.set_limit(size=pool.total_bytes() + nbytes)
        else:
            device.memory.capacity = device.memory.used + nbytes

    monkeypatch.setenv("DLCORE_DEVICE", "cuda")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends._opened, "cuda", CudaBackend(device))
        yield limit
    if has_gpu():
        pool.set_limit(size=0)


def wide(lib):
    return nn.Sequential(nn.Linear(40, 256), nn.Tanh(), nn.Linear(256, 3))


@pytest.mark.parametrize("always_fits", [0, 2**40], ids=["up front", "midway"])
def test_running_out_of_memory_names_a_batch_that_fits(limit_memory, monkeypatch, always_fits):
    monkeypatch.setattr(footprint, "_ALWAYS_FITS", always_fits)
    (x, y), trainer, twin = samples(8192), new_trainer(wide), new_trainer(wide)
    before = everything(trainer)
    limit_memory(3 << 20)
    for _ in range(2):
        with pytest.raises(
            OutOfMemoryError, match=r"batch of 8,192.*it needs \d.*, and \d.* are free"
        ) as caught:
            trainer.fit((x, y), epochs=1, batch_size=8192)
    assert_identical(everything(trainer), before)
    size = int(re.search(r"A batch size of (\d+) would fit", str(caught.value))[1])
    assert size >= 64
    for _ in range(2):
        assert float(trainer.step(x[:size], y[:size])) == float(twin.step(x[:size], y[:size]))
    assert_identical(everything(trainer), everything(twin))


def test_a_replayed_step_whose_memory_has_been_taken_can_run_later(limit_memory):
    (x, y), trainer, twin = samples(1024), new_trainer(wide), new_trainer(wide)
    losses = [float(twin.step(x, y)) for _ in range(5)]
    assert [float(trainer.step(x, y)) for _ in range(4)] == losses[:4]
    limit_memory(0)
    hoard = []
    with pytest.raises(OutOfMemoryError, match=r"more are needed, and .* are free"):
        while True:  # The arena gives way to this.
            hoard.append(dl.tensor(normal(1 << 16)))
    with pytest.raises(OutOfMemoryError, match="a batch of 1,024 would run out of memory"):
        trainer.step(x, y)
    hoard.clear()
    limit_memory(1 << 30)
    assert float(trainer.step(x, y)) == losses[4]


def test_data_gives_way_to_a_step(limit_memory, monkeypatch):
    def story():
        trainer = new_trainer(wide)
        limit_memory(room)
        trainer.fit(data, epochs=1, batch_size=1024)
        return everything(trainer)

    data, room, origins = samples(4096), 1 << 30, set()
    expected = story()
    queue = backends.get_backend("cuda")._queue
    room = queue.arena.nbytes + data[0].nbytes // 2 + (256 << 10)
    queue.run(queue.arena.release)
    keep = CudaBackend.keep
    monkeypatch.setattr(
        CudaBackend, "keep", lambda self, tables: (keep(self, tables), origins.add(tables[0].buffer is None))
    )
    assert_identical(story(), expected)
    assert origins == {False}, "it was on the device at first"
