"""Convolution, pooling and batch norm over three spatial axes, against PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from tests.export.runtime import check_export
from tests.pytorch import as_tensor, assert_close, assert_same_state, cases, compare, normal, torch, twins

VOLUMES = (2, 4, 5, 6, 7)

# The function's name, its inputs, and its options.
FUNCTIONS = {
    "conv": ("conv3d", [VOLUMES, (6, 4, 3, 3, 3), (6,)], {"padding": 1}),
    "conv, grouped": (
        "conv3d",
        [VOLUMES, (6, 2, 2, 3, 1)],
        {"stride": (2, 1, 3), "padding": (2, 0, 1), "dilation": (3, 2, 1), "groups": 2},
    ),
    "conv of one volume": ("conv3d", [VOLUMES[1:], (3, 4, 3, 1, 5), (3,)], {"padding": "same"}),
    "conv of no volume": ("conv3d", [(0, *VOLUMES[1:]), (3, 4, 2, 2, 2), (3,)], {}),
    "max": ("max_pool3d", [VOLUMES], {"kernel_size": 3, "stride": 2, "padding": 1, "return_indices": True}),
    "max of one volume": ("max_pool3d", [VOLUMES[1:]], {"kernel_size": 2, "dilation": 2, "ceil_mode": True}),
    "average": ("avg_pool3d", [VOLUMES], {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
    "sum": ("avg_pool3d", [VOLUMES], {"kernel_size": (2, 3, 2), "ceil_mode": True, "divisor_override": 5}),
    "adaptive max": ("adaptive_max_pool3d", [VOLUMES], {"output_size": (3, None, 2), "return_indices": True}),
    "adaptive average": ("adaptive_avg_pool3d", [VOLUMES], {"output_size": (7, 1, 3)}),
}


def functional(name, **options):
    return lambda lib, *tensors: getattr(lib.nn.functional, name)(*tensors, **options)


@pytest.mark.parametrize(**cases(FUNCTIONS))
def test_functions_agree_with_pytorch(device, case):
    name, inputs, options = case
    compare(functional(name, **options), *inputs)


def triples(least, most):
    return st.tuples(*[st.integers(least, most)] * 3)


@pytest.mark.parametrize("device", ["numpy"], indirect=True)
@given(triples(1, 3), triples(1, 3), triples(0, 3), triples(1, 2), st.sampled_from([1, 2, 4]))
def test_any_convolution_agrees_with_pytorch(device, kernel, stride, padding, dilation, groups):
    convolve = functional("conv3d", stride=stride, padding=padding, dilation=dilation, groups=groups)
    compare(convolve, VOLUMES, (4, 4 // groups, *kernel))


def test_the_first_of_equal_maxima_wins(device):
    tied = np.round(normal(*VOLUMES) / 2)
    compare(functional("max_pool3d", kernel_size=3, stride=2, return_indices=True), tied, smooth=False)


def network(lib):
    return lib.nn.Sequential(
        lib.nn.Conv3d(4, 6, 3, padding=1, padding_mode="replicate", bias=False),
        *(lib.nn.BatchNorm3d(6), lib.nn.ReLU(), lib.nn.MaxPool3d(2, 1)),
        *(lib.nn.Conv3d(6, 4, (2, 1, 3)), lib.nn.AvgPool3d(2, 1)),
        *(lib.nn.AdaptiveMaxPool3d((2, None, 2)), lib.nn.AdaptiveAvgPool3d(1), lib.nn.Flatten()),
    )


def test_layers_train_as_in_pytorch_and_load_without_code(device, tmp_path):
    (ours, theirs), x, y = twins(network), normal(4, *VOLUMES[1:]), normal(4, 4)
    dl.Trainer(ours, nn.MSELoss(), dl.optim.SGD(ours.parameters(), lr=1)).step(x, y)
    torch.nn.functional.mse_loss(theirs(as_tensor(torch, x)), as_tensor(torch, y)).backward()
    torch.optim.SGD(theirs.parameters(), lr=1).step()
    assert_same_state(ours, theirs)

    dl.save(ours, tmp_path / "model.safetensors")
    loaded = dl.load(tmp_path / "model.safetensors")
    assert repr(loaded) == repr(ours)
    assert_close(loaded.predict(x), theirs.eval()(as_tensor(torch, x)))


MISTAKES = {
    r"Conv3d.*shape \(N, 3, D, H, W\), got shape \(2, 4,": lambda: nn.Conv3d(3, 6, 3)(normal(*VOLUMES)),
    r"volumes of at least 6 x 6 x 6 with their padding": lambda: nn.Conv3d(4, 6, 6)(normal(*VOLUMES)),
    r"Conv3d.*kernel_size.*or three of them": lambda: nn.Conv3d(4, 6, (3, 3)),
    r"MaxPool3d.*shape \(N, C, D, H, W\)": lambda: nn.MaxPool3d(2)(normal(2, 4, 4)),
    r"half the kernel size": lambda: nn.AvgPool3d(2, padding=(0, 0, 2)),
    r"BatchNorm3d.*shape \(N, 4, D, H, W\)": lambda: nn.BatchNorm3d(4)(normal(*VOLUMES[:-1])),
}


def test_mistakes_are_named():
    for message, mistake in MISTAKES.items():
        with pytest.raises(UsageError, match=message):
            mistake()


def test_layers_export_for_any_batch():
    check_export(network(dl), VOLUMES[1:])
    check_export(nn.MaxPool3d(2, return_indices=True), VOLUMES[1:])
