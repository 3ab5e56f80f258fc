"""`dlcore.autocast`, against PyTorch's."""

import threading

import numpy as np
import pytest
import torch

import dlcore as dl
from dlcore import nn
from dlcore.compiler.passes.autocast import confirm_precision
from dlcore.errors import UsageError
from tests.ops.test_dtypes import F, assert_rounded, batch, name_of, narrow_floats, network, sample, values


def twins(build):
    dl.manual_seed(0)
    ours, theirs = build(dl), build(torch)
    theirs.load_state_dict({key: torch.tensor(array) for key, array in ours.state_dict().items()})
    return ours, theirs


@pytest.fixture
def on_numpy(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")


# From a product's result `h`, and a float32 matrix `x`.
RESULTS = {
    "matmul": lambda lib, h, x: x @ x,
    "mixed matmul": lambda lib, h, x: h @ x,
    "linear": lambda lib, h, x: F[lib].linear(h, x, x[0]),
    "float64 matmul": lambda lib, h, x: x.double() @ x.double(),
    "conv1d": lambda lib, h, x: F[lib].conv1d(x[None], x[:, :, None]),
    "conv2d": lambda lib, h, x: F[lib].conv2d(x[None, None], x[None, None, :2, :2]),
    "float32 only": lambda lib, h, x: x.exp(),
    "gelu": lambda lib, h, x: F[lib].gelu(h),
    "scalar": lambda lib, h, x: h * 0.5,
    "residual": lambda lib, h, x: h + x,
    "cat": lambda lib, h, x: lib.cat([h, x]),
    "cast": lambda lib, h, x: h.float(),
    "mean": lambda lib, h, x: h.mean(0),
    "sum": lambda lib, h, x: h.sum(),
    "cumsum": lambda lib, h, x: h.cumsum(0),
    "norm": lambda lib, h, x: h.norm(),
    "attention": lambda lib, h, x: F[lib].scaled_dot_product_attention(*(y[None, None] for y in (h, x, x))),
    "group norm": lambda lib, h, x: F[lib].group_norm(h, 2, x[0], x[1]),
    "exp": lambda lib, h, x: h.exp(),
    "square": lambda lib, h, x: h**2,
    "softmax": lambda lib, h, x: h.softmax(1),
    "dropout": lambda lib, h, x: F[lib].dropout(h, 0.5),
    "layer norm": lambda lib, h, x: F[lib].layer_norm(h, (4,), x[0], x[1]),
    "batch norm": lambda lib, h, x: F[lib].batch_norm(h, None, None, x[0], x[1], True),
    "max pool": lambda lib, h, x: F[lib].max_pool2d(h[None], 2),
    "mse": lambda lib, h, x: F[lib].mse_loss(h, x),
    "l1": lambda lib, h, x: F[lib].l1_loss(h, h),
    "bce": lambda lib, h, x: F[lib].binary_cross_entropy_with_logits(h, x.sigmoid()),
    "cross entropy": lambda lib, h, x: F[lib].cross_entropy(h, lib.arange(4), x[0]),
}
FLOAT32_ON_A_GPU = "sum", "cumsum", "norm", "exp", "square", "softmax", "layer norm", "group norm"


@narrow_floats
@pytest.mark.parametrize("name", RESULTS)
def test_results_have_pytorchs_dtypes(name, dtype, on_numpy):
    def result(lib, device_type):
        x = lib.tensor(sample(4, 4))
        with lib.autocast(device_type, dtype=getattr(lib, dtype)):
            return name_of(RESULTS[name](lib, x @ x, x))

    expected = result(torch, "cpu")
    assert result(dl, "cpu") == expected
    assert result(dl, None) == ("float32" if name in FLOAT32_ON_A_GPU else expected)


def test_a_training_step_follows_pytorchs(device):
    (x, y), losses = batch(), []
    models = twins(network)
    for lib, model in zip((dl, torch), models, strict=True):
        with lib.autocast(device if lib is dl else "cpu", dtype=lib.bfloat16):
            losses.append(F[lib].cross_entropy(model(lib.tensor(x)), lib.tensor(y)))
        losses[-1].backward()
    assert_rounded(*losses, "bfloat16")
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert ours.grad.dtype == ours.dtype == dl.float32
        assert_rounded(ours.grad, theirs.grad, "bfloat16", roundings=4)


def test_backward_computes_as_its_forward_did(device):
    for enabled in (True, False):
        x, w = dl.tensor(sample(1, 8), requires_grad=True), dl.tensor(sample(8, 1, seed=1))
        with dl.autocast(enabled=enabled):
            y = x @ w
        with dl.autocast(enabled=not enabled):
            y.backward()
        np.testing.assert_array_equal(values(x.grad), values(w.bfloat16() if enabled else w).T)


def test_blocks_nest_and_functions_are_decorated(on_numpy):
    x = dl.ones(2, 2)

    def product():
        return (x @ x).dtype

    with dl.autocast():
        with dl.autocast(enabled=False):
            assert product() == dl.float32
            assert dl.autocast(dtype=dl.float16)(product)() == dl.float16
        with dl.autocast("cuda", enabled=False):
            assert product() == dl.bfloat16
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(product()))
        thread.start()
        thread.join()
    with pytest.raises(ZeroDivisionError), dl.autocast():
        raise ZeroDivisionError
    assert [product(), dl.autocast("cuda")(product)()] == [dl.float32, *elsewhere] == [dl.float32] * 2


