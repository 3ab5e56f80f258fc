"""An attribute that is set on a built-in layer takes effect as in PyTorch, or raises a clear error."""

import inspect
import warnings

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import Error, UsageError
from tests.pytorch import as_numpy, as_tensor, assert_close, assert_same_state, normal, torch, twins

SHARED = [
    name
    for name in nn.__all__
    if isinstance(kind := getattr(nn, name), type) and issubclass(kind, nn.Module) and hasattr(torch.nn, name)
    if kind.forward is not nn.Module.forward
]
SIGNALS, IMAGES, ROWS = 3 * normal(4, 4, 9), 3 * normal(4, 4, 9, 9), 3 * normal(6, 4)
VOLUMES = 3 * normal(2, 4, 5, 6, 5)
LABELS, PROBABILITIES = np.arange(6) % 4, 1 / (1 + np.exp(normal(6, 4, seed=1)))
# A value for each constructor argument that has no default, and for some whose default would hide others.
ARGUMENTS = {
    **dict.fromkeys(("in_features", "out_features", "in_channels", "out_channels", "num_features"), 4),
    "kernel_size": 3,
    "padding": 1,
    "output_size": 3,
    "normalized_shape": 9,
    "p": 0.0,
    "num_groups": 2,
    "num_channels": 4,
    "num_embeddings": 4,
    "embedding_dim": 3,
}
VARIANTS = {
    "LSTM": [
        {"input_size": 9, "hidden_size": 9, "num_layers": 2},
        {"input_size": 9, "hidden_size": 3, "bidirectional": True},
        {"input_size": 9, "hidden_size": 3, "bias": False},
    ],
    "Conv2d": [{}, {"bias": False}],
    "BatchNorm2d": [{}, {"affine": False, "track_running_stats": False}],
}
STRINGS = {
    "padding": ["same", "valid"],
    "padding_mode": ["circular", "reflect", "replicate"],
    "reduction": ["sum", "none"],
    "approximate": ["tanh"],
    "mode": ["GRU"],
}
RANDOM = ("p", "dropout")  # The libraries draw different masks, so only 1 can be compared.


def inputs_for(name):
    if name in ("CrossEntropyLoss", "NLLLoss"):
        return ROWS, LABELS
    if name.endswith("Loss"):
        return PROBABILITIES[::-1] if name == "BCELoss" else ROWS, PROBABILITIES
    spatial = {"2d": IMAGES, "3d": VOLUMES}.get(name[-2:], SIGNALS)
    return [{"Embedding": LABELS, "Linear": ROWS}.get(name, spatial)]


def builders(name):
    parameters = inspect.signature(getattr(nn, name)).parameters
    usual = {key: value for key, value in ARGUMENTS.items() if key in parameters}
    return [
        lambda lib, extra=extra: getattr(lib.nn, name)(**usual | extra) for extra in VARIANTS.get(name, [{}])
    ]


def assignments(theirs):
    """Each public attribute of PyTorch's layer, with each value to try."""
    for name in sorted(vars(theirs).keys() - vars(torch.nn.Module()).keys()):
        old = getattr(theirs, name)
        if name in RANDOM:
            yield from ((name, value) for value in (1.0, None, "other"))
        elif isinstance(old, bool):
            yield name, not old
        elif not name.startswith("_"):
            values = [None, -1, 0, 1, 2, 0.25, (2,), (2, 1), "other", *STRINGS.get(name, [])]
            yield from ((name, value) for value in values)
    yield "training", False
    for name, old in (theirs._parameters | theirs._buffers).items():
        new = np.array(3) if name == "num_batches_tracked" else abs(normal(*getattr(old, "shape", [4]))) + 1
        yield from ((name, value) for value in (None, True, new))


def flattened(result):
    return [y for part in result for y in flattened(part)] if isinstance(result, tuple) else [result]


