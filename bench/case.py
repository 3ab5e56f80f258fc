"""What the benchmark tells a contender's process: the case to run, and how to run it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.random_networks import workload_named
from bench.workloads import Workload

LEARNING_RATE = 1e-3
CHECKED_SAMPLES = 4
PIXEL_MEAN, PIXEL_DEVIATION = 128, 64


class Epoch(NamedTuple):
    seconds: float
    loss: float


@dataclass(frozen=True)
class Case:
    """One network doing one task: "step", "epoch", "predict", or "eager" for a hand-written loop.

    The precision "default" leaves each library as it comes: float32 for dlcore, and for PyTorch on a GPU,
    tf32 in convolutions.
    """

    network: str
    task: str
    batch: int
    device: str = "cpu"
    precision: str = "float32"

    @property
    def workload(self) -> Workload:
        return workload_named(self.network)

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Random images and labels, the same in every process. Training takes several in turn."""
        rng, workload = np.random.default_rng(0), self.workload
        return [
            (
                rng.standard_normal((self.batch, *workload.input_shape), np.float32),
                rng.integers(workload.classes, size=self.batch),
            )
            for _ in range(1 if self.task == "predict" else 4)
        ]


@dataclass(frozen=True)
class Contender:
    """`library` names a module of `bench.contenders`, whose `prepare` takes the `options`."""

    name: str
    library: str
    options: dict[str, Any] = field(default_factory=dict)
    threads: int | None = None

    @property
    def is_ours(self) -> bool:
        return self.library == "ours"


@dataclass(frozen=True)
class Job:
    """`folder` holds the network's weights, and its translations for the peers that need one."""

    case: Case
    folder: Path
    threads: int
    dropout: bool

    def weights(self) -> dict[str, np.ndarray]:
        with np.load(self.folder / "weights.npz") as arrays:
            return dict(arrays)

    def set_dropout(self, model: Any) -> None:
        for module in model.modules():
            if not self.dropout and type(module).__name__ == "Dropout":
                module.p = 0.0
