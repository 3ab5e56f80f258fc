"""Pointwise formulas: every operation and type, broadcasting, and fused sums."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from dlcore.backends import get_backend
from dlcore.ir import build
from dlcore.ir import formula as f
from tests.backends.oracle import (
    DTYPES,
    assert_close,
    check,
    check_exact,
    check_sums,
    floats,
    reference,
    run,
    sample,
)

SPECIAL = floats([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, -7.25])
MAGNITUDES = np.geomspace(1e-6, 80, 150, dtype=np.float32)

UNARY = {
    "neg": operator.neg, "abs": abs, "sqrt": f.sqrt, "exp": f.exp, "expm1": f.expm1, "log": f.log,
    "tanh": f.tanh, "cos": f.cos, "floor": f.floor,
}  # fmt: skip
BINARY = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "pow": operator.pow, "rem": f.rem,
}  # fmt: skip
COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
LOGIC = {"and": operator.and_, "or": operator.or_, "not": lambda a, _: ~a}


def test_remainders_are_exact(device):
    rng = np.random.default_rng(0)
    b = floats(rng.standard_normal(4000) * 10.0 ** rng.integers(-3, 3, 4000))
    for most in (100, 2**23, 2**40):
        multiples = b * floats(rng.integers(1, most, 4000) * rng.choice([-1, 1], 4000))
        a = np.nextafter(multiples, floats(rng.choice([-np.inf, np.inf], 4000)))
        for top in (a, multiples):
            np.testing.assert_array_equal(*run(device, mapping(f.rem), top, b), np.fmod(top, b))


def mapping(function):
    return lambda *inputs: build.elementwise_multi(function, *inputs)


def edge_values(dtype):
    if dtype == "float32":
        return SPECIAL
    if dtype == "bool":
        return np.array([False, True])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, -3, -1, 0, 1, 2, 100, high - 1, high]).astype(dtype)


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def check_each_element(device, function, *arrays, floor=0.0):
    (actual,), (expected,) = run(device, mapping(function), *arrays), reference(mapping(function), *arrays)
    assert_close(actual, expected, np.maximum(np.abs(expected), floor))


def test_the_tables_cover_every_operation():
    assert {*UNARY, *BINARY, *COMPARISONS, *LOGIC} == {*f.ARITHMETIC, *f.REAL, *f.COMPARISONS, *f.LOGIC}


@pytest.mark.parametrize("name", UNARY)
def test_unary_operation(device, name):
    # Near its zeros, a cosine's error is that of its argument.
    floor = 0.01 if name == "cos" else 0.0
    check_each_element(device, UNARY[name], np.concatenate([SPECIAL, MAGNITUDES, -MAGNITUDES]), floor=floor)


def test_exponentials_saturate(device):
    x = floats([-1e30, -1000, -200, 89, 200, 1e30])
    check_exact(device, mapping(lambda x: (f.exp(x), f.expm1(x), f.tanh(x))), x)


@pytest.mark.parametrize("name", BINARY)
def test_binary_operation(device, name):
    # For this one pair, NumPy's power is C's `pow` on some processors and a square root on others.
    a, b = all_pairs(np.concatenate([SPECIAL, sample((12,))]))
    defined = ~((a == -np.inf) & (b == 0.5))
    check_each_element(device, BINARY[name], a[defined], b[defined], floor=1e-30)


def test_powers_stay_accurate_up_to_overflow(device):
    rng = np.random.default_rng(0)
    bases = floats(np.exp(rng.uniform(-1, 1, 4000) * np.geomspace(1e-5, 85, 4000)))
    bases = bases[bases != 1]
    powers = floats(rng.uniform(-87, 88, len(bases)) / np.log(bases))
    (found,) = run(device, mapping(operator.pow), bases, powers)
    np.testing.assert_allclose(found, bases.astype(np.float64) ** powers, rtol=5e-7)
    check_exact(device, mapping(operator.pow), floats([2, 2, 0.5, -2, -2]), floats([128, 1e30, 200, 129, 10]))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64"])
def test_integer_arithmetic_wraps_round(device, dtype):
    def formula(a, b):
        return a + b, a - b, a * b, -a, abs(a), f.quot(a, b)

    check_exact(device, mapping(formula), *all_pairs(edge_values(dtype)))


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_a_comparison_sees_the_wrapped_sum(device, dtype):
    check_exact(device, mapping(lambda a: a + 1 > a), edge_values(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_comparisons_and_where(device, dtype):
    def formula(a, b):
        return *(compare(a, b) for compare in COMPARISONS.values()), f.where(a < b, a, b)

    check_exact(device, mapping(formula), *all_pairs(edge_values(dtype)))


def test_logic(device):
    check_exact(
        device, mapping(lambda a, b: [op(a, b) for op in LOGIC.values()]), *all_pairs(edge_values("bool"))
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts(device, dtype):
    # A float outside an integer type's range has no defined cast.
    x = floats([0, -0.0, 0.4, -0.9, 1, 1.9, 127.5, 255]) if dtype == "float32" else edge_values(dtype)
    check_exact(device, mapping(lambda x: [x.to(target) for target in DTYPES if target != dtype]), x)


def test_casts_of_floats_truncate_and_nan_is_true(device):
    check_exact(device, mapping(lambda x: (x.to("int32"), x.to("int64"))), floats([-2.7, -1, 2.7, 2e9]))
    check_exact(device, mapping(lambda x: x.to("bool")), SPECIAL)


@pytest.mark.parametrize("dtype", DTYPES)
def test_constants(device, dtype):
    numbers = [*edge_values(dtype).tolist(), *([0.1, 1e-30, 3e38, 16777217] if dtype == "float32" else [])]
    results = run(
        device, lambda: build.elementwise_multi(lambda: [f.constant(n, dtype) for n in numbers], shape=(3,))
    )
    np.testing.assert_array_equal(results, np.array([[n] * 3 for n in numbers], dtype), strict=True)


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_constant_zero_keeps_its_sign(device, zero):
    (result,) = run(device, mapping(lambda x: x / zero), floats([1]))
    assert result[0] == np.copysign(np.inf, zero)


def test_relu_keeps_nan(device):
    (result,) = run(device, mapping(lambda x: f.at_least(x, 0)), floats([np.nan, -1, 2]))
    np.testing.assert_array_equal(result, [np.nan, 0, 2])


def test_where_ignores_the_branch_not_taken(device):
    check(device, mapping(lambda x: f.where(x > 0, f.log(x), 0)), floats([-1, 0, 2, np.nan]))


def weighted(a, b):
    return a - 2 * b


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((), ()),
        ((1,), ()),
        ((1031,), (1031,)),
        ((70001,), ()),
        ((), (5, 3)),
        ((37, 19), (1, 19)),
        ((37, 19), (37, 1)),
        ((37, 1), (1, 19)),
        ((3, 5, 7), (3, 1, 7)),
        ((3, 17, 4, 5), (1, 17, 1, 1)),
        ((3, 17, 4, 5), (3, 1, 4, 5)),
        ((3, 17, 4, 5), (3, 17, 1, 1)),
        ((3, 1, 4, 1), (1, 2, 1, 5)),
        ((2, 1, 4, 1, 3, 1), (1, 3, 1, 2, 1, 5)),
        ((0, 3), (1, 3)),
        ((2, 0, 3, 3), ()),
    ],
    ids=str,
)
def test_broadcasting(device, left, right):
    check(device, mapping(weighted), sample(left), sample(right, seed=1))


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=5, min_side=0, max_side=6))
def test_any_broadcasting(device, shapes):
    left, right = shapes.input_shapes
    check(device, mapping(weighted), sample(left), sample(right, seed=1), scale=1)


def test_expanding(device):
    check_exact(device, lambda x: build.expand(x, (2, 3, 4, 5)), sample((1, 3, 1, 5), "int32"))


def test_inputs_and_results_of_mixed_types(device):
    def formula(keep, pixel, label, x):
        return f.where(keep, x, 0), pixel.to("float32") * 2, label + pixel, x < 0

    check_exact(device, mapping(formula), *(sample((9, 7), t) for t in ("bool", "uint8", "int64", "float32")))


def summed(device, axes):
    """Two sums of products, in one `Elementwise` if the device offers that."""

    def products(a, b, c):
        return a * c, a * b

    def build_sums(a, b, c):
        if a.dtype == "float32" and get_backend(device).fuses_sum(a.shape, axes):
            return build.elementwise_multi(products, a, b, c, sum_axes=axes)
        return [build.reduce("sum", x, axes) for x in build.elementwise_multi(products, a, b, c)]

    return build_sums


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((7, 5), (0,)),
        ((3000, 33), (0,)),
        ((9, 300), (1,)),
        ((700, 21), (1,)),
        ((3, 5000), (1,)),
        ((6, 5, 70), (0, 2)),
        ((70, 19, 6, 7), (2, 3)),
        ((5, 19, 6, 7), (1, 2, 3)),
        ((5, 19, 6, 7), (0, 2, 3)),
        ((16, 32, 14, 14), (0, 2, 3)),
        ((4, 1, 9, 9), (0, 2, 3)),
        ((5, 19, 6, 7), (0, 1, 2, 3)),
        ((401, 203), (0, 1)),
        ((0, 4), (0,)),
        ((4, 0), (0,)),
    ],
    ids=str,
)
def test_fused_sums(device, shape, axes):
    channels = tuple(size if axis == 1 else 1 for axis, size in enumerate(shape))
    check_sums(device, summed(device, axes), sample(shape), sample(shape, seed=1), sample(channels, seed=2))


@given(st.lists(st.integers(2, 9), min_size=4, max_size=4).map(tuple), st.sets(st.integers(0, 3), min_size=1))
def test_any_fused_sum(device, shape, axes):
    check_sums(device, summed(device, tuple(sorted(axes))), sample(shape), sample(shape, seed=1), sample(()))
