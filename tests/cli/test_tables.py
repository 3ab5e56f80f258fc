"""From a table to predictions."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.cli.files import read_rows, write_houses, write_rows
from tests.tools import require_module

PRICE = "train", "--data", "houses.csv", "--target", "price", "--out", "run"
KIND = "train", "--data", "houses.csv", "--target", "kind", "--out", "run"
OWN_MODEL = """
from dlcore import nn

class Net(nn.Module):
    def __init__(self, num_classes, input_shape):
        self.layer = nn.Linear(input_shape[0], num_classes)

    def forward(self, x):
        return self.layer(x).squeeze(1)
"""


@pytest.fixture(autouse=True)
def houses(tmp_path):
    return write_houses(tmp_path / "houses.csv")


def test_regression_speaks_in_the_targets_units(command, result, houses, device):
    status, out, err = command(*PRICE, "--epochs", "40")
    assert status == 0 and "task: regress 'price'" in err and "training mlp on 38 rows" in err
    assert "validation RMSE" in out and "the baseline always says" in out
    new = write_houses("new.csv", 20, seed=1)
    prices, scores = np.array([row[3] for row in new]), result("evaluate", "run", "--data", "new.csv")
    # Other letter case and order, and no target.
    write_rows("asked.csv", ["KIND", "Town", "area"], [row[2::-1] for row in new])
    predicted = np.array([each["value"] for each in result("predict", "run", "asked.csv")["predictions"]])
    oracle = require_module("sklearn.metrics")
    assert scores["r2"] > 0.95
    assert [scores["rmse"], scores["mae"], scores["r2"]] == pytest.approx(
        [
            f(prices, predicted)
            for f in (oracle.root_mean_squared_error, oracle.mean_absolute_error, oracle.r2_score)
        ]
    )
    mean = dl.data.load("houses.csv", target="price")[0].split(0.2, 0)[0].targets.mean()
    assert scores["baseline"]["always"] == [pytest.approx(mean)]
    assert scores["baseline"]["mae"] == pytest.approx(abs(prices - mean).mean())


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_targets_unit_does_not_matter(result, houses, unit):
    write_rows("scaled.csv", ["area", "town", "kind", "price"], [[*row[:3], row[3] * unit] for row in houses])
    usual = result(*PRICE, "--epochs", "5")
    scaled = result(*PRICE, "--epochs", "5", "--data", "scaled.csv", "--task", "regress", "--out", "scaled")
    assert scaled["rmse"] / unit == pytest.approx(usual["rmse"], rel=1e-3)
    assert scaled["loss"] == pytest.approx(usual["loss"], rel=1e-3)
    assert scaled["history"][-1]["val_rmse"] == pytest.approx(scaled["rmse"], rel=1e-3)


def test_each_classs_figures_are_scikit_learns(result):
    rng, oracle = np.random.default_rng(0), require_module("sklearn.metrics")
    for name, chances in (("noise.csv", (0.2, 0.5, 0.3)), ("other.csv", (0.6, 0.4, 0.0))):
        labels = rng.choice(["a", "b", "c"], 45, p=chances)
        write_rows(name, ["x", "y", "label"], [[*rng.random(2), label] for label in labels])
    result("train", "--data", "noise.csv", "--target", "label", "--weight-decay", "0", "--out", "run")
    scores, answers = result("evaluate", "run", "--data", "other.csv"), result("predict", "run", "other.csv")
    guesses, classes = [each["class"] for each in answers["predictions"]], answers["classes"]
    expected = oracle.precision_recall_fscore_support(labels, guesses, labels=classes, zero_division=np.nan)
    got = [[row[key] for row in scores["per_class"]] for key in ("precision", "recall", "f1", "samples")]
    np.testing.assert_allclose(np.array(got, float), expected)
    assert scores["confusion_matrix"] == oracle.confusion_matrix(labels, guesses, labels=classes).tolist()
    chances = [[each["probabilities"][name] for name in classes] for each in answers["predictions"]]
    assert scores["loss"] == pytest.approx(oracle.log_loss(labels, chances, labels=classes))
    # The commonest class of the training data, which is not that of this data.
    assert scores["baseline"]["always"] == "b"
    assert scores["baseline"]["accuracy"] == np.mean(labels == "b") < 0.5


def test_scoring_the_training_data_is_pointed_out(command, result, refusal):
    trained = result(*KIND, "--epochs", "3")
    again = result("evaluate", "run")
    assert all(again[k] == trained[k] for k in ("loss", "samples"))
    shutil.move("houses.csv", "moved.csv")
    status, out, err = command("evaluate", "run", "--data", "moved.csv")
    assert status == 0 and "trained on 38 of these samples" in err and out.startswith("48 samples")
    write_houses("houses.csv", seed=1)
    assert "no longer what it was trained on" in refusal("evaluate", "run")


def test_names_do_nothing_in_a_terminal_or_a_spreadsheet(command, result, houses):
    names = {"flat": "=cmd()", "villa": "a\x1b[2Jb"}
    write_rows("houses.csv", ["area", "kind"], [[row[0], names[row[2]]] for row in houses])
    for arguments in (KIND, ("evaluate", "run"), ("predict", "run", "houses.csv")):
        status, out, err = command(*arguments)
        assert status == 0 and "\x1b" not in out + err and "a\\x1b[2Jb" in out + err
    answers = result("predict", "run", "houses.csv", "--csv", "out.csv")["predictions"]
    assert [each["class"] for each in answers] == [names[row[2]] for row in houses]
    rows = read_rows("out.csv")
    assert [row["class"] for row in rows[:2]] == ["a\\x1b[2Jb", "'=cmd()"]
    assert float(rows[1]["p(=cmd())"]) == pytest.approx(answers[1]["probability"], abs=1e-6)


def test_a_model_of_ones_own_works_in_every_command(result, refusal):
    Path("net.py").write_text(OWN_MODEL)
    trained = result(*PRICE, "net.py:Net", "--epochs", "2")
    others = ["predict", "run", "houses.csv"], ["summary", "run"], ["export", "run", "--onnx", "m.onnx"]
    for arguments in (*others, ["report", "run"], ["evaluate", "run"]):
        assert "add --model file.py:function (it was net.py:Net)" in refusal(*arguments)
        last = result(*arguments, "--model", "net.py:Net")
    assert last["rmse"] == trained["rmse"]


def test_the_exported_model_predicts_in_the_targets_units(result):
    runtime = require_module("onnxruntime")
    result(*PRICE, "--epochs", "2")
    assert result("export", "run", "--onnx", "m.onnx")["input_shape"] == [5]
    x = dl.data.read_inputs("houses.csv", like=dl.load("run/model.safetensors")).arrays()[0]
    session = runtime.InferenceSession("m.onnx")
    expected = [each["value"] for each in result("predict", "run", "houses.csv")["predictions"]]
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: x})[0][:, 0], expected, 1e-5)


def test_arrays_with_several_targets(result):
    x = np.random.default_rng(0).standard_normal((48, 3))
    np.savez("data.npz", x=x, y=x[:, :2] * [1000, 0.001])
    np.save("x.npy", x)
    assert result("train", "--data", "data.npz", "--out", "run", "--epochs", "40")["r2"] > 0.9
    predicted = [each["value"] for each in result("predict", "run", "x.npy")["predictions"]]
    np.testing.assert_allclose(np.divide(predicted, [1000, 0.001]), x[:, :2], atol=0.6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "absent", "houses.csv"], "absent does not exist"),
        (["predict", ".", "houses.csv"], "has no model.safetensors"),
        (["predict", "run", "absent.csv"], "absent.csv"),
        (["predict", "run", "houses.csv", "--csv", "houses.csv"], "would be lost"),
        (["predict", "run", "houses.csv", "--csv", "no/out.csv"], "there is no folder no"),
        (["export", "run", "--onnx", "run/model.safetensors"], "is no model that dlcore exported"),
        (["report", "run", "--out", "run"], "it is a folder"),
        (["report", "run", "--data", "absent.csv"], "absent.csv"),
        (["evaluate", "run", "--data", "fashion-mini"], "table"),
        (["summary", "houses.csv"], "is no safetensors file"),
        (["train", "cnn", *KIND[1:5]], "(C, H, W)"),
        (["train", "--pretrained", *KIND[1:5]], "image"),
        (["train", "--augment", "flip", *KIND[1:5]], "image"),
        (["train", "--resize", "pad", *KIND[1:5]], "--resize is for images"),
        (["train", "--data", "houses.csv"], "'area', 'town', 'kind', 'price'"),
    ],
)
def test_a_mistake_gives_one_message(result, refusal, arguments, message):
    result(*KIND, "--epochs", "1")
    assert message in refusal(*arguments)
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("data", "message"), [("houses.csv", "expected images"), ("absent", "does not exist")]
)
def test_no_weights_are_fetched_for_data_that_cannot_use_them(refusal, monkeypatch, data, message):
    monkeypatch.setattr("dlcore.workflow.training.find_weights", lambda *_: pytest.fail("fetched"))
    assert message in refusal("train", "--pretrained", "--data", data)


def test_unstandardize_checks_its_statistics_and_its_input(device):
    layer = nn.Unstandardize([10, -1], [2, 0.5])
    np.testing.assert_array_equal(layer.predict(np.array([[1.0, 2.0]])), [[12, 0]])
    for mean, std in ((0, 0), (np.nan, 1), ([0, 0], 1)):
        with pytest.raises(dl.Error, match="Unstandardize"):
            nn.Unstandardize(mean, std)
    with pytest.raises(dl.Error, match=r"shape \(N, 2\)"):
        layer.predict(np.ones((4, 1)))
