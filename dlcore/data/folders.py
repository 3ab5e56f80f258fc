"""Lists folders, without the hidden files that operating systems leave in them."""

import os
from collections.abc import Iterator
from pathlib import Path

from dlcore.errors import FileError

_SYSTEM_ENTRIES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}


def is_system_entry(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_ENTRIES


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns a folder's subfolders and files, sorted. A broken link is a file, and a pipe is neither."""
    try:
        with os.scandir(folder) as listing:
            found = sorted((e for e in listing if not is_system_entry(e.name)), key=lambda e: e.name)
        files = (e for e in found if e.is_file() or (e.is_symlink() and not os.path.exists(e)))
        return [folder / e.name for e in found if e.is_dir()], [folder / e.name for e in files]
    except OSError as error:
        raise FileError(f"cannot read the folder {folder} ({error.strerror})") from None


def files_under(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """Yields the files at any depth. Links are followed, to each folder once."""
    seen = {folder.resolve().parent} if seen is None else seen
    if (real := folder.resolve()) not in seen:
        seen.add(real)
        folders, files = entries(folder)
        yield from files
        for inner in folders:
            yield from files_under(inner, seen)


def suffix(path: Path) -> str:
    """Returns the lower-case suffix, ignoring a final `.gz`."""
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def stem(path: Path) -> str:
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[0]
