"""Guards against replacing a file that dlcore did not write."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dlcore.errors import FileError


class Output(NamedTuple):
    """A kind of file that a command can make again, so that replacing one loses nothing."""

    name: str
    recognises: Callable[[Path], bool]


def marked(name: str, mark: bytes) -> Output:
    """The kind of file that has `mark` among its first bytes."""

    def has_mark(file: Path) -> bool:
        with file.open("rb") as content:
            return mark in content.read(256)

    return Output(name, has_mark)


def expect_replaceable(file: Path, kind: Output | None = None, instead: str = "name another file") -> None:
    """Raises unless `file` is absent, empty or an earlier output of this `kind`. `instead` is the advice."""
    if file.is_dir() or not file.parent.is_dir():
        problem = "it is a folder" if file.is_dir() else f"there is no folder {file.parent}"
        raise FileError(f"cannot write {file}: {problem}")
    if not file.exists() or (
        file.is_file() and (not file.stat().st_size or (kind and kind.recognises(file)))
    ):
        return
    problem = f"is no {kind.name}" if kind else "would be lost"
    raise FileError(f"{file} exists, and {problem}: move it, or {instead}")
