"""Fused attention on tensor cores. The oracle is the definition in float64, on the same bfloat16 numbers."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dlcore as dl
from bench.paper import step_program
from dlcore import backends, nn
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.lowering import attention
from dlcore.backends.cuda.lowering.attention import FUNCTIONS, AttentionVariant, attention_kernel
from dlcore.backends.cuda.lowering.planner import plan_program
from dlcore.backends.cuda.runtime.attention_trial import agrees_with_decomposition
from dlcore.backends.cuda.runtime.first_use import Verdicts
from dlcore.compiler.bind import Compiled
from dlcore.compiler.storage import Storage
from dlcore.ir.attention import Attention
from dlcore.ir.derivatives import vjp
from dlcore.ir.graph import Op, Program
from dlcore.nn import functional as F
from tests.backends.oracle import value_like
from tests.cuda.sass import disassemble, loops_with
from tests.cuda.test_precision import as_bfloat16

pytestmark = pytest.mark.cuda

VETTED = Verdicts.vetted  # Other tests run without it.
KERNELS = {f"dlcore_{function}" for function in FUNCTIONS}

VARIANTS = {
    "plain": AttentionVariant(16, 16),
    "causal": AttentionVariant(64, 64, is_causal=True),
    "wide, with everything": AttentionVariant(128, 72, True, "float32", has_dropout=True),
    "odd, with a bool mask": AttentionVariant(20, 5, mask_dtype="bool"),
}


def assert_within_roundings(found, expected):
    """The weights and the result are each rounded to bfloat16, by at most 2^-8."""
    np.testing.assert_allclose(found, expected, rtol=2**-8, atol=2**-7 * np.abs(expected).max())
    assert np.linalg.norm(found - expected) <= 2**-7 * np.linalg.norm(expected)


def fused_kernels(recorder):
    return [kernel.name for kernel in recorder.kernels if kernel.name in KERNELS]


def run(device, build, arrays, precision="float32"):
    backend, inputs = backends.get_backend(device), list(map(value_like, arrays))
    program = Program(inputs, [], build(*inputs), precision=precision)
    buffers = Compiled(program, backend)([Storage.from_array(array, backend) for array in arrays], [])
    return [Storage(backend, y.spec, b).to_array() for y, b in zip(program.outputs, buffers, strict=True)]


def check(variant, samples, key_heads, group, queries, keys, mask_shape=None):
    rng, heads = np.random.default_rng([queries, keys]), key_heads * group
    shapes = [(heads, queries, variant.value_size), (heads, queries, variant.key_size)]
    shapes += [(key_heads, keys, variant.key_size), (key_heads, keys, variant.value_size)]
    arrays = [as_bfloat16(rng.standard_normal((samples, *shape), np.float32)) for shape in shapes]
    arrays.append(np.array(variant.key_size**-0.5, np.float32))
    if variant.mask_dtype:
        mask = rng.standard_normal(mask_shape or (samples, heads, queries, keys), np.float32)
        mask[0, 0, 0], mask[-1, -1, -1, :70] = -np.inf, -np.inf  # a whole row, and a row's first tile
        arrays.append(mask > -1 if variant.mask_dtype == "bool" else mask)
    if variant.has_dropout:
        arrays += [np.array(counter) for counter in (2**40 + 1, 2**33 + 2, 3)] + [np.array(0.25, np.float32)]
    primitive = Attention(variant.is_causal, bool(variant.mask_dtype), 1003 if variant.has_dropout else None)

    def both_passes(grad, *operands):
        op = Op(primitive, operands)
        return [*op.outputs, *vjp(primitive, op, grad, None, None)[:3]]

    found = run("cuda", both_passes, arrays, "bfloat16")
    expected = run(
        "numpy", both_passes, [x.astype(np.float64) if x.dtype == np.float32 else x for x in arrays]
    )
    for place, pair in enumerate(zip(found, expected, strict=True)):
        if place in (1, 2):  # The statistics are never rounded.
            np.testing.assert_allclose(*pair, atol=1e-5)
        else:
            assert_within_roundings(*pair)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("wide, with everything", (2, 1, 3, 131, 75)),
        ("plain", (2, 3, 1, 135, 130)),
        ("causal", (1, 1, 2, 140, 259)),
        ("odd, with a bool mask", (2, 2, 2, 70, 81)),
    ],
)
def test_each_variant(recorder, name, sizes):
    check(VARIANTS[name], *sizes)
    assert sorted(fused_kernels(recorder)) == sorted(KERNELS)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape(seed):
    rng = np.random.default_rng(seed)
    samples, key_heads, group = rng.integers(1, 3, 3).tolist()
    queries, keys = (int(rng.choice([2, 64, 65, *rng.integers(3, 140, 3)])) for _ in range(2))
    mask_shape = [size if rng.random() < 0.6 else 1 for size in (samples, key_heads * group, queries)]
    check(list(VARIANTS.values())[seed % 4], samples, key_heads, group, queries, keys, (*mask_shape, keys))


def attend(library, arrays, dtype, learns_mask=False, **options):
    """Returns the output and the gradients."""
    tensors = [library.tensor(array).to(dtype).requires_grad_() for array in arrays]
    if len(tensors) > 3 and not learns_mask:
        tensors[3] = tensors[3].detach()
    y = library.nn.functional.scaled_dot_product_attention(*tensors, **options)
    (y * y).sum().backward()
    return [np.array(x.detach().float().tolist()) for x in (y, *(x.grad for x in tensors if x.requires_grad))]


def samples(*shapes):
    rng = np.random.default_rng(0)
    return [as_bfloat16(rng.standard_normal(shape, np.float32)) for shape in shapes]


def assert_matches_pytorch(arrays, **options):
    found, expected = (
        attend(dl, arrays, dl.bfloat16, **options),
        attend(torch, arrays, torch.float64, **options),
    )
    for pair in zip(found, expected, strict=True):
        assert np.linalg.norm(pair[0] - pair[1]) <= 2**-6 * np.linalg.norm(pair[1])


def test_bfloat16_tensors_that_broadcast_match_pytorch(recorder):
    assert_matches_pytorch(samples((2, 2, 9, 16), (1, 2, 7, 16), (1, 2, 7, 16)), scale=-0.3)
    assert set(fused_kernels(recorder)) == KERNELS


def test_a_learned_mask_gets_its_gradient(recorder):
    assert_matches_pytorch(samples((2, 9, 16), (2, 7, 16), (2, 7, 16), (9, 7)), learns_mask=True)


@pytest.mark.parametrize(("size", "dtype"), [(16, "float32"), (16, "float16"), (136, "bfloat16")])
def test_other_operands_decompose(recorder, size, dtype):
    x = dl.ones(1, 3, size, dtype=getattr(dl, dtype))
    assert F.scaled_dot_product_attention(x, x, x).float().mean().item() == 1
    assert not fused_kernels(recorder)


def test_a_nan_spoils_only_its_own_row(recorder):
    query, key = samples((5, 16), (7, 16))
    query[2, 3] = np.nan
    query, key = (dl.tensor(x).to(dl.bfloat16) for x in (query, key))
    is_nan = np.isnan(F.scaled_dot_product_attention(query, key, key).float().tolist())
    assert is_nan[2].all()
    assert is_nan.sum() == 16


# Whole models


class Encoder(nn.Module):
    """A transformer's block with two heads, whose mean over the tokens gives the logits."""

    def __init__(self, autocast, dropout=0.25):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.autocast, self.dropout = autocast, dropout

    def forward(self, x):
        with dl.autocast(enabled=self.autocast):
            q, k, v = self.qkv(self.norm(x)).reshape(*x.shape[:2], 3, 2, 16).permute(2, 0, 3, 1, 4).unbind()
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
            return (x + self.out(y.transpose(1, 2).flatten(2))).mean(1)


