"""The standard networks, and those of fine-tuning. Each is a function of `torch.nn` or `dlcore.nn`."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[Any], Any]
    input_shape: tuple[int, int, int]
    batch: int
    gpu_batch: int
    classes: int = 10


def residual(nn: Any, layers: list[Any]) -> Any:
    class Residual(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return x + super().forward(x)

    return Residual(*layers)


def conv_norm_relu(nn: Any, inputs: int, outputs: int) -> list[Any]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def mlp(nn: Any) -> Any:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(784, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(256, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(128, 10),
    )


def lenet(nn: Any) -> Any:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def cnn(nn: Any) -> Any:
    return nn.Sequential(
        *(*conv_norm_relu(nn, 1, 32), *conv_norm_relu(nn, 32, 32), nn.MaxPool2d(2)),
        *(*conv_norm_relu(nn, 32, 64), *conv_norm_relu(nn, 64, 64), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def resnet9(nn: Any) -> Any:
    return nn.Sequential(
        *conv_norm_relu(nn, 3, 64),
        *(
            *conv_norm_relu(nn, 64, 128),
            nn.MaxPool2d(2),
            residual(nn, conv_norm_relu(nn, 128, 128) + conv_norm_relu(nn, 128, 128)),
        ),
        *(*conv_norm_relu(nn, 128, 256), nn.MaxPool2d(2)),
        *(
            *conv_norm_relu(nn, 256, 512),
            nn.MaxPool2d(2),
            residual(nn, conv_norm_relu(nn, 512, 512) + conv_norm_relu(nn, 512, 512)),
        ),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(512, 10)),
    )


def _shortcut(nn: Any, inputs: int, outputs: int, stride: int) -> Any:
    if inputs == outputs:
        return nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


def resnet18(nn: Any) -> Any:
    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int, stride: int) -> None:
            super().__init__()
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.bn1 = nn.BatchNorm2d(outputs)
            self.relu = nn.ReLU()
            self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(outputs)
            self.downsample = _shortcut(nn, inputs, outputs, stride)

        def forward(self, x: Any) -> Any:
            return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + self.downsample(x))

    return _resnet(nn, Block, (2, 2, 2, 2), 64)


def resnet50(nn: Any) -> Any:
    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int, stride: int) -> None:
            super().__init__()
            width = outputs // 4
            self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
            self.conv3, self.bn3 = nn.Conv2d(width, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
            self.relu = nn.ReLU()
            self.downsample = _shortcut(nn, inputs, outputs, stride)

        def forward(self, x: Any) -> Any:
            hidden = self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))
            return self.relu(self.bn3(self.conv3(hidden)) + self.downsample(x))

    return _resnet(nn, Block, (3, 4, 6, 3), 256)


def _resnet(nn: Any, block: Any, depths: tuple[int, ...], first_width: int) -> Any:
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    inputs = 64
    for stage, depth in enumerate(depths):
        outputs = first_width << stage
        rest = [block(outputs, outputs, 1) for _ in range(depth - 1)]
        layers[f"layer{stage + 1}"] = nn.Sequential(block(inputs, outputs, 2 if stage else 1), *rest)
        inputs = outputs
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(inputs, 1000))
    return nn.Sequential(layers)


def _frozen(network: Callable[[Any], Any], nn: Any) -> Any:
    """Only a new head of 10 classes learns, and batch norm uses its running statistics."""
    model = network(nn)
    model = model.freeze() if hasattr(model, "freeze") else model.requires_grad_(False).eval()
    model.fc = nn.Linear(model.fc.in_features, 10)
    return model


STANDARD = {
    workload.name: workload
    for workload in (
        Workload("mlp", mlp, (1, 28, 28), 128, 128),
        Workload("lenet", lenet, (1, 28, 28), 128, 128),
        Workload("cnn", cnn, (1, 28, 28), 128, 128),
        Workload("resnet9", resnet9, (3, 32, 32), 64, 512),
        Workload("resnet18", resnet18, (3, 224, 224), 16, 256, classes=1000),
    )
}
FINE_TUNING = {
    workload.name: workload
    for workload in (
        Workload("resnet18-frozen", partial(_frozen, resnet18), (3, 224, 224), 16, 256),
        Workload("resnet50-frozen", partial(_frozen, resnet50), (3, 224, 224), 8, 128),
        Workload("resnet50", resnet50, (3, 224, 224), 8, 128, classes=1000),
    )
}
NAMED = STANDARD | FINE_TUNING
