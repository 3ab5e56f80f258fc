"""Layers that normalise each sample by itself, the same way in training and in evaluation."""

from collections.abc import Sequence
from typing import Any

from dlcore.nn import init
from dlcore.nn.arguments import check, non_negative, whole
from dlcore.nn.module import Module
from dlcore.nn.parameter import Parameter
from dlcore.ops.core import Device, apply
from dlcore.ops.functions import ones, zeros
from dlcore.ops.rules import expect, sample_norms
from dlcore.ops.tensor import Tensor


def _sizes(owner: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    check(owner, "normalized_shape", shape, sizes, "at least one size")
    return tuple(whole(owner, "each size in normalized_shape", size) for size in sizes)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    operands = input, weight, bias, non_negative("layer_norm", "eps", eps)
    return apply(sample_norms.layer_norm, operands, (_sizes("layer_norm", normalized_shape),))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    operands = input, weight, bias, non_negative("group_norm", "eps", eps)
    return apply(sample_norms.group_norm, operands, (whole("group_norm", "num_groups", num_groups),))


class Affine(Module):
    """A normalisation that may end with a `weight` and a `bias`, which start as 1 and 0."""

    def __init__(self, shape: tuple[int, ...], weight: bool, bias: bool, device: Device, dtype: Any) -> None:
        self.weight = Parameter(ones(shape, device=device, dtype=dtype)) if weight else None
        self.bias = Parameter(zeros(shape, device=device, dtype=dtype)) if weight and bias else None

    def reset_parameters(self) -> None:
        for parameter, start in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, start)


class LayerNorm(Affine):
    """Normalises over the last dimensions, which have the sizes `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = _sizes("LayerNorm", normalized_shape)
        self.eps, self.elementwise_affine = non_negative("LayerNorm", "eps", eps), elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(Affine):
    """Normalises each of `num_groups` runs of channels in (N, C, ...), over all their cells."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: Any = None,
    ) -> None:
        self.num_groups = whole("GroupNorm", "num_groups", num_groups)
        self.num_channels = whole("GroupNorm", "num_channels", num_channels)
        divides = num_channels % num_groups == 0
        check("GroupNorm", "num_groups", num_groups, divides, f"a divisor of {num_channels} channels")
        self.eps, self.affine = non_negative("GroupNorm", "eps", eps), affine
        super().__init__((self.num_channels,), affine, True, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        fits = input.shape[1:2] == (self.num_channels,)
        expect(fits, f"an input of shape (N, {self.num_channels}, ...)", f"shape {input.shape}")
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