@pytest.mark.parametrize(
    ("precision", "autocast"), [("bfloat16", False), ("float32", True), ("float32", False)]
)
def test_a_bfloat16_step_stores_no_scores(precision, autocast):
    length = 1000
    workload = SimpleNamespace(build=lambda nn: Encoder(autocast), gpu_batch=2, input_shape=(length, 32))
    steps = plan_program(step_program(workload, precision)).steps
    largest = max(slot.size for step in steps for slot in step.reads | step.writes)
    assert (largest < length * length) == (precision == "bfloat16" or autocast)


def test_the_scores_may_outnumber_the_elements_of_any_tensor():
    workload = SimpleNamespace(build=lambda nn: Encoder(True, 0), gpu_batch=1, input_shape=(2**16, 32))
    assert plan_program(step_program(workload, "float32")).steps


@pytest.mark.slow
def test_parity_covers_the_kernels_under_autocast(recorder):
    (x,) = samples((2, 9, 32))
    dl.testing.assert_parity(Encoder(True, dropout=0), x, np.array([1, 5]), devices=("numpy", "cuda"))
    assert set(fused_kernels(recorder)) == KERNELS


# The machine code


@pytest.mark.parametrize("architecture", [80, 89, 90, 120])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "causal")) for n in VARIANTS]
)
def test_the_main_loops_use_tensor_cores_and_never_divide(name, architecture):
    """Compiling fails on a spill, and the harness on a bank conflict in ldmatrix."""
    for function in FUNCTIONS:
        code = disassemble(attention_kernel(VARIANTS[name], function).entry, architecture)
        loops = loops_with("HMMA.16816.F32.BF16", code)
        assert "LDSM" in loops
        assert "MUFU.RCP" not in loops  # A division starts from a reciprocal.


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_widest_heads_fit_in_shared_memory(function):
    assert AttentionVariant(128, 128).shared_bytes(function) <= 99 << 10  # the limit on GeForce cards


# The first use


@pytest.mark.parametrize("name", ["wide, with everything", "odd, with a bool mask"])
def test_right_kernels_pass_their_trial(name):
    assert agrees_with_decomposition(VARIANTS[name], backends.get_backend("cuda"))


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (attention.FORWARD, "totals[m][half] *= decay;", ""),
        (attention.QUERY_GRAD, "dropout_factor - delta", "dropout_factor"),
        (attention.KEY_GRAD, "shared.columns[index][column]", "shared.columns[index][column ^ 1]"),
    ],
)
def test_a_wrong_kernel_is_caught_at_first_use(recorder, monkeypatch, tmp_path, function, right, wrong):
    @cache
    def planted(variant, name):
        kernel = attention_kernel(variant, name)
        assert right in kernel.preamble
        return replace(kernel, preamble=kernel.preamble.replace(right, wrong)) if name == function else kernel

    monkeypatch.setenv("DLCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(attention, "attention_kernel", planted)
    monkeypatch.setattr(Verdicts, "vetted", VETTED)
    monkeypatch.setitem(backends._opened, "cuda", CudaBackend(recorder))
    with pytest.warns(UserWarning, match="attention kernel gives wrong results"):
        assert_matches_pytorch(samples((2, 9, 16), (2, 7, 16), (2, 7, 16)))
    assert len(fused_kernels(recorder)) == len(FUNCTIONS)  # those of the trial
