"""A loss that is a function scores and trains as on the whole data, however that is cut into batches."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from tests.pytorch import assert_same_state, cases, normal, torch, twins

# A tagger whose sequences are as long as it has classes. The early samples are mostly padding.
COUNT, LENGTH, CLASSES = 24, 4, 4
X = normal(COUNT, LENGTH, 5)
_RNG = np.random.default_rng(0)
_IS_PADDING = _RNG.random((COUNT, LENGTH)) > np.linspace(0.1, 1.3, COUNT)[:, None]
Y = np.where(_IS_PADDING, 0, _RNG.integers(1, CLASSES, (COUNT, LENGTH)))


def tagging(lib, out, y, **options):
    return lib.nn.functional.cross_entropy(out.transpose(1, 2), y, ignore_index=0, **options)


def by_weight(lib, out, y):
    weight = lib.tensor([0.1, 1.0, 9.0, 2.0], dtype=out.dtype)
    return lib.nn.functional.cross_entropy(out.reshape(-1, CLASSES), y.reshape(-1), weight)


def masked_mse(lib, out, y):
    picked = out[:, :, 0][y != 1]
    return lib.nn.functional.mse_loss(picked, picked.detach() * 0 + 2)


def accumulated(lib, out, y):
    loss = tagging(lib, out, y)
    loss *= 2
    loss += by_weight(lib, out, y)
    return loss


def if_any(lib, out, y):
    return tagging(lib, out, y) if (y != 0).any() else out.sum() * 0


def two_guarded(lib, out, y):
    """The first term has labels only in the last samples, and the second none in the very last."""
    is_dense = (y != 0).all(1, keepdim=True)
    return if_any(lib, out, lib.where(is_dense, y, 0)) + 5 * if_any(lib, -out, lib.where(is_dense, 0, y))


def two_branches(lib, out, y):
    is_dense = (y != 0).all(1)
    if not is_dense.any():
        return by_weight(lib, out, y)
    return lib.nn.functional.mse_loss(out[is_dense], out[is_dense].tanh()) + by_weight(lib, out, y)


def hand_written(lib, out, y):
    """Some batches have no sample that counts."""
    mask = (y != 0).all(1).float()
    loss = (out.square().mean((1, 2)) * mask).sum()
    loss /= mask.sum().clamp(min=1)
    return loss + out.abs().mean()


LOSSES = {
    "skipped without labels": lambda lib, o, y: if_any(
        lib, o, lib.where((y != 0).all(1, keepdim=True), y, 0)
    ),
    "two that are skipped": two_guarded,
    "one term in two branches": two_branches,
    "ignored labels": tagging,
    "class weights": by_weight,
    "nll": lambda lib, o, y: lib.nn.NLLLoss(ignore_index=0)(o.log_softmax(2).transpose(1, 2), y),
    "scaled": lambda lib, o, y: tagging(lib, o, y) / 3,
    "two denominators": lambda lib, o, y: tagging(lib, o, y) + 0.5 * by_weight(lib, o, y),
    "one denominator twice": lambda lib, o, y: tagging(lib, o, y) - 0.4 * tagging(lib, o * o, y),
    "with a penalty": lambda lib, o, y: tagging(lib, o, y) + o.square().mean(),
    "with a paired loss": lambda lib, o, y: tagging(lib, o, y) + lib.nn.functional.l1_loss(o, o.tanh()),
    "stacked": lambda lib, o, y: lib.stack([tagging(lib, o, y), by_weight(lib, o, y)]).mean(),
    "in place": accumulated,
    "selected by a mask": masked_mse,
    "a mask and labels": lambda lib, o, y: masked_mse(lib, o, y) + tagging(lib, o, y),
    "a sum made a mean": lambda lib, o, y: tagging(lib, o, y, reduction="sum") / len(y),
    "a masked mean": lambda lib, o, y: tagging(lib, o, y, reduction="none").sum() / (y != 0).sum(),
    "a sum over its count": lambda lib, o, y: 2 * tagging(lib, o, y, reduction="sum").div((y != 0).sum()),
    "a hand-written masked mean": hand_written,
    "over a constant": lambda lib, o, y: o.square().mean() / lib.tensor([1.0, 2.0]).sum(),
    "unreduced": lambda lib, o, y: tagging(lib, o, y, reduction="none").mean(),
}
SUMS = {
    "a sum": lambda lib, o, y: tagging(lib, o, y, reduction="sum"),
    "two sums": lambda lib, o, y: tagging(lib, o, y, reduction="sum") + 0.1 * o.square().sum(),
    "a sum and a mean": lambda lib, o, y: tagging(lib, o, y, reduction="sum") + by_weight(lib, o, y),
}


def build(lib):
    return lib.nn.Sequential(lib.nn.Linear(5, 6), lib.nn.Tanh(), lib.nn.Linear(6, CLASSES))


def trainer_for(model, loss, lr=0.1, **options):
    return dl.Trainer(model, lambda o, y: loss(dl, o, y), dl.optim.SGD(model.parameters(), lr), **options)


@pytest.mark.parametrize(**cases(LOSSES))
def test_scores_are_those_of_the_whole_data_at_any_batch_size(case, device):
    ours, theirs = twins(build)
    expected = case(torch, theirs(torch.tensor(X).double()), torch.tensor(Y)).item()
    trainer = trainer_for(ours, case, lr=0)
    assert trainer.evaluate((X, Y), batch_size=8)["loss"] == pytest.approx(expected, rel=2e-5)
    if device == "numpy":
        assert trainer.evaluate((X, Y), batch_size=5)["loss"] == pytest.approx(expected, rel=2e-5)
        (row,) = trainer.fit((X, Y), epochs=1, batch_size=7, shuffle=False)
        assert row["loss"] == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize(**cases(LOSSES | SUMS))
def test_micro_batches_give_pytorchs_step_on_the_whole_batch(case, device):
    ours, theirs = twins(build)
    trainer, optimizer = (
        trainer_for(ours, case, micro_batch_size=8),
        torch.optim.SGD(theirs.parameters(), 0.1),
    )
    for y in (Y, Y[::-1].copy()):
        optimizer.zero_grad()
        expected = case(torch, theirs(torch.tensor(X).double()), torch.tensor(y))
        expected.backward()
        optimizer.step()
        assert float(trainer.step(X, y)) == pytest.approx(expected.item(), rel=2e-5)
    assert_same_state(ours, theirs)


def test_a_coefficient_that_changes_is_never_stale(device):
    ours, theirs = twins(build)
    factor = [1.0]

    def loss(lib, out, y):
        return factor[0] * tagging(lib, out, y) + by_weight(lib, out, y)

    trainer, optimizer = (
        trainer_for(ours, loss, micro_batch_size=8),
        torch.optim.SGD(theirs.parameters(), 0.1),
    )
    for factor[0] in (0.5, 3.0, 0.0):
        optimizer.zero_grad()
        loss(torch, theirs(torch.tensor(X).double()), torch.tensor(Y)).backward()
        optimizer.step()
        trainer.step(X, Y)
    assert_same_state(ours, theirs)


def test_a_term_that_only_some_batches_have_counts_for_those_alone(device):
    def loss(lib, out, y):
        steps.append(None)
        return by_weight(lib, out, y) + tagging(lib, out, y) if len(steps) == 1 else by_weight(lib, out, y)

    steps, (ours, theirs), y = [], twins(build), torch.tensor(Y)
    out = theirs(torch.tensor(X).double())
    expected = by_weight(torch, out, y) + tagging(torch, out[:12], y[:12]) / 2
    assert trainer_for(ours, loss).evaluate((X, Y), 12)["loss"] == pytest.approx(expected.item(), rel=2e-5)


def test_batches_with_one_loss_and_batches_with_another_are_averaged(device):
    def loss(lib, out, y):
        steps.append(None)
        return out.square().mean() if len(steps) == 1 else tagging(lib, out, y)

    steps, (ours, theirs), y = [], twins(build), torch.tensor(Y)
    out = theirs(torch.tensor(X).double())
    expected = (out[:8].square().mean() + 2 * tagging(torch, out[8:], y[8:])) / 3
    assert trainer_for(ours, loss).evaluate((X, Y), 8)["loss"] == pytest.approx(expected.item(), rel=2e-5)


def test_a_mean_that_only_centres_the_output_is_no_term(device):
    def loss(lib, out, y):
        return (out - (out[:, :, 0] * (y != 0)).sum() / (y != 0).sum()).abs().mean()

    ours, theirs = twins(build)
    parts = zip(theirs(torch.tensor(X).double()).chunk(3), torch.tensor(Y).chunk(3), strict=True)
    expected = np.mean([loss(torch, *part).item() for part in parts])
    assert trainer_for(ours, loss).evaluate((X, Y), 8)["loss"] == pytest.approx(expected, rel=2e-5)


def test_a_function_gives_what_the_module_gives(device):
    model, y = nn.Linear(5, CLASSES), Y[:, 0]
    metrics = [dl.metrics.TopK(2), dl.metrics.ConfusionMatrix()]
    for options in ({"ignore_index": 0}, {"ignore_index": 0, "reduction": "sum"}):
        losses = (
            nn.CrossEntropyLoss(**options),
            lambda o, y, k=options: nn.functional.cross_entropy(o, y, **k),
        )
        by_module, by_function = (
            dl.Trainer(model, loss, dl.optim.SGD(model.parameters()), metrics=metrics).evaluate(
                (X[:, 0], y), 8
            )
            for loss in losses
        )
        np.testing.assert_equal(by_function, by_module)
        assert by_function["confusion_matrix"].sum() == (y != 0).sum()


def perfect(loss, y=Y, **options):
    """The scores of a tagger that is right wherever a label counts, and wrong on padding."""
    model = nn.Linear(CLASSES, CLASSES)
    model.load_state_dict({"weight": np.eye(CLASSES), "bias": np.zeros(CLASSES)})
    x = np.eye(CLASSES, dtype=np.float32)[np.where(_IS_PADDING, 1, Y)]
    return trainer_for(model, loss, **options).evaluate((x, y), batch_size=8)


@pytest.mark.parametrize("name", ["ignored labels", "nll", "with a penalty"])
def test_accuracy_follows_the_class_dimension_and_the_ignored_label_of_the_loss(name, device):
    assert perfect(LOSSES[name])["accuracy"] == 1


def test_accuracy_follows_labels_that_the_loss_converts(device):
    assert perfect(lambda lib, o, y: tagging(lib, o, y - 1), y=Y + 1)["accuracy"] == 1


def test_a_function_with_binary_cross_entropy_has_an_accuracy_and_an_f1(device):
    def loss(lib, out, y):
        return nn.functional.binary_cross_entropy_with_logits(out[:, :, 2] - 0.5, (y == 2).float())

    scores = perfect(loss, metrics=[dl.metrics.F1()])
    assert scores["accuracy"] == scores["f1"] == 1


UNKNOWN = {
    "hand-written": lambda lib, o, y: o.square().mean(),
    "two heads": lambda lib, o, y: tagging(lib, o * 2, y) + tagging(lib, -o, y),
}


@pytest.mark.parametrize("loss", UNKNOWN.values(), ids=UNKNOWN)
def test_an_accuracy_that_cannot_be_known_is_left_out(loss, device):
    assert list(perfect(loss)) == ["loss"]
    with pytest.raises(UsageError, match="top2_accuracy needs one output of class scores"):
        perfect(loss, metrics=[dl.metrics.TopK(2)])


def test_a_hand_written_loss_has_an_accuracy_without_the_labels_that_are_no_class(device):
    model, x = nn.Sequential(nn.Linear(5, 3)), X[:, 0]
    y = np.where(np.arange(COUNT) % 2, model.predict(x).argmax(1), 255)
    assert trainer_for(model, lambda lib, o, y: o.square().mean()).evaluate((x, y))["accuracy"] == 1


class WithLoss(nn.Module):
    """Computes its loss in `forward`, from labels that are an input, with a learned weight."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.log_variance = inner, nn.Parameter(dl.tensor(0.3))

    def forward(self, x, y):
        return uncertain(dl, self.inner(x), y, self.log_variance)


