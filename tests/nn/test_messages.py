"""A mistake gives the same one message on every device: the layer, what it expected, and what it got."""

import pickle

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.nn import functional as F
from tests.pytorch import cases, normal, torch

ROWS, IMAGES = normal(6, 4), normal(2, 3, 4, 4)
LABELS = np.array([0, 1, 2, 3, 0, 1])


def message_of(action):
    with pytest.raises(dl.Error) as caught:
        action()
    return str(caught.value)


INPUTS = {
    "features": (
        lambda: nn.Linear(5, 2),
        ROWS,
        "Linear(5, 2): expected an input with 5 features in its last dimension, got shape (6, 4)",
    ),
    "integers": (
        lambda: nn.Linear(4, 2),
        ROWS.astype(int),
        "Linear(4, 2): expected a floating-point input, got int64",
    ),
    "channels": (
        lambda: nn.Conv2d(1, 2, 3),
        IMAGES,
        "Conv2d(1, 2, (3, 3)): expected an input of shape (N, 1, H, W), got shape (2, 3, 4, 4)",
    ),
    "small image": (
        lambda: nn.Conv2d(3, 2, 5),
        IMAGES,
        "Conv2d(3, 2, (5, 5)): expected images of at least 5 x 5 with their padding, got shape (2, 3, 4, 4)",
    ),
    "no image": (
        lambda: nn.AdaptiveAvgPool2d(1),
        ROWS,
        "AdaptiveAvgPool2d((1, 1)): expected an input of shape (N, C, H, W), got shape (6, 4)",
    ),
    "large window": (
        lambda: nn.MaxPool2d(5),
        IMAGES,
        "MaxPool2d((5, 5), stride=(5, 5)): expected images of at least 5 x 5 with their padding, "
        "got shape (2, 3, 4, 4)",
    ),
    "batch norm": (
        lambda: nn.BatchNorm1d(3),
        IMAGES,
        "BatchNorm1d(3): expected an input of shape (N, 3) or (N, 3, L), got shape (2, 3, 4, 4)",
    ),
    "standardize": (
        lambda: nn.Standardize([0, 0], 1),
        IMAGES,
        "Standardize: expected an input with 2 channels in dimension 1, got shape (2, 3, 4, 4)",
    ),
    "dimension": (lambda: nn.Softmax(2), ROWS, "Softmax(dim=2): expected a dimension from -2 to 1, got 2"),
}


@pytest.mark.parametrize(**cases(INPUTS))
def test_a_wrong_input_names_the_layer(case, device):
    build, x, message = case
    model = nn.Sequential(nn.Identity(), nn.Sequential(build()))
    assert message_of(lambda: model[1][0](x)) == message
    assert message_of(lambda: model(x)) == message_of(lambda: model.predict(x)) == f"layer '1.0', {message}"


@pytest.mark.parametrize(
    ("x", "got"),
    [([[1.0]], "a list"), (None, "None"), (torch.ones(1, 1), "a torch.Tensor"), (2.0, "a float")],
)
@pytest.mark.parametrize(
    "build", [lambda: nn.Linear(1, 1), lambda: nn.BatchNorm1d(1), nn.Flatten, nn.Dropout]
)
def test_an_input_that_is_no_tensor(build, x, got, device):
    layer = build().eval()
    name = repr(layer).removesuffix("()")
    expected = f"layer '0', {name}: expected a dlcore tensor or a NumPy array as input, got {got}"
    assert message_of(lambda: nn.Sequential(layer)(x)) == expected


_KINDS_OF_TARGET = "expected integer labels of shape (6,), or probabilities of shape (6, 4), got"
TARGETS = {
    "too large": (LABELS + 1, "expected labels from 0 to 3 for 4 classes, got label 4"),
    "negative": (LABELS - 2, "expected labels from 0 to 3 for 4 classes, got label -1"),
    "floats": (LABELS * 1.0, f"{_KINDS_OF_TARGET} float32 of shape (6,)"),
    "a column": (LABELS[:, None], f"{_KINDS_OF_TARGET} int64 of shape (6, 1)"),
    "one-hot integers": (np.eye(4, dtype=int)[LABELS], f"{_KINDS_OF_TARGET} int64 of shape (6, 4)"),
}


@pytest.mark.parametrize(**cases(TARGETS))
def test_a_wrong_target_gives_one_message_wherever_it_is_met(case, device):
    (target, message), model, loss = case, nn.Linear(4, 4), nn.CrossEntropyLoss()
    trainer, before = dl.Trainer(model, loss, dl.optim.SGD(model.parameters())), model.state_dict()
    for action in (
        lambda: loss(model(ROWS), target),
        lambda: float(trainer.step(ROWS, target)),
        lambda: trainer.evaluate((ROWS, target)),
        lambda: trainer.fit((ROWS, target), epochs=1),
    ):
        assert message_of(action) == f"CrossEntropyLoss: {message}"
    np.testing.assert_equal(model.state_dict(), before)


