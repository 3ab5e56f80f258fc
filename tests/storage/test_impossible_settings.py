"""A description with a valid checksum either is refused on loading, or gives a model that behaves."""

import copy
import os
import random
from contextlib import suppress

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import Error, FileError, UsageError
from dlcore.nn.blocks import BasicBlock, Bottleneck
from dlcore.storage import container
from dlcore.storage.architecture import KINDS
from tests.storage.test_round_trip import assert_same_state, one_of_each_kind

PARTS = ("settings", "parameters", "buffers", "children")
VALUES = [None, True, -1, 0, 1, 7, 0.5, float("nan"), 2**31 - 1, 2**32 + 1, 10**30, "", "same", "x" * 9]
VALUES += [[], [2], [1, 2**32 + 1], [2**19, 2**19], [1, 2, 3], [[1]], [None, None], ["a", 1.5], {}, {"a": 1}]
SHAPES = [(3, 2), (3, 16), (3, 2, 6), (3, 2, 3), (3, 4, 6), (3, 2, 6, 6), (3, 4, 6, 6), (3, 8, 6, 6), (3, 1)]
SHAPES += [(3, 2, 4, 4, 4)]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    return tmp_path / "model.safetensors"


def contents(model, path):
    dl.save(model, path)
    return container.read(path)


def rewrite(model, path, change):
    arrays, description = contents(model, path)
    change(description["modules"][-1], arrays)
    container.write(path, arrays, description)


def setting(**values):
    return lambda record, arrays: record["settings"].update(values)


def array(**values):
    return lambda record, arrays: arrays.update(values)


def without(part, name):
    return lambda record, arrays: record[part].pop(name)


REFUSALS = [
    (lambda: nn.AdaptiveAvgPool2d(1), setting(output_size=[1, 2**32 + 1]), "output_size to be smaller"),
    (lambda: nn.AdaptiveMaxPool2d(1), setting(output_size=[2**15, 2**15]), "cells in all"),
    (lambda: nn.Conv2d(2, 2, 3), setting(padding=2**30), "padding to be smaller"),
    (lambda: nn.Conv2d(2, 2, 3), setting(stride=-1), "stride to be a whole number"),
    (lambda: nn.Conv2d(2, 2, 3), setting(groups=3), "groups to be a divisor of 2 filters"),
    (lambda: nn.Conv2d(2, 2, 3), without("settings", "dilation"), "Conv2d lacks its 'dilation'"),
    (lambda: nn.MaxPool1d(2), setting(padding=2), "at most half the kernel"),
    (lambda: nn.Linear(2, 2), setting(in_features=2**40), "in_features to be smaller"),
    (lambda: nn.Linear(2, 2), setting(bias=True), "bias to be a tensor or None"),
    (lambda: nn.Linear(2, 2), without("parameters", "weight"), "Linear lacks its 'weight'"),
    (lambda: nn.Linear(2, 2), array(bias=np.ones(3, np.float32)), r"bias to be floats of shape \(2,\)"),
    (lambda: nn.BatchNorm1d(2), array(running_var=np.ones(2, np.int64)), "running_var to be floats"),
    (lambda: nn.BatchNorm1d(2), setting(num_features=3), r"weight to be floats of shape \(3,\)"),
    (lambda: nn.LSTM(2, 2), setting(num_layers=2**30), "weight_ih_l1 to be of shape"),
    (lambda: nn.Embedding(2, 2), setting(padding_idx=2), "padding_idx to be from -2 to 1"),
    (lambda: nn.Dropout(), setting(p="half"), "p to be between 0 and 1"),
    (lambda: nn.LeakyReLU(), without("settings", "negative_slope"), "LeakyReLU lacks its 'negative_slope'"),
    (lambda: nn.CrossEntropyLoss(), setting(ignore_index=2**70), "64-bit numbers"),
    (lambda: nn.Pointwise(lambda x: x * 2), setting(function="eval(x)"), "steps that this version"),
    (lambda: BasicBlock(2, 2), without("children", "bn2"), "bn2 to be a module"),
    (
        lambda: nn.ReLU(),
        lambda record, _: record["children"].update(_dlcore_jit=0),
        r"would replace ReLU\._dlcore_jit",
    ),
]


