"""The LSTM's two primitives against the reference, in every way that a backend divides them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlcore.ir.graph import Op
from dlcore.ir.recurrent import Lstm, LstmGrad
from tests.backends.oracle import check, sample


def check_both_passes(device, samples, steps, width, hidden, reverse):
    """Lengths run from below 0 to past the end: no value may take a kernel out of bounds."""
    lengths = (steps + 1 - np.arange(samples) + 1) % (steps + 3) - 1
    weights = [sample((4 * hidden, size), seed=1) / np.float32(size**0.5) for size in (width, hidden)]
    x, states = sample((samples, steps, width)), [sample((samples, hidden), seed=n) for n in (2, 3)]
    check(
        device, lambda *v: Op(Lstm(reverse), v).outputs, x, *weights, sample((4 * hidden,)), *states, lengths
    )

    grad, all_c = (sample((samples, steps, hidden), seed=n) for n in (4, 5))
    gates = abs(np.tanh(sample((samples, steps, 4 * hidden))))
    check(
        device, lambda *v: Op(LstmGrad(reverse), v).outputs, grad, *states, weights[1], gates, all_c, lengths
    )


# Samples, steps, input width and hidden units.
SIZES = {
    "smallest": (1, 1, 1, 1),
    "odd": (7, 5, 3, 19),
    "many samples, in a chain": (131, 7, 5, 40),
    "deep projection": (2, 3, 2100, 5),
    "a weight too large for the cache": (5, 3, 4, 270),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", SIZES)
def test_both_passes(device, name, reverse):
    check_both_passes(device, *SIZES[name], reverse)


@pytest.mark.parametrize("samples", [201, 390])
def test_a_large_weight_meets_several_blocks_of_samples(samples):
    check_both_passes("cpu", samples, 2, 3, 230, reverse=True)


@settings(max_examples=12)
@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 20), st.integers(1, 70), st.booleans())
def test_any_sizes(device, samples, steps, width, hidden, reverse):
    check_both_passes(device, samples, steps, width, hidden, reverse)
