"""A run's folder: its lock, its numbered checkpoints, and its history."""

import csv
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dlcore.atomic import remove_leftovers
from dlcore.errors import DamagedFileError, FileError
from dlcore.storage import container, nested
from dlcore.storage.outputs import Output, expect_replaceable, marked
from dlcore.storage.spreadsheet import write_csv

MODEL_FILE, BEST_FILE, LOCK_FILE = "model.safetensors", "best.safetensors", ".lock"
HISTORY_FILE = "history.csv"
OTHER_FOLDER = "give the run another folder"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)-(\d{6,})\.safetensors")


def _is_history(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        names = re.findall(r"\w+", file.readline(1 << 16))
    return names[:2] == ["epoch", "loss"] and "seconds" in names


_MODEL = marked("model that dlcore saved", b'{"dlcore":')
_OUTPUTS = {MODEL_FILE: _MODEL, BEST_FILE: _MODEL, HISTORY_FILE: Output("history of this run", _is_history)}


class _Entry(NamedTuple):
    call: int
    number: int
    path: Path


def read_checkpoint(path: Path) -> dict[str, Any]:
    arrays, description = container.read(path)
    try:
        return nested.unflatten(arrays, description["checkpoint"])
    except (LookupError, TypeError, ValueError, RecursionError):
        raise DamagedFileError(f"{path} is damaged, or is no checkpoint") from None


class RunDir:
    """Each `fit` that writes here is a call, numbered from 1."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._damaged: list[Path] = []

    def _entries(self) -> list[_Entry]:
        matches = ((_CHECKPOINT.fullmatch(path.name), path) for path in self.path.glob("checkpoint-*"))
        return sorted(_Entry(int(match[1]), int(match[2]), path) for match, path in matches if match)

    def last_call(self) -> int:
        """The latest call that has a checkpoint, or 0."""
        return max((entry.call for entry in self._entries()), default=0)

    def holds_a_run(self) -> bool:
        return bool(self.last_call()) or any((self.path / name).exists() for name in (MODEL_FILE, BEST_FILE))

    def expect_writable(self) -> None:
        """Raises if training here would replace a file that this run did not write."""
        has_begun = self.holds_a_run()
        for name, kind in _OUTPUTS.items():
            expect_replaceable(self.path / name, kind if has_begun else None, OTHER_FOLDER)

    def newest(self, call: int) -> dict[str, Any] | None:
        """The call's latest checkpoint that is intact, if it has any checkpoint."""
        problems = []
        for path in [entry.path for entry in reversed(self._entries()) if entry.call == call]:
            try:
                state = read_checkpoint(path)
            except DamagedFileError as error:
                problems.append(str(error))
                self._damaged.append(path)
                continue
            for problem in problems:
                warnings.warn(f"{problem}. Using the checkpoint before it, {path.name}", stacklevel=2)
            return state
        if problems:
            raise DamagedFileError(f"{'; '.join(problems)}. There is no earlier checkpoint of this fit")
        return None

    def add(self, call: int, state: Mapping[str, Any]) -> None:
        """Writes a checkpoint, and only then drops all but the last two and the last of each call."""
        number = 1 + max((entry.number for entry in self._entries() if entry.call == call), default=0)
        arrays, encoded = nested.flatten(state)
        path = self.path / f"checkpoint-{call}-{number:06}.safetensors"
        container.write(path, arrays, {"checkpoint": encoded})
        while self._damaged:  # Set aside, or it would be kept in place of a good one.
            damaged = self._damaged.pop()
            damaged.replace(damaged.with_suffix(".damaged"))
        entries = self._entries()
        last_of_call = {entry.call: entry for entry in entries}
        for entry in entries[:-2]:
            if entry is not last_of_call[entry.call]:
                entry.path.unlink()

    def write_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        """A row for each epoch. A figure that an epoch lacks is an empty cell."""
        if not history:
            return
        rows = [{"epoch": epoch, **row} for epoch, row in enumerate(history, 1)]
        names = list(dict.fromkeys(name for row in rows for name in row))
        # On Windows, a spreadsheet that shows the file locks it. The checkpoint has the same rows.
        with suppress(PermissionError):
            expect_replaceable(self.path / HISTORY_FILE, _OUTPUTS[HISTORY_FILE], OTHER_FOLDER)
            write_csv(self.path / HISTORY_FILE, [names, *([row.get(name) for name in names] for row in rows)])

    def read_history(self) -> list[dict[str, float]]:
        """The numbers in each row of the history, `epoch` among them."""
        path = self.path / HISTORY_FILE
        if not path.exists():
            return []
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                return [_numbers_in(row) for row in csv.DictReader(file)]
        except (csv.Error, UnicodeError) as error:
            raise DamagedFileError(f"{path} is damaged ({error})") from None


def _numbers_in(row: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, cell in row.items():
        with suppress(TypeError, ValueError):
            numbers[name] = float(cell)
    return numbers


@contextmanager
def locked(path: Path) -> Iterator[RunDir]:
    """The folder, made if need be, for one writer. The system frees the lock of a process that dies."""
    from filelock import FileLock, Timeout  # Slow to import.

    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
            expect_replaceable(path / LOCK_FILE, instead=OTHER_FOLDER)  # Locking empties it.
            stack.enter_context(FileLock(path / LOCK_FILE, blocking=False))
        except Timeout:
            raise FileError(f"another fit is writing the run in {path}: stop it, or wait for it") from None
        except OSError as error:
            raise FileError(f"cannot write in the folder {path} ({error.strerror})") from None
        remove_leftovers(path)
        yield RunDir(path)
