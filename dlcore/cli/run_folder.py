"""The folder that a run leaves its model in."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dlcore.errors import FileError

MODEL_FILE = "model.safetensors"


def _fresh_folder(name: str) -> Path:
    runs = Path("runs")
    runs.mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = runs / f"{name}-{next(numbers)}"
        with suppress(FileExistsError):  # Creating it is the test, so two runs never pick the same one.
            folder.mkdir()
            return folder


@contextmanager
def run_folder(out: Path | None, name: str) -> Iterator[Path]:
    """A writable folder with no run in it. One that was made for a run that fails is removed again."""
    if out is not None and (out / MODEL_FILE).exists():
        raise FileError(f"{out} already holds a run: remove its {MODEL_FILE}, or give another --out")
    is_new = out is None or not out.exists()
    try:
        folder = out or _fresh_folder(name)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise FileError(
            f"cannot write in the folder {out or 'runs'} ({error.strerror}): give another with --out"
        ) from None
    try:
        yield folder
    except BaseException:
        if is_new:
            with suppress(OSError):  # Someone has put a file there.
                folder.rmdir()
        raise
