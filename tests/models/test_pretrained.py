"""Pretrained ResNets, on real photographs.

`make test` uses weights that are drawn here and put in a hub cache of their own. The tests with the `network`
marker download the published ImageNet weights, once, into the user's cache.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dlcore as dl
from dlcore import nn
from dlcore.errors import FileError, UsageError
from dlcore.models.pretrained import find_weights
from tests.export.runtime import Exported
from tests.models.reference import ResNet, logits_of, pixels_of
from tests.pytorch import assert_identical, torch
from tests.tools import missing, require_module

ROOT = Path(__file__).parents[2]
hub = require_module("huggingface_hub")
PHOTOS = Path(require_module("skimage.data").__file__).parent
CAT, COFFEE, ROCKET, ASTRONAUT = (
    PHOTOS / name for name in ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png")
)
CATS = {"tabby", "tiger cat", "Persian cat", "Siamese cat", "Egyptian cat"}


def draw_weights(name: str, folder: Path) -> None:
    """Writes a seeded network as timm publishes one, with batch norm statistics that are not the identity."""
    torch.manual_seed(0)
    model = ResNet(name)
    with torch.no_grad():
        model(torch.randn(4, 3, 32, 32))
    folder.mkdir(parents=True)
    save_file({key: x.numpy() for key, x in model.state_dict().items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": name}))


@pytest.fixture(scope="module")
def drawn_cache(tmp_path_factory):
    cache, commit = tmp_path_factory.mktemp("hub-cache"), "0" * 40
    for name in ("resnet18", "resnet50"):
        repository = cache / f"models--timm--{name}.a1_in1k"
        draw_weights(name, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
    return cache


@pytest.fixture(autouse=True, params=["drawn", pytest.param("published", marks=pytest.mark.network)])
def is_published(request, monkeypatch):
    if request.param == "drawn":
        monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(request.getfixturevalue("drawn_cache")))
    return request.param == "published"


def fetched(name: str) -> Path:
    try:
        hub.hf_hub_download(f"timm/{name}.a1_in1k", "config.json")
        return Path(hub.hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    except OSError as error:
        missing(f"the weights of {name} cannot be downloaded ({error})")


@pytest.fixture(autouse=True)
def weights(is_published):
    return fetched("resnet18")


def peer(name):
    model = ResNet(name)
    model.load_state_dict({key: torch.from_numpy(x) for key, x in load_file(fetched(name)).items()})
    return model


def assert_same_logits(ours, theirs):
    """Each within 1e-4 of the photograph's largest."""
    assert (abs(ours - theirs).max(1) <= 1e-4 * abs(theirs).max(1)).all()


def check_photographs(name, paths):
    reference, model = peer(name), dl.models.BY_NAME[name](pretrained=True)
    pixels = np.stack([dl.data.read_image(path, like=model) for path in paths])
    logits = model.predict(pixels)
    assert_same_logits(logits, logits_of(reference, pixels))
    return model, pixels, logits


def test_resnet18_gives_pytorchs_logits(device):
    check_photographs("resnet18", [CAT] if device == "cuda" else [CAT, COFFEE, ROCKET, ASTRONAUT])


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_in_pytorch_in_dlcore_after_saving_and_in_onnx_runtime(name, device, tmp_path):
    model, pixels, logits = check_photographs(name, [CAT, COFFEE, ROCKET])
    assert_same_logits(Exported(model, dtypes=np.uint8)(pixels)[0], logits)
    dl.save(model, tmp_path / "saved.safetensors")
    loaded = dl.load(tmp_path / "saved.safetensors")
    assert_identical(loaded.predict(pixels), logits)
    assert loaded.preparation == model.preparation


@pytest.mark.network
@pytest.mark.parametrize("is_published", ["published"], indirect=True)
@pytest.mark.parametrize(
    ("name", "shape", "path", "classes"),
    [
        *((name, (3, 224, 224), CAT, CATS) for name in ("resnet18", "resnet50")),
        *((name, (3, 224, 224), COFFEE, {"espresso", "cup"}) for name in ("resnet18", "resnet50")),
        ("resnet18", (1, 128, 128), CAT, CATS),
    ],
)
def test_published_weights_name_what_a_photograph_shows(name, shape, path, classes):
    fetched(name)
    model = dl.models.BY_NAME[name](input_shape=shape, pretrained=True)
    assert (
        model.preparation.classes[model.predict(dl.data.read_image(path, like=model)[None]).argmax()]
        in classes
    )


@pytest.mark.parametrize("path", [CAT, COFFEE, ASTRONAUT], ids=lambda path: path.stem)
def test_a_photograph_is_cut_as_the_weights_expect(path):
    pixels = dl.data.read_image(path, like=find_weights("resnet18", True).preparation)
    gaps = abs(pixels.astype(int) - pixels_of(path))
    assert gaps.max() <= 1 and gaps.mean() < 0.01


