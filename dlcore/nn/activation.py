"""Activations and dropout. Each keeps the shape of its input."""

from numbers import Integral

from dlcore.nn import functional as F
from dlcore.nn.arguments import check, fraction
from dlcore.nn.module import Module
from dlcore.ops.tensor import Tensor


class ReLU(Module):
    """`max(x, 0)`. NaN stays NaN."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.sigmoid(input)


class Tanh(Module):
    def forward(self, input: Tensor) -> Tensor:
        return F.tanh(input)


class _AlongDimension(Module):
    def __init__(self, dim: int | None = None) -> None:
        check(type(self).__name__, "dim", dim, isinstance(dim, Integral | None), "an integer")
        self.dim = None if dim is None else int(dim)


class Softmax(_AlongDimension):
    """Probabilities that sum to 1 along `dim`. `CrossEntropyLoss` takes logits, and needs no softmax."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim)


class LogSoftmax(_AlongDimension):
    """The logarithm of `Softmax`, accurate for large logits too."""

    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim)


class Dropout(Module):
    """In training, zeroes each element with probability `p` and divides the others by `1 - p`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = fraction("Dropout", "p", p)
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)
