"""Networks that read sequences. Each is a function of `nn`, which is `torch.nn` or `dlcore.nn`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bench.case import Case
from bench.workloads import Workload

_CLASSES, _VOCABULARY = 10, 20_000


def _lstm(nn: Any, width: int, hidden: int, layers: int, directions: int, reads_words: bool) -> Any:
    library = sys.modules[nn.__name__.split(".")[0]]

    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words = nn.Embedding(_VOCABULARY, width, padding_idx=0) if reads_words else None
            self.lstm = nn.LSTM(width, hidden, layers, batch_first=True, bidirectional=directions == 2)
            self.head = nn.Linear(directions * hidden, _CLASSES)

        def forward(self, x: Any) -> Any:
            if self.words is not None:
                x = nn.utils.rnn.pack_padded_sequence(self.words(x), (x != 0).sum(1), True, False)
            _, (h, _) = self.lstm(x)
            return self.head(library.cat([h[-2], h[-1]], 1) if directions == 2 else h[-1])

    return Classifier()


def lstm(width: int, hidden: int, layers: int = 1, directions: int = 1, reads_words: bool = False) -> Any:
    return lambda nn: _lstm(nn, width, hidden, layers, directions, reads_words)


def conv1d(nn: Any) -> Any:
    conv = partial(nn.Conv1d, kernel_size=5, padding=2)
    return nn.Sequential(
        *(conv(3, 64), nn.ReLU(), nn.MaxPool1d(2)),
        *(conv(64, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), conv(64, 64), nn.ReLU()),
        *(nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(64, _CLASSES)),
    )


def bag_of_words(nn: Any) -> Any:
    class Bag(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return self[1](self[0](x).mean(1))

    return Bag(nn.Embedding(5 * _VOCABULARY, 64, padding_idx=0), nn.Linear(64, _CLASSES))


# A sample's shape, the batch size, and the network. A sample of one dimension is a text.
NETWORKS: dict[str, tuple[tuple[int, ...], int, Callable[[Any], Any]]] = {
    "rows": ((28, 28), 128, lstm(28, 128)),
    "narrow": ((100, 8), 256, lstm(8, 32)),
    "wide": ((20, 128), 32, lstm(128, 512)),
    "long": ((500, 10), 8, lstm(10, 100)),
    "single": ((200, 28), 1, lstm(28, 128)),
    "stacked": ((50, 40), 32, lstm(40, 96, layers=2, directions=2)),
    "text": ((60,), 32, lstm(100, 128, directions=2, reads_words=True)),
    "bag": ((100,), 64, bag_of_words),
    "conv1d": ((3, 256), 32, conv1d),
}


@dataclass(frozen=True)
class SequenceCase(Case):
    @property
    def workload(self) -> Workload:
        shape, batch, build = NETWORKS[self.network]
        return Workload(self.network, build, shape, batch, batch, _CLASSES)

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Texts have lengths drawn evenly up to the limit, and zeros after their ends."""
        steps, *features = self.workload.input_shape
        if features:
            return super().batches()
        rng = np.random.default_rng(0)

        def texts() -> np.ndarray:
            is_word = np.arange(steps) <= rng.integers(steps, size=(self.batch, 1))
            return rng.integers(1, _VOCABULARY, size=is_word.shape) * is_word

        return [(texts(), labels) for _, labels in super().batches()]
