"""What a first course in deep learning states, on every device."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.nn import functional as F
from dlcore.nn.blocks import Residual
from tests.pytorch import assert_close, assert_identical, normal
from tests.tools import require_module

pytestmark = pytest.mark.usefixtures("device")

CORNERS = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]])
AND, XOR = np.array([0, 0, 0, 1]), np.array([0, 1, 1, 0])


@pytest.fixture(autouse=True)
def _seeded():
    dl.manual_seed(0)


def perceptron(x, y, epochs, outputs=1):
    """The trained layer, and the share of samples that needed no update in each epoch."""
    layer = nn.Linear(x.shape[1], outputs).apply(lambda m: [nn.init.zeros_(p) for p in m.parameters()])
    trainer = dl.Trainer(layer, nn.PerceptronLoss(), dl.optim.SGD(layer.parameters(), lr=1))
    history = trainer.fit((x, y), epochs=epochs, batch_size=1, shuffle=False)
    return layer, [row["accuracy"] for row in history]


def test_a_perceptron_learns_and_but_not_xor():
    layer, accuracies = perceptron(CORNERS, AND, 8)
    assert_identical(layer.predict(CORNERS)[:, 0] > 0, AND)
    assert accuracies[-2:] == [1, 1]
    layer, accuracies = perceptron(CORNERS, XOR, 20)
    assert max(accuracies) < 1
    assert ((layer.predict(CORNERS)[:, 0] > 0) != XOR).any()


def test_a_perceptron_ends_with_scikit_learns_weights():
    peer = require_module("sklearn.linear_model").Perceptron(max_iter=3, tol=None, shuffle=False)
    x = normal(20, 3)
    y = (x[:, 0] + x[:, 1] ** 2 > 0.5).astype(int)
    y[0] = 1  # A score of exactly 0 is a mistake on either class there, and on class 1 alone here.
    layer, _ = perceptron(x, y, 3)
    peer.fit(x, y)
    assert_close(np.append(layer.weight, layer.bias), np.append(peer.coef_, peer.intercept_))


def test_one_hidden_layer_learns_xor():
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    trainer = dl.Trainer(model, nn.BCEWithLogitsLoss(), dl.optim.Adam(model.parameters(), lr=0.1))
    trainer.fit((CORNERS, XOR), epochs=60)
    assert_identical(model.predict(CORNERS)[:, 0] > 0, XOR)


@pytest.mark.parametrize(
    "classes, outputs, loss", [(2, 1, nn.BCEWithLogitsLoss), (3, 3, nn.CrossEntropyLoss)]
)
def test_logistic_and_softmax_regression_find_scikit_learns_optimum(classes, outputs, loss):
    x, strength = normal(40, 3), 4.0
    y = (x + normal(40, 3, seed=1))[:, :classes].argmax(1)
    peer = require_module("sklearn.linear_model").LogisticRegression(C=1 / strength, tol=1e-10).fit(x, y)
    layer = nn.Linear(3, outputs)
    # The textbook's penalty, lambda / 2m times the sum of the squared weights.
    groups = [{"params": [layer.weight], "weight_decay": strength / len(x)}, {"params": [layer.bias]}]
    dl.Trainer(layer, loss(), dl.optim.SGD(groups, lr=2, momentum=0.3)).fit((x, y), epochs=40)
    assert_close(layer.weight, peer.coef_, tolerance=1e-4)


def test_a_3_4_3_2_network_has_39_parameters():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid(), nn.Linear(4, 3), nn.Sigmoid(), nn.Linear(3, 2))
    assert dl.summary(model, (3,)).parameters == sum(p.numel() for p in model.parameters()) == 39


def test_a_patch_and_a_kernel_give_12():
    patch, kernel = [[3.0, 3, 0], [5, 2, 2], [2, 2, 0]], [[1.0, 1, 0], [2, 0, -1], [-2, 1, 3]]
    assert F.conv2d(dl.tensor([[patch]]), dl.tensor([[kernel]])).tolist() == [[[[12]]]]


def test_2000_samples_make_eight_batches_in_a_new_order_each_epoch():
    batches = []

    def loss(output, target):
        batches.append(target.numpy())
        return output.mean()

    model = nn.Linear(1, 1)
    trainer = dl.Trainer(model, loss, dl.optim.SGD(model.parameters()))
    trainer.fit((normal(2000, 1), np.arange(2000)), epochs=3, batch_size=256)
    assert list(map(len, batches)) == ([256] * 7 + [208]) * 3
    orders = np.concatenate(batches).reshape(3, 2000)
    assert (np.sort(orders) == np.arange(2000)).all()
    assert len(np.unique([*orders, np.arange(2000)], axis=0)) == 4


def test_with_30_percent_dropped_survivors_are_divided_by_07():
    layer, x = nn.Dropout(0.3), normal(100, 100)
    y = layer(x).numpy()
    assert np.mean(y == 0) == pytest.approx(0.3, abs=0.015)
    np.testing.assert_allclose(y[y != 0], x[y != 0] / 0.7, rtol=2e-7)
    assert_identical([layer.predict(x), layer.eval()(x).numpy()], [x, x])


def test_stacked_linear_layers_equal_one():
    stack, single = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 5), nn.Linear(5, 2)), nn.Linear(3, 2)
    w1, b1, w2, b2, w3, b3 = stack.state_dict().values()
    single.load_state_dict({"weight": w3 @ w2 @ w1, "bias": w3 @ (w2 @ b1 + b2) + b3})
    assert_close(stack.predict(normal(9, 3)), single.predict(normal(9, 3)))


def test_the_four_equations_of_backpropagation():
    sizes = (3, 4), (4, 3), (3, 2)
    model = nn.Sequential(*(part for size in sizes for part in (nn.Linear(*size), nn.Sigmoid())))
    layers, x, y = list(model[::2]), normal(1, 3), np.float32([[0, 1]])
    w, b = ([getattr(layer, name).numpy().astype(float) for layer in layers] for name in ("weight", "bias"))
    a = [x[0]]
    for weight, bias in zip(w, b, strict=True):
        a.append(1 / (1 + np.exp(-(weight @ a[-1] + bias))))
    errors = [(a[3] - y[0]) * a[3] * (1 - a[3])]  # 1: at the output
    for place in (2, 1):
        errors.insert(0, w[place].T @ errors[0] * a[place] * (1 - a[place]))  # 2: from the next layer's

    def cost(output, target):
        return F.mse_loss(output, target, reduction="sum") / 2

    output, sums = x, []
    for layer in layers:
        sums.append(layer(output))
        sums[-1].retain_grad()
        output = sums[-1].sigmoid()
    cost(output, y).backward()
    reported = dl.gradient_flow(model, cost, x, y).layers
    for layer, z, error, before, row in zip(layers, sums, errors, a, reported, strict=False):
        assert_close(z.grad[0], error)
        assert_close(layer.bias.grad, error)  # 3
        assert_close(layer.weight.grad, np.outer(error, before))  # 4
        norms = np.linalg.norm(error) * np.array([1, np.linalg.norm([*before, 1])])
        assert_close([row.error_norm, row.gradient_norm], norms)
    dl.Trainer(model, cost, dl.optim.SGD(model.parameters(), lr=100)).step(x, y)
    for layer, weight, error, before in zip(layers, w, errors, a, strict=False):
        assert_close((weight - layer.weight.numpy()) / 100, np.outer(error, before))


def test_max_pooling_before_or_after_relu_is_the_same():
    x = normal(2, 3, 6, 6)
    layers = nn.MaxPool2d(2), nn.ReLU()
    assert_identical(nn.Sequential(*layers).predict(x), nn.Sequential(*layers[::-1]).predict(x))


def test_a_200_layer_residual_network_trains(device):
    if device == "cuda":
        pytest.skip("its thousands of launches a step take minutes on the host harness")
    blocks = [
        Residual(*(m for _ in range(2) for m in (nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 16))))
        for _ in range(99)
    ]
    model = nn.Sequential(nn.Linear(2, 16), *blocks, nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    assert sum(isinstance(module, nn.Linear) for module in model.modules()) == 200
    x, held_out = normal(256, 2), normal(256, 2, seed=1)
    y, held_out_y = ((points.prod(1) > 0).astype(int) for points in (x, held_out))
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.Adam(model.parameters(), lr=0.01))
    for _ in range(30):
        trainer.step(x, y)
    with dl.no_grad():
        assert np.mean(model(held_out).argmax(1).numpy() == held_out_y) > 0.9
