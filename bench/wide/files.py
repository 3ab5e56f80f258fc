"""Saving, loading, readers, export, parity and whole commands."""

import contextlib
import gzip
import importlib
import io
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bench.wide.task import Call, Library, Task, labels, normal
from bench.wide.training import CLASSES, NETWORKS


def _stack(library: Library, depth: int) -> Any:
    """A megabyte a layer."""
    nn = library.nn
    return library.seeded(
        nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(depth)))
    )


def _save(library: Library, depth: int) -> Call:
    model, path = _stack(library, depth), library.folder / "model"
    if library.is_ours:
        return partial(library.root.save, model, path)
    return lambda: library.root.save(model.state_dict(), path)


def _load(library: Library, depth: int) -> Call:
    _save(library, depth)()
    model, path, root = _stack(library, depth), library.folder / "model", library.root
    if library.is_ours:
        return partial(root.load, path, into=model)
    return lambda: model.load_state_dict(root.load(path))


def _export(library: Library, depth: int) -> Call:
    model, path, root = _stack(library, depth).eval(), library.folder / "model.onnx", library.root
    if library.is_ours:
        return partial(root.export_onnx, model, path, (512,))
    return partial(
        root.onnx.export, model, (root.ones(2, 512),), path, dynamic_shapes=[{0: "N"}], verbose=False
    )


def _summary(library: Library, depth: int) -> Call:
    return partial(library.root.summary, _stack(library, depth), (512,))


def _parity(library: Library, samples: int) -> Call:
    network = NETWORKS["images"]
    check = importlib.import_module("dlcore.parity").check_parity
    return partial(check, network.build(library.nn), *network.data(samples), devices=("cpu", "numpy"))


def _table(library: Library, rows: int) -> Path:
    path, names = library.folder / "table.csv", [f"x{column}" for column in range(20)]
    cells = np.column_stack([normal(rows, len(names)), labels(rows, CLASSES)])
    np.savetxt(path, cells, "%.5g", ",", header=",".join([*names, "kind"]), comments="")
    return path


def _read_table(library: Library, rows: int) -> Call:
    path = _table(library, rows)
    if library.is_ours:
        return partial(library.root.data.read_table, path, target="kind")
    read = importlib.import_module("pandas").read_csv
    return lambda: read(path).to_numpy(np.float32)


def _read_image(library: Library, rows: int) -> Call:
    path = library.folder / "photo.jpg"
    specks = np.random.default_rng(0).integers(256, size=(rows // 8, 200, 3), dtype=np.uint8)
    Image.fromarray(specks).resize((1600, rows)).save(path)
    if library.is_ours:
        return partial(library.root.data.read_image, path)
    return lambda: np.ascontiguousarray(np.asarray(Image.open(path).convert("RGB")).transpose(2, 0, 1))


def _images(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(16, size=(count, 28, 28), dtype=np.uint8)


def _read_idx(library: Library, count: int) -> Call:
    path, header = library.folder / "images-idx3-ubyte.gz", np.array([0x803, count, 28, 28], ">i4").tobytes()
    path.write_bytes(gzip.compress(header + _images(count).tobytes(), 1))
    if library.is_ours:
        return partial(library.root.data.read_idx, path)
    return lambda: np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)


def _read_npz(library: Library, count: int) -> Call:
    path = library.folder / "arrays.npz"
    np.savez(path, x=_images(count), y=labels(count, CLASSES))
    return partial(library.root.data.load, path) if library.is_ours else lambda: dict(np.load(path))


def _command(*words: object) -> Call:
    return partial(subprocess.run, [sys.executable, *map(str, words)], check=True, capture_output=True)


def _train_on_table(library: Library, rows: int) -> Call:
    path = _table(library, rows)
    return partial(_in_folder, library.folder, "train", "--data", path, "--target", "kind", "--epochs", 5)


def _in_folder(folder: Path, *words: object) -> None:
    with contextlib.chdir(folder):
        _command("-m", "dlcore", *words)()


def _on_a_run(name: str, library: Library, rows: int) -> Call:
    run = library.folder / "run"
    _in_folder(
        library.folder, "train", "--data", _table(library, 200), "--target=kind", "--epochs=1", "--out", run
    )
    words = {"predict": [], "evaluate": ["--data"]}[name]
    return partial(_in_folder, library.folder, name, run, *words, _table(library, rows))


def _quiet(prepare: Any, library: Library, size: int) -> Call:
    call = prepare(library, size)

    def quietly() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            call()

    return quietly


_unchecked = partial(Task, is_comparable=False)
TASKS = [
    _unchecked("file", "save", _save, 1, 50),
    _unchecked("file", "load", _load, 1, 50),
    _unchecked("file", "export_onnx", _export, 1, 20),
    _unchecked("reader", "table", _read_table, 50, 100_000, "pandas"),
    Task("reader", "image", _read_image, 16, 2000, "Pillow"),
    Task("reader", "IDX", _read_idx, 10, 30_000, "gzip and NumPy"),
    _unchecked("reader", "NPZ", _read_npz, 20, 60_000, "NumPy"),
    _unchecked("tool", "summary", partial(_quiet, _summary), 1, 50, None),
    _unchecked("tool", "parity", _parity, 2, 40, None),
    _unchecked("command", "train", _train_on_table, 100, 50_000, None),
    *(
        _unchecked("command", name, partial(_on_a_run, name), 20, 100_000, None)
        for name in ("predict", "evaluate")
    ),
]
