"""Embedding, and convolution and pooling along one axis, against PyTorch."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import IndexingError, UsageError
from tests.pytorch import assert_close, assert_identical, cases, compare, normal, torch, twins

TOKENS = np.array([[1, 4, 4, 0], [0, 2, 4, 1]])

# The function's name, its inputs, and its options.
FUNCTIONS = {
    "embedding": ("embedding", [TOKENS, (5, 3)], {}),
    "embedding with padding": ("embedding", [TOKENS, (5, 3)], {"padding_idx": -1}),
    "embedding into four dimensions": ("embedding", [TOKENS.reshape(2, 2, 2), (5, 3)], {}),
    "embedding of one index": ("embedding", [np.array(2), (5, 3)], {}),
    "conv": ("conv1d", [(2, 4, 9), (6, 4, 3), (6,)], {"padding": 1}),
    "conv, grouped": ("conv1d", [(2, 4, 11), (6, 2, 3)], {"stride": (2,), "dilation": 2, "groups": 2}),
    "conv of one signal": ("conv1d", [(4, 9), (6, 4, 5), (6,)], {"padding": "same"}),
    "max": ("max_pool1d", [(2, 3, 9)], {"kernel_size": 3, "stride": 2, "padding": 1, "return_indices": True}),
    "max, overhanging": ("max_pool1d", [(3, 2)], {"kernel_size": 3, "ceil_mode": True}),
    "average": ("avg_pool1d", [(2, 3, 8)], {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
    "adaptive max": ("adaptive_max_pool1d", [(2, 3, 8)], {"output_size": 3, "return_indices": True}),
    "adaptive average": ("adaptive_avg_pool1d", [(2, 3, 8)], {"output_size": 3}),
}


@pytest.mark.parametrize(**cases(FUNCTIONS))
def test_functions_agree_with_pytorch(device, case):
    name, inputs, options = case

    def function(lib, *tensors):
        return getattr(lib.nn.functional, name)(*tensors, **options)

    compare(function, *inputs, smooth="padding_idx" not in options)


def test_layers_agree_with_pytorch_and_load_without_code(device, tmp_path):
    ours, theirs = twins(
        lambda lib: lib.nn.Sequential(
            *(lib.nn.Embedding(5, 12, padding_idx=0), lib.nn.Conv1d(4, 6, 3, padding=2)),
            *(lib.nn.MaxPool1d(3, 1), lib.nn.AvgPool1d(2, 1)),
            *(lib.nn.AdaptiveMaxPool1d(5), lib.nn.AdaptiveAvgPool1d(2)),
        )
    )
    assert not ours[0].weight.numpy()[0].any() and ours[0].weight.numpy()[1:].all()
    dl.save(ours, tmp_path / "model.safetensors")
    loaded = dl.load(tmp_path / "model.safetensors")
    assert repr(loaded) == repr(ours)
    assert_close(loaded.predict(TOKENS), theirs(torch.tensor(TOKENS)))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
def test_token_ids_may_have_any_integer_type(device, dtype):
    layer = nn.Embedding(5, 3)
    for output in (layer.predict(TOKENS.astype(dtype)), layer(dl.tensor(TOKENS.astype(dtype))).numpy()):
        assert_identical(output, layer.weight.numpy()[TOKENS])


def test_a_pretrained_table_is_shared_and_frozen_unless_asked(device):
    table = dl.tensor(normal(5, 3))
    frozen, trained = (nn.Embedding.from_pretrained(table, freeze, padding_idx=0) for freeze in (True, False))
    assert not frozen.weight.requires_grad
    trained(TOKENS).sum().backward()
    dl.optim.SGD(trained.parameters(), lr=1).step()
    assert_identical([frozen.weight.numpy(), table.numpy()], [trained.weight.numpy()] * 2)
    assert_close(trained.weight, normal(5, 3) - [[0], [2], [1], [0], [3]])


@pytest.mark.parametrize("index", [5, -1, 2**40, -(2**62)])
def test_an_index_out_of_range_is_named(device, index):
    with pytest.raises(IndexingError, match=f"Embedding.*indices from 0 to 4 .* got index {index}$"):
        nn.Embedding(5, 3)(np.array([0, index]))


MISTAKES = {
    r"not whole numbers": lambda: nn.Embedding(5, 3)(np.array([1.5, np.nan])),
    r"integer indices, got bool": lambda: nn.Embedding(5, 3)(np.array([True])),
    r"padding_idx to be from -5 to 4": lambda: nn.Embedding(5, 3, padding_idx=5),
    r"max_norm": lambda: nn.Embedding(5, 3, max_norm=1.0),
    r"sparse": lambda: nn.Embedding(5, 3, sparse=True),
    r"a matrix of floats": lambda: nn.Embedding.from_pretrained(TOKENS),
    r"Conv1d.*shape \(N, 4, L\), got shape \(2, 9, 4\)": lambda: nn.Conv1d(4, 6, 3)(normal(2, 9, 4)),
    r"length at least 5, got shape \(2, 4, 4\)": lambda: nn.Conv1d(4, 6, 3, dilation=2)(normal(2, 4, 4)),
    r"Conv1d.*kernel_size": lambda: nn.Conv1d(4, 6, (3, 3)),
    r"MaxPool1d.*shape \(N, C, L\)": lambda: nn.MaxPool1d(2)(normal(2, 2, 4, 4)),
    r"half the kernel size": lambda: nn.AvgPool1d(2, padding=2),
}


def test_mistakes_are_named(device):
    for message, mistake in MISTAKES.items():
        with pytest.raises(UsageError, match=message):
            mistake()