def results(lib, layer, name, value, inputs):
    """Outputs and gradients from a call after the assignment, and the outputs in evaluation mode."""
    if isinstance(value, np.ndarray):
        is_parameter = name.startswith(("weight", "bias")) and not type(layer).__name__.endswith("Loss")
        value = lib.nn.Parameter(as_tensor(lib, value)) if is_parameter else as_tensor(lib, value)
    setattr(layer, name, value)
    leaves = [as_tensor(lib, x) for x in inputs]
    first = leaves[0].requires_grad_() * 1 if inputs[0].dtype.kind == "f" else leaves[0]
    outputs = flattened(layer(first, *leaves[1:]))
    (outputs[0] * as_tensor(lib, normal(*outputs[0].shape, seed=7))).sum().backward()
    parameters = dict(layer.named_parameters())
    grads = [x.grad for x in (leaves[0], *map(parameters.get, sorted(parameters))) if x.grad is not None]
    grads = [grad.to_dense() if lib is torch else grad for grad in grads]
    fresh = [as_tensor(lib, x) for x in inputs]
    return [as_numpy(y.detach()) for y in (first, *outputs, *grads, *flattened(layer.eval()(*fresh)))]


@pytest.mark.parametrize("layer", SHARED)
def test_every_attribute_takes_effect_or_raises(layer, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    warnings.simplefilter("ignore")  # PyTorch's, about settings that are unusual
    inputs, compared = inputs_for(layer), 0
    for build in builders(layer):
        for name, value in assignments(build(torch)):
            ours, theirs = twins(build)
            try:
                found = results(dl, ours, name, value, inputs)
            except Error:
                continue
            try:
                expected = results(torch, theirs, name, value, inputs)
            except Exception:
                continue  # Then it is no PyTorch program.
            assert len(found) == len(expected), (name, value)
            for got, wanted in zip(found, expected, strict=True):
                assert_close(got, wanted, f"{name} = {value!r}", floor=1.0)
            assert ours.state_dict().keys() == theirs.state_dict().keys()
            for key, state in theirs.state_dict().items():
                assert_close(ours.state_dict()[key], state, f"{key} after {name} = {value!r}", floor=1.0)
            compared += 1
    assert compared


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_padding_mode_that_is_set_later_reaches_predict_training_and_the_file(device, mode, tmp_path):
    ours, theirs = twins(lambda lib: lib.nn.Conv2d(4, 2, 3, padding=(1, 2)))
    ours.predict(IMAGES)
    ours.padding_mode = theirs.padding_mode = mode
    expected = theirs(as_tensor(torch, IMAGES))
    dl.save(ours, tmp_path / "model")
    for model in (ours, dl.load(tmp_path / "model")):
        assert_close(model.predict(IMAGES), expected)
    target = normal(*expected.shape)
    dl.Trainer(ours, nn.MSELoss(), dl.optim.SGD(ours.parameters(), lr=0.1)).step(IMAGES, target)
    torch.nn.functional.mse_loss(expected, as_tensor(torch, target)).backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("layer", "options", "x"),
    [
        ("Conv1d", {"kernel_size": 3, "padding": 2, "stride": 2}, SIGNALS),
        ("Conv1d", {"kernel_size": 4, "padding": "same"}, SIGNALS[0]),
        ("Conv2d", {"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2), "groups": 2}, IMAGES),
        ("Conv2d", {"kernel_size": 2, "padding": "valid"}, IMAGES[0]),
    ],
)
def test_padding_modes(layer, options, x, mode, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    ours, theirs = twins(lambda lib: getattr(lib.nn, layer)(4, 2, **options, padding_mode=mode))
    assert_close(ours.predict(x, batch_size=4), theirs(as_tensor(torch, x)))


@pytest.mark.parametrize("size", [8, 9])
def test_same_padding_with_a_stride_lies_alike_in_every_mode(size):
    layer, x = nn.Conv1d(1, 1, 4, stride=2, padding="same", device="numpy"), normal(1, 1, size)
    x[..., [0, -1]] = 0  # Replicating these adds zeros.
    expected = layer.predict(x)
    layer.padding_mode = "replicate"
    assert_close(layer.predict(x), expected)


def test_a_refused_assignment_changes_nothing():
    layer = nn.Embedding(3, 2, device="numpy")
    with pytest.raises(UsageError, match="Embedding: expected max_norm to be None"):
        layer.max_norm = 1.0
    assert layer.max_norm is None and repr(layer) == "Embedding(3, 2)"


def test_a_subclass_with_its_own_forward_may_give_a_setting_another_meaning():
    class Learned(nn.Dropout):
        def forward(self, x):
            return x * self.p

    layer = Learned()
    layer.p = nn.Parameter(dl.tensor(2.0, device="numpy"))
    assert layer.predict(np.ones((1, 1))).tolist() == [[2]]
