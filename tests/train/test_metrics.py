"""Metrics, against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics as theirs

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.metrics import F1, MAE, R2, RMSE, Accuracy, ConfusionMatrix, TopK

RNG = np.random.default_rng(3)
SCORES = RNG.normal(size=(50, 6)).astype(np.float32)
LABELS, SEVERAL = RNG.integers(0, 6, 50), (SCORES + RNG.normal(size=(50, 6)) > 0.5).astype(np.float32)
NUMBERS = (SCORES + RNG.normal(size=(50, 6))).astype(np.float32)


class Unchanged(nn.Module):
    def __init__(self):
        self.zero = nn.Parameter([0.0])

    def forward(self, x):
        return x + self.zero


def trainer_for(loss, metrics, **options):
    model = Unchanged()
    return dl.Trainer(model, loss, dl.optim.SGD(model.parameters(), lr=0), metrics=metrics, **options)


def scores_of(loss, metrics, output, target):
    scores = trainer_for(loss, metrics).evaluate((output, target), batch_size=16)
    del scores["loss"]
    return scores


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, nn.NLLLoss])
def test_classes_with_ignored_labels(loss, device):
    labels = np.where(np.arange(50) < 4, -100, LABELS)
    scores = scores_of(loss(), [TopK(2), ConfusionMatrix()], SCORES, labels)
    guesses, labels = SCORES[4:].argmax(1), labels[4:]
    assert scores.pop("confusion_matrix").tolist() == theirs.confusion_matrix(labels, guesses).tolist()
    top2 = theirs.top_k_accuracy_score(labels, SCORES[4:], k=2)
    assert scores == pytest.approx(
        {"accuracy": theirs.accuracy_score(labels, guesses), "top2_accuracy": top2}
    )


def test_equal_scores_do_not_all_count_as_the_top():
    flat, labels = np.zeros((4, 4)), np.arange(4)
    assert (TopK(1)(flat, labels), Accuracy()(flat, labels), TopK(3)(flat, labels)) == (0.25, 0.25, 0.75)


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss, nn.BCELoss])
def test_several_labels_a_sample(loss, device):
    output = SCORES if loss is nn.BCEWithLogitsLoss else 1 / (1 + np.exp(-SCORES))
    expected = {
        "accuracy": 1 - theirs.hamming_loss(SEVERAL, SCORES > 0),
        "f1": theirs.f1_score(SEVERAL, SCORES > 0, average="micro"),
    }
    assert scores_of(loss(), [F1()], output, SEVERAL) == pytest.approx(expected)


def test_two_classes_from_one_logit(device):
    labels = SEVERAL[:, 0].astype(int)
    scores = scores_of(nn.BCEWithLogitsLoss(), [ConfusionMatrix()], SCORES[:, :1], labels)
    assert scores["confusion_matrix"].tolist() == theirs.confusion_matrix(labels, SCORES[:, 0] > 0).tolist()
    assert scores["accuracy"] == pytest.approx(theirs.accuracy_score(labels, SCORES[:, 0] > 0))


@pytest.mark.parametrize(("offset", "columns"), [(0, slice(None)), (0, 0), (20_000, slice(None))])
def test_regression_also_far_from_zero(offset, columns, device):
    output, target = (SCORES + offset)[:, columns].reshape(50, -1), (NUMBERS + offset)[:, columns]
    exact = target.astype(float), output.astype(float)
    expected = {
        "mae": theirs.mean_absolute_error(*exact),
        "rmse": theirs.mean_squared_error(*exact) ** 0.5,
        "r2": theirs.r2_score(*exact),
    }
    metrics = [MAE(), RMSE(), R2()]
    assert scores_of(nn.HuberLoss(), metrics, output, target) == pytest.approx(
        expected, rel=2e-3 if offset else 2e-5
    )
    assert {metric.name: metric(output, target) for metric in metrics} == pytest.approx(expected, rel=1e-12)


def test_the_history_has_each_number_for_both_parts(device):
    def mean_output(output, target):
        return output.mean()

    trainer = trainer_for(nn.CrossEntropyLoss(), [Accuracy(), TopK(3), ConfusionMatrix(), mean_output])
    for row in trainer.fit((SCORES, LABELS), epochs=2, batch_size=16, validation=(SCORES[:9], LABELS[:9])):
        names = ["loss", "accuracy", "top3_accuracy", "mean_output"]
        assert list(row) == [*names, *(f"val_{name}" for name in names), "lr", "seconds"]
        assert row["top3_accuracy"] == pytest.approx(theirs.top_k_accuracy_score(LABELS, SCORES, k=3))
        assert (row["mean_output"], row["val_mean_output"]) == pytest.approx(
            (SCORES.mean(), SCORES[:9].mean()), 1e-4
        )


def test_new_metrics_reach_a_replayed_step(reference_device):
    model = nn.Linear(6, 6)
    trainer = dl.Trainer(model, nn.MSELoss(), dl.optim.SGD(model.parameters()), metrics={"error": MAE()})
    data = SCORES, NUMBERS
    assert trainer.evaluate(data)["error"] == pytest.approx(MAE()(model.predict(SCORES), NUMBERS))
    trainer.metrics = {"error": RMSE()}
    assert trainer.evaluate(data)["error"] == pytest.approx(RMSE()(model.predict(SCORES), NUMBERS))


def test_metrics_go_on_from_the_middle_of_an_epoch(reference_device, tmp_path):
    class Interrupt(dl.callbacks.Callback):
        def on_step_end(self, trainer, loss):
            raise KeyboardInterrupt

    options = {"epochs": 1, "batch_size": 16, "run_dir": tmp_path, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        trainer_for(nn.MSELoss(), [R2()], callbacks=[Interrupt()]).fit((SCORES, NUMBERS), **options)
    (row,) = trainer_for(nn.MSELoss(), [R2()]).fit((SCORES, NUMBERS), **options)
    assert row["r2"] == pytest.approx(theirs.r2_score(NUMBERS, SCORES), rel=1e-5)


MISTAKES = {
    "instances such as dlcore.metrics.TopK": lambda: trainer_for(nn.MSELoss(), ["mae"]),
    "name metrics with a dict, got '<lambda>'": lambda: trainer_for(nn.MSELoss(), [lambda y, t: y.mean()]),
    "name metrics with a dict, got 'mae'": lambda: trainer_for(nn.MSELoss(), [MAE(), MAE()]),
    "needs one output of class scores and its labels": lambda: scores_of(
        nn.MSELoss(), [TopK(2)], SCORES, NUMBERS
    ),
    "yes-or-no outputs": lambda: scores_of(nn.CrossEntropyLoss(), [F1()], SCORES, LABELS),
    "with the same values": lambda: scores_of(nn.CrossEntropyLoss(), [MAE()], SCORES, LABELS),
    "one number, the batch mean": lambda: scores_of(nn.MSELoss(), {"e": lambda y, t: y}, SCORES, NUMBERS),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message, reference_device):
    with pytest.raises(UsageError, match=message):
        MISTAKES[message]()
