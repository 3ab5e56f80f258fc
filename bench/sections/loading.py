"""Reading users' files: how it grows, and an epoch over JPEGs beside PyTorch's DataLoader."""

import io
import json
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from bench.options import Options
from bench.photo_epochs import CLASSES
from bench.processes import probe, run_python
from bench.report import Figure, Row, Table, verdict
from dlcore.data import read_table

_PHOTOS, _DISTINCT_PHOTOS, _MOST_GROWTH = 1000, 20, 12
_CSV_ROWS, _CSV_ROUNDS, _CSV_SPEED = 100_000, 9, 0.4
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


def _beside_pandas(path: Path, options: Options) -> Table:
    """Both give float32 arrays. dlcore also chooses the columns' types and fits their preparation."""
    import pandas as pd

    rows, rng = options.steps or _CSV_ROWS, np.random.default_rng(0)
    cells = np.column_stack([rng.standard_normal((rows, 20)), rng.integers(10, size=rows)])
    np.savetxt(path, cells, "%.5g", ",", header=",".join(f"x{column}" for column in range(21)), comments="")
    readers = (lambda: read_table(path, "x20"), lambda: pd.read_csv(path).to_numpy(np.float32))
    rounds = [[timeit.timeit(read, number=1) for read in readers] for _ in range(1 + _CSV_ROUNDS)]
    ours, theirs = np.median(rounds[1:], 0).tolist()  # The first has the imports.
    row: Row = {
        "Rows": f"{rows:,}",
        "dlcore, s": Figure(ours, "{:.3f}"),
        "pandas, s": Figure(theirs, "{:.3f}"),
    }
    row |= {"Speed": Figure(theirs / ours, "{:.2f}x")} | verdict(
        f"{_CSV_SPEED}x", theirs / ours >= _CSV_SPEED
    )
    return Table("A CSV of 21 columns, beside pandas", [row])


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
    """A CSV beside pandas; readers at ten times the size; JPEG epochs beside PyTorch's DataLoader."""
    with tempfile.TemporaryDirectory() as folder:
        yield _beside_pandas(Path(folder, "table.csv"), options)
        yield _growth(Path(folder), options)
        yield _epochs(Path(folder, "photos"), options)
