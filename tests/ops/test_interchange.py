"""DLPack and `__array__`, against NumPy, PyTorch and JAX."""

import copy

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from tests.pytorch import cases, normal, torch
from tests.tools import require_module

SHAPES = [(), (0, 3), (5,), (2, 3, 4), (2, 3, 4, 5), (2, 1, 4, 5), (2, 0, 4, 5), (1, 2, 3, 4, 5)]
LIBRARIES = {"numpy": lambda: np, "torch": lambda: torch, "jax": lambda: require_module("jax.numpy")}


def on_host(tensor):
    return np.from_dlpack(tensor, device="cpu")


@pytest.mark.parametrize(**cases(LIBRARIES))
@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_both_ways_in_every_shape_and_dtype(case, device):
    for shape in SHAPES:
        for dtype in ("float32", "int32", "uint8", "bool"):
            array = np.asarray(abs(normal(*shape)) * 40 // 8).astype(dtype)
            theirs = case().from_dlpack(dl.tensor(array, device=device))
            np.testing.assert_array_equal(np.asarray(theirs), array, strict=True)
            back = dl.from_dlpack(theirs, device=device)
            np.testing.assert_array_equal(back.numpy(), array, strict=True)
            assert back.device == device


def test_images_arrive_channels_last():
    theirs = torch.from_dlpack(dl.tensor(normal(2, 3, 4, 5), device="numpy"))
    assert theirs.shape == (2, 3, 4, 5) and theirs.stride() == (60, 1, 15, 3)


def test_any_strides_and_other_dtypes_come_in(device):
    source = torch.arange(120.0, dtype=torch.float64).reshape(2, 3, 4, 5)
    for view in (
        source.permute(3, 1, 0, 2),
        source[:, 1:, ::2],
        source[:, :1].expand(2, 6, 4, 5),
        source.half(),
    ):
        np.testing.assert_array_equal(dl.from_dlpack(view).numpy(), view.float().numpy(), strict=True)
    assert dl.from_dlpack(source.short()).dtype == np.int64 and dl.from_dlpack(source).device == device


@pytest.mark.parametrize("convert", [on_host, np.asarray])
def test_neither_side_can_change_the_other(device, convert):
    model = nn.Linear(4, 4)
    trainer = dl.Trainer(model, nn.MSELoss(), dl.optim.SGD(model.parameters(), lr=0.1))
    loss = trainer.step(normal(4, 4), normal(4, 4))
    expected = [model.weight.numpy(), float(loss)]
    held = [convert(model.weight), convert(loss)]
    del loss
    for seed in range(3):
        trainer.step(normal(4, 4, seed=seed), normal(4, 4))
    np.testing.assert_equal(held, expected)
    convert(model.weight)[:] = np.nan
    assert np.isfinite(model.weight.numpy()).all()


def test_the_source_may_change_afterwards(device):
    source = torch.ones(3)
    ours = dl.from_dlpack(source)
    source.zero_()
    assert ours.tolist() == copy.deepcopy(ours).tolist() == [1, 1, 1]


def test_a_value_inside_a_step(device):
    class Peek(nn.Module):
        def forward(self, x):
            return dl.from_dlpack(np.sort(on_host(x * 2)))

    np.testing.assert_array_equal(Peek().predict(normal(2, 5)), np.sort(normal(2, 5) * 2))


def test_what_cannot_be_done_says_so():
    tensor = dl.ones(2, device="numpy")
    with pytest.raises(BufferError, match="never shares its memory"):
        np.from_dlpack(tensor, copy=False)
    with pytest.raises(BufferError, match=r"device \(2, 0\)"):
        tensor.__dlpack__(dl_device=(2, 0))
    assert not hasattr(tensor, "__cuda_array_interface__")
    for source, message in [
        ([1.0], "expected an array with __dlpack__"),
        (torch.ones(2, requires_grad=True), "detach"),
        (torch.ones(2).to(torch.float8_e4m3fn), "cannot take this Tensor|got dtype float8"),
        (np.ones(2, complex), "real numbers"),
    ]:
        with pytest.raises(UsageError, match=message):
            dl.from_dlpack(source)
