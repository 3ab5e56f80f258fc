"""Activations, each with its formula and gradient, its function and its module. All keep NaN.

With its names in `__all__`, a new one works on every device, and saves and exports. To be saved as part of a
`Pointwise` function, its rule also needs a name in `pointwise.RULES`.
"""

from collections.abc import Callable
from math import pi, sqrt
from numbers import Integral

from dlcore.ir import formula as f
from dlcore.ir.formula import Expr, where
from dlcore.nn.arguments import check, finite, is_number, positive
from dlcore.nn.module import Module
from dlcore.ops.core import apply
from dlcore.ops.rules import pointwise, reductions, special
from dlcore.ops.rules.pointwise import PointwiseRule
from dlcore.ops.tensor import Tensor

__all__ = [
    "ELU", "GELU", "LeakyReLU", "LogSoftmax", "ReLU", "SiLU", "Sigmoid", "Softmax", "Softplus", "Softsign",
    "Tanh", "elu", "gelu", "leaky_relu", "log_softmax", "relu", "sigmoid", "silu", "softmax", "softplus",
    "softsign", "tanh",
]  # fmt: skip

# Past this every gate is exactly 0 or 1. Stopping there keeps an infinity from being multiplied by 0.
_SATURATED = 1e4


def result_of(input: Tensor, output: Tensor, inplace: bool) -> Tensor:
    """Returns `output` or, in place, `input` with that value."""
    return input._write(output) if inplace and isinstance(input, Tensor) else output


class _InPlace(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return result_of(input, apply(pointwise.relu, (input,)), inplace)


class ReLU(_InPlace):
    """`max(x, 0)`."""

    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


_leaky_relu = PointwiseRule(
    lambda x, slope: where(x > 0, x, x * slope), lambda g, y, x, slope: where(x > 0, g, g * slope)
)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    slope = finite("leaky_relu", "negative_slope", negative_slope)
    return result_of(input, apply(_leaky_relu, (input, slope)), inplace)


class LeakyReLU(Module):
    """`x` above 0, and `negative_slope * x` below."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = finite("LeakyReLU", "negative_slope", negative_slope)
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.negative_slope, self.inplace)


_elu = PointwiseRule(
    lambda x, alpha: where(x > 0, x, alpha * f.expm1(x)),
    lambda g, y, x, alpha: where(x > 0, g, g * alpha * f.exp(x)),
)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return result_of(input, apply(_elu, (input, finite("elu", "alpha", alpha))), inplace)


class ELU(Module):
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = finite("ELU", "alpha", alpha)
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return elu(input, self.alpha, self.inplace)


def _gated(gate: Callable[[Expr], Expr], gate_slope: Callable[[Expr, Expr], Expr]) -> PointwiseRule:
    """`x * gate(x)`, for a gate that rises from 0 to 1. `gate_slope` takes `x` and `gate(x)`."""

    def gradient(g: Expr, y: Expr, x: Expr) -> Expr:
        x = special.clamped(x, _SATURATED)
        return g * (gate(x) + x * gate_slope(x, gate(x)))

    return PointwiseRule(lambda x: f.at_least(x, -_SATURATED) * gate(x * 1.0), gradient)


_silu = _gated(special.sigmoid, lambda x, gate: gate * (1 - gate))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return result_of(input, apply(_silu, (input,)), inplace)


class SiLU(_InPlace):
    """`x * sigmoid(x)`."""

    def forward(self, input: Tensor) -> Tensor:
        return silu(input, self.inplace)


# (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits where tanh is nearly -1.
_LINEAR, _CUBIC = sqrt(8 / pi), sqrt(8 / pi) * 0.044715
_gelu = _gated(special.normal_cdf, lambda x, gate: special.bell(x) * (1 / sqrt(2 * pi)))
_gelu_by_tanh = _gated(
    lambda x: special.sigmoid(x * (x * x * _CUBIC + _LINEAR)),
    lambda x, gate: gate * (1 - gate) * (x * x * (3 * _CUBIC) + _LINEAR),
)
_GELUS = {"none": _gelu, "tanh": _gelu_by_tanh}


def _approximation(owner: str, approximate: str) -> str:
    check(owner, "approximate", approximate, approximate in tuple(_GELUS), '"none" or "tanh"')
    return approximate


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return apply(_GELUS[_approximation("gelu", approximate)], (input,))


class GELU(Module):
    """`x` times the probability that a standard normal draw is below it."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = _approximation("GELU", approximate)

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)


_softplus = PointwiseRule(
    lambda x, beta, top: where(x * beta > top, x, special.softplus(x * beta) * (1 / beta)),
    lambda g, y, x, beta, top: where(x * beta > top, g, g * special.sigmoid(x * beta)),
)


def _softplus_numbers(owner: str, beta: float, threshold: float) -> tuple[float, float]:
    check(owner, "threshold", threshold, is_number(threshold) and threshold == threshold, "a number")
    return positive(owner, "beta", beta), float(threshold)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return apply(_softplus, (input, *_softplus_numbers("softplus", beta, threshold)))


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = _softplus_numbers("Softplus", beta, threshold)

    def forward(self, input: Tensor) -> Tensor:
        return softplus(input, self.beta, self.threshold)


_softsign = PointwiseRule(
    lambda x: (within := special.clamped(x, 1e30)) / (1 + abs(within)),
    lambda g, y, x: g / ((1 + abs(x)) * (1 + abs(x))),
)


def softsign(input: Tensor) -> Tensor:
    return apply(_softsign, (input,))


class Softsign(Module):
    """`x / (1 + abs(x))`."""

    def forward(self, input: Tensor) -> Tensor:
        return softsign(input)


def sigmoid(input: Tensor) -> Tensor:
    return apply(pointwise.sigmoid, (input,))


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)


def tanh(input: Tensor) -> Tensor:
    return apply(pointwise.tanh, (input,))


class Tanh(Module):
    def forward(self, input: Tensor) -> Tensor:
        return tanh(input)


def _softmax(input: Tensor, dim: int | None, log: bool) -> Tensor:
    if dim is None:  # PyTorch's choice.
        dim = 0 if input.ndim in (0, 1, 3) else 1
    return apply(reductions.softmax, (input,), (dim, log))


def softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return _softmax(input, dim, False)


def log_softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return _softmax(input, dim, True)


class _AlongDimension(Module):
    def __init__(self, dim: int | None = None) -> None:
        check(type(self).__name__, "dim", dim, isinstance(dim, Integral | None), "an integer")
        self.dim = None if dim is None else int(dim)


class Softmax(_AlongDimension):
    """Probabilities that sum to 1 along `dim`. `CrossEntropyLoss` takes logits, and needs no softmax."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class LogSoftmax(_AlongDimension):
    """The logarithm of `Softmax`, accurate for large logits too."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim)
