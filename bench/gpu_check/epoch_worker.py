"""One library's process in the race of epochs. Its arguments are modules to import while it waits."""

import importlib
import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from bench.case import Case, Contender, Epoch, Job
from bench.worker import serve


@cache
def _data(case: Case, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Random images and labels, the same in every process."""
    rng, workload = np.random.default_rng(0), case.workload
    pixels = rng.integers(256, size=(samples, *workload.input_shape), dtype=np.uint8)
    return pixels, rng.integers(workload.classes, size=samples)


def _library(contender: Contender) -> ModuleType:
    return importlib.import_module(f"bench.contenders.{contender.library}")


def prepare(contender: Contender, job: Job, steps: int) -> Callable[[int], list[Epoch]]:
    if contender.is_ours:
        from bench.gpu_check.training import refuse_fallbacks

        refuse_fallbacks()
    data = _data(job.case, steps * job.case.batch)
    return _library(contender).prepare_epochs(job, *data, **contender.options)


class EpochWorker:
    """PyTorch's modes share one, so that cuDNN is tuned once for all of them."""

    def __init__(self) -> None:
        self._trainers: dict[str, Callable[[int], list[Epoch]]] = {}
        self._paces: dict[str, float] = {}

    def wait(self) -> None:
        """It answers once the imports are done."""

    def two_losses(self, contender: Contender, job: Job) -> list[float]:
        """Those of two steps on one batch, without dropout."""
        return [epoch.loss for epoch in prepare(contender, replace(job, dropout=False), 1)(2)]

    def start(self, contender: Contender, job: Job, steps: int) -> tuple[float, float]:
        """Returns the seconds until the first epoch has ended, and the peak megabytes on the GPU."""

        def first_epoch() -> None:
            self._trainers[contender.name] = prepare(contender, job, steps)
            self._paces[contender.name] = self._trainers[contender.name](1)[0].seconds

        _data(job.case, steps * job.case.batch)
        began = time.perf_counter()
        nbytes = _library(contender).gpu_bytes(first_epoch) if job.case.device == "cuda" else first_epoch()
        return time.perf_counter() - began, (nbytes or 0) / 1e6

    def samples(self, contender: Contender, seconds: float) -> list[float]:
        """The seconds of each epoch, for about this long."""
        # The first epoch of a `fit` may capture its graph again. The peer's capture is not timed either.
        untimed, count = int(contender.is_ours), max(1, round(seconds / self._paces[contender.name]))
        epochs = self._trainers[contender.name](untimed + count)[untimed:]
        if not all(math.isfinite(epoch.loss) for epoch in epochs):
            raise FloatingPointError(f"the loss of {contender.name} is not finite")
        self._paces[contender.name] = epochs[-1].seconds
        return [epoch.seconds for epoch in epochs]

    def launch_times(self, job: Job, repeats: int) -> list[Any]:
        from bench.gpu_check.launch_times import launch_times

        self._trainers.clear()  # Their memory is needed.
        return launch_times(job, repeats)

    def layer_times(self, job: Job, repeats: int) -> dict[str, float]:
        from bench.gpu_check.layer_times import layer_times

        self._trainers.clear()
        return layer_times(job, repeats)


if __name__ == "__main__":
    for module in sys.argv[1:]:
        importlib.import_module(module)
    serve(EpochWorker())
