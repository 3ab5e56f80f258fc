"""float16, bfloat16 and float64 tensors, and the types of `dtype`, `device` and `shape`, against PyTorch."""

import copy
import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.errors import DeviceError, UsageError
from dlcore.ir.dtypes import NARROW_FLOATS, TENSOR_DTYPES, can_cast, promote

EPSILON = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
narrow_floats = pytest.mark.parametrize("dtype", NARROW_FLOATS)
# The two differ only in their casts, and these tests compile many kernels.
MOSTLY_BFLOAT16 = ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)]


def name_of(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def values(tensor):
    return tensor.detach().double().numpy() if isinstance(tensor, torch.Tensor) else np.asarray(tensor, float)


def sample(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_rounded(found, exact, dtype, roundings=1):
    """Each rounding moves a value by at most half an epsilon of the largest."""
    exact = values(exact)
    tolerance = (roundings * EPSILON[dtype] / 2 + 1e-5) * abs(exact).max()
    np.testing.assert_allclose(values(found), exact, rtol=0, atol=tolerance)


# Promotion


def test_the_promotion_table_is_pytorchs():
    for a, b in itertools.product(TENSOR_DTYPES, repeat=2):
        theirs = getattr(torch, a), getattr(torch, b)
        assert f"torch.{promote(a, b)}" == str(torch.promote_types(*theirs))
        assert can_cast(a, b) == torch.can_cast(*theirs)


@pytest.mark.parametrize("shapes", [((2,), (2,)), ((2,), ()), ((), ())])
def test_operations_promote_every_pair_as_pytorch_does(shapes, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    for dtypes in itertools.product(TENSOR_DTYPES, repeat=2):
        results = []
        for lib in (dl, torch):
            a, b = (lib.ones(shape, dtype=getattr(lib, d)) for shape, d in zip(shapes, dtypes, strict=True))
            found = [a * b, a / b, a == b, lib.where(a == b, a, b), lib.maximum(a, b), a * 2, a * 0.5]
            results.append(list(map(name_of, [*found, lib.cat([a.reshape(-1), b.reshape(-1)])])))
        assert results[0] == results[1], dtypes


# Conversions


@narrow_floats
def test_every_narrow_number_widens_exactly(device, dtype):
    theirs = torch.arange(-(2**15), 2**15).short().view(getattr(torch, dtype))
    ours = dl.tensor(theirs.view(torch.int16).numpy().view(getattr(dl, dtype)), getattr(dl, dtype))
    np.testing.assert_array_equal(ours.float().numpy(), theirs.float().numpy(), strict=True)


@narrow_floats
def test_rounding_is_pytorchs_at_and_beside_every_tie(device, dtype):
    exact = torch.arange(-(2**15), 2**15).short().view(getattr(torch, dtype)).float().numpy()
    with np.errstate(all="ignore"):
        ties = (exact[:-1] / 2 + exact[1:] / 2).astype(np.float32)
        x = np.concatenate([exact, ties, *(np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf))])
    x = np.append(x, np.array([65519.99, 65520, 1e6, 3.4e38], np.float32))
    found, expected = dl.tensor(x).to(getattr(dl, dtype)), torch.tensor(x).to(getattr(torch, dtype)).float()
    np.testing.assert_array_equal(found.numpy().astype(np.float32), expected.numpy())
    assert found.numpy().dtype.name == dtype


@given(st.lists(st.floats(), min_size=1), st.sampled_from(NARROW_FLOATS))
def test_python_numbers_round_as_in_pytorch(numbers, dtype):
    found = dl.tensor(numbers, getattr(dl, dtype), "numpy").tolist()
    np.testing.assert_array_equal(found, torch.tensor(numbers, dtype=getattr(torch, dtype)).tolist())


@narrow_floats
def test_factories_and_printing(device, dtype):
    kind = getattr(dl, dtype)
    made = [dl.zeros(2, dtype=kind), dl.full((2,), 0.1, dtype=kind), dl.arange(3, dtype=kind)]
    made += [dl.randn(3, dtype=kind), dl.linspace(0, 1, 3, dtype=kind), dl.ones_like(made[0])]
    assert {x.dtype for x in made} == {kind}
    assert made[1][0].item() == torch.full((), 0.1, dtype=getattr(torch, dtype)).item()
    assert repr(made[2]) == f"tensor([0., 1., 2.], dtype={dtype}, device='{device}')"
    assert dl.rand(20_000, dtype=kind).max().item() < 1
    assert pickle.loads(pickle.dumps(made[1])).tolist() == made[1].tolist()
    assert made[2].long().tolist() == [0, 1, 2] and made[2].bool().tolist() == [False, True, True]


# Operations

F = {dl: nn.functional, torch: torch.nn.functional}
# Each has the shapes of its operands, and the number of roundings on the way to its result or a gradient.
OPERATIONS = {
    "scalars": (lambda lib, x: x * 1.001, [(5, 7)], 1),
    "broadcast": (lambda lib, a, b: a * b, [(5, 7), (7,)], 1),
    "gelu": (lambda lib, x: F[lib].gelu(x), [(5, 7)], 1),
    "relu": (lambda lib, x: x.relu(), [(5, 7)], 0),
    "mean": (lambda lib, x: x.mean(1), [(3, 1001)], 1),
    "softmax": (lambda lib, x: x.softmax(1), [(5, 7)], 1),
    "moves": (lambda lib, a, b: lib.cat([a.t()[1:, ::2], b]).flip(0), [(5, 7), (2, 3)], 0),
    "rows": (lambda lib, x: x[lib.tensor([2, 0, 2])], [(5, 7)], 1),
    "cumsum": (lambda lib, x: x.cumsum(1), [(3, 300)], 1),
    "gather": (lambda lib, x: x.gather(1, lib.tensor([[2, 2], [0, 1]])), [(2, 3)], 1),
    "attention": (lambda lib, *args: F[lib].scaled_dot_product_attention(*args), [(1, 2, 4, 8)] * 3, 1),
    "linear": (lambda lib, *args: F[lib].linear(*args), [(5, 8), (3, 8), (3,)], 1),
    "stacks": (lambda lib, a, b: a @ b.transpose(1, 2), [(2, 5, 8), (2, 3, 8)], 1),
    "conv": (lambda lib, *args: F[lib].conv2d(*args), [(2, 8, 5, 5), (8, 8, 3, 3), (8,)], 3),
    "pool": (lambda lib, x: F[lib].max_pool2d(x, 2), [(2, 8, 4, 4)], 0),
    "layer norm": (lambda lib, x, w: F[lib].layer_norm(x, (7,), w), [(5, 7), (7,)], 1),
    "cross entropy": (lambda lib, x: F[lib].cross_entropy(x, lib.tensor([1, 0, 2])), [(3, 4)], 1),
}


def result_and_gradients(lib, function, operands):
    y = function(lib, *(x.requires_grad_() for x in operands))
    y.backward(lib.tensor(np.sign(sample(*y.shape, seed=9))).to(y.dtype))
    return [y, *(x.grad for x in operands)]


@pytest.mark.parametrize("dtype", MOSTLY_BFLOAT16)
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_computes_in_float32_and_rounds_once(device, dtype, name, monkeypatch):
    if name == "attention":  # FlashAttention also rounds inside, and is judged beside PyTorch's below.
        monkeypatch.setattr(type(get_backend()), "substitute", lambda self, program: program)
    function, shapes, roundings = OPERATIONS[name]
    ours = [dl.tensor(sample(*shape, seed=k), getattr(dl, dtype)) for k, shape in enumerate(shapes)]
    exact = result_and_gradients(torch, function, [torch.tensor(values(x)) for x in ours])
    for found, expected in zip(result_and_gradients(dl, function, ours), exact, strict=True):
        assert found.dtype == dtype
        assert_rounded(found, expected, dtype, roundings)


def test_bfloat16_attention_is_about_as_accurate_as_pytorchs(device):
    def attention(lib, *operands):
        return lib.nn.functional.scaled_dot_product_attention(*operands)

    ours = [dl.tensor(sample(2, 2, 40, 16, seed=k), dl.bfloat16) for k in range(3)]
    exact, theirs = (
        result_and_gradients(torch, attention, [torch.tensor(values(x)).to(dtype) for x in ours])
        for dtype in (torch.float64, torch.bfloat16)
    )
    for found, peer, expected in zip(result_and_gradients(dl, attention, ours), theirs, exact, strict=True):
        our_error, their_error = (np.linalg.norm(values(x) - values(expected)) for x in (found, peer))
        assert our_error <= 2 * their_error


@pytest.mark.parametrize("name", OPERATIONS)
def test_float64_works_on_the_cpu(name, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "cpu")
    function, shapes, _ = OPERATIONS[name]
    ours = [dl.tensor(sample(*shape, seed=k)).double() for k, shape in enumerate(shapes)]
    exact = result_and_gradients(torch, function, [torch.tensor(values(x)) for x in ours])
    for found, expected in zip(result_and_gradients(dl, function, ours), exact, strict=True):
        assert (found.dtype, found.device) == (dl.float64, "cpu")
        np.testing.assert_allclose(values(found), values(expected), rtol=1e-11, atol=1e-13)


@pytest.mark.cuda
def test_a_gpu_refuses_float64():
    with pytest.raises(DeviceError, match="has no float64"):
        dl.ones(2, device="cuda").double()


def test_a_float16_mean_does_not_overflow(device):
    assert dl.full((70_000,), 2.0, dtype=dl.float16).mean().item() == 2


@narrow_floats
def test_writes_keep_the_dtype(device, dtype):
    results = []
    for lib in (dl, torch):
        x = lib.tensor(sample(3, 4)).to(getattr(lib, dtype))
        x[0] = 0.3
        x[1, 1:] = lib.tensor(sample(3, seed=1))
        x.mul_(lib.tensor(sample(4, seed=2)))
        x[2] += 1
        results.append((name_of(x), x.tolist(), (x == 0.3).tolist()))
    assert results[0] == results[1]


def test_products_refuse_mixed_dtypes():
    x = dl.ones(2, 2, device="numpy")
    with pytest.raises(UsageError, match="one dtype"):
        x.bfloat16() @ x
    with pytest.raises(UsageError, match="one dtype"):
        nn.functional.conv2d(x[None, None].half(), x[None, None].bfloat16())


@narrow_floats
def test_batch_norm_takes_narrow_images_with_float32_state(device, dtype):
    ours, theirs = nn.BatchNorm2d(8), torch.nn.BatchNorm2d(8).double()
    x = dl.tensor(sample(4, 8, 3, 3) + 3, getattr(dl, dtype))
    y = ours(x)
    assert (y.dtype, ours.running_var.dtype) == (dtype, dl.float32)
    assert_rounded(y, theirs(torch.tensor(values(x))), dtype)
    np.testing.assert_allclose(values(ours.running_var), values(theirs.running_var), rtol=1e-5)


# Models


def network(lib):
    layers = lib.nn
    return layers.Sequential(
        *(layers.Conv2d(1, 8, 3, bias=False), layers.BatchNorm2d(8), layers.ReLU(), layers.MaxPool2d(2)),
        *(layers.Flatten(), layers.Linear(32, 3)),
    )


def batch():
    labels = np.arange(12) % 3
    return sample(12, 1, 6, 6) + labels.reshape(-1, 1, 1, 1).astype(np.float32), labels


@narrow_floats
def test_an_optimizer_rounds_each_update_once(device, dtype):
    ours = [nn.Parameter(dl.tensor(sample(9), kind)) for kind in (getattr(dl, dtype), dl.float32)]
    theirs = [torch.nn.Parameter(torch.tensor(values(p))) for p in ours]
    for p, q in zip(ours, theirs, strict=True):
        p.grad = dl.tensor(sample(9, seed=1), p.dtype)
        q.grad = torch.tensor(values(p.grad))
    optimizer = dl.optim.AdamW(ours, lr=0.1)
    optimizer.step()
    torch.optim.AdamW(theirs, lr=0.1).step()
    assert (
        [p.dtype for p in ours] == [optimizer.state[p]["exp_avg"].dtype for p in ours] == [dtype, "float32"]
    )
    assert_rounded(ours[0], theirs[0], dtype)
    np.testing.assert_allclose(values(ours[1]), values(theirs[1]), rtol=1e-5)


@pytest.mark.parametrize("dtype", [*MOSTLY_BFLOAT16, "float64"])
def test_a_converted_model_trains_predicts_and_reloads(device, dtype, tmp_path):
    if (device, dtype) == ("cuda", "float64"):
        pytest.skip("a GPU has no float64")
    dl.manual_seed(0)
    model, (x, y) = network(dl).to(getattr(dl, dtype)), batch()
    optimizer = dl.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, clip_norm=2.0)
    trainer.fit((x, y), epochs=8, batch_size=12)
    assert trainer.history[-1]["loss"] < trainer.history[0]["loss"] / 2
    assert {p.dtype.name for p in model.parameters()} == {dtype} == {model.predict(x).dtype.name}
    dl.save(model, tmp_path / "model")
    loaded = dl.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x), strict=True)


