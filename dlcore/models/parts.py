"""Building blocks and argument checks that several networks share."""

from collections.abc import Sequence

from dlcore import nn
from dlcore.nn.arguments import check, whole


def conv_norm_relu(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def sample_shape(model: str, input_shape: Sequence[int]) -> list[int]:
    valid = isinstance(input_shape, tuple | list) and input_shape
    check(model, "input_shape", input_shape, valid, "the shape of one sample, as a tuple")
    return [whole(model, "each size in input_shape", size) for size in input_shape]


def image_shape(model: str, input_shape: Sequence[int], smallest_side: int) -> list[int]:
    shape = sample_shape(model, input_shape)
    valid = len(shape) == 3 and min(shape[1:]) >= smallest_side
    check(model, "input_shape", input_shape, valid, f"(C, H, W), with sides of at least {smallest_side}")
    return shape


def classifier(model: str, features: int, num_classes: int) -> nn.Linear:
    return nn.Linear(features, whole(model, "num_classes", num_classes))
