"""Networks drawn from a seed, to measure speed on shapes that nobody tuned for."""

import random
from math import prod
from typing import Any

from bench.workloads import NAMED, Workload, residual

# A layer is the name of its class and its arguments. A list of layers is a residual block.
type Layer = tuple[str, tuple[Any, ...]] | list[Any]

_BATCHES = (8, 16, 24, 32, 50, 64, 100, 128, 200, 256, 512)
# Multiply-adds in the forward pass of one batch. A draw outside this range is thrown away, so that a step
# is neither all overhead nor so long that the benchmark drags.
_LEAST_WORK, _MOST_WORK = 2e8, 5e9


class _Draw:
    def __init__(self, rng: random.Random, batch: int) -> None:
        self.rng, self.batch = rng, batch
        side = rng.randint(17, 96 if batch <= 64 else 40)
        self.input_shape = rng.choice((1, 3, 3, 4)), side, side + rng.choice((0, 0, rng.randint(1, 15)))
        self.channels, *self.sides = self.input_shape
        self.classes, self.work = rng.randint(2, 100), 0
        self.has_norm = rng.random() < 0.7
        self.activation: Layer = rng.choice(("ReLU", "ReLU", "ReLU", "Tanh", "Sigmoid")), ()
        self.layers = self._conv(rng.randint(6, 48), rng.choice((3, 5, 7)), rng.choice((1, 1, 2)))
        for _ in range(rng.randint(2, 4)):
            self.layers += self._stage()
        self.layers += self._head()

    def _conv(self, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Layer]:
        conv = "Conv2d", (self.channels, outputs, kernel, stride, kernel // 2, 1, groups, not self.has_norm)
        self.sides = [(side - 1) // stride + 1 for side in self.sides]
        self.work += self.batch * prod(self.sides) * outputs * kernel**2 * self.channels // groups
        self.channels = outputs
        norm: list[Layer] = [("BatchNorm2d", (outputs,))] if self.has_norm else []
        return [conv, *norm, self.activation]

    def _stage(self) -> list[Layer]:
        rng = self.rng
        kind = rng.choice(("plain", "plain", "grouped", "depthwise"))
        shrink = rng.choice(("stride", "MaxPool2d", "AvgPool2d")) if min(self.sides) >= 6 else None
        width, stride = min(round(self.channels * rng.uniform(1, 2.4)), 300), 2 if shrink == "stride" else 1
        if kind == "plain":
            layers = self._conv(width, rng.choice((1, 3, 3, 3, 5, 7)), stride)
        elif kind == "grouped":
            groups = rng.choice((2, 3, 4))
            width += -width % groups
            layers = self._conv(width, 1) + self._conv(width, rng.choice((3, 5)), stride, groups)
        else:
            layers = self._conv(self.channels, rng.choice((3, 5, 7)), stride, self.channels)
            layers += self._conv(width, 1)
        if rng.random() < 0.35:
            layers.append(self._conv(width, 3) + self._conv(width, rng.choice((1, 3))))
        if shrink in ("MaxPool2d", "AvgPool2d"):
            kernel, padding = rng.choice(((2, 0), (2, 0), (3, 1)))
            self.sides = [(side + 2 * padding - kernel) // 2 + 1 for side in self.sides]
            layers.append((shrink, (kernel, 2, padding)))
        return layers

    def _head(self) -> list[Layer]:
        features, hidden = self.channels * prod(self.sides), self.rng.randint(30, 200)
        if features > 10_000 or self.rng.random() < 0.5:
            pool = self.rng.choice(("AdaptiveAvgPool2d", "AdaptiveMaxPool2d"))
            return [(pool, (1,)), ("Flatten", ()), ("Linear", (self.channels, self.classes))]
        dense: list[Layer] = [("Linear", (features, hidden)), self.activation]
        return [("Flatten", ()), *dense, ("Linear", (hidden, self.classes))]

    def build(self, nn: Any) -> Any:
        def made(layer: Layer) -> Any:
            if isinstance(layer, list):
                return residual(nn, [made(inner) for inner in layer])
            return getattr(nn, layer[0])(*layer[1])

        return nn.Sequential(*map(made, self.layers))


def workload_named(name: str) -> Workload:
    """A standard workload, or the network that a name such as `random-0-3` always draws."""
    if name in NAMED:
        return NAMED[name]
    rng = random.Random(name)
    batch = rng.choice(_BATCHES)
    draw = _Draw(rng, batch)
    while not _LEAST_WORK <= draw.work <= _MOST_WORK:
        draw = _Draw(rng, batch)
    return Workload(name, draw.build, draw.input_shape, batch, batch, draw.classes)


def random_names(seed: int) -> list[str]:
    return [f"random-{seed}-{number}" for number in range(10)]