ARGUMENTS = [
    (lambda: nn.Linear(0, 2), "Linear: expected in_features to be a whole number of at least 1, got 0"),
    (lambda: nn.Linear(4.0, 2), "Linear: expected in_features to be a whole number of at least 1, got 4.0"),
    (lambda: nn.Conv2d(3, 4, 3, groups=2), "Conv2d: expected groups to be a divisor of both 3 and 4"),
    (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "Conv2d: expected kernel_size to be a whole number"),
    (lambda: nn.Conv2d(3, 4, 3, padding="full"), 'Conv2d: expected padding to be "same", "valid" or'),
    (lambda: nn.Conv2d(3, 4, 3, padding_mode="wrap"), "Conv2d: expected padding_mode to be one of zeros"),
    (lambda: nn.MaxPool2d(2, padding=2), "MaxPool2d: expected padding to be at most half the kernel"),
    (lambda: nn.Dropout(1.5), "Dropout: expected p to be between 0 and 1, got 1.5"),
    (lambda: nn.Dropout(np.nan), "Dropout: expected p to be between 0 and 1, got nan"),
    (lambda: nn.BatchNorm2d(3, eps=-1), "BatchNorm2d: expected eps to be a finite number of at least 0"),
    (lambda: nn.Standardize(0), "Standardize: expected mean and std to be given together"),
    (lambda: nn.Standardize(0, 0), "Standardize: expected std to be above 0, got 0"),
    (lambda: nn.Sequential(nn.ReLU), "Sequential: expected member 0 to be a module, got <class"),
    (lambda: nn.Sequential([nn.ReLU()]), "Sequential: expected member 0 to be a module, got [ReLU()]"),
    (lambda: nn.MSELoss(reduction="avg"), 'MSELoss: expected reduction to be "mean", "sum" or "none"'),
    (lambda: nn.CrossEntropyLoss(size_average=True), "CrossEntropyLoss: expected size_average to be None"),
    (
        lambda: nn.MSELoss()(dl.ones(3, 2), dl.ones(3)),
        "MSELoss: expected a target of the input's shape (3, 2)",
    ),
    (lambda: F.cross_entropy(dl.ones(1, 2), None), "cross_entropy: expected target to be a tensor, got None"),
    (lambda: F.relu(None), "expected a tensor as input, got None"),
    (lambda: nn.ReLU().predict(ROWS, batch_size=0), "expected a batch_size of at least 1, got 0"),
    (lambda: nn.ReLU().predict(np.array(["a"])), "expected an array of real numbers, got dtype <U1"),
    (lambda: nn.ReLU().predict([[1], [1, 2]]), "expected an array of numbers with rows of one length"),
    (lambda: nn.ReLU().to("gpu"), 'expected the device "auto", "cuda", "cuda:N", "cpu" or "numpy"'),
    (lambda: setattr(nn.Linear(1, 1), "bias", dl.ones(1)), "expected a Parameter or None for 'bias'"),
    (lambda: dl.ones(2, 3) + dl.ones(4), "expected shapes that broadcast together, got (2, 3) and (4,)"),
    (lambda: dl.ones(2, 3) @ dl.ones(2, 3), "expected as many columns on the left as rows on the right"),
    (lambda: dl.ones(2, 3).view(4, -1), "expected a shape for the 6 elements of (2, 3), got (4, -1)"),
    (lambda: dl.ones(2, 3).permute(0, 0), "expected each of the 2 dimensions once, got (0, 0)"),
    (lambda: dl.ones(2, 3)[2], "index 2 is out of range for dimension 0 of size 2"),
    (lambda: dl.ones(2, 3)[:, [0, 3]], "index 3 is out of range for dimension 1 of size 3"),
    (lambda: dl.ones(2).item(), "expected a tensor with one element, got shape (2,)"),
    (lambda: dl.ones(0).max(), "expected at least one element to take the maximum of, got shape (0,)"),
    (lambda: dl.ones(2).sum().backward(), "this tensor does not depend on any tensor that requires"),
    (lambda: dl.arange(2).add_(0.5), "expected an in-place result that fits int64, got float32"),
    (
        lambda: dl.cat([dl.ones(2), None]),
        "expected a list of at least one tensor, got ['Tensor', 'NoneType']",
    ),
    (
        lambda: dl.stack([dl.ones(2), dl.ones(3)]),
        "expected tensors of one shape, got the shapes [(2,), (3,)]",
    ),
    (
        lambda: dl.tensor([1], requires_grad=True),
        "expected a floating tensor to require gradients, got int64",
    ),
    (lambda: dl.tensor([1], np.complex64), "expected one of the dtypes bool, uint8, int32, int64, float16"),
    (lambda: dl.tensor(None), "expected an array of real numbers, got NoneType"),
    (lambda: dl.manual_seed(0.5), "expected a whole number of at most 64 bits as the seed, got 0.5"),
]


@pytest.mark.parametrize(("action", "message"), ARGUMENTS, ids=[message[:40] for _, message in ARGUMENTS])
def test_a_wrong_argument(action, message, device):
    assert message_of(action).startswith(message)


def test_devices_do_not_mix():
    on_cpu = dl.ones(1, device="cpu")
    assert message_of(lambda: on_cpu + on_cpu.to("numpy")).endswith('one device, got "cpu" and "numpy"')


def test_an_error_crosses_to_another_process_without_its_module():
    class Local(nn.Module):
        def forward(self, x):
            return x.view(5)

    with pytest.raises(dl.Error) as caught:
        nn.Sequential(Local())(ROWS)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
