"""The fully connected layer."""

from math import prod, sqrt
from typing import Any, ClassVar

from dlcore.nn import functional as F
from dlcore.nn import init
from dlcore.nn.layer import Layer, count
from dlcore.nn.parameter import Parameter
from dlcore.ops.core import Device
from dlcore.ops.functions import zeros
from dlcore.ops.tensor import Tensor


class WeightedLayer(Layer):
    """Holds the weight and the optional bias of a linear or a convolution layer."""

    _tensor_names = ("weight", "bias")

    def __init__(self, shape: tuple[int, ...], bias: bool, device: Device, dtype: Any) -> None:
        self.weight = Parameter(zeros(shape, device=device, dtype=dtype))
        self.bias = Parameter(zeros(shape[0], device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws uniformly within 1 / sqrt(inputs to each output), as in PyTorch."""
        bound = 1 / sqrt(prod(self.weight.shape[1:]))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)


class Linear(WeightedLayer):
    """Computes `x @ weight.T + bias`, from (..., in_features) to (..., out_features)."""

    _validators: ClassVar = {"in_features": count, "out_features": count}
    in_features: int
    out_features: int

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Device = None, dtype: Any = None
    ) -> None:
        self._init_settings(in_features=in_features, out_features=out_features)
        super().__init__((self.out_features, self.in_features), bias, device, dtype)

    def _check_tensors(self) -> None:
        outputs, _ = self._expect_floats("weight", (None, None))
        self._expect_floats("bias", (outputs,), required=False)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self._required_tensor("weight"), self.bias)
