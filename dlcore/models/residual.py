"""Networks with skip connections."""

from collections.abc import Sequence

from dlcore import nn
from dlcore.models.parts import classifier, conv_norm_relu, image_shape
from dlcore.models.pretrained import Pretrained, find_weights, with_weights
from dlcore.nn.arguments import check
from dlcore.nn.blocks import BasicBlock, Bottleneck, Residual, ResNet


def resnet9(
    num_classes: int = 10, input_shape: Sequence[int] = (3, 32, 32), *, width: int = 64
) -> nn.Sequential:
    """Builds ResNet-9: eight 3x3 convolutions, two residual blocks and a global max pool.

    Args:
        num_classes: The number of outputs.
        input_shape: One image's (C, H, W), with sides of at least 8.
        width: The first layer's channels. The last has 8 times as many.
    """

    def residual(width: int) -> Residual:
        return Residual(*conv_norm_relu(width, width), *conv_norm_relu(width, width))

    channels, _, _ = image_shape("resnet9", input_shape, smallest_side=8)
    return nn.Sequential(
        *conv_norm_relu(channels, width),
        *(*conv_norm_relu(width, 2 * width), nn.MaxPool2d(2), residual(2 * width)),
        *(*conv_norm_relu(2 * width, 4 * width), nn.MaxPool2d(2)),
        *(*conv_norm_relu(4 * width, 8 * width), nn.MaxPool2d(2), residual(8 * width)),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten()),
        classifier("resnet9", 8 * width, num_classes),
    )


def resnet18(
    num_classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    *,
    pretrained: Pretrained = False,
) -> nn.Sequential:
    """Builds ResNet-18 (He et al., 2015), with torchvision's keys and initial variances. Its head is `fc`.

    Args:
        num_classes: The number of outputs: by default that of the weights, or 1000. With pretrained weights,
            another number gives a new head.
        input_shape: One image's (C, H, W): by default that of the weights, or (3, 224, 224).
        pretrained: True for ImageNet weights, a name on the Hugging Face hub, or a safetensors file or its
            folder. The model then takes pixels from 0 to 255.
    """
    return _resnet("resnet18", BasicBlock, (2, 2, 2, 2), num_classes, input_shape, pretrained)


def resnet50(
    num_classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    *,
    pretrained: Pretrained = False,
) -> nn.Sequential:
    """Builds ResNet-50, strided in its 3x3 convolutions as in torchvision. Arguments are `resnet18`'s."""
    return _resnet("resnet50", Bottleneck, (3, 4, 6, 3), num_classes, input_shape, pretrained)


def _resnet(
    name: str,
    block: type[BasicBlock | Bottleneck],
    depths: Sequence[int],
    num_classes: int | None,
    input_shape: Sequence[int] | None,
    pretrained: Pretrained,
) -> nn.Sequential:
    weights = None if pretrained is False or pretrained is None else find_weights(name, pretrained)
    if input_shape is None:
        input_shape = weights.preparation.input_shape if weights else (3, 224, 224)
    if num_classes is None:
        num_classes = (weights.num_classes or 0) if weights else 1000
        check(name, "num_classes", None, num_classes, "given, since these weights have no head")
    shape = image_shape(name, input_shape, smallest_side=1)
    layers: dict[str, nn.Module] = {
        "conv1": nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, stride=2, padding=1),
    }
    inputs = 64
    for stage, depth in enumerate(depths):
        outputs = 64 * block.expansion * 2**stage
        first = block(inputs, outputs, stride=2 if stage else 1)
        layers[f"layer{stage + 1}"] = nn.Sequential(
            first, *(block(outputs, outputs) for _ in range(depth - 1))
        )
        inputs = outputs
    head = classifier(name, inputs, num_classes)
    model = ResNet(layers | {"avgpool": nn.AdaptiveAvgPool2d(1), "fc": head})
    if weights:
        return with_weights(name, model, weights, shape)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            # Uniform, because a normal draw goes through log and cosine, which devices round differently.
            nn.init.kaiming_uniform_(module.weight, mode="fan_out", nonlinearity="relu")
    return model