@narrow_floats
def test_weight_files_pass_to_and_from_pytorch(dtype, tmp_path, monkeypatch):
    from safetensors.torch import load_file, save_file

    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    theirs = network(torch).to(getattr(torch, dtype)).state_dict()
    save_file(theirs, tmp_path / "theirs")
    model = dl.load(tmp_path / "theirs", into=network(dl))
    assert model[0].weight.dtype == dl.float32
    dl.save(model.to(getattr(dl, dtype)), tmp_path / "ours")
    torch.testing.assert_close(load_file(tmp_path / "ours"), dict(theirs), rtol=0, atol=0)
    given = network(dl)
    given.load_state_dict(theirs)
    np.testing.assert_array_equal(values(given[0].weight), values(theirs["0.weight"]))


@narrow_floats
def test_narrow_floats_pass_through_dlpack(device, dtype):
    theirs = torch.tensor(sample(2, 3, 4, 5)).to(getattr(torch, dtype))
    ours = dl.from_dlpack(theirs)
    assert (ours.dtype, ours.device) == (dtype if dtype == "bfloat16" else "float32", device)
    torch.testing.assert_close(torch.from_dlpack(ours.to("numpy", dtype)), theirs, rtol=0, atol=0)


# Attributes


@pytest.mark.parametrize("name", TENSOR_DTYPES)
def test_a_dtype_is_pytorchs_and_numpys(name):
    dtype, theirs = dl.zeros(1, dtype=name, device="numpy").dtype, getattr(torch, name)
    assert dtype is getattr(dl, name) is copy.deepcopy(dtype) and isinstance(dtype, dl.dtype)
    for attribute in ("is_floating_point", "is_signed", "is_complex", "itemsize"):
        assert getattr(dtype, attribute) == getattr(theirs, attribute)
    plain = np.zeros(1, dtype).dtype
    assert dtype == plain == dtype == name == str(dtype) == dtype.name and dtype == plain.type is dtype.type
    assert dtype in {plain} and dtype != "int8" and dtype != "nothing" and dtype != None  # noqa: E711
    assert name == "bfloat16" or (dtype.kind, np.result_type(dtype, plain)) == (plain.kind, plain)


