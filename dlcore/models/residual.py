"""Networks with skip connections."""

from collections.abc import Sequence

from dlcore import nn
from dlcore.models.parts import classifier, conv_norm_relu, image_shape
from dlcore.ops.tensor import Tensor


class Residual(nn.Sequential):
    """Adds its input to what its modules make of it."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class BasicBlock(nn.Module):
    """The block of ResNet-18, under torchvision's names."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU()
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = (
            nn.Identity()
            if stride == 1 and inputs == outputs
            else nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        )

    def forward(self, input: Tensor) -> Tensor:
        hidden = self.relu(self.bn1(self.conv1(input)))
        return self.relu(self.bn2(self.conv2(hidden)) + self.downsample(input))


def resnet9(num_classes: int = 10, input_shape: Sequence[int] = (3, 32, 32)) -> nn.Sequential:
    """Eight 3x3 convolutions, up to 512 wide, with two skip connections and a global max pool."""

    def residual(width: int) -> Residual:
        return Residual(*conv_norm_relu(width, width), *conv_norm_relu(width, width))

    channels, _, _ = image_shape("resnet9", input_shape, smallest_side=8)
    return nn.Sequential(
        *conv_norm_relu(channels, 64),
        *(*conv_norm_relu(64, 128), nn.MaxPool2d(2), residual(128)),
        *(*conv_norm_relu(128, 256), nn.MaxPool2d(2)),
        *(*conv_norm_relu(256, 512), nn.MaxPool2d(2), residual(512)),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten()),
        classifier("resnet9", 512, num_classes),
    )


def resnet18(num_classes: int = 1000, input_shape: Sequence[int] = (3, 224, 224)) -> nn.Sequential:
    """ResNet-18 (He et al., 2015), with torchvision's keys and initial variances. Its head is `fc`."""

    def stage(inputs: int, outputs: int, stride: int) -> nn.Sequential:
        return nn.Sequential(BasicBlock(inputs, outputs, stride), BasicBlock(outputs, outputs))

    channels, _, _ = image_shape("resnet18", input_shape, smallest_side=1)
    model = nn.Sequential(
        {
            "conv1": nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False),
            "bn1": nn.BatchNorm2d(64),
            "relu": nn.ReLU(),
            "maxpool": nn.MaxPool2d(3, stride=2, padding=1),
            "layer1": stage(64, 64, 1),
            "layer2": stage(64, 128, 2),
            "layer3": stage(128, 256, 2),
            "layer4": stage(256, 512, 2),
            "avgpool": nn.AdaptiveAvgPool2d(1),
            "flatten": nn.Flatten(),
            "fc": classifier("resnet18", 512, num_classes),
        }
    )
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            # Uniform, because a normal draw goes through log and cosine, which devices round differently.
            nn.init.kaiming_uniform_(module.weight, mode="fan_out", nonlinearity="relu")
    return model
