"""Initialisers, as in `torch.nn.init`. Each fills a tensor in place and returns it."""

from math import prod, sqrt

import numpy as np

from dlcore.nn.arguments import check, finite
from dlcore.ops.functions import randn
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.tensor import Tensor

_GAINS = {
    "linear": 1.0,
    "conv1d": 1.0,
    "conv2d": 1.0,
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": sqrt(2),
    "selu": 0.75,
}


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    return tensor.uniform_(a, b)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return tensor.normal_(mean, std)


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        return sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    check(
        "init",
        "nonlinearity",
        nonlinearity,
        nonlinearity in _GAINS,
        f"one of leaky_relu, {', '.join(_GAINS)}",
    )
    return _GAINS[nonlinearity]


def _fans(tensor: Tensor) -> dict[str, int]:
    check("init", "the tensor's shape", tensor.shape, tensor.ndim >= 2, "of two or more dimensions")
    taps = prod(tensor.shape[2:])
    return {"fan_in": tensor.shape[1] * taps, "fan_out": tensor.shape[0] * taps}


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    check("init", "mode", mode, mode in ("fan_in", "fan_out"), '"fan_in" or "fan_out"')
    return calculate_gain(nonlinearity, a) / sqrt(max(_fans(tensor)[mode], 1))


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * sqrt(2 / max(sum(_fans(tensor).values()), 1))


def _uniform_with_std(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -sqrt(3) * std, sqrt(3) * std)


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return _uniform_with_std(tensor, _xavier_std(tensor, gain))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, 0.0, _xavier_std(tensor, gain))


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1) -> Tensor:
    """Orthonormal rows or, if there are fewer of those, columns. Dimensions after the first count as one."""
    gain, columns = finite("init", "gain", gain), _fans(tensor)["fan_in"]
    # Drawn and factored on the host, so that every device gets the same bits.
    draws = randn(sorted((len(tensor), columns), reverse=True), device="numpy").numpy().astype(np.float64)
    q, r = np.linalg.qr(draws)
    q *= np.where(r.diagonal() < 0, -gain, gain)  # QR's own signs would favour some matrices.
    return tensor.copy_((q.T if len(tensor) < columns else q).reshape(tensor.shape))
