"""A step that would not fit in memory is refused before it starts."""

import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from dlcore import nn
from dlcore.backends import get_backend
from dlcore.backends.host_memory import container_room
from dlcore.compiler import footprint
from dlcore.errors import OutOfMemoryError
from tests.pytorch import assert_identical, normal
from tests.train.runs import everything, new_trainer


def wide(lib):
    return nn.Sequential(nn.Linear(4, 64, False), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 3))


def advised(error):
    return int(re.search(r"A batch size of (\d+) would fit", str(error))[1])


@pytest.fixture
def limit_memory(monkeypatch):
    monkeypatch.setattr(footprint, "_ALWAYS_FITS", 0)
    return lambda device, nbytes: monkeypatch.setattr(get_backend(device), "bytes_free", lambda: nbytes)


def test_the_advised_batch_size_fits(device, limit_memory):
    assert get_backend(device).bytes_free() > 2**24
    data, trainer = (normal(4096, 4), np.arange(4096) % 3), new_trainer(wide)
    before = everything(trainer)
    limit_memory(device, 2**19)
    with pytest.raises(OutOfMemoryError, match="a batch of 4,096 would run out of memory") as caught:
        trainer.fit(data, epochs=1, batch_size=4096)
    assert_identical(everything(trainer), before)
    size = advised(caught.value)
    assert size >= 64 and float(trainer.step(data[0][:size], data[1][:size])) > 0


def test_a_model_that_is_too_large_for_any_batch_says_so(limit_memory, reference_device):
    limit_memory("numpy", 1000)
    with pytest.raises(OutOfMemoryError, match="No batch size is sure to fit"):
        new_trainer(wide).step(normal(8, 4), np.arange(8) % 3)


def test_the_reference_backend_knows_what_it_takes(reference_device):
    trainer, batch = new_trainer(wide), (normal(4096, 4), np.arange(4096) % 3)
    trainer.step(*batch)
    tracemalloc.start()
    try:
        trainer.step(*batch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    (plan,) = trainer._steps.jit.cache._plans.values()
    assert peak <= plan.compiled.working_bytes <= 2 * peak


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
@pytest.mark.parametrize("place", ["numpy", "cpu"])
def test_under_a_real_limit_the_advised_batch_size_trains(place, monkeypatch):
    script = """
import re, resource, numpy as np, psutil
from tests.train.resumable import *
trainer = new_trainer(build=lambda: network(64)[1:])
x, y = np.ones((2**21, 4), np.float32), np.zeros(2**21, int)
trainer.step(x[:4096], y[:4096])
limit = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    trainer.step(x, y)
except dl.errors.OutOfMemoryError as error:
    size = int(re.search(r"batch size of (\\d+)", str(error))[1])
    print(float(trainer.step(x[:size], y[:size])))
"""
    monkeypatch.setenv("DLCORE_DEVICE", place)
    assert float(subprocess.check_output([sys.executable, "-c", script])) > 0


def test_container_limits_are_read_at_every_level(tmp_path):
    files = {
        "cgroup": "0::/a/b\n4:memory:/c\n",
        "a/b/memory.max": "max",
        "a/memory.max": "1000",
        "a/memory.current": "700",
        "a/memory.stat": "anon 600\ninactive_file 50\n",
        "memory/memory.limit_in_bytes": "900",
        "memory/memory.usage_in_bytes": "100",
        "memory/memory.stat": "total_inactive_file 5\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(container_room(tmp_path, tmp_path / "cgroup")) == [350, 805]
    assert list(container_room(tmp_path / "absent", tmp_path / "absent")) == []
