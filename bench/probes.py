"""Measurements that need a fresh process and no peer: `python -m bench.probes FUNCTION JSON_ARGUMENTS`."""

import json
import sys
import time
import timeit
from typing import Any

import numpy as np

import dlcore as dl
from bench.memory import peak_megabytes, resident_megabytes
from bench.workloads import STANDARD
from dlcore import nn


def _trainer(network: str) -> dl.Trainer:
    model = nn.Sequential(nn.Standardize(128, 64), dl.models.BY_NAME[network]())
    optimizer = dl.optim.AdamW(model.parameters())
    return dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, schedule=dl.optim.OneCycle())


def _images(network: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    rng, workload = np.random.default_rng(0), STANDARD[network]
    x = rng.integers(256, size=(count, *workload.input_shape), dtype=np.uint8)
    return x, rng.integers(workload.classes, size=count)


def peak_flops(gpu: bool) -> float:
    """The best rate of a large float32 matrix product in the platform's BLAS."""
    size = 8192 if gpu else 3072
    matrix: Any = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    if gpu:
        import cupy

        matrix = cupy.asarray(matrix)
    return 2 * size**3 / min(timeit.repeat(lambda: float((matrix[0] @ matrix[1])[0, 0]), number=1, repeat=6))


def fit_seconds(network: str, steps: int) -> tuple[float, float]:
    """The time of a warm two-epoch `fit`, and the part of it that was spent inside training steps."""
    trainer, batch = _trainer(network), STANDARD[network].batch
    x, y = _images(network, steps * batch)
    trainer.fit((x[:batch], y[:batch]), epochs=2, batch_size=batch)
    # Timing the steps apart from `fit` and subtracting would lose a few per cent in the noise.
    step, inside = trainer._train, 0.0

    def timed_step(*arguments: Any) -> Any:
        nonlocal inside
        began = time.perf_counter()
        loss = step(*arguments)
        inside += time.perf_counter() - began
        return loss

    trainer._train = timed_step
    return timeit.timeit(lambda: trainer.fit((x, y), epochs=2, batch_size=batch), number=1), inside


def memory_drift(network: str, steps: int) -> list[float]:
    """Resident megabytes after the first hundredth of the steps, and after all of them."""
    trainer, batch = _trainer(network), _images(network, STANDARD[network].batch)
    warm_up, readings = max(steps // 100, 3), []
    for count in (warm_up, steps - warm_up):
        for _ in range(count):
            float(trainer.step(*batch))
        readings.append(resident_megabytes())
    return readings


def loading(path: str, target: str | None = None) -> tuple[float, float]:
    """The seconds that reading takes, and the megabytes that it adds at its peak."""
    before = resident_megabytes()
    return timeit.timeit(lambda: dl.data.load(path, target=target), number=1), peak_megabytes() - before


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
