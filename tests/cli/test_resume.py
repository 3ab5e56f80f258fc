import json
import shutil
from pathlib import Path

import pytest

from tests.cli.files import write_houses
from tests.cli.test_train import USERS_FILE
from tests.data.files import IMAGES, LABELS, write_split

FLAGS = ("--data", "data", "--epochs", "2", "--batch-size", "8", "--seed", "3", "--lr", "0.01")


@pytest.fixture
def interrupt(interrupted, tmp_path):
    write_split(tmp_path / "data", "train")
    (tmp_path / "net.py").write_text(USERS_FILE)
    return lambda model, steps=5: interrupted(steps, "train", model, *FLAGS)


@pytest.mark.parametrize("steps", [0, 2, 5])
def test_a_resumed_run_gives_the_same_file_from_moved_data(command, interrupt, steps):
    interrupt("mlp", steps)
    expected = json.loads(command("train", "mlp", *FLAGS, "--out", "unbroken", "--json")[1])
    shutil.move("data", "moved")
    assert "does not exist" in command("resume", "run")[2]
    for _ in range(2):
        report = json.loads(command("resume", "run", "--data", "moved", "--json")[1])
        assert (report["loss"], report["run_dir"], len(report["history"])) == (expected["loss"], "run", 2)
        assert Path("run/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()


def test_a_users_code_is_imported_only_when_named_again(command, interrupt):
    interrupt("net.py:Net")
    status, _, err = command("resume", "run")
    assert status == 1 and "pass --model" in err and "building" not in err
    assert "layer '1' was Net" in command("resume", "run", "--model", "net.py:standardized")[2]
    assert command("resume", "run", "--model", "net.py:Net")[0] == 0


@pytest.mark.filterwarnings("always")
def test_another_batch_size_is_reported(command, interrupt):
    interrupt("mlp")
    status, _, err = command("resume", "run", "--batch-size", "4")
    assert status == 0 and "not exact: batch_size was 8, and is now 4" in err


def test_mistakes_give_one_message(refusal, interrupt):
    interrupt("mlp")
    write_split(Path("other"), "train", IMAGES[::-1], LABELS)
    assert "input 0 of the training data was" in refusal("resume", "run", "--data", "other")
    assert "dlcore resume run" in refusal("train", *FLAGS, "--out", "run")
    assert "has not finished: run `dlcore resume run`" in refusal("evaluate", "run")
    assert "holds no run" in refusal("resume", "absent")
    Path("run/run.json").write_text('{"format": 99}')
    assert "needs a newer dlcore" in refusal("resume", "run")
    Path("run/run.json").write_text('{"format": 1')
    assert "is damaged" in refusal("resume", "run")
    Path("run/run.json").write_text('{"format": 1, "model": "mlp", "data": "data", "lr": "high"}')
    assert "is damaged" in refusal("resume", "run")
    Path("run/run.json").unlink()
    assert "resume=True" in refusal("resume", "run")


def test_a_table_resumes_with_its_options_even_from_the_search_for_a_decay(result, interrupted):
    write_houses("houses.csv", 70)
    flags = "train", "--data", "houses.csv", "--target", "price", "--ignore", "town", "--epochs", "2"
    result(*flags, "--out", "unbroken")
    interrupted(2, *flags)
    assert json.loads(Path("run/run.json").read_text())["weight_decay"] is None
    result("resume", "run")
    for name in ("model.safetensors", "run.json", "scores.json"):
        assert Path("run", name).read_bytes() == Path("unbroken", name).read_bytes()


def test_a_finished_run_is_only_scored_whatever_the_batch_size(result):
    write_houses("houses.csv")
    flags = "--data", "houses.csv", "--target", "price", "--epochs", "2", "--weight-decay", "0"
    loss = result("train", *flags, "--out", "run")["loss"]
    assert result("resume", "run", "--batch-size", "3")["loss"] == loss
