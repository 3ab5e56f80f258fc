"""The built-in activations at extremes, and activations that users write."""

import math
import pickle

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.context import context
from dlcore.errors import UsageError
from dlcore.nn import activation
from dlcore.nn import functional as F
from dlcore.nn.pointwise import RULES
from dlcore.ops import symbolic
from dlcore.ops.rules import pointwise
from tests.pytorch import assert_close, assert_identical, cases, compare, normal, torch

pytestmark = pytest.mark.usefixtures("device")

INF = np.inf
# With each one's values and slopes at minus and plus infinity.
BUILT_IN = {
    "softsign": ("softsign", {}, [-1, 1], [0, 0]),
    "leaky_relu": ("leaky_relu", {"negative_slope": 0.25}, [-INF, INF], [0.25, 1]),
    "elu": ("elu", {"alpha": 0.5}, [-0.5, INF], [0, 1]),
    "gelu": ("gelu", {}, [0, INF], [0, 1]),
    "gelu by tanh": ("gelu", {"approximate": "tanh"}, [0, INF], [0, 1]),
    "silu": ("silu", {}, [0, INF], [0, 1]),
    "softplus": ("softplus", {"beta": 2.0, "threshold": 9.0}, [0, INF], [0, 1]),
}


def values_and_slopes(lib, function, points, dtype):
    x = lib.tensor(points, dtype=dtype, requires_grad=True)
    y = function(x)
    y.sum().backward()
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize(**cases(BUILT_IN))
def test_activations_match_pytorch(case):
    name, options, *_ = case
    compare(lambda lib, x: getattr(lib.nn.functional, name)(x * 3, **options), (2, 3, 4, 5))


@pytest.mark.parametrize(**cases(BUILT_IN))
def test_every_element_is_accurate_from_tiny_to_huge(case):
    name, options, limits, limit_slopes = case
    sizes = np.float32([0, *np.geomspace(1e-20, 3e38, 60), *np.linspace(0.1, 5, 50)])
    points = np.concatenate([sizes, -sizes])

    def on(lib, points, dtype):
        return values_and_slopes(lib, lambda x: getattr(lib.nn.functional, name)(x, **options), points, dtype)

    (values, slopes), expected = on(dl, points, dl.float32), on(torch, points, torch.float64)
    np.testing.assert_allclose(values, expected[0], rtol=5e-6, atol=1e-15)
    np.testing.assert_allclose(slopes, expected[1], rtol=5e-6, atol=2e-6)
    values, slopes = on(dl, [-INF, INF, np.nan], dl.float32)
    assert_identical([values, slopes[:2]], [np.float32([*limits, np.nan]), np.float32(limit_slopes)])


def test_gelu_keeps_its_digits_in_the_lower_tail():
    points = np.linspace(-12, -4, 33)
    expected = [x * math.erfc(-x / math.sqrt(2)) / 2 for x in points]
    np.testing.assert_allclose(F.gelu(dl.tensor(points)), expected, rtol=1e-6)


def mish(x):
    return x * F.softplus(x).tanh()


OWN = {
    "mish": lambda lib: lambda x: x * lib.nn.functional.softplus(x).tanh(),
    "arithmetic": lambda lib: lambda x: np.float32(2) * x / (1 + x**2) - (-x) ** 3 + 2**x + abs(x) ** 1.5,
    "pieces": lambda lib: (
        lambda x: lib.where((x > 0) & ~(x > 1), x.expm1(), x.clamp(-1, 2) * (x < 3).float())
    ),
    "functions": lambda lib: lambda x: lib.exp(-x.square()).log1p().sqrt() + lib.maximum(x, x % 0.5),
    "modules": lambda lib: lib.nn.Sequential(lib.nn.GELU(), lib.nn.ReLU(inplace=True)),
    "nothing": lambda lib: lambda x: x,
}


@pytest.mark.parametrize(**cases(OWN))
def test_own_activations_match_pytorch(case):
    compare(lambda lib, x: (nn.Pointwise(case(dl)) if lib is dl else case(lib))(x), (2, 3, 4, 5))


def test_further_tensors_broadcast_and_get_gradients():
    def swish(lib, x, beta, gain):
        def function(x, gain):
            return gain * x * lib.sigmoid(beta * x)

        return (nn.Pointwise(function) if lib is dl else function)(x, gain)

    compare(swish, (2, 3, 4, 5), (3, 1, 1), ())


def test_a_branch_not_taken_does_not_spoil_the_gradient():
    root = nn.Pointwise(lambda x: dl.where(x > 0, x.sqrt(), x))
    assert_identical(values_and_slopes(dl, root, [-1.0, 4.0], dl.float32), ([-1, 2], [1, 0.25]))


