"""Dropout of elements and of whole channels. `p` is the probability of dropping."""

from collections.abc import Callable
from typing import ClassVar

from dlcore.ir import build
from dlcore.ir.graph import Value
from dlcore.nn.activation import result_of
from dlcore.nn.arguments import fraction
from dlcore.nn.layer import Layer, flag
from dlcore.ops import random
from dlcore.ops.core import apply
from dlcore.ops.rules import Result, expect, expect_floats, pointwise, sampling
from dlcore.ops.tensor import Tensor

# For each rank of input: its shape in words, and how many of its first dimensions a draw is made for.
_SEQUENCES = (2, "(C, L)", 1), (3, "(N, C, L)", 2)
_IMAGES = (3, "(N, C, L)", 2), (4, "(N, C, H, W)", 2)


def _drop_channels(
    seed: Value, step: Value, ordinal: Value, x: Value, p: Value, scale: Value, forms: tuple
) -> Result:
    expect_floats(input=x)
    drawn = {rank: drawn for rank, _, drawn in forms}.get(x.ndim, 0)
    expect(drawn, f"an input of shape {' or '.join(words for _, words, _ in forms)}", f"shape {x.shape}")
    ones = build.full(x.shape[:drawn] + (1,) * (x.ndim - drawn), 1, x.dtype)
    output, backward, *_ = pointwise.multiply(x, sampling.dropout(seed, step, ordinal, ones, p, scale).output)
    assert backward is not None
    return Result(output, lambda grad: [None, None, None, backward(grad)[0]])


def _drop(rule: Callable[..., Result], input: Tensor, p: float, inplace: bool, *settings: tuple) -> Tensor:
    draw = random.next_draw()  # Also when `p` is 0, so that other layers' masks do not depend on it.
    if not p:
        return input
    return result_of(input, apply(rule, (*draw, input, p, 1 / (1 - p) if p < 1 else 0.0), settings), inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`."""
    p = fraction("dropout", "p", p)
    return _drop(sampling.dropout, input, p, inplace) if training else input


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    p = fraction("dropout1d", "p", p)
    return _drop(_drop_channels, input, p, inplace, _SEQUENCES) if training else input


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    p = fraction("dropout2d", "p", p)
    return _drop(_drop_channels, input, p, inplace, _IMAGES) if training else input


class _Dropping(Layer):
    _validators: ClassVar = {"p": fraction, "inplace": flag}
    p: float
    inplace: bool

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self._init_settings(p=p, inplace=inplace)


class Dropout(_Dropping):
    """In training, zeroes each element with probability `p` and divides the others by `1 - p`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropping):
    """`Dropout` of each sample's whole channels, in (N, C, L) or (C, L)."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropping):
    """`Dropout` of each sample's whole channels, in (N, C, H, W)."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)