def test_a_device_is_its_name(device):
    found = dl.zeros(1).device
    assert found == device == dl.device(device) == pickle.loads(pickle.dumps(found)) and found in {device}
    assert isinstance(found, dl.device) and json.dumps(found) == f'"{device}"'
    assert (found.type, found.index) == (device, 0 if device == "cuda" else None)
    assert dl.device(found.type, found.index) == found
    with pytest.raises(DeviceError):
        dl.device("tpu")


def test_a_shape_is_a_tuple():
    shape = dl.zeros(2, 3, 4, device="numpy").shape
    assert shape == (2, 3, 4) == dl.Size([2, 3, 4]) and shape in {(2, 3, 4)} and f"{shape}" == "(2, 3, 4)"
    assert (shape.numel(), shape[1:].numel(), (shape[:1] + (5,)).numel(), shape[-1]) == (24, 12, 10, 4)  # noqa: RUF005


@pytest.mark.slow
def test_ml_dtypes_is_imported_only_for_bfloat16(tmp_path):
    dl.save(nn.Linear(2, 2).bfloat16(), tmp_path / "model")
    script = f"""
import sys, dlcore as dl
x = dl.ones(2, device="numpy")
assert (x.half() * 2).dtype != dl.bfloat16 and "ml_dtypes" not in sys.modules
assert dl.load({str(tmp_path / "model")!r}, "numpy").weight.dtype == dl.bfloat16
"""
    subprocess.run([sys.executable, "-c", script], check=True)
