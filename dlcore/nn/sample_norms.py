"""Layers that normalise each sample by itself, the same way in training and in evaluation."""

from collections.abc import Sequence
from typing import Any, ClassVar

from dlcore.nn import init
from dlcore.nn.arguments import check, non_negative, whole
from dlcore.nn.layer import Layer, bounded, count, flag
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


class Affine(Layer):
    """A normalisation that may end with a `weight` and a `bias`, which start as 1 and 0."""

    _tensor_names: ClassVar[tuple[str, ...]] = ("weight", "bias")
    eps: float

    def __init__(self, shape: tuple[int, ...], weight: bool, bias: bool, device: Device, dtype: Any) -> None:
        self.weight = Parameter(ones(shape, device=device, dtype=dtype)) if weight else None
        self.bias = Parameter(zeros(shape, device=device, dtype=dtype)) if weight and bias else None

    def reset_parameters(self) -> None:
        for parameter, start in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, start)

    def _check_affine(self, shape: tuple[int, ...]) -> None:
        for name in ("weight", "bias"):
            self._expect_floats(name, shape, required=False)


class LayerNorm(Affine):
    """Normalises over the last dimensions, which have the sizes `normalized_shape`."""

    _validators: ClassVar = {
        "normalized_shape": bounded(lambda owner, _, shape: _sizes(owner, shape)),
        "eps": non_negative,
        "elementwise_affine": flag,
    }
    normalized_shape: tuple[int, ...]
    elementwise_affine: bool

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: Any = None,
    ) -> None:
        self._init_settings(normalized_shape=normalized_shape, eps=eps, elementwise_affine=elementwise_affine)
        super().__init__(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def _check_tensors(self) -> None:
        self._check_affine(_sizes("LayerNorm", self.normalized_shape))

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(Affine):
    """Normalises each of `num_groups` runs of channels in (N, C, ...), over all their cells."""

    _validators: ClassVar = {"num_groups": count, "num_channels": count, "eps": non_negative, "affine": flag}
    num_groups: int
    num_channels: int
    affine: bool

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: Any = None,
    ) -> None:
        self._init_settings(num_groups=num_groups, num_channels=num_channels, eps=eps, affine=affine)
        super().__init__((self.num_channels,), affine, True, device, dtype)

    def _check_settings(self) -> None:
        divides = self.num_channels % self.num_groups == 0
        self._expect_setting(
            "num_groups", self.num_groups, divides, f"a divisor of {self.num_channels} channels"
        )

    def _check_tensors(self) -> None:
        self._check_affine((self.num_channels,))

    def forward(self, input: Tensor) -> Tensor:
        fits = input.shape[1:2] == (self.num_channels,)
        expect(fits, f"an input of shape (N, {self.num_channels}, ...)", f"shape {input.shape}")
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
