"""The folder of a run that the command line began, and the settings that it keeps there."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_type_hints

from dlcore.errors import FileError
from dlcore.storage.atomic import write_atomically
from dlcore.storage.container import FORMAT, check_format
from dlcore.storage.run_dir import LOCK_FILE, MODEL_FILE, RunDir, locked

__all__ = ["MODEL_FILE", "Settings", "new_run", "read_settings"]

_SETTINGS_FILE = "run.json"


@dataclass(frozen=True)
class Settings:
    model: str
    data: str
    epochs: int
    batch_size: int
    lr: float
    seed: int


def read_settings(folder: Path) -> Settings:
    path = folder / _SETTINGS_FILE
    if not path.exists():
        if RunDir(folder).last_call():
            raise FileError(f"a script began the run in {folder}: run it again, with fit(..., resume=True)")
        raise FileError(f"{folder} holds no run to resume")
    try:
        saved = json.loads(path.read_bytes())
        check_format(path, int(saved["format"]))
        return Settings(**{name: kind(saved[name]) for name, kind in get_type_hints(Settings).items()})
    except FileError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise FileError(f"{path} is damaged ({error!r})") from None


def _fresh_folder(name: str) -> Path:
    runs = Path("runs")
    numbers = itertools.count(1)
    while True:
        folder = runs / f"{name}-{next(numbers)}"
        try:
            folder.mkdir(parents=True)  # Creating it is the test, so two runs never pick the same one.
        except FileExistsError:
            continue
        except OSError as error:
            raise FileError(
                f"cannot write in the folder {runs} ({error.strerror}): give another with --out"
            ) from None
        return folder


@contextmanager
def new_run(out: Path | None, name: str, settings: Settings) -> Iterator[Path]:
    """Claims a folder. A run that fails before its first checkpoint leaves nothing behind."""
    is_new = out is None or not out.exists()
    folder = out or _fresh_folder(name)
    with locked(folder) as run_dir:
        if run_dir.holds_a_run() or (folder / _SETTINGS_FILE).exists():
            raise FileError(
                f"{folder} already holds a run: go on with `dlcore resume {folder}`, or give another --out"
            )
        write_atomically(folder / _SETTINGS_FILE, json.dumps({"format": FORMAT} | asdict(settings)).encode())
    try:
        yield folder
    except Exception:
        with suppress(OSError, FileError):  # Someone else has taken the folder, or put a file there.
            _remove_if_unused(folder, is_new)
        raise


def _remove_if_unused(folder: Path, is_new: bool) -> None:
    with locked(folder) as run_dir:
        if run_dir.holds_a_run():
            return
        (folder / _SETTINGS_FILE).unlink()
    if is_new:
        (folder / LOCK_FILE).unlink(missing_ok=True)
        folder.rmdir()
