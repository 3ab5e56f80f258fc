"""Caches unpacked archives and decoded photos on disk."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from dlcore.backends.cache import cache_root


def _digest(facts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(ascii(fact).encode())
    return digest.hexdigest()[:24]


def _state(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return file, None
    return file, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class CacheEntry:
    """A cache folder derived from `files`. It is rebuilt when any of them changes."""

    def __init__(self, kind: str, purpose: Iterable[object], files: Iterable[Path]) -> None:
        self.path = cache_root() / kind / _digest(purpose) / _digest(_state(f.absolute()) for f in files)

    def make_room(self, size: int) -> bool:
        """Drops older versions, and says whether `size` bytes take at most half of the free disk."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            for other in self.path.parent.iterdir():
                if other != self.path:
                    shutil.rmtree(other, ignore_errors=True)
            return (
                os.access(self.path.parent, os.W_OK) and size <= shutil.disk_usage(self.path.parent).free // 2
            )
        except OSError:
            return False

    def fill(self, write: Callable[[Path], None]) -> None:
        """Creates the folder atomically: `write` fills a temporary one, which is then renamed."""
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            write(draft)
            draft.rename(self.path)

    def locked(self) -> AbstractContextManager[object]:
        """Returns a file lock, so that one process builds the folder while others wait."""
        from filelock import FileLock

        self.path.parent.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path.parent.with_suffix(".lock"))