def test_every_way_to_name_the_weights_gives_the_same(weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("own/folder").mkdir(parents=True)
    shutil.copy(weights, "own/folder")
    save_file({f"module.{key}": x for key, x in load_file(weights).items()}, "parallel.safetensors")
    usual = find_weights("resnet18", True)
    assert len(set(usual.preparation.classes)) == 1000
    for source in ("timm/resnet18.a1_in1k@main", weights, "own/folder", "~/parallel.safetensors"):
        found = find_weights("resnet18", source)
        assert found.preparation == usual.preparation
        np.testing.assert_equal(found.arrays, usual.arrays)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_new_head_learns_while_the_rest_is_frozen(device, tmp_path):
    from PIL import Image

    rng = np.random.default_rng(0)
    for part, count in (("train", 8), ("test", 4)):
        for path in (CAT, COFFEE, ROCKET):
            (folder := tmp_path / "photos" / part / path.stem).mkdir(parents=True)
            with Image.open(path) as image:
                for left, top in rng.integers(0, 60, (count, 2)).tolist():
                    image.crop((left, top, image.width - top, image.height - left)).save(
                        folder / f"{left}-{top}.jpg"
                    )
    model = dl.models.resnet18(3, (3, 64, 64), pretrained=True)
    model.freeze().fc.unfreeze()
    before = model.state_dict()
    train, test = dl.data.load(tmp_path / "photos", like=model)
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters(), lr=1e-2))
    trainer.fit(train, epochs=10, batch_size=12)
    assert trainer.evaluate(test)["accuracy"] == 1
    assert {key for key, x in model.state_dict().items() if (x != before[key]).any()} == {
        "fc.weight",
        "fc.bias",
    }
    assert model.preparation.classes == ("chelsea", "coffee", "rocket")

    dl.save(model, tmp_path / "tuned.safetensors")
    again = dl.models.resnet18(pretrained=tmp_path / "tuned.safetensors")
    assert again.preparation == model.preparation
    assert_identical(again.predict(test), model.predict(test))
    again.fc = nn.Linear(512, 2)
    assert again.preparation == model.preparation.inputs_only()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_model_trained_from_scratch_keeps_its_own_scaling(is_wrapped, tmp_path):
    network = dl.models.resnet18(4, (1, 9, 9))
    model = nn.Sequential(nn.Standardize(70, 90), network) if is_wrapped else network
    dl.save(model, tmp_path / "own.safetensors")
    again = dl.models.resnet18(input_shape=(1, 9, 9), pretrained=tmp_path / "own.safetensors")
    x = np.random.default_rng(0).integers(256, size=(2, 1, 9, 9), dtype=np.uint8)
    assert_identical(again.predict(x), model.predict(x))


def test_grey_images_count_as_three_equal_channels():
    grey, colour = (dl.models.resnet18(input_shape=(c, 128, 128), pretrained=True) for c in (1, 3))
    pixels = dl.data.read_image(CAT, like=grey)[None]
    ours, theirs = grey.predict(pixels)[0], colour.predict(pixels.repeat(3, 1))[0]
    assert np.corrcoef(ours, theirs)[0, 1] > 0.98


def test_a_config_brings_its_own_preparation(weights, tmp_path):
    arrays = {key: x[:2] if key.startswith("fc") else x for key, x in load_file(weights).items()}
    save_file(arrays | {"fc.bias": np.ones(2, np.float16)}, tmp_path / "model.safetensors")
    inputs = {"input_size": [3, 160, 160], "interpolation": "bilinear", "crop_pct": 0.9, "mean": [0.5] * 3}
    config = {"architecture": "resnet18", "label_names": ["no", "yes"], "pretrained_cfg": inputs}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = dl.models.resnet18(pretrained=tmp_path)
    found = model.preparation
    assert (found.input_shape, found.interpolation, found.crop) == ((3, 160, 160), "bilinear", 0.9)
    assert found.classes == ("no", "yes") and model.standardize.mean.tolist() == [127.5] * 3


def test_a_backbone_needs_a_number_of_classes(weights, tmp_path):
    path = tmp_path / "backbone.safetensors"
    save_file({key: x for key, x in load_file(weights).items() if not key.startswith("fc")}, path)
    assert dl.models.resnet18(5, pretrained=path).fc.weight.shape == (5, 512)
    with pytest.raises(UsageError, match="these weights have no head"):
        dl.models.resnet18(pretrained=path)


def test_weights_of_another_shape_are_refused(weights, tmp_path):
    with pytest.raises(FileError, match="expected 'resnet50' as its architecture, got 'resnet18'"):
        dl.models.resnet50(pretrained=weights)
    with pytest.raises(FileError, match=r"for resnet18: expected shape \(64, 4, 7, 7\) for 'conv1.weight'"):
        dl.models.resnet18(input_shape=(4, 32, 32), pretrained=True)
    deeper = load_file(weights) | {"layer1.2.conv1.weight": np.zeros(1)}
    save_file(deeper, tmp_path / "deeper.safetensors")
    with pytest.raises(FileError, match=r"deeper.safetensors for resnet18: .* also have 'layer1.2.conv1"):
        dl.models.resnet18(pretrained=tmp_path / "deeper.safetensors")


EXAMPLES = {
    "today's": "\n".join(
        re.findall(r"```py\n(.*?)```", (ROOT / "docs/models.md").read_text("utf-8"), re.DOTALL)
    ),
    "released": (ROOT / "tests/released/format1/examples/models.hub.txt").read_text("utf-8"),
}


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("manual", EXAMPLES)
def test_the_examples_in_the_manual(manual, device, tmp_path, monkeypatch):
    """`test_docs` and `tests/released` leave these out, since they need weights."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(CAT, "cat.png")
    for path in (CAT, COFFEE):
        (folder := Path("photos", path.stem)).mkdir(parents=True)
        shutil.copy(path, folder)
    exec(EXAMPLES[manual], {})
    assert dl.load("tuned.safetensors").preparation.classes == ("chelsea", "coffee")
