"""Creates a run's folder, and reads and writes its settings and scores."""

import itertools
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import GenericAlias
from typing import Any, get_type_hints

from dlcore import ranks
from dlcore.atomic import write_atomically
from dlcore.data.preparation import VERSION
from dlcore.errors import DamagedFileError, FileError, UsageError
from dlcore.storage.container import FORMAT, check_format
from dlcore.storage.outputs import Output, expect_replaceable
from dlcore.storage.run_dir import LOCK_FILE, OTHER_FOLDER, RunDir, locked
from dlcore.workflow.recipes import TrainingRecipe

SETTINGS_FILE, SCORES_FILE = "run.json", "scores.json"
_REQUIRED_KEYS = {SETTINGS_FILE: {"model", "data", "held_out"}, SCORES_FILE: {"baseline", "digest"}}


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingRecipe):
    """Everything needed to repeat a run, with every default spelt out. It is saved as run.json."""

    model: str
    data: str
    seed: int = 0
    target: str | None = None
    task: str | None = None
    size: int | None = None
    columns: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    held_out: float = 0.1  # of data that has no test split
    pretrained: bool | str = False
    image_input: dict[str, Any] = field(default_factory=dict)  # what pretrained weights expect of a photo
    freeze: bool = False
    precision: str = "float32"
    categories: list[str] = field(default_factory=list)
    group: str | None = None
    encoding: str | None = None
    resize: str | None = None
    labels: str | None = None
    version: int = 1  # of the rules for reading and splitting data. Runs of dlcore 0.1 do not state it.
    notes: list[str] = field(default_factory=list)  # what the readers said, for the report

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(Settings).items():
            value = getattr(self, name)
            kind: Any = hint.__origin__ if isinstance(hint, GenericAlias) else hint
            if not isinstance(value, kind) and not (isinstance(value, int) and isinstance(0.0, kind)):
                raise UsageError(f"expected {name} to be {getattr(hint, '__name__', hint)}, got {value!r}")
        if self.version > VERSION:
            raise UsageError(
                f"its data was read by version {self.version} of the rules: it needs a newer dlcore"
            )


def _is_own_json(path: Path) -> bool:
    try:
        return read_json(path).keys() >= _REQUIRED_KEYS[path.name]
    except DamagedFileError:
        return False


def expect_own_json(path: Path) -> None:
    """Raises if `path`, a run's settings or scores, holds something that dlcore did not write."""
    expect_replaceable(path, Output("file of this run", _is_own_json), OTHER_FOLDER)


def write_json(path: Path, content: dict[str, Any]) -> None:
    def write() -> None:
        expect_own_json(path)
        write_atomically(path, json.dumps({"format": FORMAT} | content).encode())

    ranks.on_first(write)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content.pop("format"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged ({error!r})") from None
    check_format(path, version)
    return content


def write_settings(folder: Path, settings: Settings) -> None:
    write_json(folder / SETTINGS_FILE, asdict(settings))


def read_settings(folder: Path) -> Settings:
    path = folder / SETTINGS_FILE
    if not path.exists():
        if RunDir(folder).last_call():
            raise FileError(f"a script began the run in {folder}: run it again, with fit(..., resume=True)")
        raise FileError(f"{folder} holds no run to resume")
    try:
        return Settings(**read_json(path))
    except (TypeError, UsageError) as error:
        raise DamagedFileError(f"{path} is damaged ({error})") from None


def resume_command(folder: Path) -> str:
    return shlex.join(["dlcore", "resume", folder.as_posix()])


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


def _claim(out: Path | None, name: str, settings: Settings) -> tuple[Path, bool]:
    """Takes a folder for a new run, and returns it and whether it was created."""
    is_new = out is None or not out.exists()
    folder = out or _fresh_folder(name)
    with locked(folder) as run_dir:
        expect_own_json(folder / SETTINGS_FILE)
        run_dir.expect_writable()
        if run_dir.holds_a_run() or (folder / SETTINGS_FILE).exists():
            raise FileError(
                f"{folder} already holds a run: go on with `{resume_command(folder)}`, or give another --out"
            )
        expect_replaceable(folder / SCORES_FILE, instead=OTHER_FOLDER)
        write_settings(folder, settings)
    return folder, is_new


@contextmanager
def new_run(out: Path | None, name: str, settings: Settings) -> Iterator[Path]:
    """Claims a folder. A run that fails before its first checkpoint leaves nothing behind."""
    folder, is_new = ranks.on_first(lambda: _claim(out, name, settings))
    try:
        yield folder
    except Exception:
        if ranks.is_first():
            with suppress(OSError, FileError):  # Someone else has taken the folder, or put a file there.
                _remove_if_unused(folder, is_new)
        raise


def _remove_if_unused(folder: Path, is_new: bool) -> None:
    with locked(folder) as run_dir:
        if run_dir.holds_a_run():
            return
        (folder / SETTINGS_FILE).unlink()
    if is_new:
        (folder / LOCK_FILE).unlink(missing_ok=True)
        folder.rmdir()
