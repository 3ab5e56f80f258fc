"""The losses against PyTorch, at extremes, and on input that they must refuse."""

import numpy as np
import pytest

import dlcore as dl
from dlcore.errors import UsageError
from dlcore.nn import functional as F
from dlcore.nn import loss as nn
from tests.pytorch import as_tensor, assert_close, cases, compare, normal, positive, torch

pytestmark = pytest.mark.usefixtures("device")

ROWS, IMAGES = (6, 4), (2, 3, 4, 5)
LABELS = np.array([0, -100, 1, 3, 3, 2])
PIXEL_LABELS = np.random.default_rng(0).integers(3, size=(2, 4, 5))


def probabilities(*shape, seed=0):
    return 1 / (1 + np.exp(normal(*shape, seed=seed)))


BINARY = [ROWS, probabilities(*ROWS)]
CASES = {
    "l1": ("L1Loss", [IMAGES, IMAGES], {}),
    "huber": ("HuberLoss", [ROWS, ROWS], {"delta": 0.7}),
    "smooth l1": ("SmoothL1Loss", [ROWS, ROWS], {"beta": 0.7}),
    "smooth l1 with no curve": ("SmoothL1Loss", [ROWS, ROWS], {"beta": 0.0}),
    "logits": ("BCEWithLogitsLoss", BINARY, {}),
    "logits, weighted": ("BCEWithLogitsLoss", BINARY, {"weight": positive(6, 1), "pos_weight": positive(4)}),
    "probabilities": ("BCELoss", [probabilities(*ROWS, seed=1), BINARY[1]], {"weight": positive(4)}),
    "nll": ("NLLLoss", [ROWS, LABELS], {"weight": positive(4)}),
    "nll of pixels": ("NLLLoss", [IMAGES, PIXEL_LABELS], {"ignore_index": 1}),
    "nll of sequences": ("NLLLoss", [(2, 3, 5), PIXEL_LABELS[:, 0]], {}),
    "nll of one sample": ("NLLLoss", [(4,), np.array(2)], {}),
}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(**cases(CASES))
def test_losses_match_pytorch(case, reduction):
    name, inputs, options = case

    def loss(lib, output, target):
        given = {
            key: as_tensor(lib, value).to(output.dtype) if isinstance(value, np.ndarray) else value
            for key, value in options.items()
        }
        return getattr(nn if lib is dl else lib.nn, name)(reduction=reduction, **given)(output, target)

    compare(loss, *inputs)


def terms_and_slopes(function, output, target):
    output = dl.tensor(output, dl.float32, requires_grad=True)
    terms = function(output, dl.tensor(target), reduction="none")
    terms.sum().backward()
    return terms.numpy(), output.grad.numpy()


def test_logits_at_extremes():
    logits = [30, -30, 1000, -1000, np.inf, -np.inf, np.inf, 0, np.nan]
    terms, slopes = terms_and_slopes(F.binary_cross_entropy_with_logits, logits, [1, 0, 0, 1, 1, 0, 0, 1, 1])
    tiny = np.exp(-30)
    np.testing.assert_allclose(terms, [tiny, tiny, 1000, 1000, 0, 0, np.inf, np.log(2), np.nan], rtol=1e-6)
    np.testing.assert_allclose(slopes, [-tiny, tiny, 1, -1, 0, 0, 1, -0.5, np.nan], rtol=1e-6)


def test_certain_probabilities_cost_what_pytorch_charges():
    p, t = [0.0, 1.0, 0.0, 1.0, 1e-9], [0.0, 1.0, 1.0, 0.0, 0.0]
    theirs = torch.tensor(p, requires_grad=True)
    expected = torch.nn.functional.binary_cross_entropy(theirs, torch.tensor(t), reduction="none")
    expected.sum().backward()
    found = terms_and_slopes(F.binary_cross_entropy, p, t)
    np.testing.assert_allclose(found, [expected.detach(), theirs.grad], rtol=1e-6)


@pytest.mark.parametrize("function", [F.l1_loss, F.huber_loss, F.smooth_l1_loss])
def test_robust_losses_at_extremes(function):
    terms, slopes = terms_and_slopes(function, [0, 1e30, -np.inf, np.nan], [0.0] * 4)
    at_nan = 0 if function is F.l1_loss else np.nan  # as in PyTorch
    np.testing.assert_allclose([terms, slopes], [[0, 1e30, np.inf, np.nan], [0, 1, -1, at_nan]], rtol=1e-6)


def test_nll_reads_only_the_labelled_class():
    assert float(F.nll_loss(dl.tensor([[-np.inf, -2.0], [np.nan, np.nan]]), dl.tensor([1, -100]))) == 2


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool, np.float32])
def test_a_column_of_logits_pairs_with_flat_labels_of_any_type(dtype):
    logits, labels, weight = normal(6, 1), np.array([0, 1, 1, 0, 1, 0]), positive(6)
    theirs = [torch.tensor(array) for array in (logits[:, 0], labels.astype(np.float32), weight)]
    got = nn.BCEWithLogitsLoss(weight)(dl.tensor(logits), labels.astype(dtype))
    assert_close(got, torch.nn.functional.binary_cross_entropy_with_logits(*theirs))


def test_the_perceptron_loss_pushes_on_mistakes_alone():
    terms, slopes = terms_and_slopes(F.perceptron_loss, [[2], [2], [0], [0], [-3], [-3]], [1, 0, 1, 0, 1, 0])
    assert (terms.ravel().tolist(), slopes.ravel().tolist()) == ([0, 2, 0, 0, 3, 0], [0, 1, -1, 0, -1, 0])
    terms, slopes = terms_and_slopes(F.perceptron_loss, [[1, 5, 2], [1, 5, 2], [0, 0, 0]], [1, 2, 2])
    assert (terms.tolist(), slopes.tolist()) == ([0, 3, 0], [[0, 0, 0], [0, 1, -1], [1, 0, -1]])


def three():
    return dl.tensor([0.2, 0.5, 0.9])


REFUSED = {
    "labels of -1": (lambda: nn.BCEWithLogitsLoss()(three(), np.array([-1, 1, -1])), "0 to 1, got 2 outside"),
    "logits for BCELoss": (lambda: nn.BCELoss()(three() * 3, three()), "BCEWithLogitsLoss takes logits"),
    "perceptron label": (lambda: nn.PerceptronLoss()(three()[None], np.array([3])), "got label 3"),
    "nll label": (lambda: nn.NLLLoss()(three()[None], np.array([-2])), "3 classes, got label -2"),
    "nll of probabilities": (lambda: nn.NLLLoss()(three()[None], three()[None]), "integer labels"),
    "shapes": (lambda: nn.L1Loss()(dl.zeros(3, 3), three()), r"target of the input's shape \(3, 3\)"),
    "pos_weight": (lambda: nn.BCEWithLogitsLoss(pos_weight=[1, 2])(three(), three()), "weights that broad"),
    "trained weight": (lambda: nn.BCELoss(three().requires_grad_())(three(), three()), "no gradient"),
    "delta": (lambda: nn.HuberLoss(delta=0), "delta to be a finite number above 0"),
}


@pytest.mark.parametrize(**cases(REFUSED))
def test_bad_input_is_refused(case):
    call, message = case
    with pytest.raises(UsageError, match=message):
        call()
