"""The number of ranks changes no result."""

import numpy as np
import pytest

from dlcore.backends.threads import usable_cores
from dlcore.ir.primitives import AllReduce
from tests.backends.oracle import check_exact, sample
from tests.cuda.opening import gpu_count, has_gpu
from tests.pytorch import assert_close, assert_identical
from tests.ranks import scenes
from tests.ranks.launching import results
from tests.tools import missing, require_module

NAMES = [scene.__name__ for scene in scenes.SAME_AS_ONE_PROCESS]


def assert_same_outcome(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert_close(np.asarray(found[key], float), np.asarray(value, float), key)


@pytest.mark.cuda
def test_a_communicator_of_one_rank_leaves_its_term_as_it_is():
    """This much of NCCL runs on a machine with a single GPU."""
    if has_gpu() and not require_module("cupy.cuda.nccl").available:
        missing("NCCL")
    check_exact("cuda", AllReduce(), sample((1000,)))


@pytest.mark.parametrize("count", sorted({2, 3, max(gpu_count(), 2)}))
def test_ranks_train_as_one_process_does(count, device, tmp_path):
    if device == "cuda" and 0 < gpu_count() < count:
        pytest.skip(f"{count} ranks need as many GPUs")
    alone = {scene.__name__: scene(tmp_path) for scene in scenes.SAME_AS_ONE_PROCESS}
    first, *others = results(count, tmp_path, *NAMES, "failed_steps", device=device)
    for name in NAMES:
        assert_same_outcome(first[name], alone[name])
        for other in others:
            for key, value in first[name].items():
                assert_identical(np.asarray(other[name][key]), np.asarray(value))
    assert first["fit"]["confusion_matrix"].sum(1).tolist() == np.bincount(scenes.Y).tolist()

    # Every rank learns the cause, changes nothing, and goes on.
    next_loss = scenes.failed_steps(tmp_path)["next loss"]
    for failed in (rank["failed_steps"] for rank in (first, *others)):
        label, divergence, variance, weight = failed["errors"]
        assert variance.startswith("DivergenceError") and "running_var' would become NaN" in variance
        assert weight.startswith("DivergenceError") and "'0.weight' would become NaN" in weight
        assert label.startswith("UsageError") and "got label 9" in label
        assert divergence.startswith("DivergenceError") and "has NaN in input 0, at [1, 2, 3]" in divergence
        assert failed["is_unchanged"] and failed["next loss"] == pytest.approx(next_loss, rel=2e-5)


def test_ranks_that_differ_are_refused_and_one_rank_keeps_the_house(tmp_path):
    found = results(3, tmp_path, "disagreements", "housekeeping")
    expected = {
        "weights": "the checksum of '5.bias' is",
        "layers": "layer '1' is Dropout(p=0.0) on rank 0, and Dropout on rank 2",
        "data": "input 0 of the training data is",
        "batch": "batch_size is 8 on rank 0, and 9 on rank 2",
        "calls": "rank 0 called evaluate while rank 2 called step",
        "branches": "to use the same parameters on every rank, but 4 were used on only some",
    }
    for rank, returned in enumerate(found):
        for name, text in expected.items():
            assert text in returned["disagreements"][name]
        assert "already holds a run" in returned["housekeeping"].pop("taken folder")
        assert returned["housekeeping"] == {
            "epochs": 1,
            "writes": [] if rank else ["first.safetensors", "all.safetensors"],
            "loads": True,
            "threads": max(1, usable_cores() // 3),
            "ranks in a child": "1",
        }