def test_detach_passes_a_gradient_straight_through():
    stairs = nn.Pointwise(lambda x: x + (x // 1 - x).detach())
    assert_identical(values_and_slopes(dl, stairs, [-0.5, 2.5], dl.float32), ([-1, 2], [1, 1]))
    assert_identical(values_and_slopes(dl, nn.Pointwise(lambda x: x // 1), [2.5], dl.float32), ([2], [0]))


def test_an_own_activation_is_one_operation_each_way(monkeypatch):
    x, upstream, ran = dl.randn(8, 4, requires_grad=True), dl.ones(8, 4), []
    monkeypatch.setattr(context, "on_program", lambda compiled, *_: ran.append(len(compiled.recorded.ops)))
    nn.Pointwise(lambda x: nn.Pointwise(mish)(x) * 2)(x).backward(upstream)
    assert ran == [1, 1]


def test_a_number_that_changes_takes_effect_in_a_replayed_step():
    slope, x = 1.0, np.full((2, 1), -1, np.float32)
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Pointwise(lambda x: dl.where(x > 0, x, slope * x)))
    nn.init.ones_(model[0].weight)
    trainer, weight = dl.Trainer(model, nn.L1Loss(), dl.optim.SGD(model.parameters(), lr=0.01)), 1.0
    for slope in (1.0, 1.0, 0.5, 3.0):
        assert_close(model.predict(x), x * slope * weight)
        assert float(trainer.step(x, 0 * x)) == pytest.approx(slope * weight)
        weight -= 0.01 * slope


@pytest.mark.parametrize(**cases(OWN))
def test_an_own_activation_is_saved_as_its_steps(case, tmp_path):
    layer = original = nn.Pointwise(case(dl))
    for _ in range(2):
        dl.save(layer, tmp_path / "model.safetensors")
        layer = dl.load(tmp_path / "model.safetensors")
    points = normal(2, 3, 4, 5)
    assert_identical(*(values_and_slopes(dl, each, points, dl.float32) for each in (layer, original)))


def test_one_that_uses_other_tensors_is_loaded_into(tmp_path):
    gain, path = dl.tensor([1.0, 2.0, 3.0]), tmp_path / "model.safetensors"
    model, other = (nn.Sequential(nn.Linear(4, 3), nn.Pointwise(lambda x: x * gain)) for _ in range(2))
    for needs_code in (nn.Pointwise(lambda x, y: x * y), model):
        dl.save(needs_code, path)
        with pytest.raises(dl.Error, match="needs the code of Pointwise"):
            dl.load(path)
    assert_identical(dl.load(path, into=other).predict(normal(2, 4)), model.predict(normal(2, 4)))


def test_one_with_a_name_is_pickled():
    copy = pickle.loads(pickle.dumps(nn.Pointwise(mish)))
    assert_close(copy(normal(2, 4)), mish(dl.tensor(normal(2, 4))))
    assert repr(copy) == "Pointwise(mish)"


def test_every_pointwise_rule_has_a_name_in_the_file_format():
    families = (vars(family).values() for family in (pointwise, symbolic, activation))
    rules = {rule for family in families for rule in family if isinstance(rule, pointwise.PointwiseRule)}
    assert rules == set(RULES.values()) and len(rules) == len(RULES)


def test_a_function_is_saved_as_its_steps():
    assert symbolic.as_text(mish, RULES) == "softplus(x, 1.0, 20.0); tanh(#0); multiply(x, #1)"


@pytest.mark.parametrize("steps", ["print(x)", "exp(x, x)", "exp(#0)", "add(x, null)", "x", "exp(x); " * 200])
def test_damaged_steps_are_refused(steps):
    layer = nn.Pointwise(mish)
    layer.function = steps
    with pytest.raises(UsageError, match="steps that this version of dlcore knows"):
        layer(dl.ones(2))


def chain(numbers, steps):
    def function(x):
        for place in range(steps):
            x = x * (1 + place / 1000) if place < numbers else F.gelu(x) if place % 20 == 0 else -x
        return x

    return function


def test_the_longest_function_allowed_works():
    function, points = chain(symbolic.MOST_OPERANDS - 1, symbolic.MOST_STEPS), normal(2, 3, 4, 5)
    fused, plain = (values_and_slopes(dl, f, points, dl.float32) for f in (nn.Pointwise(function), function))
    assert_close(np.stack(fused), np.stack(plain))


REFUSED = {
    "if": (lambda x: x if x > 0 else -x, r"Python's if.*dl\.where"),
    "max": (lambda x: max(x, 0), r"x\.clamp"),
    "math": (lambda x: math.exp(x), r"dl\.exp"),
    "numpy": (lambda x: np.tanh(x), "math and NumPy"),
    "a method": (lambda x: x - x.mean(), "got 'mean'"),
    "a function": (lambda x: F.softmax(x, 1), "pointwise operations only"),
    "dropout": (F.dropout, "pointwise operations only"),
    "an index": (lambda x: x[0], "cannot index"),
    "a constant": (lambda x: 1.0, "made from its input, got float"),
    "a float as a condition": (lambda x: dl.where(x, x, 0), "a bool condition"),
    "too long": (chain(0, 10**9), "at most 100 operations"),
}


@pytest.mark.parametrize(**cases(REFUSED))
def test_what_a_formula_cannot_hold_is_named(case):
    function, message = case
    with pytest.raises(UsageError, match=f"layer '0', Pointwise.*{message}"):
        nn.Sequential(nn.Pointwise(function))(dl.ones(2, 2))
