"""Reading users' files: how it grows, and an epoch over JPEGs beside PyTorch's DataLoader."""

import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from bench.options import Options
from bench.photo_epochs import CLASSES
from bench.processes import probe, run_python
from bench.report import Figure, Row, Table, verdict

_PHOTOS, _DISTINCT_PHOTOS, _MOST_GROWTH = 1000, 20, 12
_OUR_WAYS = {"memory": "dlcore", "files": "dlcore, with no room to keep the pixels"}


def _photos(path: Path, count: int) -> dict[str, object]:
    """JPEGs of 500 x 375 pixels and about 90 KB, as ImageNet's are."""
    rng, files = np.random.default_rng(0), []
    for _ in range(_DISTINCT_PHOTOS):
        files.append(io.BytesIO())
        specks = Image.fromarray(rng.integers(256, size=(94, 125, 3), dtype=np.uint8))
        specks.resize((500, 375)).save(files[-1], "JPEG", quality=90)
    for number in range(count):
        (path / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        (path / str(number % CLASSES) / f"{number}.jpg").write_bytes(files[number % len(files)].getvalue())
    return {"path": str(path)}


def _table(path: Path, rows: int) -> dict[str, object]:
    cells = np.random.default_rng(0).standard_normal((rows, 20))
    header = ",".join(f"x{column}" for column in range(20))
    np.savetxt(path.with_suffix(".csv"), cells, "%.5g", ",", header=header, comments="")
    return {"path": str(path.with_suffix(".csv")), "target": "x0"}


def _arrays(path: Path, count: int) -> dict[str, object]:
    rng = np.random.default_rng(0)
    np.savez(path, x=rng.integers(256, size=(count, 28, 28), dtype=np.uint8), y=rng.integers(10, size=count))
    return {"path": str(path.with_suffix(".npz"))}


def _growth(folder: Path, options: Options) -> Table:
    table = Table("Loading ten times as much")
    for name, write, usual in ("JPEGs", _photos, _PHOTOS), ("CSV", _table, 50_000), ("NPZ", _arrays, 60_000):
        (seconds, memory), (more_seconds, more_memory) = (
            probe("loading", "numpy", **write(folder / f"{name}{count}", count))
            for count in (options.steps or usual, 10 * (options.steps or usual))
        )
        row: Row = {"Data": name, "Samples": f"{options.steps or usual:,}"}
        row |= {"Seconds": Figure(seconds, "{:.2f}"), "Ten times, s": Figure(more_seconds, "{:.2f}")}
        row |= {"Added MB": Figure(memory, "{:.0f}"), "Ten times, MB": Figure(more_memory, "{:.0f}")}
        is_linear = more_seconds <= _MOST_GROWTH * seconds and more_memory <= _MOST_GROWTH * memory
        table.rows.append(row | verdict(f"at most {_MOST_GROWTH}x", is_linear))
    return table


def _epochs(folder: Path, options: Options) -> Table:
    count = options.steps or _PHOTOS
    _photos(folder, count)
    ways = _OUR_WAYS | {
        str(n): f"DataLoader, {n} workers" for n in range(3) if options.rivals(["torch-eager"])
    }
    environment = {"DLCORE_DEVICE": options.host_device}
    rounds = [
        [
            json.loads(
                run_python("-m", "bench.photo_epochs", str(folder), way, environment=environment).stdout
            )
            for way in ways
        ]
        for _ in range(options.rounds)
    ]
    table = Table(f"Epochs over {count:,} JPEGs", notes=["The first epoch includes opening the folder."])
    for name, runs in zip(ways.values(), zip(*rounds, strict=True), strict=True):
        first, later = (Figure(median(seconds), "{:.2f}") for seconds in zip(*runs, strict=True))
        table.rows.append({"Reader": name, "First epoch, s": first, "Later epoch, s": later})
    return table


def loading(options: Options) -> Iterator[Table]:
    """The time and memory of readers at ten times the size; JPEG epochs beside PyTorch's DataLoader."""
    with tempfile.TemporaryDirectory() as folder:
        yield _growth(Path(folder), options)
        yield _epochs(Path(folder, "photos"), options)
