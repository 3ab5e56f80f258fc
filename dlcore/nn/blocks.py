"""Blocks with skip connections, of which the built-in models are made."""

from collections.abc import Iterator
from typing import ClassVar

from dlcore.nn.activation import ReLU
from dlcore.nn.containers import Flatten, Sequential
from dlcore.nn.convolution import Conv2d
from dlcore.nn.layer import Layer
from dlcore.nn.module import Module
from dlcore.nn.normalization import BatchNorm2d
from dlcore.ops.tensor import Tensor


class Residual(Sequential):
    """Adds its input to what its modules make of it."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class ResNet(Sequential):
    """A `Sequential` with the children of torchvision's ResNets, which flatten after `avgpool` in `forward`.

    Indexing, slicing and iteration give a `Flatten` in that place, so that their layers also run in a row.
    """

    def forward(self, input: Tensor) -> Tensor:
        for _, module in self._stages():
            input = input.flatten(1) if module is None else module(input)
        return input

    def _stages(self) -> Iterator[tuple[str, Module | None]]:
        """The children in order, with None for the flattening unless a child `flatten` has been assigned."""
        children = dict(self.named_children())
        flatten = children.pop("flatten", None) if "avgpool" in children else None
        for name, module in children.items():
            yield name, module
            if name == "avgpool":
                yield "flatten", flatten

    def _dlcore_named_members(self) -> list[tuple[str, Module]]:
        return [(name, Flatten() if module is None else module) for name, module in self._stages()]

    def _dlcore_members(self) -> list[Module]:
        return [module for _, module in self._dlcore_named_members()]


def _shortcut(inputs: int, outputs: int, stride: int) -> Module | None:
    if stride == 1 and inputs == outputs:
        return None
    return Sequential(Conv2d(inputs, outputs, 1, stride, bias=False), BatchNorm2d(outputs))


class _Block(Layer):
    _child_names: ClassVar[tuple[str, ...]]
    downsample: Module | None

    def _validate_loaded(self) -> None:
        for name in (*self._child_names, "downsample"):
            child = vars(self).get(name)
            is_unused = child is None and name == "downsample" and name in vars(self)
            self._expect_setting(name, child, isinstance(child, Module) or is_unused, "a module")

    def _identity(self, input: Tensor) -> Tensor:
        return input if self.downsample is None else self.downsample(input)


class BasicBlock(_Block):
    """The block of ResNet-18, under torchvision's names."""

    expansion = 1
    _child_names = ("conv1", "bn1", "relu", "conv2", "bn2")

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1 = Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = BatchNorm2d(outputs)
        self.relu = ReLU()
        self.conv2 = Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, input: Tensor) -> Tensor:
        hidden = self.relu(self.bn1(self.conv1(input)))
        return self.relu(self.bn2(self.conv2(hidden)) + self._identity(input))


class Bottleneck(_Block):
    """The block of ResNet-50, under torchvision's names."""

    expansion = 4
    _child_names = ("conv1", "bn1", "conv2", "bn2", "conv3", "bn3", "relu")

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        width = outputs // self.expansion
        self.conv1 = Conv2d(inputs, width, 1, bias=False)
        self.bn1 = BatchNorm2d(width)
        self.conv2 = Conv2d(width, width, 3, stride, padding=1, bias=False)
        self.bn2 = BatchNorm2d(width)
        self.conv3 = Conv2d(width, outputs, 1, bias=False)
        self.bn3 = BatchNorm2d(outputs)
        self.relu = ReLU()
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, input: Tensor) -> Tensor:
        hidden = self.relu(self.bn1(self.conv1(input)))
        hidden = self.relu(self.bn2(self.conv2(hidden)))
        return self.relu(self.bn3(self.conv3(hidden)) + self._identity(input))
