"""One library's process: `python -m bench.wide.worker dlcore`, or `torch`."""

import importlib
import math
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bench.wide import TASKS
from bench.wide.task import Call, Library
from bench.worker import serve
from dlcore.backends.threads import get_num_threads
from dlcore.context import context

_SAMPLE_SECONDS, _COMPARED_VALUES = 0.002, 4096


def _timed(call: Call, count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def _spread_of(result: Any) -> np.ndarray:
    values = np.asarray(result.detach().numpy() if hasattr(result, "detach") else result, float).reshape(-1)
    return values[:: len(values) // _COMPARED_VALUES | 1]


class Worker:
    def __init__(self, package: str) -> None:
        self.root = importlib.import_module(package)
        self.root.set_num_threads(get_num_threads())
        self.folders = ExitStack()

    def start(self, name: str, size: int) -> np.ndarray | None:
        """Readies a task in each layout that the library has. Gives some values of its first result."""
        task, self.calls = TASKS[name], []
        self.folders.close()
        folder = Path(self.folders.enter_context(tempfile.TemporaryDirectory()))
        has_layouts = task.has_images and hasattr(self.root, "channels_last")
        for channels_last in (False, True)[: 1 + has_layouts]:
            call = task.prepare(Library(self.root, folder, channels_last), size)
            first = call()
            values = _spread_of(first) if task.is_comparable else None
            self.calls.append((call, math.ceil(_SAMPLE_SECONDS / _timed(call, 1)), []))
        return values

    def turn(self, seconds: float) -> float:
        """The median so far, in the faster layout."""
        for call, count, samples in self.calls:
            end = time.perf_counter() + seconds
            samples.append(_timed(call, count))
            while time.perf_counter() < end:
                samples.append(_timed(call, count))
        return min(statistics.median(samples) for _, _, samples in self.calls)

    def finish(self) -> None:
        self.folders.close()


if __name__ == "__main__":
    with context.using(is_quiet=True):
        serve(Worker(sys.argv[1]))
