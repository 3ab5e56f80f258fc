"""Inputs of ever new shapes leave no more behind than the caches' bounds allow."""

import tracemalloc

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends.cpu.runtime import buffers
from dlcore.compiler.cache_size import rule_budget
from dlcore.ops.tracing import trace

LIMIT = 2**20
# What grows with the input: the CPU's offset tables, and pooling windows.
CASES = {
    "convolution": (lambda: nn.Conv2d(1, 2, 3, dilation=2), lambda n: (1, 1, 200, 200 + n)),
    "pooling": (lambda: nn.AvgPool1d(2), lambda n: (1, 1, 8000 + n)),
}


@pytest.mark.parametrize("call", ["predict", "eager"])
@pytest.mark.parametrize("case", CASES)
def test_memory_stays_within_the_bounds(device, case, call, monkeypatch):
    monkeypatch.setattr(rule_budget, "limit", LIMIT)
    monkeypatch.setattr(buffers, "_MAX_FREE_BYTES", 0)
    trace.cache_clear()
    build, shape = CASES[case]
    model = build()
    run = model.predict if call == "predict" else lambda x: model(dl.tensor(x)).detach().numpy()
    for n in (100, 101):  # Kernels are loaded, and the arena has its largest size.
        model.predict(np.ones(shape(n), np.float32))
        run(np.ones(shape(n), np.float32))
    model._dlcore_jit.cache.table_limit = LIMIT
    tracemalloc.start()
    try:
        for n in range(12):
            run(np.ones(shape(n), np.float32))
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert grown < 2.5 * LIMIT  # the model's plans, and the rules
