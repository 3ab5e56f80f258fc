"""Two epochs of a CNN on a folder of JPEGs: `python -m bench.photo_epochs FOLDER WAY`.

WAY is dlcore's "memory" or "files", or else the number of workers of PyTorch's DataLoader. It prints the
seconds from the folder's name to the end of the first epoch, and those of the second.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image, ImageOps

from bench.workloads import conv_norm_relu

SIDE, BATCH, CLASSES = 64, 50, 5


def _network(nn: Any) -> Any:
    blocks = (
        layer
        for a, b in [(3, 32), (32, 64), (64, 128)]
        for layer in (*conv_norm_relu(nn, a, b), nn.MaxPool2d(2))
    )
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128 * (SIDE // 8) ** 2, CLASSES))


def _ours(folder: Path, way: str) -> Callable[[], Callable[[], object]]:
    import dlcore as dl

    def trainer() -> dl.Trainer:
        model = dl.nn.Sequential(dl.nn.Standardize(128, 64), _network(dl.nn))
        return dl.Trainer(model, dl.nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters()))

    def begin() -> Callable[[], object]:
        data, training = dl.data.image_folder(folder, SIDE), trainer()
        return lambda: training.fit(data, epochs=1, batch_size=BATCH)

    if way == "files":  # As if neither memory nor the disk had room.
        mock.patch("dlcore.data.streams.fits_in_memory", return_value=False).start()
        mock.patch("dlcore.data.cache.Entry.make_room", return_value=False).start()
    trainer().step(np.ones((BATCH, 3, SIDE, SIDE), np.uint8), np.zeros(BATCH, np.int64))
    return begin


class _Photos:
    """As torchvision's ImageFolder with a resize and a crop, and with dlcore's shortcut in decoding."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("*/*.jpg"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        with Image.open(self.files[index]) as image:
            image.draft(None, (2 * SIDE, 2 * SIDE))
            fitted = ImageOps.fit(image, (SIDE, SIDE), Image.Resampling.BILINEAR)
        return np.array(fitted), int(self.files[index].parent.name)


def _pytorch(folder: Path, workers: int) -> Callable[[], Callable[[], object]]:
    import torch

    model = _network(torch.nn).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model((x.permute(0, 3, 1, 2) - 128.0) / 64), y).backward()
        optimizer.step()

    def begin() -> Callable[[], object]:
        options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
        loader = torch.utils.data.DataLoader(_Photos(folder), BATCH, **options)
        return lambda: [step(x, y) for x, y in loader]

    step(torch.ones(BATCH, SIDE, SIDE, 3, dtype=torch.uint8), torch.zeros(BATCH, dtype=torch.int64))
    return begin


if __name__ == "__main__":
    place, how = Path(sys.argv[1]), sys.argv[2]
    start = _pytorch(place, int(how)) if how.isdigit() else _ours(place, how)
    times, epoch = [time.perf_counter()], start()
    for _ in range(2):
        epoch()
        times.append(time.perf_counter())
    print(json.dumps(np.diff(times).tolist()))
