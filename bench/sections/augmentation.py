"""What augmentation and filters cost."""

import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median

import numpy as np
import torch
from torch.nn import functional as F

import dlcore as dl
from bench.options import Options
from bench.report import Figure, Row, Table, verdict
from bench.workloads import STANDARD
from dlcore import nn

_LISTS = "none", "flip,translate", "flip,rotate,scale,crop,translate", ",".join(dl.augment.BY_NAME)
_LIMIT = 0.05
_BATCHES = (128, 1, 28, 28), (128, 3, 32, 32), (16, 3, 224, 224)
_FILTERED = ((1, 3, 300, 451), 3), ((1, 3, 1080, 1920), 9), ((1000, 1, 28, 28), 3)

type Work = Callable[[], object]


def _in_turns(works: Sequence[Work], turns: int) -> np.ndarray:
    """The seconds of each work in each turn, after two turns that compile."""
    return np.array([[timeit.timeit(work, number=1) for work in works] for _ in range(2 + turns)])[2:].T


def _step(network: str, device: str, augment: str) -> Work:
    rng, workload = np.random.default_rng(0), STANDARD[network]
    x = rng.integers(256, size=(workload.batch, *workload.input_shape), dtype=np.uint8)
    y = rng.integers(workload.classes, size=workload.batch)
    model = nn.Sequential(nn.Standardize(128, 64), workload.build(nn))
    optimizer, changes = dl.optim.AdamW(model.parameters()), dl.augment.parse(augment)
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, augment=changes, device=device)
    return lambda: float(trainer.step(x, y))


def _added_to_a_step(options: Options) -> Table:
    method = "Steps take turns. What is added is the median ratio to the plain step of the same turn."
    table = Table("Cost of augmentation", notes=[method])
    for network in options.networks(["cnn"]):
        for device in [name for name in options.devices if name != "numpy"] or ["numpy"]:
            seconds = _in_turns([_step(network, device, names) for names in _LISTS], options.steps or 150)
            for names, own in zip(_LISTS, seconds, strict=True):
                row: Row = {"Workload": network, "Device": device, "Augmentation": names}
                row["Step, ms"] = Figure(1000 * median(own), "{:.2f}")
                if names != "none":
                    added = median(own / seconds[0]) - 1
                    row["Added"] = Figure(added, "{:.1%}")
                    row |= verdict(f"under {_LIMIT:.0%}", added < _LIMIT) if network == "cnn" else {}
                table.rows.append(row)
    return table


def _turning(x: np.ndarray, device: str) -> tuple[Work, Work]:
    """Both turn each image by 30 degrees, through a matrix of its own."""
    ours, theirs, turn = dl.tensor(x, device=device), torch.tensor(x), dl.augment.Rotate((30, 30))
    cosine, sine = np.cos(np.pi / 6), np.sin(np.pi / 6)
    matrices = torch.tensor([[cosine, -sine, 0], [sine, cosine, 0]]).float().repeat(len(x), 1, 1)

    def peer() -> torch.Tensor:
        grid = F.affine_grid(matrices, list(x.shape), align_corners=False)
        return F.grid_sample(theirs, grid, align_corners=False)

    return lambda: turn(ours), peer


def _filtering(x: np.ndarray, side: int, device: str) -> tuple[Work, Work]:
    kernel, planes = dl.filters.high_pass(side), x.shape[0] * x.shape[1]
    weights = torch.tensor(kernel).float().repeat(planes, 1, 1, 1)

    def peer() -> np.ndarray:
        padded = F.pad(torch.from_numpy(x).view(1, planes, *x.shape[2:]), [side // 2] * 4, "replicate")
        return F.conv2d(padded, weights, groups=planes).view(x.shape).numpy()

    return lambda: dl.filters.apply(x, kernel, device=device), peer


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """In one process, two pools of threads would spin against each other."""
    counts = {library: library.get_num_threads() for library in (dl, torch)}
    for library in counts:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, count in counts.items():
            library.set_num_threads(count)


def _beside_pytorch(options: Options) -> Table:
    table, device = Table("Eager calls beside PyTorch, on one thread"), options.host_device
    cases = [("Rotate", shape, _turning(_images(shape), device)) for shape in _BATCHES]
    for shape, side in _FILTERED:
        cases.append((f"{side}x{side} filter", shape, _filtering(_images(shape), side, device)))
    for name, shape, works in cases:
        np.testing.assert_allclose(*(np.asarray(work()) for work in works), atol=1e-3)
        ours, theirs = np.median(_in_turns(works, options.steps or 9), axis=1)
        row: Row = {"Call": name, "Images": "x".join(map(str, shape))}
        row |= {"dlcore, ms": Figure(1000 * ours, "{:.2f}"), "PyTorch, ms": Figure(1000 * theirs, "{:.2f}")}
        table.rows.append(row | {"Speed-up": Figure(theirs / ours, "{:.1f}x")})
    return table


def _images(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def augment(options: Options) -> Iterator[Table]:
    """The time that augmentation adds to a training step; a rotation and filters beside PyTorch's."""
    yield _added_to_a_step(options)
    if options.rivals(["torch-eager"]):
        with _on_one_thread():
            table = _beside_pytorch(options)
        yield table