def test_bad_arguments_are_refused():
    with pytest.raises(UsageError, match="bfloat16 or float16"):
        dl.autocast(dtype=dl.float32)
    with pytest.raises(UsageError, match="device_type"):
        dl.autocast("mps")


class HalfMixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        with dl.autocast():
            hidden = self.first(x).relu()
        return self.second(hidden.float())


def test_regions_of_one_recorded_program_differ(device):
    model, x = HalfMixed(), sample(5, 8)
    hidden = values(model.first.bfloat16()(x).relu())
    model.float()
    expected = hidden @ values(model.second.weight).T + values(model.second.bias)
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)


def test_a_replay_notices_autocast(on_numpy):
    model, x = nn.Linear(8, 3), sample(5, 8)
    for _ in range(2):
        assert model.predict(x).dtype == np.float32
        with dl.autocast():
            assert model.predict(x).dtype == dl.bfloat16


@pytest.mark.cuda
def test_a_gpu_uses_its_tensor_cores_in_both_passes(monkeypatch):
    from dlcore.backends.cuda.backend import CudaBackend

    chosen, choose = [], CudaBackend._algorithm_for
    monkeypatch.setattr(CudaBackend, "_algorithm_for", lambda *a: chosen.append(a[2]) or choose(*a))
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8, 5)).to("cuda")
    with dl.autocast("cuda"):
        loss = model(dl.tensor(sample(7, 8, 3, 3), device="cuda", requires_grad=True)).sum()
    loss.backward()
    assert chosen == ["bfloat16"] * 6


def test_a_compiled_step_follows_the_autocast_around_it(device):
    model, x = nn.Linear(8, 3), dl.tensor(sample(5, 8))

    def step(x):
        model.zero_grad()
        y = model(x)
        y.float().square().sum().backward()
        return y, model.weight.grad

    compiled = dl.compile(step)
    for enabled in (True, False, True):
        with dl.autocast(enabled=enabled):
            for found, expected in zip(compiled(x), step(x), strict=True):
                assert found.dtype == expected.dtype
                np.testing.assert_allclose(values(found), values(expected), rtol=1e-5, atol=1e-5)


def test_a_gradient_penalty_follows_pytorchs(on_numpy):
    def build(lib):
        layers = lib.nn
        return layers.Sequential(
            layers.Conv2d(1, 4, 3), layers.Tanh(), layers.Flatten(), layers.Linear(64, 1)
        )

    models = twins(build)
    for lib, model in zip((dl, torch), models, strict=True):
        x = lib.tensor(batch()[0], requires_grad=True)
        with lib.autocast("cpu", dtype=lib.bfloat16):
            score = model(x).sum()
        (slope,) = lib.autograd.grad(score, x, create_graph=True)
        slope.square().sum().backward()
    for place in (0, 3):
        assert_rounded(*(model[place].weight.grad for model in models), "bfloat16", roundings=4)


def test_a_cpu_says_once_that_it_computes_in_float32(capsys):
    confirm_precision.cache_clear()
    x = dl.ones(2, 2, device="cpu")
    with dl.autocast():
        assert (x @ x @ x).dtype == dl.bfloat16
    assert capsys.readouterr().err.count('"cpu" has no bfloat16, so it computes in float32') == 1


def test_predict_rounds_its_factors_where_there_is_bfloat16_arithmetic(device):
    model, x = nn.Linear(8, 3), sample(5, 8)
    factors = [dl.tensor(x), model.weight]
    for precision in ("float32", "bfloat16", "float32"):
        is_rounded = precision == "bfloat16" and device != "cpu"
        a, b = (values(factor.bfloat16() if is_rounded else factor) for factor in factors)
        found = model.predict(x, precision=precision)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, a @ b.T + values(model.bias), atol=1e-5)
