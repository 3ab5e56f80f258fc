"""The trainer and `predict`, on a user's own modules, beside the loops that do the same in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.wide.task import Call, Library, Task, labels, normal

CLASSES, _BATCH = 7, 50


def tabular(nn: Any) -> Any:
    return nn.Sequential(nn.Linear(23, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, CLASSES))


def separable(nn: Any) -> Any:
    class Separable(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24), nn.SiLU())
            self.block = nn.Sequential(
                *(nn.Conv2d(24, 72, 1), nn.SiLU(), nn.Conv2d(72, 72, 3, padding=1, groups=72)),
                *(nn.GroupNorm(6, 72), nn.SiLU(), nn.Conv2d(72, 24, 1)),
            )
            self.head = nn.Linear(24, CLASSES)

        def forward(self, x: Any) -> Any:
            x = self.stem(x)
            return self.head((x + self.block(x)).mean((2, 3)))

    return Separable()


def recurrent(nn: Any) -> Any:
    class Recurrent(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.filters, self.head = nn.Conv1d(9, 32, 5), nn.Linear(80, CLASSES)
            self.lstm = nn.LSTM(32, 80, batch_first=True)

        def forward(self, x: Any) -> Any:
            return self.head(self.lstm(self.filters(x).relu().permute(0, 2, 1))[0][:, -1])

    return Recurrent()


class Network(NamedTuple):
    build: Callable[[Any], Any]
    shape: tuple[int, ...]
    samples: int  # in the large data

    def data(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return normal(count, *self.shape), labels(count, CLASSES)


NETWORKS = {
    "table": Network(tabular, (23,), 20_000),
    "images": Network(separable, (3, 44, 44), 500),
    "sequences": Network(recurrent, (9, 40), 1000),
}


def _parts(network: Network, library: Library) -> tuple[Any, Any, Any]:
    model = library.seeded(network.build(library.nn))
    return model, library.nn.CrossEntropyLoss(), library.optimizer("AdamW", model.parameters())


def _eager_step(model: Any, criterion: Any, optimizer: Any, x: Any, y: Any) -> Any:
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


def _loop(network: Network, library: Library, samples: int) -> Call:
    batch = map(library.tensor, network.data(max(samples // 10, 2)))
    return partial(_eager_step, *_parts(network, library), *batch)


def _step(network: Network, library: Library, samples: int) -> Call:
    if not library.is_ours:
        return _loop(network, library, samples)
    return partial(library.root.Trainer(*_parts(network, library)).step, *network.data(max(samples // 10, 2)))


def _batches(library: Library, *arrays: np.ndarray) -> list[tuple[Any, ...]]:
    return list(zip(*(library.tensor(array).split(_BATCH) for array in arrays), strict=True))


def _fit(network: Network, library: Library, samples: int) -> Call:
    parts, data = _parts(network, library), network.data(samples)
    if library.is_ours:
        trainer = library.root.Trainer(*parts)
        return lambda: trainer.fit(data, epochs=1, batch_size=_BATCH, shuffle=False)[-1]["loss"]
    batches = _batches(library, *data)
    return lambda: sum(float(_eager_step(*parts, x, y)) * len(x) for x, y in batches) / samples


def _evaluate(network: Network, library: Library, samples: int) -> Call:
    (model, criterion, optimizer), data = _parts(network, library), network.data(samples)
    if library.is_ours:
        trainer = library.root.Trainer(model, criterion, optimizer)
        return lambda: list(trainer.evaluate(data, _BATCH).values())
    batches, model = _batches(library, *data), model.eval()

    def scores(output: Any, y: Any) -> np.ndarray:
        return np.array([float(criterion(output, y)) * len(y), int((output.argmax(1) == y).sum())])

    return library.root.inference_mode()(lambda: sum(scores(model(x), y) for x, y in batches) / samples)


def _predict(network: Network, library: Library, samples: int) -> Call:
    model, (x, _) = _parts(network, library)[0].eval(), network.data(samples)
    if library.is_ours:
        return partial(model.predict, x, _BATCH)
    batches = _batches(library, x)
    return library.root.inference_mode()(lambda: library.root.cat([model(x) for (x,) in batches]))


_INTERFACES = {
    "hand-written loop": _loop,
    "step": _step,
    "fit": _fit,
    "evaluate": _evaluate,
    "predict": _predict,
}
TASKS = [
    Task(group, name, partial(prepare, network), 2, network.samples, has_images=name == "images")
    for group, prepare in _INTERFACES.items()
    for name, network in NETWORKS.items()
]
