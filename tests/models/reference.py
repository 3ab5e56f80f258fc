"""ResNets and their input preparation in PyTorch and Pillow, written apart from dlcore's."""

import numpy as np
from PIL import Image

from tests.pytorch import torch

nn = torch.nn
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    """`convolutions` are (outputs, kernel, stride)."""

    def __init__(self, inputs, convolutions):
        super().__init__()
        self.depth, width = len(convolutions), inputs
        for number, (outputs, kernel, stride) in enumerate(convolutions, start=1):
            self.add_module(
                f"conv{number}", nn.Conv2d(width, outputs, kernel, stride, kernel // 2, bias=False)
            )
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            width = outputs
        stride = max(stride for *_, stride in convolutions)
        projection = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*(projection if width != inputs else ()))

    def forward(self, x):
        y = self.bn1(self.conv1(x))
        for number in range(2, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y.relu_()))
        return (y + self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, name, classes=1000):
        super().__init__()
        self.conv1, self.bn1, inputs = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), 64
        for stage, depth in enumerate({"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}[name]):
            blocks, width = [], 64 << stage
            for place in range(depth):
                strided = width, 3, 2 if stage and not place else 1
                bottleneck = [(width, 1, 1), strided, (4 * width, 1, 1)]
                convolutions = [strided, (width, 3, 1)] if name == "resnet18" else bottleneck
                blocks.append(Block(inputs, convolutions))
                inputs = convolutions[-1][0]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(inputs, classes)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pixels_of(path):
    """timm's way for these weights: the shorter side to 235, bicubic, and 224 from the centre."""
    with Image.open(path) as image:
        size = [int(235 * side / min(image.size)) for side in image.size]
        left, top = (round((side - 224) / 2) for side in size)
        resized = image.convert("RGB").resize(size, Image.Resampling.BICUBIC)
    return np.asarray(resized.crop((left, top, left + 224, top + 224))).transpose(2, 0, 1)


def logits_of(model, pixels):
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    with torch.no_grad():
        return model.eval()((torch.tensor(pixels) / 255 - mean) / std).numpy()
