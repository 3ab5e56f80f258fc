"""Networks that are one chain of layers."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from dlcore import nn
from dlcore.models.parts import classifier, conv_norm_relu, image_shape, sample_shape
from dlcore.nn.arguments import check, whole


def mlp(
    num_classes: int = 10,
    input_shape: Sequence[int] = (1, 28, 28),
    *,
    hidden: Sequence[int] = (256, 128),
    batch_norm: bool = True,
    dropout: float = 0.2,
) -> nn.Sequential:
    """Builds a multilayer perceptron with ReLU.

    Args:
        num_classes: The number of outputs.
        input_shape: The shape of one sample, which is flattened.
        hidden: The width of each hidden layer.
        batch_norm: Whether each hidden layer has batch norm.
        dropout: The dropout probability after each hidden layer.
    """

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        norm = [nn.BatchNorm1d(outputs)] if batch_norm else []
        return [nn.Linear(inputs, outputs), *norm, nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]

    check("mlp", "hidden", hidden, isinstance(hidden, tuple | list), "a list of widths")
    widths = [prod(sample_shape("mlp", input_shape)), *(whole("mlp", "each width", n) for n in hidden)]
    layers = [layer for inputs, outputs in pairwise(widths) for layer in block(inputs, outputs)]
    return nn.Sequential(nn.Flatten(), *layers, classifier("mlp", widths[-1], num_classes))


def lenet(num_classes: int = 10, input_shape: Sequence[int] = (1, 28, 28)) -> nn.Sequential:
    """Builds LeNet-5, with ReLU and max pooling.

    Args:
        num_classes: The number of outputs.
        input_shape: One image's (C, H, W), with sides of at least 12.
    """
    channels, *sides = image_shape("lenet", input_shape, smallest_side=12)
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *(nn.Linear(16 * prod((side // 2 - 4) // 2 for side in sides), 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU()),
        classifier("lenet", 84, num_classes),
    )


def cnn(num_classes: int = 10, input_shape: Sequence[int] = (1, 28, 28)) -> nn.Sequential:
    """Builds a network for small images: four 3x3 convolutions with batch norm, and one hidden layer.

    Args:
        num_classes: The number of outputs.
        input_shape: One image's (C, H, W), with sides of at least 4.
    """
    channels, height, width = image_shape("cnn", input_shape, smallest_side=4)
    return nn.Sequential(
        *(*conv_norm_relu(channels, 32), *conv_norm_relu(32, 32), nn.MaxPool2d(2)),
        *(*conv_norm_relu(32, 64), *conv_norm_relu(64, 64), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3)),
        *(nn.Linear(64 * (height // 4) * (width // 4), 128), nn.ReLU()),
        classifier("cnn", 128, num_classes),
    )
