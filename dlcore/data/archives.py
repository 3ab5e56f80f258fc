"""ZIP and tar archives, of which only plain files come out, and only inside a folder of our own."""

import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from dlcore.data.cache import Entry
from dlcore.data.folders import is_system_entry
from dlcore.errors import FileError

MOST_MEMBERS, MOST_EXPANSION, DEEPEST_PATH = 2_000_000, 200, 32
_ALWAYS_ALLOWED_BYTES, _LONGEST_HEADER = 2**28, 2**16
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any] | None  # None for a link or a device


class _TarHeader(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> "_TarHeader":
        """tarfile would read a long name of any declared size into memory."""
        header = super().frombuf(buf, encoding, errors)
        if header.size < 0 or (not header.isreg() and header.size > _LONGEST_HEADER):
            raise ValueError(f"a header declares {header.size:,} bytes")
        return header


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


@contextmanager
def _members(path: Path) -> Iterator[Iterator[_Member]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            listed = [member for member in archive.infolist() if not member.is_dir()]
            if any(
                member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in listed
            ):
                raise ValueError("it is not packed with deflate: unpack it, and give the folder")
            _check_totals(path, len(listed), sum(member.file_size for member in listed))
            yield (
                _Member(
                    m.filename,
                    m.file_size,
                    None if stat.S_ISLNK(m.external_attr >> 16) else partial(archive.open, m),
                )
                for m in listed
            )
    else:
        with tarfile.open(path, tarinfo=_TarHeader) as tar:
            yield (
                _Member(m.name + "/." * m.isdir(), m.size, partial(tar.extractfile, m) if m.isreg() else None)
                for m in tar
            )


def _check_totals(path: Path, count: int, size: int) -> None:
    if count > MOST_MEMBERS:
        raise ValueError(f"it has more members than the limit of {MOST_MEMBERS:,}")
    if size > _ALWAYS_ALLOWED_BYTES and size > MOST_EXPANSION * path.stat().st_size:
        raise ValueError(
            f"it unpacks to over {size - 1:,} bytes, past the limit of {MOST_EXPANSION} times its size"
        )


def _extract(path: Path, folder: Path) -> None:
    total, room = 0, shutil.disk_usage(folder).free // 2
    with _members(path) as members:
        for count, member in enumerate(members, 1):
            _check_totals(path, count, total := total + member.size + 512)
            if total > room:
                raise ValueError(f"it would take over half of the free disk in {folder.parents[2]}")
            parts = re.split(r"[/\\]", member.name)
            target = folder.joinpath(*parts)
            if not parts[0] or ".." in parts or folder not in (target, *target.parents):
                raise ValueError(f"its member {member.name!r:.200} lies outside its folder")
            if len(parts) > DEEPEST_PATH:
                raise ValueError(f"a member lies deeper than the limit of {DEEPEST_PATH} folders")
            if parts[-1] == "." or any(part != "." and is_system_entry(part) for part in parts):
                continue
            if member.open is None:
                raise ValueError(f"its member {member.name!r:.200} is a link or a device")
            target.parent.mkdir(parents=True, exist_ok=True)
            source: IO[bytes]
            with member.open() as source, open(target, "xb") as copy:
                shutil.copyfileobj(source, copy)


def unpacked(path: Path) -> Path:
    """A folder in the cache with the archive's files."""
    entry = Entry("archives", [path.resolve()], [path])
    try:
        with entry.locked():
            if not entry.path.is_dir():
                entry.make_room(0)
                entry.fill(partial(_extract, path))
    except (
        *(OSError, ValueError, EOFError, RuntimeError),
        *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    ) as error:
        raise FileError(f"cannot unpack {path}: {error}") from None
    return entry.path
