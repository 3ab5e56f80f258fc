"""With no flag, ordinary data gives honest scores and sensible answers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dlcore import workflow
from tests.cli.files import read_rows, write_rows
from tests.cli.test_report import Page
from tests.data.test_leaks import ARRANGEMENTS, COPIES, LABEL, NOISE, numbered, picture

TRAIN = "train", "--data", "t.csv", "--target", "y", "--out", "run", "--device", "cpu"


def write_columns(path="t.csv", /, **columns):
    write_rows(path, columns, zip(*columns.values(), strict=True))


def answers(result, **columns):
    write_columns("new.csv", **columns)
    return result("predict", "run", "new.csv")["predictions"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", ["text ID", "ID over two texts", "copies with row IDs"])
def test_random_labels_score_about_chance(result, name):
    write_columns(**ARRANGEMENTS[name], y=LABEL)
    scores = result(*TRAIN)
    assert (
        scores["accuracy"] < 0.66 and "stay on one side of the split" in scores["notes"][-1]
    )  # of 40 people
    assert result("evaluate", "run")["accuracy"] == scores["accuracy"]


def test_the_trials_of_a_weight_decay_keep_to_the_groups(result, monkeypatch):
    write_columns(**ARRANGEMENTS["text ID"], y=LABEL)
    seen, outputs_of = [], workflow.tuning.outputs_of
    monkeypatch.setattr(
        workflow.tuning, "outputs_of", lambda m, held: seen.append(held) or outputs_of(m, held)
    )
    result(*TRAIN, "--epochs", "1")
    assert set(np.unique(seen[0].ids["patient_id"], return_counts=True)[1]) == {6}


def test_test_rows_that_training_has_are_left_out(command, result):
    Path("parts").mkdir()
    for name, rows in (("train", slice(100)), ("test", slice(70, 130))):
        write_columns(f"parts/{name}.csv", **numbered("x", NOISE[:, rows]), y=LABEL[rows])
    status, out, _ = command(*TRAIN, "--data", "parts", "--epochs", "1", "--weight-decay", "0")
    assert (
        status == 0 and out.startswith("30 samples") and "30 test samples that the training data also" in out
    )
    for data in ([], ["--data", "parts"], ["--data", "parts/test.csv"]):
        scores = result("evaluate", "run", *data)
        assert (scores["samples"], scores["seen_in_training"]) == (30, 30)


def test_a_test_folder_that_was_copied_from_training_is_not_scored(result):
    for number in range(30):
        for split, way in (("train", "renamed"), ("test", list(COPIES)[number % 4])):
            (folder := Path("photos", split, "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
            COPIES[way](picture(number, 6), folder / f"{split}{number}")
    scores = result("train", "mlp", "--data", "photos", "--size", "16", "--epochs", "1", "--out", "run")
    assert (scores["split"], scores["samples"], scores["seen_in_training"]) == ("validation", 6, 30)


def test_sales_that_double_at_weekends(result, rng):
    days = np.datetime64("2023-01-02") + np.arange(500)
    write_columns(day=days, y=np.where(np.arange(500) % 7 > 4, 200, 100) + rng.normal(0, 10, 500))
    assert result(*TRAIN)["r2"] > 0.8
    friday, saturday = answers(result, day=["2024-05-31", "2024-06-01"])
    assert saturday["value"] > 1.6 * friday["value"]


@pytest.mark.parametrize("wild", [1, 30])
def test_a_wild_value_does_not_flatten_its_column(result, rng, wild):
    ages = rng.integers(18, 90, 600)
    write_columns(
        age=[99999999] * wild + list(ages[wild:]), x=rng.random(600), y=np.where(ages > 50, "a", "b")
    )
    scores = result(*TRAIN)
    assert scores["accuracy"] > 0.9 and any("'99999999' on line 2" in note for note in scores["notes"])


def test_a_value_far_outside_the_training_range_gets_a_bounded_answer_and_a_note(command, result, rng):
    rates = rng.integers(5, 61, 300)
    write_columns(rate=[f"{rate}%" for rate in rates], y=10 * rates + rng.random(300))
    result(*TRAIN)
    usual, wild = answers(result, rate=["45%", "45"])
    assert usual["value"] == pytest.approx(450, rel=0.05) and "note" not in usual
    assert 500 < wild["value"] < 800 and wild["note"] == "rate '45' is outside the training range"
    assert (
        wild["note"]
        in command("predict", "run", "new.csv", "--csv", "out.csv")[2] + read_rows("out.csv")[1]["note"]
    )


def test_an_empty_cell_may_decide_the_class(result, rng):
    is_empty = rng.random(400) < 0.4
    write_columns(a=np.where(is_empty, "", rng.normal(size=400).astype(str)), b=rng.random(400), y=is_empty)
    assert result(*TRAIN)["accuracy"] > 0.9


def test_each_row_gets_one_answer_beside_its_id(command, result, rng):
    write_columns(name=[f"n{n}" for n in range(40)], a=rng.random(40), b=rng.random(40), y=rng.random(40))
    result(*TRAIN, "--epochs", "1")
    Path("bare.csv").write_text("a,b\n0.5,0.5\n,\n0.1,0.2\n")
    assert len(result("predict", "run", "bare.csv")["predictions"]) == 3
    found = answers(
        result, order_id=["007", "8", "9"], name=["=x", "", "z"], a=[0.5, "", 0.1], b=[0.5, "", 0.2]
    )
    assert found[0]["ids"] == {"order_id": "007", "name": "=x"}
    assert "007" in command("predict", "run", "new.csv")[1]
    result("predict", "run", "new.csv", "--csv", "out.csv")
    rows = read_rows("out.csv")
    assert [(row["order_id"], row["name (input)"]) for row in rows] == [("007", "'=x"), ("8", ""), ("9", "z")]


def test_a_rare_class_that_is_never_predicted_is_said_and_balance_finds_it(command, result, refusal, rng):
    is_fraud = rng.random(1900) < 0.03
    write_columns(x=rng.normal(size=1900) + is_fraud, y=np.where(is_fraud, "fraud", "fine"))
    status, out, _ = command(*TRAIN, "--weight-decay", "0.3")
    assert status == 0 and "It never predicts 'fraud'" in out and "--balance" in out
    balanced = result(*TRAIN, "--weight-decay", "0.3", "--balance", "--out", "balanced")
    assert balanced["per_class"][1]["recall"] > 0.5 and balanced["balanced_accuracy"] > 0.6
    assert "--balance weights classes" in refusal(*TRAIN, "--target", "x", "--balance", "--out", "other")


def test_a_count_is_never_negative_but_a_balance_may_be(result, rng):
    x = rng.normal(size=500)
    write_columns(x=x, y=rng.poisson(np.exp(1.5 * x)))
    assert result(*TRAIN, "--task", "regress")["r2"] > 0.6
    assert min(each["value"] for each in answers(result, x=np.linspace(-9, 3, 50))) >= 0
    shutil.rmtree("run")
    write_columns(x=x, y=x + rng.normal(0, 0.1, 500))
    result(*TRAIN, "--weight-decay", "0")
    assert answers(result, x=[-1])[0]["value"] < -0.8


def test_the_report_opens_with_a_verdict_and_charts_the_columns_that_matter(result, rng):
    real, noise = rng.normal(size=(12, 1500)), rng.choice(list("abcdefgh"), (6, 1500))
    y = real.sum(0) + rng.normal(0, 0.5, 1500)
    write_columns(id=range(1500), **numbered("real", real), **numbered("noise", noise), y=y)
    result(*TRAIN, "--weight-decay", "0.3")
    result("report", "run")
    page = Page()
    assert page.words("p")[0].startswith("The model is better than always answering the mean")
    assert any("Ignored the column 'id' of t.csv" in note for note in page.words("li"))
    assert {word for word in page.chart_words() if word.startswith(("real", "noise"))} == set(
        numbered("real", real)
    )


def test_a_class_that_shows_at_the_edge_of_a_wide_frame(result, rng):
    for number in range(60):
        pixels = rng.integers(100, 150, (90, 160, 3), np.uint8)
        pixels[:, :16, number % 2] = 255
        (folder := Path("frames", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    flags = "train", "mlp", "--data", "frames", "--size", "16", "--epochs", "10"
    usual, padded, cropped = (
        result(*flags, *way)["accuracy"] for way in ([], ["--resize=pad"], ["--resize=crop"])
    )
    assert min(usual, padded) > 0.9 > cropped


def test_photos_with_labels_train_move_and_resume(result, interrupted):
    Path("pets/images").mkdir(parents=True)
    for number in range(20):
        picture(number, 6).save(f"pets/images/{number}.png")
    write_columns("pets/a.csv", file=range(20), age=np.arange(20) + 0.5, home=np.arange(20) // 2)
    flags = "train", "mlp", "--data", "pets", "--labels", "pets/a.csv", "--target", "age", "--group", "home"
    expected = result(*flags, "--size", "8", "--epochs", "2")
    interrupted(1, *flags, "--size", "8", "--epochs", "2")
    shutil.move("pets", "moved")
    assert result("resume", "run", "--data", "moved")["rmse"] == expected["rmse"]
    assert result("evaluate", "run")["rmse"] == expected["rmse"]
    assert len(result("predict", "run", "moved/images")["predictions"]) == 20


def test_the_flags_for_a_table(result):
    rows = "".join(f"Łódź {n % 2};{n % 3};{n // 4};{n * n}\n" for n in range(40))
    Path("t.csv").write_bytes(f"town;zone;farm;y\n{rows}".encode("cp1250"))
    result(*TRAIN, "--encoding", "cp1250", "--categories", "zone", "--group", "farm", "--epochs", "1")
    columns = workflow.SavedRun("run").model.preparation.columns
    assert [column.categories for column in columns] == [("Łódź 0", "Łódź 1"), ("0", "1", "2")]
    assert result("evaluate", "run")["samples"] == 8
