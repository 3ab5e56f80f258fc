"""What augmentation costs."""

import timeit
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np

import dlcore as dl
from bench.options import Options
from bench.report import Figure, Row, Table, verdict
from bench.workloads import STANDARD
from dlcore import nn

_LISTS = "none", "flip,translate", "flip,rotate,scale,crop,translate", ",".join(dl.augment.BY_NAME)
_LIMIT = 0.05


def _step(network: str, device: str, augment: str) -> Callable[[], float]:
    rng, workload = np.random.default_rng(0), STANDARD[network]
    x = rng.integers(256, size=(workload.batch, *workload.input_shape), dtype=np.uint8)
    y = rng.integers(workload.classes, size=workload.batch)
    model = nn.Sequential(nn.Standardize(128, 64), workload.build(nn))
    optimizer, changes = dl.optim.AdamW(model.parameters()), dl.augment.parse(augment)
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, augment=changes, device=device)
    return lambda: float(trainer.step(x, y))


def augment(options: Options) -> Iterator[Table]:
    """The time that augmentation adds to a training step."""
    method = "Steps take turns. What is added is the median ratio to the plain step of the same turn."
    table = Table("Cost of augmentation", notes=[method])
    for network in options.networks(["cnn"]):
        for device in [name for name in options.devices if name != "numpy"] or ["numpy"]:
            steps = [_step(network, device, names) for names in _LISTS]
            turns = [
                [timeit.timeit(step, number=1) for step in steps] for _ in range(2 + (options.steps or 60))
            ]
            seconds = np.array(turns[2:]).T  # The first turns compile.
            for names, own in zip(_LISTS, seconds, strict=True):
                row: Row = {"Workload": network, "Device": device, "Augmentation": names}
                row["Step, ms"] = Figure(1000 * median(own), "{:.2f}")
                if names != "none":
                    added = median(own / seconds[0]) - 1
                    row["Added"] = Figure(added, "{:.1%}")
                    row |= verdict(f"under {_LIMIT:.0%}", added < _LIMIT) if network == "cnn" else {}
                table.rows.append(row)
    yield table
