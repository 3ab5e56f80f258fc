"""What a released version saved still opens, and the programs in its docs still run."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import dlcore as dl
from dlcore import workflow
from dlcore.cli import main
from tests.released import programs
from tests.tools import require_module

FIXTURES = Path(__file__).with_name("format1")
DATA = {"prices": "houses.csv", "kinds": "houses.csv", "pets": "photos"}
EXAMPLES = [path for path in sorted(FIXTURES.glob("examples/*")) if ".hub." not in path.name]

pytestmark = pytest.mark.filterwarnings("ignore::dlcore.data.DataWarning", "error:this resume is not exact")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5 * np.abs(expected).max())


def test_every_layer_gives_what_it_gave(device):
    model, expected = dl.load("every_layer.safetensors"), np.load("every_layer.npz")
    for name, output in programs.outputs_of(model).items():
        assert_close(output, expected[name])
    assert not model.listed[0].weight.requires_grad


def test_an_interrupted_script_ends_as_it_would_have(device):
    trainer, expected = programs.scripted_fit("script"), np.load("script.npz")
    history = [[row["loss"], row["val_loss"], row["accuracy"]] for row in trainer.history]
    assert_close(history, expected["history"])
    for key, array in trainer.model.state_dict().items():
        assert_close(array, expected[key])


@pytest.mark.parametrize("fit", [programs.late_layer_fit, programs.resnet_fit])
def test_a_script_resumes_although_its_model_now_lists_other_layers(fit, monkeypatch, capsys):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    found, expected = fit(fit.__name__).model.state_dict(), np.load(f"{fit.__name__}.npz")
    assert "after step 2" in capsys.readouterr().err and set(found) == set(expected)
    for key, array in found.items():
        np.testing.assert_allclose(array, expected[key], rtol=2e-5, atol=1e-6)


def test_settings_that_had_no_effect_still_have_none():
    model = dl.load("ignored_settings.safetensors", "numpy")
    assert_close(model.predict(programs.TOKENS), np.load("ignored_settings.npy"))


@pytest.mark.parametrize("run", DATA)
def test_a_finished_run_prepares_its_data_and_answers_as_it_did(run, device):
    model, expected = workflow.SavedRun(run).model, np.load(f"{run}.npz")
    inputs = dl.data.read_inputs(DATA[run], like=model).arrays()[0]
    np.testing.assert_array_equal(inputs, expected["inputs"], strict=True)
    assert_close(workflow.predict(model, DATA[run]).values, expected["answers"])


@pytest.mark.parametrize("command", ["evaluate", "resume"])
@pytest.mark.parametrize("run", DATA)
def test_a_finished_run_scores_as_it_did(run, command, capsys):
    expected = json.loads(Path(run, "scores.json").read_text())
    assert main([command, run, "--device", "numpy", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["samples"] == expected["samples"]
    assert_close(scores["loss"], expected["loss"])


@pytest.mark.parametrize("run", DATA)
def test_a_finished_run_gets_a_report(run, monkeypatch):
    require_module("matplotlib")
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    assert main(["report", run]) == 0
    assert 'class="chart"' in Path(run, "report.html").read_text(encoding="utf-8")


def test_an_interrupted_command_ends_as_it_would_have():
    workflow.resume("prices-interrupted", device="numpy")
    resumed, unbroken = (
        dl.load(f"{run}/model.safetensors", "numpy") for run in ("prices-interrupted", "prices")
    )
    for key, array in unbroken.state_dict().items():
        assert_close(resumed.state_dict()[key], array)


def test_a_parity_record_is_compared_or_says_that_the_programs_differ(capsys, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "cpu")
    status = main(["parity", "kinds", "--batch-size", "16", "--against", "kinds.parity"])
    assert status == 0 or "two versions' programs cannot be compared" in capsys.readouterr().err


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_a_documented_program_runs(example, tmp_path, monkeypatch):
    source, is_script = example.read_text(encoding="utf-8"), ".script." in example.name
    for library in ("matplotlib", "skimage", "onnx"):
        if library in source:
            require_module(library)
    small, load = tuple(part.split(0.02)[1] for part in dl.data.load("fashion-mini")), dl.data.load
    if not is_script:
        monkeypatch.setattr(dl.data, "load", lambda x, **k: small if x == "fashion-mini" else load(x, **k))
    monkeypatch.setenv("DLCORE_DEVICE", "cpu" if is_script else "numpy")
    monkeypatch.setattr(sys, "argv", [example.name, "--quick"])
    monkeypatch.chdir(tmp_path)
    exec(compile(source, example, "exec"), {"__name__": "__main__"})
