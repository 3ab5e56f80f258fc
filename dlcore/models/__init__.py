"""Ready-made networks. Only pretrained ones scale their input: put `nn.Standardize()` in front of others."""

from collections.abc import Callable

from dlcore.models.residual import resnet9, resnet18, resnet50
from dlcore.models.simple import cnn, lenet, mlp
from dlcore.nn import Sequential

BY_NAME: dict[str, Callable[..., Sequential]] = {
    "mlp": mlp,
    "lenet": lenet,
    "cnn": cnn,
    "resnet9": resnet9,
    "resnet18": resnet18,
    "resnet50": resnet50,
}

__all__ = ["cnn", "lenet", "mlp", "resnet9", "resnet18", "resnet50"]
