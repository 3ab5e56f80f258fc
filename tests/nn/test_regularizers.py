"""Channel dropout, the norms of single samples, padding, orthogonal weights and gradient clipping."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.errors import DivergenceError, UsageError
from dlcore.nn import functional as F
from tests.pytorch import as_tensor, assert_close, assert_identical, cases, compare, normal, torch, twins

pytestmark = pytest.mark.usefixtures("device")

IMAGES = (2, 6, 4, 5)


@pytest.mark.parametrize("layer, shape", [(nn.Dropout2d, (40, 50, 2, 3)), (nn.Dropout1d, (40, 50, 6))])
def test_whole_channels_are_dropped_alike_on_every_device(layer, shape):
    results = []
    for place in ("numpy", None):
        dl.manual_seed(1)
        x = dl.ones(shape, device=place, requires_grad=True)
        y = layer(0.3)(x)
        y.sum().backward()
        results += [y.numpy().reshape(40, 50, 6), x.grad.numpy().reshape(40, 50, 6)]
    kept = results[0][..., :1] != 0
    assert_identical(results, [np.broadcast_to(kept * np.float32(1 / 0.7), (40, 50, 6))] * 4)
    assert kept.mean() == pytest.approx(0.7, abs=0.03)
    assert len(np.unique(kept, axis=0)) == 40
    assert layer(0.3).eval()(x) is x


@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from([(3,), (70,), (3, 2), (9, 9), (2, 2, 2)]))
def test_group_norm(groups, each, cells):
    channels = (groups * each,)
    compare(
        lambda lib, x, *affine: lib.nn.functional.group_norm(x, groups, *affine),
        (2, *channels, *cells),
        channels,
        channels,
    )


@pytest.mark.parametrize(
    "shape, last",
    [((7,), 1), ((5, 200), 1), ((2, 3, 20), 1), ((2, 3, 4), 2), ((0, 4), 1), ((2, 2, 3, 2, 2), 4)]
    + [(IMAGES, last) for last in (1, 2, 3, 4)],
)
def test_layer_norm(shape, last):
    sizes = shape[-last:]
    compare(lambda lib, x, *affine: lib.nn.functional.layer_norm(x, sizes, *affine), shape, sizes, sizes)


@pytest.mark.parametrize("layer", [lambda: nn.LayerNorm(3), lambda: nn.GroupNorm(1, 3)])
def test_norms_keep_their_digits_far_from_zero_and_their_samples_apart(layer):
    rows = np.float32([[1e6, 1e6 + 1, 1e6 + 2], [12345.678] * 3, [1, np.nan, 2]])
    np.testing.assert_allclose(layer()(rows), [[-1.22474, 0, 1.22474], [0] * 3, [np.nan] * 3], atol=1e-5)


def test_resetting_a_batch_norm_makes_it_new():
    layer = nn.BatchNorm1d(4)
    nn.init.normal_(layer.weight)
    layer(normal(6, 4))
    layer.reset_parameters()
    assert_identical(layer.state_dict(), nn.BatchNorm1d(4).state_dict())


@pytest.mark.parametrize(
    "pad, options",
    [((1, 2), {}), ((1, -2, 0, 3, -1, 1), {"value": 1.5})]
    + [((2, 1, 3, -1), {"mode": mode}) for mode in ("reflect", "replicate")]
    + [((2, 1, 0, 4), {"mode": "circular"})],
)
def test_pad(pad, options):
    compare(lambda lib, x: lib.nn.functional.pad(x, pad, **options), IMAGES)


def test_one_hot():
    labels = np.random.default_rng(0).integers(4, size=(2, 3, 5))
    compare(lambda lib, y: (lib.nn.functional.one_hot(y), lib.nn.functional.one_hot(y[0, 0], 7)), labels)


@pytest.mark.parametrize("shape", [(5, 12), (12, 5), (6, 2, 3, 3)])
def test_orthogonal_weights_are_orthogonal_and_alike_on_every_device(shape):
    found = []
    for place in ("numpy", None):
        dl.manual_seed(3)
        found.append(nn.init.orthogonal_(nn.Parameter(dl.zeros(shape, device=place)), gain=2).numpy())
    assert_identical(*found)
    assert_close(
        np.linalg.svd(found[0].reshape(shape[0], -1))[1], np.full(min(found[0][0].size, shape[0]), 2.0)
    )


def test_orthogonal_weights_favour_no_sign():
    dl.manual_seed(0)
    corners = [float(nn.init.orthogonal_(dl.zeros(3, 3)).numpy()[0, 0]) for _ in range(100)]
    assert abs(np.mean(corners)) < 0.2


CLIPPING = {
    "norm": lambda utils, p: utils.clip_grad_norm_(p, 0.5),
    "a norm within the limit": lambda utils, p: utils.clip_grad_norm_(p, 1000),
    "largest": lambda utils, p: utils.clip_grad_norm_(p, 0.5, norm_type="inf"),
    "sum": lambda utils, p: utils.clip_grad_norm_(next(p), 0.5, norm_type=1),
    "value": lambda utils, p: utils.clip_grad_value_(p, 0.5) or np.zeros(1),
}


@pytest.mark.parametrize(**cases(CLIPPING))
def test_clipping_matches_pytorch(case):
    found = []
    for lib, model in zip((dl, torch), twins(lambda lib: lib.nn.Linear(4, 3)), strict=True):
        model.unused = lib.nn.Linear(1, 1)
        model(as_tensor(lib, normal(6, 4))).square().sum().backward()
        found.append([model.weight.grad, model.bias.grad, case(lib.nn.utils, model.parameters())])
    for got, expected in zip(*found, strict=True):
        assert_close(got, expected)


def test_clipping_can_refuse_a_gradient_that_is_not_finite():
    weight = nn.Parameter([1.0, 2.0])
    weight.grad = dl.tensor([np.inf, 1.0])
    with pytest.raises(DivergenceError, match="norm of the gradients is inf"):
        nn.utils.clip_grad_norm_([weight], 1.0, error_if_nonfinite=True)
    assert weight.grad.tolist() == [np.inf, 1.0]


REFUSED = {
    "groups": (lambda: nn.GroupNorm(4, 6), "a divisor of 6 channels"),
    "channels": (lambda: nn.GroupNorm(2, 4, affine=False)(dl.ones(IMAGES)), r"shape \(N, 4, \.\.\.\)"),
    "last sizes": (lambda: nn.LayerNorm(6)(dl.ones(IMAGES)), r"ends in \(6,\)"),
    "rows for Dropout2d": (lambda: nn.Dropout2d()(dl.ones(3, 4)), r"\(N, C, H, W\), got shape \(3, 4\)"),
    "odd padding": (lambda: F.pad(dl.ones(3), (1,)), "two numbers for each"),
    "wide reflection": (lambda: F.pad(dl.ones(1, 3), (3, 0), "reflect"), "what 3 cells give"),
    "label": (lambda: F.one_hot(dl.tensor([3]), 3), "3 classes, got label 3"),
    "a model to clip": (lambda: nn.utils.clip_grad_norm_(nn.Linear(1, 1), 1), r"model\.parameters\(\)"),
    "approximation": (lambda: nn.GELU("fast"), '"none" or "tanh"'),
}


@pytest.mark.parametrize(**cases(REFUSED))
def test_bad_input_is_refused(case):
    call, message = case
    with pytest.raises(UsageError, match=message):
        call()