def uncertain(lib, out, y, log_variance):
    return (-log_variance).exp() * tagging(lib, out, y) + log_variance + 0.4 * by_weight(lib, out, y)


def test_a_loss_inside_forward_with_a_learned_coefficient(device):
    ours, theirs = twins(build)
    model, log_variance = WithLoss(ours), torch.tensor(0.3, requires_grad=True)
    expected = uncertain(torch, theirs(torch.tensor(X).double()), torch.tensor(Y), log_variance)
    expected.backward()
    trainer = trainer_for(model, lambda lib, loss, _: loss, lr=1, micro_batch_size=8)
    assert trainer.evaluate(((X, Y), Y)) == {"loss": pytest.approx(expected.item(), rel=2e-5)}
    trainer.step((X, Y), Y)
    assert model.log_variance.item() == pytest.approx(0.3 - log_variance.grad.item(), abs=1e-5)


F = nn.functional
NOT_THE_DATAS_LABELS = {
    "pseudo-labels": lambda o, y: F.cross_entropy(o[y >= 0], y[y >= 0]) + F.cross_entropy(o, o.argmax(1)),
    "entropy": lambda o, y: F.nll_loss(o.log_softmax(1), y) + F.cross_entropy(o, o.softmax(1)),
    "entropy alone": lambda o, y: F.cross_entropy(o, o.softmax(1)),
    "uniform": lambda o, y: F.nll_loss(o.log_softmax(1), y) + F.cross_entropy(o, dl.ones(*o.shape) / 4),
}


@pytest.mark.parametrize(**cases(NOT_THE_DATAS_LABELS))
def test_accuracy_is_about_the_datas_labels(case, device):
    model, x, y = nn.Linear(5, CLASSES), X[:, 0], Y[:, 0]
    scores = dl.Trainer(model, case, dl.optim.SGD(model.parameters())).evaluate((x, y))
    assert scores["accuracy"] == pytest.approx((model.predict(x).argmax(1) == y).mean())


def test_a_regression_on_integers_has_no_accuracy(device):
    trainer = trainer_for(nn.Linear(5, 3), lambda lib, o, y: F.mse_loss(o[:, 0], y.float()))
    assert list(trainer.evaluate((X[:, 0], Y[:, 0]))) == ["loss"]
