"""Runs of the released version read and split their data as they did, though a new run would not."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dlcore as dl
from dlcore import workflow
from dlcore.storage import container
from tests.released.test_released import assert_close

FIXTURES, CODE = Path(__file__).with_name("format1_data"), "small.py:build"
RUNS = "costs", "regions", "copied", "scans"
# What the released version's `Preparation` and `Column` take. It refuses a file with any other field.
RELEASED_FIELDS = {
    "kind",
    "input_shape",
    "task",
    "target",
    "classes",
    "columns",
    "interpolation",
    "crop",
    "origin",
}
RELEASED_COLUMN_FIELDS = {"name", "kind", "categories", "fill", "offset"}

pytestmark = pytest.mark.filterwarnings("ignore::dlcore.data.DataWarning", "error:this resume is not exact")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    monkeypatch.syspath_prepend(tmp_path)  # Restores what loading a model's file adds.
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")


@pytest.mark.parametrize("run", RUNS)
def test_a_model_prepares_its_data_as_it_did(run):
    data = dl.data.read_inputs(
        "scans" if run == "scans" else "visits.csv", like=workflow.SavedRun(run, CODE).model
    )
    np.testing.assert_array_equal(data.arrays()[0], np.load(f"{run}.npz")["inputs"], strict=True)


@pytest.mark.parametrize("run", RUNS)
def test_a_run_keeps_its_held_out_part(run):
    expected, found = (
        json.loads(Path(run, "scores.json").read_text()),
        workflow.SavedRun(run, CODE).score().scores,
    )
    assert (found["samples"], found["split"]) == (expected["samples"], expected["split"])
    assert_close(found["loss"], expected["loss"])


@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.parametrize("run", RUNS)
def test_an_interrupted_run_ends_as_it_would_have(run, has_checkpoint):
    for file in Path(f"{run}-interrupted").iterdir():
        if file.name != "run.json" and not has_checkpoint:
            file.unlink()
    workflow.resume(f"{run}-interrupted", model=CODE)
    (found, description), (expected, released) = (
        container.read(Path(folder, "model.safetensors")) for folder in (f"{run}-interrupted", run)
    )
    assert description["preparation"] == released["preparation"] and found.keys() == expected.keys()
    for key, array in expected.items():
        assert_close(found[key], array)


def test_what_the_released_version_would_misread_has_fields_that_it_refuses():
    table = dl.data.read_table("visits.csv", "cost").preparation.to_json()
    assert all(
        column.keys() > RELEASED_COLUMN_FIELDS for column in table["columns"] if not column["categories"]
    )
    assert dl.data.load("scans")[0].preparation.to_json().keys() == RELEASED_FIELDS | {"pixel_range"}
    assert dl.data.load("fashion-mini")[0].preparation.to_json().keys() == RELEASED_FIELDS
