"""Every function that shares a name with PyTorch's agrees with it on its own samples, or raises clearly."""

import random
import re
from itertools import islice

import pytest

import dlcore as dl
from dlcore.errors import UsageError
from tests.cuda.opening import has_gpu
from tests.ops.op_db import known
from tests.ops.op_db.outcomes import Verdict, describe, outcome
from tests.ops.op_db.samples import entries_for, samples, shared_names
from tests.pytorch import torch

# These compute nothing from their inputs, or `op_db` has no inputs that suit them. Other tests cover them.
_FUNCTIONS = """compile device enable_grad from_dlpack from_numpy get_num_threads inference_mode load
    manual_seed no_grad randperm save set_num_threads"""
_METHODS = """__array__ __cuda_array_interface__ __dlpack__ __dlpack_device__ __format__ __getstate__ __init__
    __repr__ __setstate__ backward device dtype grad grad_fn is_leaf register_hook
    register_post_accumulate_grad_hook requires_grad requires_grad_ retain_grad"""
WITHOUT_SAMPLES = {*_FUNCTIONS.split(), *(f"Tensor.{name}" for name in _METHODS.split())}
NAMES = [name for name in shared_names() if name not in WITHOUT_SAMPLES]
LARGE = 50_000  # elements


def has_own_kernels(name):
    """The function, in-place and reflected forms of a method run its kernels. Only `numpy` has float64."""
    methods = {f"Tensor.{name}", name.removesuffix("_"), re.sub(r"\.__[ir]", ".__", name)}
    methods.add(re.sub(r"\.__(\w+)__", r".\1", name))
    return name != "Tensor.double" and (methods - {name}).isdisjoint(NAMES)


KERNEL_NAMES = list(filter(has_own_kernels, NAMES))


def is_small(sample):
    return all(arg.numel() < LARGE for arg in sample.args if isinstance(arg, torch.Tensor))


def check(name, chosen):
    outcomes = [(sample, outcome(name, sample)) for sample in chosen]
    faults = [
        f"{describe(sample)} {result.verdict.value}: {result.detail}"
        for sample, result in outcomes
        if not known.is_expected(name, sample, result)
    ]
    assert not faults, f"{name}, on {len(faults)} of {len(outcomes)} samples:\n" + "\n".join(faults[:5])
    return [result.verdict for _, result in outcomes]


@pytest.fixture
def on_numpy(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_device_agrees_with_pytorch(name, on_numpy):
    assert entries_for(name), "borrow an entry's samples in op_db/samples.py, or list it in WITHOUT_SAMPLES"
    assert Verdict.AGREES in check(name, filter(is_small, samples(name)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("name", random.Random(0).sample(KERNEL_NAMES, 8))
def test_kernels_agree_with_pytorch_on_a_few_samples(name, device):
    found = list(filter(is_small, samples(name)))
    random.Random(0).shuffle(found)
    agreeing = (sample for sample in found if Verdict.AGREES in check(name, [sample]))
    assert list(islice(agreeing, 6))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_kernels_agree_with_pytorch(name, device):
    is_emulated = device == "cuda" and not has_gpu()  # The harness runs one thread at a time.
    assert Verdict.AGREES in check(name, filter(is_small, samples(name)) if is_emulated else samples(name))


def _refuse(x):
    raise UsageError("no")


PLANTED_FAULTS = {
    "value": lambda x: x.exp() * 1.001,
    "dtype": lambda x: x.exp().double(),
    "shape": lambda x: x.exp()[None],
    "gradient": lambda x: x.exp().detach() + (x - x.detach() if x.requires_grad else 0),
    "no gradient": lambda x: x.exp().detach(),
    "changed argument": lambda x: [x.exp(), x.detach().zero_()][0],
    "refusal": _refuse,
    "raw error": lambda x: x.shape[9],
}


@pytest.mark.parametrize("fault", PLANTED_FAULTS)
def test_a_planted_fault_is_found(fault, on_numpy, monkeypatch):
    chosen = [sample for sample in samples("exp") if sample.source == "sample"]
    check("exp", chosen)
    monkeypatch.setattr(dl, "exp", PLANTED_FAULTS[fault])
    with pytest.raises(AssertionError, match=r"exp, on \d+ of"):
        check("exp", chosen)


def test_a_new_name_is_picked_up(monkeypatch):
    monkeypatch.setattr(dl.Tensor, "sin", lambda x: x, raising=False)
    assert "Tensor.sin" in shared_names() and entries_for("Tensor.sin")
