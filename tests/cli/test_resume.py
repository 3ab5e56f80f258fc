import json
import shutil
from pathlib import Path

import pytest

import dlcore as dl
from tests.cli.test_train import USERS_FILE
from tests.data.files import IMAGES, LABELS, write_split

FLAGS = ("--data", "data", "--epochs", "2", "--batch-size", "8", "--seed", "3", "--lr", "0.01")


@pytest.fixture
def interrupt(command, monkeypatch, tmp_path):
    """Runs `dlcore train --out run`, with a Ctrl-C after the given number of steps."""
    write_split(tmp_path / "data", "train")
    (tmp_path / "net.py").write_text(USERS_FILE)
    train = dl.Trainer._train

    def run(model, steps=5):
        def until_ctrl_c(trainer, *arguments):
            if trainer._steps.count.value == steps:
                raise KeyboardInterrupt
            return train(trainer, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(dl.Trainer, "_train", until_ctrl_c)
            status, _, err = command("train", model, *FLAGS, "--out", "run")
        assert status == 130 and "dlcore resume run" in err

    return run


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


def test_mistakes_give_one_message(command, interrupt):
    def message(*arguments):
        status, out, err = command(*arguments)
        assert (status, out) == (1, "")
        return err.splitlines()[-1]

    interrupt("mlp")
    write_split(Path("other"), "train", IMAGES[::-1], LABELS)
    assert "input 0 of the training data was" in message("resume", "run", "--data", "other")
    assert "dlcore resume run" in message("train", *FLAGS, "--out", "run")
    assert "holds no run" in message("resume", "absent")
    Path("run/run.json").write_text('{"format": 2}')
    assert "needs a newer dlcore" in message("resume", "run")
    Path("run/run.json").write_text('{"format": 1')
    assert "is damaged" in message("resume", "run")
    Path("run/run.json").unlink()
    assert "resume=True" in message("resume", "run")
