from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dlcore as dl
from dlcore import nn
from dlcore.errors import FileError
from dlcore.nn.blocks import BasicBlock, Bottleneck, Residual, ResNet
from dlcore.nn.guards import VERSION
from dlcore.storage.architecture import KINDS
from tests.tools import require_module

IMAGES = np.random.default_rng(0).integers(256, size=(6, 2, 9, 8), dtype=np.uint8)
LABELS = np.arange(6) % 3


class OwnModel(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(3, 2)

    def forward(self, x):
        return 2 * self.layer(x)


def every_layer() -> nn.Sequential:
    return nn.Sequential(
        nn.Standardize([120, 130], [70, 75]),
        nn.Conv2d(2, 4, (3, 2), padding="same", dilation=(1, 2), groups=2),
        nn.BatchNorm2d(4, eps=1e-3, momentum=None),
        nn.MaxPool2d(2, ceil_mode=True),
        BasicBlock(4, 4),
        Residual(nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.Tanh()),
        nn.Sequential({"wide": nn.AdaptiveAvgPool2d((3, None)), "small": nn.AdaptiveMaxPool2d(2)}),
        *(nn.Flatten(), nn.Dropout(0.25), nn.BatchNorm1d(16, affine=False), nn.Sigmoid()),
        *(nn.Linear(16, 3, bias=False), nn.Softmax(1), nn.LogSoftmax(-1)),
    )


def assert_same_state(a: nn.Module, b: nn.Module) -> None:
    assert list(a.state_dict()) == list(b.state_dict())
    for left, right in zip(a.state_dict().values(), b.state_dict().values(), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    return tmp_path / "model.safetensors"


def saved_and_loaded(model: nn.Module, path: Path) -> nn.Module:
    dl.save(model, path)
    return dl.load(path)


def test_a_model_loads_on_any_device(device, tmp_path):
    model = nn.Sequential(nn.Standardize(100, 50), nn.Flatten(), nn.Linear(144, 3)).to("numpy")
    dl.save(model, tmp_path / "a")
    loaded = dl.load(tmp_path / "a", device=device)
    assert all(value.device.startswith(device) for value in (*loaded.parameters(), *loaded.buffers()))
    np.testing.assert_allclose(loaded.predict(IMAGES), model.predict(IMAGES), atol=1e-5)
    dl.save(loaded, tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def one_of_each_kind() -> nn.Module:
    model = nn.Module()
    model.parts = nn.ModuleList([every_layer(), nn.CrossEntropyLoss([1, 2]), nn.MSELoss(reduction="sum")])
    model.others = nn.ModuleList(
        [
            *(nn.LSTM(2, 3, 2, bidirectional=True), nn.Embedding(5, 2, padding_idx=1), nn.Conv1d(2, 4, 3, 2)),
            *(nn.MaxPool1d(2), nn.AvgPool1d(3, 1), nn.AdaptiveAvgPool1d(2), nn.AdaptiveMaxPool1d(3)),
            *(nn.Conv3d(2, 2, 2), nn.BatchNorm3d(2), nn.MaxPool3d(2), nn.AvgPool3d(2)),
            *(nn.AdaptiveAvgPool3d(2), nn.AdaptiveMaxPool3d((1, None, 2))),
            *(nn.LayerNorm((2, 3)), nn.GroupNorm(2, 4), nn.Dropout1d(0.1), nn.Dropout2d(0.2)),
            *(nn.LeakyReLU(0.2), nn.ELU(0.5), nn.GELU("tanh"), nn.SiLU(), nn.Softplus(2), nn.Softsign()),
            *(nn.BCELoss(), nn.BCEWithLogitsLoss(), nn.NLLLoss(ignore_index=2), nn.PerceptronLoss()),
            ResNet({"avgpool": nn.AdaptiveAvgPool2d(1), "fc": nn.Identity()}),
            *(nn.L1Loss(), nn.SmoothL1Loss(beta=0.5), nn.HuberLoss(delta=2)),
            *(nn.Unstandardize([3], [2]), Bottleneck(8, 16, 2), nn.Pointwise(lambda x: x * x.tanh())),
        ]
    )
    return model


def test_every_kind_of_module_gets_all_its_attributes_back(path):
    model = one_of_each_kind()
    assert {type(module).__name__ for module in model.modules()} == set(KINDS)
    loaded = saved_and_loaded(model, path)
    assert_same_state(model, loaded)
    for original, copy in zip(model.modules(), loaded.modules(), strict=True):
        assert type(copy) is type(original)
        for name, value in vars(original).items():
            if name == VERSION:  # It tells a module's guards of changes, and is no setting.
                continue
            if not isinstance(value, dl.Tensor | nn.Module) and not isinstance(original, nn.Pointwise):
                assert getattr(copy, name) == value


def test_a_loaded_model_trains_as_the_original_does(path):
    model = every_layer()
    loaded = saved_and_loaded(model, path)
    for each in (model, loaded):
        dl.Trainer(each, nn.CrossEntropyLoss(), dl.optim.Adam(each.parameters())).step(IMAGES, LABELS)
    assert_same_state(model, loaded)


def test_edits_modes_and_sharing_survive(path):
    shared, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = shared.weight
    model = nn.Sequential(dl.models.mlp(input_shape=(5,)).freeze(), shared, nn.Dropout(), shared, tied)
    model[0][-1] = nn.Linear(128, 4)
    model[2].eval().p = np.float32(0.125)
    tied.bias.requires_grad = False
    loaded = saved_and_loaded(model, path)
    assert_same_state(model, loaded)
    assert loaded[1] is loaded[3]
    assert loaded[4].weight is loaded[1].weight
    assert loaded[2].p == 0.125
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in model.parameters()]
    assert [m.training for m in loaded.modules()] == [m.training for m in model.modules()]
    loaded(np.ones((3, 5), np.float32))
    assert_same_state(model, loaded)  # The frozen batch norm has kept its statistics.


def test_float64_and_an_unfitted_standardize_survive(path):
    model = nn.Sequential(nn.Standardize(), nn.Linear(2, 2)).double()
    assert_same_state(model, saved_and_loaded(model, path))


def test_loading_draws_no_random_numbers(path):
    dl.save(nn.Linear(2, 2), path)
    dl.manual_seed(0)
    expected = dl.rand(3).tolist()
    dl.manual_seed(0)
    dl.load(path)
    assert dl.rand(3).tolist() == expected


def test_a_users_class_loads_into_an_instance(path):
    model, other = nn.Sequential(OwnModel()), nn.Sequential(OwnModel())
    dl.save(model, path)
    with pytest.raises(FileError, match=r"needs the code of OwnModel.*into="):
        dl.load(path)
    weight = other[0].layer.weight
    assert dl.load(path, into=other) is other
    assert other[0].layer.weight is weight
    assert_same_state(model, other)
    with pytest.raises(FileError, match=r"model\.safetensors: .*lack 'weight'"):
        dl.load(path, into=nn.Linear(3, 2))


def test_a_subclass_with_a_built_in_name_is_not_taken_for_the_built_in(path):
    dl.save(type("ReLU", (nn.ReLU,), {})(), path)
    with pytest.raises(FileError, match="needs the code of ReLU"):
        dl.load(path)


def test_plain_weights_load_into_an_instance(path):
    save_file({"weight": np.full((2, 3), 0.5, np.float16), "bias": np.ones(2, np.float32)}, path)
    with pytest.raises(FileError, match=r"weights but no model.*into="):
        dl.load(path)
    assert dl.load(path, into=nn.Linear(3, 2)).predict(np.ones((1, 3))).tolist() == [[2.5, 2.5]]


def test_a_transposed_weight_loads_as_it_was(path):
    model, weight = nn.Linear(3, 2), np.arange(6.0).reshape(3, 2).T
    model.weight = nn.Parameter(weight)
    dl.save(model, path)
    np.testing.assert_array_equal(load_file(path)["weight"], weight)


def test_pytorch_reads_the_file(path):
    torch, reader = require_module("torch"), require_module("safetensors.torch")
    model, peer = (
        layers.Sequential(layers.Conv2d(2, 3, 3), layers.BatchNorm2d(3)) for layers in (nn, torch.nn)
    )
    dl.save(model, path)
    peer.eval().load_state_dict(reader.load_file(path))
    expected = peer(torch.tensor(IMAGES).float()).detach()
    np.testing.assert_allclose(model.predict(IMAGES), expected, atol=1e-3)


def test_a_file_of_format_1_still_loads():
    model = dl.load(Path(__file__).with_name("format1.safetensors"), device="numpy")
    np.testing.assert_allclose(model.predict(IMAGES[:1]), [[-1.322064, -1.151082, -0.874378]], atol=1e-5)
