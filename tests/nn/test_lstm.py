"""The LSTM against PyTorch: values, gradients, unequal lengths and messages."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from tests.pytorch import (
    as_tensor,
    assert_close,
    assert_identical,
    assert_same_state,
    cases,
    compare,
    normal,
    torch,
    twins,
)

LENGTHS = [5, 1, 3, 2]


def run(lib, layer, x, state=None, lengths=None):
    """The output and both last states. PyTorch takes unequal lengths as a packed sequence."""
    if lengths is None:
        output, last = layer(x, state)
    elif lib is dl:
        output, last = layer(x, state, lengths=lengths)
    else:
        rnn, first = torch.nn.utils.rnn, layer.batch_first
        packed, last = layer(rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False), state)
        output, _ = rnn.pad_packed_sequence(packed, first, total_length=x.shape[first])
    return output, *last


# The layer's options, the input's shape, the state's shape, and the lengths.
LAYERS = {
    "plain": ({}, (5, 4, 3), None, None),
    "one step, no bias": ({"bias": False}, (1, 2, 3), (1, 2, 7), None),
    "lone sequence": ({"bidirectional": True, "batch_first": True}, (5, 3), (2, 7), None),
    "stacked": ({"num_layers": 3, "batch_first": True}, (4, 5, 3), (3, 4, 7), None),
    "unequal": ({"batch_first": True}, (4, 6, 3), None, LENGTHS),
    "everything": ({"num_layers": 2, "bidirectional": True}, (5, 4, 3), (4, 4, 7), LENGTHS),
}


@pytest.mark.parametrize(**cases(LAYERS))
def test_values_and_gradients_agree_with_pytorch(device, case):
    options, shape, state_shape, lengths = case
    ours, theirs = twins(lambda lib: lib.nn.LSTM(3, 7, **options))
    assert_same_state(ours, theirs)
    arrays = [normal(*shape), *([normal(*state_shape, seed=n) for n in (1, 2)] if state_shape else [])]
    found = []
    for lib, layer in ((dl, ours), (torch, theirs)):
        x, *state = inputs = [as_tensor(lib, array).requires_grad_() for array in arrays]
        outputs = run(lib, layer, x, tuple(state) or None, lengths)
        sum((y * as_tensor(lib, normal(*y.shape, seed=n))).sum() for n, y in enumerate(outputs)).backward()
        found.append([*outputs, *(leaf.grad for leaf in (*inputs, *layer.parameters()))])
    for place, (got, expected) in enumerate(zip(*found, strict=True)):
        assert_close(got, expected, f"result {place}")


def test_each_output_alone_passes_its_gradient_back(device):
    ours, theirs = twins(lambda lib: lib.nn.LSTM(3, 7, bidirectional=True))

    def function(lib, x, h, c):
        return run(lib, ours.to(dtype=x.dtype) if lib is dl else theirs, x, (h, c), LENGTHS)

    compare(function, (5, 4, 3), (2, 4, 7), (2, 4, 7))


def test_outputs_keep_gradients_of_their_own(device):
    output, (h, c) = nn.LSTM(3, 7)(normal(5, 4, 3))
    h.retain_grad(), c.retain_grad()
    (2 * h.sum() + output.sum()).backward()
    assert_identical(h.grad.numpy(), np.full((1, 4, 7), 2, np.float32))
    assert c.grad is None


def test_padding_may_hold_anything(device):
    layer, clean = nn.LSTM(3, 7, 2, batch_first=True, bidirectional=True), normal(4, 5, 3)
    is_padding = (np.arange(5) >= np.array(LENGTHS)[:, None])[..., None]
    found = []
    for filler in (0, np.nan, np.inf):
        layer.zero_grad()
        x = dl.tensor(np.where(is_padding, filler, clean), requires_grad=True)
        output, _ = layer(x, lengths=LENGTHS)
        output.backward(np.where(is_padding, filler, normal(4, 5, 14)))
        found.append([value.numpy() for value in (output, x.grad, *(p.grad for p in layer.parameters()))])
    assert_identical(found[1:], found[:1] * 2)
    assert not (found[0][0] * is_padding).any() and not (found[0][1] * is_padding).any()


def test_nan_stays_in_its_own_sequence_and_saturated_gates_stay_finite(device):
    x = 1e30 * normal(4, 5, 3)
    x[1, 2, 0] = np.nan
    output = nn.LSTM(3, 7, batch_first=True)(x)[0].numpy()
    assert np.isnan(output[1, 2:]).all() and np.isfinite(output).sum() == output.size - 3 * 7


def test_dropout_acts_between_layers_in_training_only(device):
    ours, theirs = twins(lambda lib: lib.nn.LSTM(3, 7, 2, dropout=1.0))
    for mode in (True, False):
        got, expected = (
            run(lib, layer.train(mode), as_tensor(lib, normal(5, 4, 3)))
            for lib, layer in ((dl, ours), (torch, theirs))
        )
        for pair in zip(got, expected, strict=True):
            assert_close(*pair)
    with pytest.warns(UserWarning, match="between layers"):
        nn.LSTM(3, 7, dropout=0.5)


def test_a_sample_gets_the_same_dropout_mask_in_either_layout_and_any_batch(device):
    layer, x = nn.LSTM(3, 7, 2, dropout=0.5), normal(5, 4, 3)

    def first_two(x):
        dl.manual_seed(1)
        return layer(x)[1][0].numpy()[:, :2]

    time_first = first_two(x)
    assert_close(first_two(x[:, :2]), time_first)
    layer.batch_first = True
    assert_identical(first_two(x.swapaxes(0, 1)), time_first)
    layer.eval()
    assert abs(first_two(x.swapaxes(0, 1)) - time_first).max() > 0.01


def test_an_empty_batch_gives_empty_results_and_zero_gradients(device):
    layer = nn.LSTM(3, 7)
    output, (h, _) = layer(np.zeros((5, 0, 3), np.float32))
    output.sum().backward()
    assert (output.shape, h.shape) == ((5, 0, 7), (1, 0, 7))
    assert not layer.weight_hh_l0.grad.numpy().any()


X, STATE = normal(5, 2, 3), normal(1, 2, 7)
MISTAKES = {
    r"lengths from 1 to 5, the number of steps, got 6": lambda lstm: lstm(X, lengths=[6, 2]),
    r"lengths from 1 to 5, the number of steps, got 0": lambda lstm: lstm(X, lengths=[5, 0]),
    r"not whole numbers": lambda lstm: lstm(X, lengths=[2.5, 1]),
    r"a length for each of 2 sequences, got shape \(3,\)": lambda lstm: lstm(X, lengths=[1, 1, 1]),
    r"shape \(T, N, 3\) or \(T, 3\).* got shape \(5, 2, 2\)": lambda lstm: lstm(X[..., :2]),
    r"T at least 1": lambda lstm: lstm(X[:0]),
    r"floating-point input, got int64": lambda lstm: lstm(X.astype(int)),
    r"c_0 of shape \(1, 2, 7\), got shape \(2, 7\)": lambda lstm: lstm(X, (STATE, STATE[0])),
    r"a pair \(h_0, c_0\), and any lengths as lengths=": lambda lstm: lstm(X, np.array([5, 5])),
    r"a dlcore tensor or a NumPy array, got a list": lambda lstm: lstm([[1.0, 2.0, 3.0]]),
    r"proj_size": lambda lstm: nn.LSTM(3, 7, proj_size=2),
    r"hidden_size": lambda lstm: nn.LSTM(3, 0),
}


def test_mistakes_are_named(device):
    layer = nn.LSTM(3, 7)
    for message, mistake in MISTAKES.items():
        with pytest.raises(UsageError, match=f"LSTM.*{message}"):
            mistake(layer)
