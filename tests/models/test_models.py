import numpy as np
import pytest

import dlcore as dl
from bench.workloads import STANDARD
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.nn.runner import is_built_in
from tests.tools import require_module

torch = require_module("torch")


def layers(model: nn.Module) -> list[tuple[str, str]]:
    return [(path, repr(module)) for path, module in model.named_modules() if not list(module.children())]


@pytest.fixture(autouse=True)
def _reference_device(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")


@pytest.mark.parametrize("name", dl.models.BY_NAME)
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


def test_resnet18_has_torchvisions_keys_size_and_initialisation():
    model = dl.models.resnet18()
    state = model.state_dict()
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_689_512
    assert len(state) == 122
    assert state["layer2.0.downsample.0.weight"].shape == (128, 64, 1, 1)
    assert state["fc.weight"].shape == (1000, 512)
    assert state["layer4.0.conv1.weight"].std() == pytest.approx(np.sqrt(2 / (512 * 9)), rel=0.01)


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
