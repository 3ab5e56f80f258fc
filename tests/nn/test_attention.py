"""Scaled dot-product attention, against PyTorch's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.nn import functional as F
from tests.pytorch import assert_close, assert_identical, cases, compare, normal, torch

Q, K, V = (2, 4, 5, 8), (2, 4, 6, 8), (2, 4, 6, 3)


def attention(**options):
    def function(lib, *inputs):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return lib.nn.functional.scaled_dot_product_attention(*inputs, **options)

    return function


def with_an_empty_row(*shape):
    mask = normal(*shape) > -0.5
    mask[..., 1, :] = False
    return mask


CASES = {
    "plain": (attention(), Q, K, V),
    "causal and scaled": (attention(is_causal=True, scale=0.7), Q, K, V),
    "no batch": (attention(), Q[2:], K[2:], V[2:]),
    "no heads": (attention(), Q[1:], K[1:], V[1:], (4, 1, 6)),
    "broadcast": (attention(), (3, 1, 2, 5, 8), (2, 1, 6, 8), (6, 3), (2, 1, 5, 6)),
    "grouped": (attention(enable_gqa=True), Q, (2, 2, 6, 8), (2, 2, 6, 3), (4, 5, 6)),
    "unequal groups": (attention(enable_gqa=True), Q, (2, 2, 6, 8), (1, 1, 6, 3)),
    "bool mask": (attention(), Q, K, V, with_an_empty_row(2, 1, 5, 6)),
    "float mask": (attention(), Q, K, V, np.where(with_an_empty_row(5, 6), normal(5, 6), -np.inf)),
    "one input thrice": (lambda lib, x: attention()(lib, x, x, x), Q),
    "no keys": (attention(), Q, (2, 4, 0, 8), (2, 4, 0, 3)),
    "drop all": (attention(dropout_p=1.0), Q, K, V),
}


@pytest.mark.parametrize(**cases(CASES))
def test_values_and_gradients(device, case):
    compare(*case)


# The harness compiles kernels for each new shape.
@pytest.mark.parametrize(
    "device",
    ["numpy", "cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])],
    indirect=True,
)
@given(*[st.integers(1, 3)] * 3, *[st.integers(1, 9)] * 3, st.booleans())
def test_any_shape(device, samples, groups, each, queries, keys, width, is_causal):
    shapes = (samples, groups * each, queries, width), *[(samples, groups, keys, width)] * 2
    compare(attention(is_causal=is_causal, enable_gqa=True), *shapes, floor=1.0, smooth=False)


def test_a_huge_mask_on_a_whole_row_leaves_its_weights_normalised(device):
    """A single log-sum-exp would round to the mask, and make the gradient six times too large."""
    q, k, v = (dl.tensor(normal(*shape), requires_grad=True) for shape in (Q, K, V))
    F.scaled_dot_product_attention(q, k, v, dl.full((1, 6), -1e30)).sum().backward()
    assert_close(v.grad, np.full(V, 5 / 6))


def test_dropout_uses_one_mask_in_both_passes(device):
    arrays = normal(*Q), normal(*K), np.broadcast_to(np.eye(6, dtype=np.float32), (2, 4, 6, 6))

    def dropped(*inputs):
        dl.manual_seed(1)
        return F.scaled_dot_product_attention(*inputs, dropout_p=0.3)

    kept = dropped(*map(dl.tensor, arrays)).numpy() > 0
    assert 0.6 < kept.mean() < 0.8
    assert_identical(kept, dropped(*(dl.tensor(x, device="numpy") for x in arrays)).numpy() > 0)
    assert (
        kept != (F.scaled_dot_product_attention(*map(dl.tensor, arrays), dropout_p=0.3).numpy() > 0)
    ).any()

    def function(lib, q, k, v):
        if lib is dl:
            return dropped(q, k, v)
        return ((q @ k.mT / 8**0.5).softmax(-1) * torch.tensor(kept) / 0.7) @ v

    compare(function, Q, K, V)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_floats_round_about_once(device, dtype):
    inputs = [dl.tensor(normal(*shape)).to(dtype=dtype).requires_grad_() for shape in (Q, K, V)]
    exact = [torch.tensor(x.float().numpy()).double().requires_grad_() for x in inputs]
    ours, theirs = (attention(is_causal=True)(lib, *given) for lib, given in ((dl, inputs), (torch, exact)))
    ours.sum().backward()
    theirs.sum().backward()
    for got, wanted in zip(
        [ours, *(x.grad for x in inputs)], [theirs, *(x.grad for x in exact)], strict=True
    ):
        assert got.dtype == inputs[0].dtype
        assert_close(got.float(), wanted, tolerance=torch.finfo(getattr(torch, dtype)).eps)


def test_a_float32_mask_suits_narrow_inputs(device):
    x, mask = dl.tensor(normal(*Q)).bfloat16(), dl.tensor(normal(5, 5))
    exact = F.scaled_dot_product_attention(x.float(), x.float(), x.float(), mask)
    narrow = F.scaled_dot_product_attention(x, x, x, mask)
    assert narrow.dtype == dl.bfloat16 and (narrow == exact.bfloat16()).all()


class SelfAttention(nn.Module):
    def __init__(self, dropout_p=0.0):
        super().__init__()
        self.qkv, self.dropout_p = nn.Linear(8, 24, bias=False), dropout_p

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(len(x), -1, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        y = F.scaled_dot_product_attention(q, k, v, None, self.dropout_p * self.training, is_causal=True)
        return y.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_a_training_step_passes_parity(device):
    x, y = normal(3, 5, 8), normal(3, 5, 8, seed=1)
    dl.testing.assert_parity(SelfAttention(0.2), x, y, loss=nn.MSELoss(), devices=("numpy", device))


def test_the_summary_counts_both_products():
    assert dl.summary(SelfAttention(), (5, 8)).flops == 2 * 5 * 8 * 24 + 2 * (2 * 2 * 5 * 5 * 4)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ((Q, (2, 4, 6, 7), V), {}, "same last dimension"),
        ((Q, K, (2, 4, 7, 3)), {}, "as many values as keys"),
        ((Q, (2, 2, 6, 8), (2, 2, 6, 3)), {}, "broadcast"),
        ((Q, (2, 3, 6, 8), (2, 3, 6, 3)), {"enable_gqa": True}, "divide"),
        ((Q, K, V, (6, 5)), {}, "attn_mask that broadcasts"),
        ((Q, K, V), {"attn_mask": 0.1}, "a tensor as attn_mask"),
        (((8,), K, V), {}, "at least 2 dimensions"),
        ((Q, K, V), {"dropout_p": 1.5}, "dropout_p"),
    ],
)
def test_refusals(shapes, options, message):
    with pytest.raises(UsageError, match=message):
        F.scaled_dot_product_attention(*map(dl.zeros, shapes), **options)
