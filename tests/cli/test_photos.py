"""From a folder of photos to predictions."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import dlcore as dl
from dlcore import nn, workflow
from tests.cli.files import write_photos

PHOTOS = "train", "--data", "photos", "--size", "16", "--out", "run"


@pytest.fixture(autouse=True)
def _photos(tmp_path):
    write_photos(tmp_path / "photos")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A stand-in for published weights."""
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    save_file({k: np.asarray(x, order="C") for k, x in dl.models.resnet18(7).state_dict().items()}, path)
    return str(path)


def test_photos_to_predictions(command, result):
    status, _, err = command(*PHOTOS, "--epochs", "20", "--augment", "flip")
    assert status == 0 and "task: classify into 3 classes (blue, green, red)" in err
    assert "training cnn on 24 images of 16x16" in err
    write_photos("new", each=2, seed=1)
    shutil.rmtree("photos")
    answers = result("predict", "run", "new/red/1.jpg", "new/blue")["predictions"]
    assert [(Path(a["name"]).name, a["class"]) for a in answers] == [
        *(("1.jpg", "red"), ("0.png", "blue"), ("1.jpg", "blue"))
    ]
    assert sum(answers[0]["probabilities"].values()) == pytest.approx(1)
    assert command("predict", "run", "new/red/1.jpg")[1].splitlines()[1].split()[1] == "red"
    shutil.rmtree("new/blue")  # The other classes keep their numbers.
    scores = result("evaluate", "run/model.safetensors", "--data", "new")
    assert scores["confusion_matrix"] == [[0, 0, 0], [0, 2, 0], [0, 0, 2]]
    assert "(N, 3)" in command("summary", "run")[1]


def test_freezing_trains_the_head_alone(result, weights):
    trained = result(*PHOTOS, "--weights", weights, "--freeze", "--epochs", "2")
    before, after = dl.models.resnet18(3, pretrained=weights), dl.load("run/model.safetensors")
    changed = [
        key for key, x in before.state_dict().items() if not np.array_equal(x, after.state_dict()[key])
    ]
    assert changed == ["fc.weight", "fc.bias"]
    assert (after.preparation.interpolation, after.preparation.classes) == (
        "bicubic",
        ("blue", "green", "red"),
    )
    # The head was trained on features, and the scores come from the whole model.
    assert trained["history"][-1]["val_loss"] == pytest.approx(trained["loss"], rel=1e-4)
    again = result("resume", "run")
    assert (again["loss"], again["history"]) == (trained["loss"], trained["history"])


def test_fine_tuning_resumes_where_the_first_weights_are_missing(result, interrupted, weights):
    shutil.copy(weights, "first.safetensors")
    flags = *PHOTOS, "--weights", "first.safetensors", "--epochs", "2", "--freeze", "--augment", "flip"
    expected = result(*flags, "--out", "unbroken")
    interrupted(1, *flags)
    Path("first.safetensors").unlink()
    assert result("resume", "run")["loss"] == expected["loss"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--freeze"], "add --pretrained"),
        (["cnn", "--pretrained"], "weights for resnet18 and resnet50, but not for cnn"),
        (["--weights", "absent.safetensors"], "absent.safetensors"),
        (["--augment", "wobble"], "wobble"),
        (["--data", ""], "empty"),
        (["--data", "one"], "at least two classes"),
    ],
)
def test_a_mistake_gives_one_message(refusal, arguments, message):
    write_photos("one", colours={"red": (255, 0, 0)})
    assert message in refusal(*PHOTOS, *arguments)
    assert not Path("run").exists()


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)], ids=repr)
def test_a_scripts_model_gives_the_same_probabilities_however_it_ends(result, ending):
    data = dl.data.image_folder("photos", size=2)
    model = nn.Sequential(nn.Standardize(128, 64), nn.Flatten(), nn.Linear(12, 3), ending)
    model.preparation = data.preparation
    dl.save(model, "script.safetensors")
    expected = np.exp(model[:3].predict(data))
    found = workflow.predict(model, "photos")
    np.testing.assert_allclose(found.values, expected / expected.sum(1, keepdims=True), 1e-5)
    accuracy = np.mean(expected.argmax(1) == data.targets)
    assert result("evaluate", "script.safetensors", "--data", "photos")["accuracy"] == accuracy
    assert workflow.evaluate(model, data)["accuracy"] == accuracy
