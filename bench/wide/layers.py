"""Eager layers and losses, forward and backward, and the optimizers' steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bench.wide.task import Call, Library, Task, labels, normal

type Build = Callable[[Any], Any]
_IMAGE, _SIGNAL, _ROW = (40, 27, 27), (48, 300), (1000,)
_ACTIVATIONS = "ReLU LeakyReLU ELU GELU SiLU Softplus Softsign Sigmoid Tanh".split()  # noqa: SIM905
# Each with the shape of a sample, and the large batch.
_LAYERS: dict[str, tuple[Build, tuple[int, ...], int]] = {
    "Linear": (lambda nn: nn.Linear(1000, 700), _ROW, 1000),
    "Linear, narrow": (lambda nn: nn.Linear(30, 3), (30,), 100_000),
    "Linear on sequences": (lambda nn: nn.Linear(300, 90), _SIGNAL, 200),
    "Conv2d 3x3": (lambda nn: nn.Conv2d(40, 72, 3, padding=1), _IMAGE, 50),
    "Conv2d 1x1": (lambda nn: nn.Conv2d(40, 144, 1), _IMAGE, 100),
    "Conv2d 5x5, stride 2": (lambda nn: nn.Conv2d(40, 56, 5, 2, 2), _IMAGE, 50),
    "Conv2d dilated": (lambda nn: nn.Conv2d(40, 40, 3, padding=2, dilation=2), _IMAGE, 50),
    "Conv2d grouped": (lambda nn: nn.Conv2d(40, 80, 3, padding=1, groups=4), _IMAGE, 50),
    "Conv2d depthwise": (lambda nn: nn.Conv2d(40, 40, 3, padding=1, groups=40), _IMAGE, 100),
    "Conv2d on photographs": (lambda nn: nn.Conv2d(3, 24, 7, 2, 3), (3, 150, 150), 30),
    "Conv1d": (lambda nn: nn.Conv1d(48, 80, 5, padding=2), _SIGNAL, 100),
    "MaxPool2d": (lambda nn: nn.MaxPool2d(3, 2, 1), _IMAGE, 100),
    "AvgPool2d": (lambda nn: nn.AvgPool2d(2), _IMAGE, 100),
    "AdaptiveAvgPool2d": (lambda nn: nn.AdaptiveAvgPool2d(1), _IMAGE, 100),
    "AdaptiveMaxPool2d": (lambda nn: nn.AdaptiveMaxPool2d(4), _IMAGE, 100),
    "MaxPool1d": (lambda nn: nn.MaxPool1d(2), _SIGNAL, 200),
    "AvgPool1d": (lambda nn: nn.AvgPool1d(3), _SIGNAL, 200),
    "BatchNorm1d": (lambda nn: nn.BatchNorm1d(1000), _ROW, 3000),
    "BatchNorm1d on sequences": (lambda nn: nn.BatchNorm1d(48), _SIGNAL, 200),
    "BatchNorm2d": (lambda nn: nn.BatchNorm2d(40), _IMAGE, 100),
    "LayerNorm": (lambda nn: nn.LayerNorm(300), _SIGNAL, 200),
    "GroupNorm": (lambda nn: nn.GroupNorm(5, 40), _IMAGE, 100),
    "Softmax": (lambda nn: nn.Softmax(1), _ROW, 3000),
    "LogSoftmax, few classes": (lambda nn: nn.LogSoftmax(1), (7,), 300_000),
    "LSTM": (lambda nn: nn.LSTM(40, 96, 2, batch_first=True, bidirectional=True), (35, 40), 100),
    **{name: (lambda nn, name=name: getattr(nn, name)(), _ROW, 3000) for name in _ACTIVATIONS},
    "Dropout": (lambda nn: nn.Dropout(0.3), _ROW, 3000),
    "Dropout2d": (lambda nn: nn.Dropout2d(0.3), _IMAGE, 100),
}


def _both_passes(library: Library, layer: Any, x: Any) -> Call:
    """It returns the input's gradient or, for an input that has none, the first parameter's."""
    params = list(library.seeded(layer).parameters())

    def forward() -> Any:
        output = layer(x)
        return output[0] if isinstance(output, tuple) else output

    upstream = library.tensor(normal(*forward().shape, seed=1))

    def call() -> Any:
        for leaf in (x, *params):
            leaf.grad = None
        forward().backward(upstream)
        return (x if x.requires_grad else params[0]).grad

    return call


def _layer(build: Build, shape: tuple[int, ...], library: Library, batch: int) -> Call:
    return _both_passes(library, build(library.nn), library.tensor(normal(batch, *shape), True))


def _embedding(library: Library, batch: int) -> Call:
    tokens = library.tensor(labels(batch * 60, 20_000).reshape(batch, 60))
    return _both_passes(library, library.nn.Embedding(20_000, 100), tokens)


_CLASSES = 100


def _classes(batch: int) -> tuple[np.ndarray, np.ndarray]:
    return normal(batch, _CLASSES), labels(batch, _CLASSES)


def _fractions(batch: int) -> tuple[np.ndarray, np.ndarray]:
    output, target = (1 / (1 + np.exp(normal(batch, _CLASSES, seed=seed))) for seed in range(2))
    return output, target


_LOSSES: dict[str, tuple[Build, Callable[[int], tuple[np.ndarray, np.ndarray]]]] = {
    "CrossEntropyLoss": (lambda nn: nn.CrossEntropyLoss(), _classes),
    "CrossEntropyLoss, smoothed": (lambda nn: nn.CrossEntropyLoss(label_smoothing=0.1), _classes),
    "CrossEntropyLoss, soft targets": (lambda nn: nn.CrossEntropyLoss(), _fractions),
    "NLLLoss": (lambda nn: nn.NLLLoss(), _classes),
    **{
        name: (lambda nn, name=name: getattr(nn, name)(), _fractions)
        for name in ("BCEWithLogitsLoss", "BCELoss", "MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss")
    },
}


def _loss(build: Build, make: Callable[[int], Any], library: Library, batch: int) -> Call:
    outputs, targets = make(batch)
    criterion, output, target = build(library.nn), library.tensor(outputs, True), library.tensor(targets)

    def call() -> Any:
        output.grad = None
        criterion(output, target).backward()
        return output.grad

    return call


_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "SGD": {},
    "SGD, with momentum": {"momentum": 0.9, "nesterov": True, "weight_decay": 1e-4},
    "Adam": {},
    "AdamW": {},
    "RMSprop": {},
    "RMSprop, centered": {"momentum": 0.9, "centered": True},
}


def _with_gradients(library: Library, rows: int) -> list[Any]:
    """Twenty matrices and twenty vectors."""
    params = [library.nn.Parameter(library.tensor(normal(*shape))) for shape in [(rows, 300), (rows,)] * 20]
    for param in params:
        param.grad = library.tensor(normal(*param.shape, seed=1))
    return params


def _optimizer(name: str, library: Library, rows: int) -> Call:
    params = _with_gradients(library, rows)
    optimizer = library.optimizer(name.partition(",")[0], params, **_OPTIMIZERS[name])
    return lambda: optimizer.step() or params[0]


def _clipping(library: Library, rows: int) -> Call:
    return partial(library.nn.utils.clip_grad_norm_, _with_gradients(library, rows), 1.0)


TASKS = [
    *(
        Task(
            "layer",
            name,
            partial(_layer, build, shape),
            2,
            batch,
            has_images=len(shape) == 3,
            is_comparable=not name.startswith("Dropout"),
        )
        for name, (build, shape, batch) in _LAYERS.items()
    ),
    Task("layer", "Embedding", _embedding, 2, 500),
    *(Task("loss", name, partial(_loss, *parts), 2, 30_000) for name, parts in _LOSSES.items()),
    *(Task("optimizer", name, partial(_optimizer, name), 2, 1000) for name in _OPTIMIZERS),
    Task("optimizer", "clip_grad_norm_", _clipping, 2, 1000),
]
