"""Correct devices pass, on real images and where rounding is at its worst."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.ir import build
from dlcore.parity import Report, check_parity
from dlcore.parity.compare import difference
from tests.parity.cases import images, small_cnn
from tests.parity.faults import Faulty, Twin, changing, is_relu_gradient

# A check that comes nearer than this to its tolerance would raise a false alarm on some other seed.
HEADROOM = 0.5
# A value within rounding of a kink is rare. Many flips would mean that the allowance hides a fault.
MOST_SEEDS_WITH_KINKS = 5
BATCH_SIZES = {"mlp": 128, "lenet": 128, "cnn": 32}


def assert_clear(report: Report) -> None:
    assert report.passed, report.first_failure
    assert report.worst_rounding.rounding_share < HEADROOM, report.worst_rounding


def check_seed(name: str, seed: int) -> Report:
    """The seed picks the weights, the masks, the images, and how far training has gone."""
    dl.manual_seed(seed)
    model = nn.Sequential(nn.Standardize(72, 90), dl.models.BY_NAME[name]()).to("cpu")
    loss, optimizer = nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters(), lr=3e-3)
    trainer, size = dl.Trainer(model, loss, optimizer), BATCH_SIZES[name]
    for step in range(seed % 4 * 20):
        trainer.step(*images(size, 1000 * seed + step))
    return check_parity(model, *images(size, seed), loss, optimizer, ["cpu", "numpy"])


@pytest.mark.parametrize(("name", "seed"), [("mlp", 2), ("lenet", 0), ("lenet", 3), ("cnn", 1)])
def test_real_images(name, seed):
    assert_clear(check_seed(name, seed))


@pytest.mark.slow
@pytest.mark.parametrize("name", BATCH_SIZES)
def test_real_images_with_100_seeds(name):
    reports = [check_seed(name, seed) for seed in range(100)]
    worst = max((report.worst_rounding for report in reports), key=lambda finding: finding.rounding_share)
    kinks = {seed: report.kinks for seed, report in enumerate(reports) if report.kinks}
    print(f"{name}: {worst.rounding_share:.1%} of the tolerance, in {worst}. Flipped kinks by seed: {kinks}")
    for report in reports:
        assert_clear(report)
    assert len(kinks) <= MOST_SEEDS_WITH_KINKS


@pytest.mark.slow
@pytest.mark.parametrize("name", dl.models.BY_NAME)
def test_every_built_in_model(device, name):
    model = nn.Sequential(nn.Standardize(), dl.models.BY_NAME[name](10, (1, 28, 28)))
    assert_clear(check_parity(model, *images(4), devices=[Twin(device), "numpy"]))


def test_every_device(device):
    assert_clear(check_parity(small_cnn(), *images(), devices=[Twin(device), "numpy"]))


@pytest.mark.parametrize("grey", [0, 200])
def test_blank_images(grey):
    model = small_cnn()
    model.scale.set_statistics(72, 90)
    x, y = images()
    assert_clear(check_parity(model, np.full_like(x, grey), y, devices=["cpu", "numpy"]))


def test_a_model_that_is_sure_of_every_answer():
    model = small_cnn()
    with dl.no_grad():
        model.head.weight *= 1000
    assert_clear(check_parity(model, *images(), devices=["cpu", "numpy"]))


class OnTheKink(nn.Module):
    """Each ReLU input is `offset`, give or take the rounding of the terms that cancel in it."""

    def __init__(self, offset):
        self.weight, self.offset = nn.Parameter(np.linspace(1, 2, 50)), offset

    def forward(self, x):
        scaled = x * self.weight
        return dl.relu(scaled / 3 * 3 - scaled.detach() + self.offset).sum(1)


def test_a_mask_may_differ_only_where_its_margin_is_within_tolerance():
    x, y = np.random.default_rng(0).uniform(1, 2, (16, 50)), np.ones(16)

    def check(offset, device):
        model = OnTheKink(offset)
        optimizer = dl.optim.SGD(model.parameters(), lr=0)
        return check_parity(model, x, y, optimizer=optimizer, devices=[device, "numpy"])

    shut_mask = changing(is_relu_gradient, lambda grad: build.full(grad.shape, 0, grad.dtype))
    shut_when_fused = Faulty(shut_mask, when=lambda program, _: len(program.ops) > 1)
    assert check(0.0, Twin()).passed
    flipped = check(1e-6, shut_when_fused)
    assert_clear(flipped)
    assert flipped.kinks and flipped.worst.share > 10 * flipped.worst_rounding.rounding_share
    assert f"flipped kinks in {flipped.kinks:,} of the values" in flipped.verdict()
    assert check(1e-3, Twin()).kinks == 0
    assert check(1e-3, shut_when_fused).first_failure.phase == "backward"


def test_only_a_gap_that_needs_a_flipped_comparison_counts_as_a_kink():
    expected, slack, rounding_slack = np.ones(4), np.array([0, 2, 2, 2.0]), np.array([0, 0, 2, 0.0])
    actual = expected + np.array([1e-5, 1, 1, 3])  # rounding, a flip, cancellation, more than a flip
    found = difference(actual, expected, 1e-4, slack, rounding_slack)
    assert (found.kinks, found.kink_error) == (1, found.residual[1])
    np.testing.assert_array_equal(found.residual, difference(actual, expected, 1e-4, slack).residual)


class Assorted(nn.Module):
    """The primitives that the built-in models leave out."""

    def __init__(self):
        self.conv, self.table = nn.Conv2d(2, 4, 3, groups=2), nn.Parameter(dl.randn(5, 4))

    def forward(self, x, index):
        elementwise_multi = dl.tanh(self.conv(x))
        pooled = nn.functional.avg_pool2d(elementwise_multi, 2).permute(0, 2, 3, 1).reshape(len(x), -1, 4)
        keys = self.table[index]
        weights = dl.softmax(pooled @ keys[:, :, None], 1)
        strongest = (elementwise_multi * 1.7).flatten(2).max(2)[0] + (elementwise_multi * 0.3).max()
        masked = dl.where(keys > 0, dl.log(keys), -1.0).detach()
        return dl.cat([(weights * pooled).sum(1), dl.sigmoid(strongest), masked.clamp(-2, 2)], 1)


@pytest.mark.parametrize(
    "device",
    [
        "numpy",
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=[pytest.mark.slow, pytest.mark.cuda]),
    ],
    indirect=True,
)
def test_assorted_operations(device):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((6, 2, 8, 8)), generator.integers(0, 5, 6)
    assert_clear(check_parity(Assorted(), x, np.arange(6), devices=[Twin(device), "numpy"]))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_attention_whose_key_bias_has_a_gradient_of_zero(precision):
    """AdamW magnifies the noise in that gradient, so both runs of the program must sum in one order."""

    class SelfAttention(nn.Module):
        def __init__(self):
            self.qkv = nn.Linear(8, 24)

        def forward(self, x):
            q, k, v = self.qkv(x).reshape(len(x), -1, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
            return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    x, y = np.random.default_rng(0).standard_normal((2, 3, 5, 8), np.float32)
    report = check_parity(SelfAttention(), x, y, devices=["cpu", "numpy"], precision=precision)
    assert report.passed, report.verdict()
