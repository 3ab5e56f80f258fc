import numpy as np
import pytest

import dlcore as dl
from bench.workloads import STANDARD
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.nn.guards import is_built_in
from tests.models.reference import ResNet
from tests.tools import require_module

torch = require_module("torch")


def layers(model: nn.Module) -> list[tuple[str, str]]:
    """Those that compute. As in torchvision, a built-in ResNet has no module that only passes data on."""
    leaves = [(path, module) for path, module in model.named_modules() if not list(module.children())]
    return [(path, repr(module)) for path, module in leaves if type(module) not in (nn.Identity, nn.Flatten)]


@pytest.mark.parametrize("name", [name for name in dl.models.BY_NAME if name in STANDARD])
def test_is_the_network_that_the_benchmark_gives_to_the_peers(name):
    workload = STANDARD[name]
    model, peer = dl.models.BY_NAME[name](), workload.build(torch.nn).eval()
    assert is_built_in(model)
    assert layers(model) == layers(workload.build(nn))
    assert list(model.state_dict()) == list(peer.state_dict())
    model.load_state_dict(peer.state_dict())
    x = np.random.default_rng(0).standard_normal((2, *workload.input_shape), np.float32)
    np.testing.assert_allclose(model.predict(x), peer(torch.from_numpy(x)).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", dl.models.BY_NAME)
def test_fits_other_shapes_and_classes(name):
    model = dl.models.BY_NAME[name](num_classes=3, input_shape=(2, 13, 19))
    assert model.predict(np.ones((2, 2, 13, 19), np.float32)).shape == (2, 3)


@pytest.mark.parametrize(("name", "size"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_resnets_have_torchvisions_keys_size_and_initialisation(name, size):
    model = dl.models.BY_NAME[name]()
    state = model.state_dict()
    assert is_built_in(model) and sum(parameter.numel() for parameter in model.parameters()) == size
    with torch.device("meta"):
        theirs = ResNet(name).state_dict()
    assert [(key, x.shape) for key, x in state.items()] == [(key, x.shape) for key, x in theirs.items()]
    assert state["layer4.0.conv2.weight"].std() == pytest.approx(np.sqrt(2 / (512 * 9)), rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_shape": (28, 28)}, r"lenet: expected input_shape to be \(C, H, W\)"),
        ({"input_shape": (1, 11, 28)}, "sides of at least 12"),
        ({"input_shape": 28}, "the shape of one sample"),
        ({"num_classes": 0}, "num_classes"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        dl.models.lenet(**arguments)


@pytest.mark.parametrize(("build", "width"), [(dl.models.resnet18, 512), (dl.models.resnet50, 2048)])
def test_a_resnet_has_torchvisions_children(build, width, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    model, x = build(3), np.ones((1, 3, 40, 40), np.float32)
    stem, stages = ["conv1", "bn1", "relu", "maxpool"], [f"layer{n}" for n in range(1, 5)]
    assert [name for name, _ in model.named_children()] == [*stem, *stages, "avgpool", "fc"]
    assert model.layer1[1].downsample is None
    children = list(model.children())
    assert dl.nn.Sequential(*children[:-2]).predict(x).shape == (1, width, 2, 2)
    assert dl.nn.Sequential(*children[:-1]).predict(x).shape == (1, width, 1, 1)


def test_a_resnet_can_be_sliced_and_edited_as_a_sequential(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    model, x = dl.models.resnet18(3), np.ones((1, 3, 8, 8), np.float32)
    logits, features = model.predict(x), model[:-1].predict(x)
    assert features.shape == (1, 512)
    np.testing.assert_array_equal(model[-1].predict(features), logits)
    np.testing.assert_array_equal(dl.nn.Sequential(*model).predict(x), logits)
    model.flatten = dl.nn.Sequential(dl.nn.Flatten(), dl.nn.ReLU())  # Features are not negative.
    np.testing.assert_array_equal(model.predict(x), logits)
    np.testing.assert_array_equal(model.insert(-1, dl.nn.Dropout()).predict(x), logits)
