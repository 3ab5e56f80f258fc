import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.workflow import recipes
from tests.data.files import IMAGES, LABELS, write_split

QUICK = ("--data", "data", "--epochs", "1")
USERS_FILE = """
from dlcore import nn

class Net(nn.Module):
    def __init__(self, num_classes):
        print("building")
        self.layer = nn.Linear(12 * 14, num_classes)

    def forward(self, x):
        return self.layer(x.flatten(1))

def standardized():
    return nn.Sequential(nn.Flatten(), nn.Standardize(), nn.Linear(12 * 14, 3))

def misspelt():
    return nn.Lineer(1, 1)

def too_narrow():
    return nn.Sequential(nn.Flatten(), nn.Linear(5, 3))

def nothing():
    pass

def demanding(width):
    pass
"""


@pytest.fixture(autouse=True)
def _files(tmp_path):
    write_split(tmp_path / "data", "train")
    (tmp_path / "net.py").write_text(USERS_FILE)
    (tmp_path / "broken.py").write_text("def f(:")


def test_trains_reports_and_saves(command):
    status, out, err = command("train", "mlp", "--epochs", "2", "--json")
    report = json.loads(out)
    assert (status, report["split"], report["device"]) == (0, "test", "numpy")
    assert report["accuracy"] > 0.75
    assert report["loss"] > 0 < report["seconds"]
    assert "epoch 2/2" in err
    x, y = dl.data.load("fashion-mini")[1].arrays()
    guesses = dl.load(Path(report["run_dir"], "model.safetensors")).predict(x).argmax(1)
    assert np.mean(guesses == y) == pytest.approx(report["accuracy"])


@pytest.mark.slow
def test_the_default_recipe_learns_fashion_mini(command):
    assert json.loads(command("train", "--device", "cpu", "--json")[1])["accuracy"] >= 0.88


def test_fashion_mini_gets_the_benchmarks_recipe():
    data = dl.data.load("fashion-mini")[0]
    assert recipes.choose("cnn", recipes.kind_of(data), len(data)) == recipes.TrainingRecipe()


def test_holds_out_a_part_when_there_is_no_test_split(command):
    status, out, err = command("train", *QUICK)
    assert status == 0
    assert "training cnn on 24 images" in err
    assert out.splitlines()[1].startswith("validation accuracy")


def test_each_flag_takes_effect_and_each_run_gets_its_own_folder(command):
    variations = [(), (), ("--seed", "1"), ("--lr", "0.1"), ("--batch-size", "8"), ("--epochs", "2")]
    variations += [("--weight-decay", "0"), ("--augment", "flip")]
    for flags in variations:
        command("train", "lenet", *QUICK, *flags)
    first, again, *others = (Path(f"runs/lenet-{n}/model.safetensors").read_bytes() for n in range(1, 9))
    assert first == again
    assert first not in others


def test_an_existing_run_is_never_overwritten(command):
    assert command("train", "mlp", *QUICK, "--out", "a/b")[0] == 0
    before = Path("a/b/model.safetensors").read_bytes()
    status, _, err = command("train", "lenet", *QUICK, "--out", "a/b")
    assert status == 1
    assert "already holds a run" in err
    assert Path("a/b/model.safetensors").read_bytes() == before


def test_a_users_class_trains_and_its_prints_stay_out_of_the_json(command):
    _, out, err = command("train", "net.py:Net", *QUICK, "--json")
    assert "building" in err
    namespace = {}
    exec(USERS_FILE, namespace)
    path = Path(json.loads(out)["run_dir"], "model.safetensors")
    assert dl.load(path, into=nn.Sequential(nn.Standardize(), namespace["Net"](3)))[0].is_fitted


def test_a_model_that_standardizes_is_not_wrapped(command):
    command("train", "net.py:standardized", *QUICK, "--out", "out")
    assert isinstance(dl.load("out/model.safetensors")[0], nn.Flatten)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vgg"], f"expected MODEL to be {', '.join(dl.models.BY_NAME)} or file.py:function"),
        (["absent.py:f"], "absent.py does not exist"),
        (["net.py:absent"], "no function or class called 'absent'"),
        (["broken.py:f"], "broken.py, line 1: invalid syntax"),
        (["net.py:misspelt"], "net.py, line 16: AttributeError"),
        (["net.py:nothing"], "to return a dlcore.nn.Module"),
        (["net.py:demanding"], "'width'"),
        (["net.py:too_narrow"], "Linear(5, 3)"),
        (["--data", "absent"], "absent does not exist"),
        (["--device", "tpu"], "got 'tpu'"),
        (["--out", "net.py/run"], "cannot write in the folder"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_no_run(command, arguments, message):
    status, out, err = command("train", *QUICK, *arguments, "--json")
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("dlcore: error: ")
    assert message in err.splitlines()[-1]
    assert "epoch" not in err
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("flag", "value"), [("--epochs", "0"), ("--lr", "nan"), ("--batch-size", "1.5"), ("--out", "")]
)
def test_numbers_are_checked(command, flag, value):
    status, _, err = command("train", flag, value)
    assert status == 2
    assert f"argument {flag}: expected a" in err


def test_ctrl_c_gives_no_traceback(command, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(dl.Trainer, "fit", interrupt)
    status, _, err = command("train", *QUICK)
    assert (status, err.splitlines()[-1]) == (130, "dlcore: interrupted")


def test_the_numpy_device_trains_with_numba_absent(tmp_path):
    data = write_split(tmp_path / "data", "t10k", IMAGES[:6], LABELS[:6])
    program = (
        "import runpy, sys; sys.modules['numba'] = None; runpy.run_module('dlcore', run_name='__main__')"
    )
    flags = [
        "train",
        "--data",
        data,
        "--device",
        "numpy",
        "--epochs",
        "5",
        "--out",
        tmp_path / "out",
        "--json",
    ]
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, check=True)
    assert len(json.loads(done.stdout)["history"]) == 5
