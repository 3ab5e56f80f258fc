"""Threads, forks, and memory over many steps."""

import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dlcore as dl
from tests.pytorch import assert_identical, normal
from tests.train.runs import X, Y, built_in, everything, new_trainer, sgd, subclassed
from tests.train.unprivileged import run_unprivileged

both_kinds = pytest.mark.parametrize("build", [built_in, subclassed])


@both_kinds
def test_threads_predict_on_one_model(build, device):
    inputs = [normal(8, 4, seed=seed) for seed in range(4)] * 50
    model, reference = new_trainer(build).model, new_trainer(build).model
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(model.predict, inputs))
    finally:
        sys.setswitchinterval(interval)
    assert_identical(found, [reference.predict(x) for x in inputs])
    assert model.training


def test_two_fits_run_at_once_off_the_main_thread(device):
    *trainers, expected = (new_trainer(subclassed) for _ in range(3))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda trainer: trainer.fit((X, Y), epochs=10), trainers))
    expected.fit((X, Y), epochs=10)
    assert_identical([everything(trainer) for trainer in trainers], [everything(expected)] * 2)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("place", ["numpy", "cpu"])
def test_a_worker_forked_after_training_predicts(place, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", place)
    trainer, context, x = new_trainer(), multiprocessing.get_context("fork"), normal(40_000, 4)
    trainer.step(x, x[:, :3].argmax(1))  # large enough to start the threads
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=lambda: sender.send(trainer.model.predict(x, len(x))), daemon=True)
    worker.start()
    sender.close()
    try:
        assert receiver.poll(120), "the worker hangs"
        assert_identical(receiver.recv(), trainer.model.predict(x, len(x)))
    finally:
        worker.kill()
        worker.join()


def test_the_reference_backend_trains_without_numba_or_pytorch():
    script = """
import sys
sys.modules["numba"] = sys.modules["torch"] = None
import dlcore as dl
model = dl.nn.Linear(1, 2)
trainer = dl.Trainer(model, dl.nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), lr=1))
trainer.fit(([[-1.0], [1.0]], [0, 1]), epochs=5)
print(trainer.evaluate(([[-2.0], [2.0]], [0, 1]))["accuracy"])
"""
    environment = os.environ | {"DLCORE_DEVICE": "numpy"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1.0\n"


def test_a_read_only_install_with_no_writable_home_keeps_no_kernel_cache(tmp_path):
    shutil.copytree(
        Path(dl.__file__).parent, tmp_path / "dlcore", ignore=shutil.ignore_patterns("__pycache__")
    )
    files = sorted([tmp_path, *tmp_path.rglob("*")])
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    script = "import dlcore as dl; print(dl.__file__, float(dl.tensor(2.0, device='cpu') * 3))"
    for path in files:
        path.chmod(0o555)
    try:
        done = run_unprivileged("-c", script, cwd=tmp_path, env=environment | {"HOME": str(tmp_path)})
    finally:
        for path in files:
            path.chmod(0o755)
    assert done.stdout == f"{tmp_path / 'dlcore/__init__.py'} 6.0\n", done.stderr
    assert sorted([tmp_path, *tmp_path.rglob("*")]) == files


@pytest.mark.parametrize("layer", ["workqueue", "omp", "tbb"])
def test_threads_predict_whatever_threading_layer_numba_is_told_to_use(layer):
    script = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import dlcore as dl
dl.set_num_threads(2)
model, x = dl.nn.Linear(4, 3), np.random.default_rng(0).normal(size=(40_000, 4))
expected = x @ model.weight.numpy().T + model.bias.numpy()
with ThreadPoolExecutor(2) as pool:
    print(max(abs(y - expected).max() for y in pool.map(model.predict, [x] * 8, [len(x)] * 8)))
"""
    environment = os.environ | {"DLCORE_DEVICE": "cpu", "NUMBA_THREADING_LAYER": layer}
    assert float(subprocess.check_output([sys.executable, "-c", script], env=environment)) < 1e-5


@both_kinds
def test_memory_is_flat_over_many_steps(build, device):
    trainer = new_trainer(build, schedule=dl.optim.OneCycle())

    def used_after(steps):
        for _ in range(steps):
            trainer.step(X, Y)
            trainer.model.predict(X)
        assert gc.collect() == 0, "device memory must not wait for the cycle collector"
        # The interpreter's cache of attribute names is bounded, but takes thousands of steps to fill.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        # A table of weak references that is older than the tracing would seem new when it is rehashed. What
        # its entries refer to is still counted.
        traces = tracemalloc.take_snapshot().traces
        return sum(trace.size for trace in traces if trace.traceback[0].filename != weakref.__file__)

    trainer.step(X, Y)
    trainer.model.predict(X)
    gc.freeze()  # Collections then look only at what is made from here on.
    gc.disable()
    tracemalloc.start()
    try:
        warm = used_after(20)
        growth = used_after(100) - warm
    finally:
        tracemalloc.stop()
        gc.enable()
        gc.unfreeze()
    assert growth < 100 * 32


def test_steady_training_compiles_once(device):
    trainer = new_trainer(subclassed, schedule=dl.optim.OneCycle(), clip_norm=1.0)
    trainer.fit((X, Y), epochs=5)
    trainer.loss = lambda output, target: 2 * dl.nn.functional.cross_entropy(output, target)
    cache = trainer._steps.jit.cache
    assert len(cache) == 1
    for _ in range(3):
        trainer.step(X, Y)
    assert len(cache) == 2


def test_built_in_layers_are_recorded_once_even_when_they_work_in_place(device, monkeypatch):
    trainer = new_trainer(lambda lib: built_in(lib).insert(2, lib.nn.ReLU(inplace=True)))
    for _ in range(2):  # The first calls add attributes to the model, which its guards notice.
        trainer.step(X, Y)
        trainer.model.predict(X)
    monkeypatch.setattr(type(trainer._steps.jit), "run", None)
    assert float(trainer.step(X, Y)) > 0 and trainer.model.predict(X).shape == (8, 3)


def test_the_cache_of_plans_is_bounded(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    trainer = new_trainer(lambda lib: lib.nn.Linear(4, 2**18))
    cache = trainer._steps.jit.cache
    cache.limit = (
        20 * 2**20
    )  # room for two plans with 5 MiB of tables each, and one earlier momentum of 5 MiB
    for _ in range(4):
        trainer.optimizer = sgd(dl, trainer.model.parameters())
        trainer.step(X, Y)
    assert len(cache) == 2
    cache.limit = 0
    trainer.step(X[:2], Y[:2])
    assert len(cache) == 1
