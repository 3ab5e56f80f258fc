"""What a row of the wide benchmark is. Most are written once, for a library that is dlcore or PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

type Call = Callable[[], Any]


@dataclass(frozen=True)
class Library:
    """`root` is the package. Equal calls give equal arrays and weights in every process."""

    root: Any
    folder: Path  # for the task's files
    channels_last: bool = False

    @property
    def is_ours(self) -> bool:
        return self.root.__name__ == "dlcore"

    @property
    def nn(self) -> Any:
        return self.root.nn

    def tensor(self, array: np.ndarray, requires_grad: bool = False) -> Any:
        made = self.root.tensor(array)
        if self.channels_last and array.ndim == 4:
            made = made.contiguous(memory_format=self.root.channels_last)
        return made.requires_grad_(requires_grad)

    def seeded(self, module: Any) -> Any:
        state = module.state_dict()
        for seed, (name, param) in enumerate(module.named_parameters()):
            shape = tuple(param.shape)
            state[name] = self.root.tensor(normal(*shape, seed=seed) / float(np.prod(shape[1:])) ** 0.5)
        module.load_state_dict(state)
        return module.to(memory_format=self.root.channels_last) if self.channels_last else module

    def optimizer(self, name: str, params: Any, **options: Any) -> Any:
        if not self.is_ours:
            options["foreach" if name == "RMSprop" else "fused"] = True
        return getattr(self.root.optim, name)(params, **options)


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def labels(count: int, classes: int) -> np.ndarray:
    return np.random.default_rng(1).integers(classes, size=count)


@dataclass(frozen=True)
class Task:
    """`prepare` takes a size, and gives a call whose work grows in step with that size."""

    group: str
    name: str
    prepare: Callable[[Library, int], Call]
    small: int
    large: int  # A tenth of it is timed too.
    peer: str | None = "PyTorch"
    has_images: bool = False  # PyTorch then runs in both layouts.
    is_comparable: bool = True  # whether the first call returns the same array for dlcore and the peer
    is_eager_op: bool = False
