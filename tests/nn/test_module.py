"""What every module can do: name its parts, move, save, load and predict."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.errors import UsageError
from tests.pytorch import assert_close, assert_identical, assert_same_state, normal, torch, twins

X = normal(6, 4)


def nested(lib):
    class Net(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = lib.nn.Sequential(OrderedDict(fc=lib.nn.Linear(4, 4), norm=lib.nn.BatchNorm1d(4)))
            self.scale = lib.nn.Parameter(lib.ones(4))
            self.register_buffer("offset", lib.zeros(4))
            self.register_buffer("scratch", lib.zeros(2), persistent=False)
            self.heads = lib.nn.ModuleList([lib.nn.Linear(4, 4), self.body.fc])
            self.again = self.body

        def forward(self, x):
            return self.heads[0](self.body(x)) * self.scale + self.offset

    return Net()


def test_names_and_order_are_pytorchs(device):
    ours, theirs = twins(nested)
    assert_same_state(ours, theirs)
    for walk in ("named_parameters", "named_buffers", "named_modules"):
        assert [name for name, _ in getattr(ours, walk)()] == [name for name, _ in getattr(theirs, walk)()]
    assert len(list(ours.children())) == len(list(theirs.children()))


def test_weights_load_from_pytorch_and_parameters_keep_their_identity(device):
    ours, theirs = nested(dl), nested(torch)
    before = list(ours.parameters())
    assert ours.load_state_dict(theirs.state_dict()) == ([], [])
    assert_close(ours.predict(X), theirs.eval()(torch.tensor(X)))
    ours.to("numpy").double().float().to(device)
    assert all(a is b for a, b in zip(before, ours.parameters(), strict=True))
    assert {p.device for p in (*ours.parameters(), *ours.buffers())} == {get_backend(device).name}
    assert_same_state(ours, theirs)


def test_state_is_copied_in_and_out(device):
    layer = nn.Linear(4, 3)
    expected = layer.state_dict()
    state = {key: array.copy() for key, array in expected.items()}
    layer.load_state_dict(state)
    state["weight"][:] = 0
    assert_identical(layer.state_dict(), expected)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": np.zeros((3, 4))}, "lack 'bias'"),
        ({"weight": np.zeros((3, 4)), "bias": np.zeros(3), "gain": 1}, "also have 'gain'"),
        ({"weight": np.zeros((3, 4)), "bias": np.zeros(4)}, r"expected shape \(3,\) for 'bias', got \(4,\)"),
        ("model.safetensors", "expected a mapping from keys to arrays, got str"),
    ],
)
def test_a_refused_load_changes_nothing(state, message, device):
    layer = nn.Linear(4, 3)
    before = layer.state_dict()
    with pytest.raises(UsageError, match=message):
        layer.load_state_dict(state)
    assert_identical(layer.state_dict(), before)


def test_a_lenient_load_reports_what_did_not_match(device):
    layer = nn.Linear(4, 3)
    assert layer.load_state_dict({"bias": np.ones(3), "gain": 1}, strict=False) == (["weight"], ["gain"])
    assert layer.bias.tolist() == [1, 1, 1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_used_model_is_independent(duplicate, device):
    model = nn.Sequential(nn.Linear(4, 3))
    expected = model.predict(X)
    other = duplicate(model)
    nn.init.zeros_(model[0].weight)
    assert_identical(other.predict(X), expected)
    assert (model.predict(X) != expected).any()


def test_sequential_acts_like_a_list():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    model = nn.Sequential(a, b).append(c).insert(0, c)
    assert (list(model), model[-2], list(model[1:3])) == ([c, a, b, c], b, [a, b])
    model[0] = b
    del model[1]
    assert list(model.named_children()) == [("0", b), ("1", b), ("2", c)]


def test_repr_shows_the_arguments_that_differ_from_the_defaults():
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Dropout(0.25))
    assert repr(model) == "Sequential(\n  (0): Linear(4, 3, bias=False)\n  (1): Dropout(p=0.25)\n)"


@pytest.mark.parametrize("batch_size", [4, 256])
@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, dl.tensor, lambda x: x.astype(float)])
def test_predict_evaluates_and_leaves_the_mode_as_it_was(form, batch_size, device):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
    model[1].eval()
    before = model.state_dict()
    found = model.predict(form(X), batch_size=batch_size)
    assert [module.training for module in model.modules()] == [True, True, False, True]
    assert type(found) is np.ndarray and found.dtype == np.float32
    assert_close(found, model.eval()(X))
    assert_identical(model.state_dict(), before)


class Calling(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "batch_size"),
    [
        (lambda x: x.squeeze(), 5),
        (lambda x: x[:, :1].squeeze(), 5),
        (lambda x: x[:, :1].squeeze(), 1),
        (lambda x: x.reshape(-1, 2), 4),
    ],
)
def test_predict_joins_batches_as_one_batch_would_be(function, batch_size, device):
    assert_identical(Calling(function).predict(X, batch_size), function(X).astype(np.float32))


@pytest.mark.parametrize("function", [lambda x: x.sum(), lambda x: x.T, lambda x: x @ x.T])
@pytest.mark.parametrize("batch_size", [4, 5])
def test_predict_refuses_to_join_outputs_that_are_not_by_sample(function, batch_size, device):
    with pytest.raises(UsageError, match=r"expected .*output.* batch"):
        Calling(function).predict(X, batch_size)


def test_a_module_list_grows_in_place():
    layers = nn.ModuleList([nn.ReLU()])
    layers += [nn.Linear(4, 3)]
    assert list(layers.cpu().state_dict()) == ["1.weight", "1.bias"]


def test_numpy_integers_serve_as_settings(device):
    assert_identical(nn.Softmax(np.int64(0)).predict(X), nn.Softmax(0).predict(X))
    assert nn.CrossEntropyLoss(ignore_index=np.int64(2))(dl.tensor(X), np.full(6, 2)).item() == 0


def test_predict_on_no_samples(device):
    assert nn.Linear(4, 3).predict(X[:0]).shape == (0, 3)


def test_a_prediction_is_no_view_of_the_input(device):
    x = X.copy()
    nn.Identity().predict(x)[:] = 0
    nn.ReLU(inplace=True).predict(x)
    assert_identical(x, X)


def test_bytes_become_floats_and_are_not_rescaled(device):
    pixels = np.array([[0, 128, 255]], np.uint8)
    assert nn.Flatten()(pixels).tolist() == nn.Flatten().predict(pixels).tolist() == [[0.0, 128.0, 255.0]]
    assert nn.Standardize(128, 2).predict(pixels).tolist() == [[-64, 0, 63.5]]


def test_standardize_carries_its_statistics_into_an_empty_layer(device):
    images, mean, std = normal(2, 3, 4, 5), np.array([1.0, 2, 3]), np.array([4.0, 5, 6])
    empty = nn.Standardize()
    with pytest.raises(UsageError, match=r"Standardize: expected a mean and std, from Trainer\.fit"):
        empty(images)
    empty.load_state_dict(nn.Standardize(mean, std).state_dict())
    x = dl.tensor(images, requires_grad=True)
    empty(x).backward(images)
    assert_close(empty(x), (images - mean[:, None, None]) / std[:, None, None])
    assert_close(x.grad, images / std[:, None, None])


def test_a_users_forward_takes_anything(device):
    class Scale(nn.Module):
        def forward(self, parts, factor, extra=None):
            return parts[0] * factor

    assert nn.Sequential(nn.Identity())([1]) == [1]
    assert Scale()([dl.ones(1)], 3, None).tolist() == [3]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["none", "layer", "weight", "vacant"]))))
@settings(max_examples=200)
def test_members_are_in_pytorchs_order_whatever_they_were_before(assignments):
    def names(lib):
        model = lib.nn.Module()
        for name, kind in assignments:
            if kind == "vacant" and not hasattr(model, f"weight_{name}"):
                model.register_parameter(f"weight_{name}", None)
            elif kind == "none":
                setattr(model, f"layer_{name}", None), setattr(model, f"weight_{name}", None)
            elif kind != "vacant":
                new = lib.nn.Linear(1, 1) if kind == "layer" else lib.nn.Parameter(lib.ones(1))
                setattr(model, f"{kind}_{name}", new)
        return [name for name, _ in model.named_parameters()], list(model.state_dict())

    assert names(dl) == names(torch)
