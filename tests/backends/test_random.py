"""Philox: its published answers, and the same bits on every device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlcore.ir import philox
from dlcore.ir.primitives import Random, Region, Transfer
from tests.backends.oracle import check_exact, run

# (counter, key, block) for philox4x32 with 10 rounds, from the `kat_vectors` file of Random123.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]
int64s = st.integers(-(2**63), 2**63 - 1)


def scalars(*numbers):
    return [np.array(number, np.int64) for number in numbers]


@pytest.mark.parametrize(("counter", "key", "block"), KNOWN_ANSWERS)
def test_known_answers(counter, key, block):
    assert philox.block(counter, key) == block


def test_a_device_draws_the_first_known_answer(device):
    (draw,) = run(device, Random((4,)), *scalars(0, 0, 0))
    assert draw.tolist() == [(word >> 8) / 2**24 for word in KNOWN_ANSWERS[0][2]]


@pytest.mark.parametrize("shape", [(), (0,), (1,), (6,), (7,), (3, 5, 2, 7), (100_001,)], ids=str)
def test_same_bits_for_any_shape(device, shape):
    check_exact(device, Random(shape), *scalars(0x1234_5678_9ABC_DEF0, 2**40 + 3, 7))


@pytest.mark.parametrize("first", [1, 2, 4, 67, 1003])
def test_a_part_of_a_draw_is_that_part_of_the_whole(device, first):
    (part,) = run(device, Random((3, 47), first), *scalars(5, 6, 7))
    assert part.ravel().tolist() == philox.uniform(first + part.size, 5, 6, 7)[first:].tolist()


def test_a_draw_may_be_written_in_another_order(device):
    move = Transfer((2, 7, 3), Region(0, (21, 3, 1)), Region(0, (21, 1, 7)))
    (draw,) = run(device, Random((2, 3, 7), 5, move), *scalars(5, 6, 7))
    assert draw.mT.ravel().tolist() == philox.uniform(5 + draw.size, 5, 6, 7)[5:].tolist()


@given(int64s, int64s, int64s)
def test_same_bits_for_any_seed_step_and_ordinal(device, seed, step, ordinal):
    check_exact(device, Random((13,)), *scalars(seed, step, ordinal))
