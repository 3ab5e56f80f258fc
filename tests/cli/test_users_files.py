"""A run never replaces a file that it did not write."""

import shutil
from pathlib import Path

import pytest

from dlcore.errors import FileError
from tests.cli.files import write_houses, write_rows
from tests.train.resumable import fit, new_trainer

OF_A_FIT = ["history.csv", "model.safetensors", "best.safetensors", ".lock"]
TRAIN = "train", "--target", "price", "--epochs", "2", "--weight-decay", "0"


def test_training_data_called_history_csv_survives(refusal):
    write_houses("history.csv")
    before = Path("history.csv").read_bytes()
    assert "history.csv exists" in refusal(*TRAIN, "--data", "history.csv", "--out", ".")
    assert Path("history.csv").read_bytes() == before
    assert not Path("run.json").exists()


@pytest.mark.parametrize("content", ['{"format": 1, "mine": 2}', "epoch,loss,seconds\n1,2,3\n"])
@pytest.mark.parametrize("name", [*OF_A_FIT, "run.json", "scores.json"])
def test_a_new_run_is_refused_beside_a_file_that_it_would_replace(name, content, refusal):
    write_houses("houses.csv")
    Path(name).write_text(content)
    assert f"{name} exists" in refusal(*TRAIN, "--data", "houses.csv", "--out", ".")
    assert Path(name).read_text() == content


def test_other_files_may_share_the_folder(result):
    write_houses("houses.csv")
    assert result(*TRAIN, "--data", "houses.csv", "--out", ".")["samples"]


@pytest.mark.parametrize("name", [*OF_A_FIT, "scores.json"])
def test_a_resume_is_refused_beside_a_file_that_came_since(name, interrupted, refusal, result):
    write_houses("houses.csv")
    interrupted(4, *TRAIN, "--data", "houses.csv")
    Path("run", name).write_text("epoch,loss\n1,2\n")
    assert f"{name} exists" in refusal("resume", "run")
    assert Path("run", name).read_text() == "epoch,loss\n1,2\n"
    Path("run", name).unlink()
    assert len(result("resume", "run")["history"]) == 2


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", OF_A_FIT)
def test_fit_is_refused_before_its_first_step(name, resume, tmp_path, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    (tmp_path / name).write_text("mine")
    trainer = new_trainer()
    with pytest.raises(FileError, match=f"{name} exists"):
        fit(trainer, tmp_path, resume=resume)
    assert (tmp_path / name).read_text() == "mine" and not trainer.optimizer.state_dict()["state"]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_runs_notes_name_none_of_the_users_folders(is_packed, result, monkeypatch, tmp_path):
    monkeypatch.setenv("DLCORE_CACHE_DIR", str(tmp_path / "secret-cache"))
    Path("secret/q3").mkdir(parents=True)
    write_rows("secret/q3/d.csv", ["id", "x", "price"], [[f"h{n}", n % 7 / 2, n * 1.5] for n in range(30)])
    data = shutil.make_archive("secret/d", "zip", "secret/q3") if is_packed else "secret/q3/d.csv"
    notes = " ".join(result(*TRAIN, "--data", data)["notes"])
    assert " d.csv" in notes and "secret" not in notes