@pytest.mark.parametrize(("build", "change", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_the_refusal_names_the_cause(path, build, change, message):
    rewrite(build(), path, change)
    with pytest.raises(FileError, match=message):
        dl.load(path)


def test_the_constructor_and_assignment_refuse_what_loading_does():
    with pytest.raises(UsageError, match="output_size to be smaller"):
        nn.AdaptiveAvgPool2d((1, 2**32 + 1))
    with pytest.raises(UsageError, match="output_size to be smaller"):
        nn.AdaptiveAvgPool2d(1).output_size = (1, 2**32 + 1)


def test_edits_that_leave_sizes_stale_still_load(path):
    conv, block, pool, head = nn.Conv2d(1, 1, 1), Bottleneck(8, 8), nn.MaxPool2d(2), nn.Linear(1, 1)
    conv.weight, conv.bias, conv.stride = nn.Parameter(dl.randn(8, 2, 3, 3)), None, 2
    block.downsample, pool.stride = None, None
    head.weight, head.bias = nn.Parameter(dl.randn(5, 32)), nn.Parameter(dl.randn(5))
    model, x = nn.Sequential(conv, block, pool, nn.Flatten(), head), dl.randn(2, 2, 9, 9).numpy()
    dl.save(model, path)
    loaded = dl.load(path)
    assert_same_state(model, loaded)
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))


def inputs_that_fit(module):
    """The arguments of a call that works, or None for a module that only holds others."""
    for shape in SHAPES:
        x = np.zeros(shape, np.float32)
        for inputs in ((x, x), (x, np.zeros(3, int))) if "Loss" in type(module).__name__ else [(x,)]:
            try:
                module(*inputs)
            except NotImplementedError:
                return None
            except UsageError:
                continue
            return inputs
    raise AssertionError(f"no input fits {module}")


def mutate(draws, arrays, record):
    """Removes, replaces or moves one field of a module's record, or changes one of its arrays."""
    fields = [(record[part], name) for part in PARTS for name in record[part]]
    holder, name = draws.choice(fields * 4 + [(record, name) for name in record])
    kind, old = draws.random(), holder[name]
    if kind < 0.1:
        del holder[name]
    elif kind < 0.2:
        record[draws.choice(PARTS)][name] = holder.pop(name) if name not in PARTS else None
    elif name == "kind":
        record["kind"] = draws.choice(list(KINDS))
    elif isinstance(old, str) and old in arrays and kind < 0.8:
        values = arrays[old]
        changed = [values[None], np.zeros(0, values.dtype), values.ravel()[:1], np.zeros((), values.dtype)]
        arrays[old] = draws.choice(changed + [values.astype(t) for t in ("i8", "u1", "?", "f2", "f8", "u4")])
    else:
        holder[name] = draws.choice(VALUES + list(arrays))


@pytest.mark.parametrize("kind", KINDS)
def test_random_changes_to_a_description(path, kind, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Thousands of files are written.
    module = next(module for module in one_of_each_kind().modules() if type(module).__name__ == kind)
    module = module if kind not in ("Module", "ModuleList") else KINDS[kind]()
    module = module if kind != "Sequential" else nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    inputs, original = inputs_that_fit(module), contents(module, path)
    draws, refused = random.Random(kind), 0
    for _ in range(30):
        arrays, description = copy.deepcopy(original)
        mutate(draws, arrays, description["modules"][-1])
        container.write(path, arrays, description)
        try:
            model = dl.load(path)
        except FileError:
            refused += 1
            continue
        repr(model)
        dl.save(model, path)
        with suppress(Error):  # Valid settings may no longer suit this input, which is a clear error too.
            if inputs is not None and type(model) is type(module):
                model(*inputs)
                model.eval()(*inputs)
    assert refused
