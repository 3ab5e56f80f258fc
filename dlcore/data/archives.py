"""Unpacks ZIP and tar archives safely: only regular files, and only into a folder of the cache."""

import bz2
import gzip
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

from dlcore.data.cache import CacheEntry
from dlcore.data.folders import is_system_entry
from dlcore.errors import FileError

MAX_MEMBERS, MAX_EXPANSION, DEEPEST_PATH = 2_000_000, 200, 32
_ALWAYS_ALLOWED_BYTES, _LONGEST_HEADER = 2**28, 2**16
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_RECORD_BYTES = 128  # about what one parsed PAX record takes in memory, beyond its text
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\0|\x5d\0\0\x80": lzma.open,
}


class _Member(NamedTuple):
    name: str
    size: int  # with its header
    open: Callable[[], Any] | None  # None for a link or a device


class _BoundedStream:
    """A tar's decompressed bytes, with limits on what `tarfile` may read of them.

    `tarfile` reads long names, PAX records and sparse maps of any declared size into memory, and follows
    chains of them. Limiting the file object covers all of these, whatever its parser does inside.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.tell, self.seekable = file, file.tell, file.seekable
        self.header_room: int | None = _LONGEST_HEADER  # None while a member's data is read
        self.member_end = 0

    def read(self, size: int) -> bytes:
        if self.header_room is not None:
            if not 0 <= size <= self.header_room:
                raise ValueError(f"a member's headers are longer than the limit of {_LONGEST_HEADER:,} bytes")
            self.header_room -= size
        return self._file.read(size)

    def seek(self, position: int) -> int:
        """Seeks forward within a member. Going back could loop, and a long skip would evade the limits."""
        if position != self.tell() and not self.tell() < position <= self.member_end:
            raise ValueError("a member's data does not have the size that its header declares")
        return self._file.seek(position)


def _decompressed(path: Path) -> IO[bytes]:
    """Opens a tar by its first bytes, since a browser may decompress a download and keep its name."""
    with path.open("rb") as file:
        start = file.read(10)
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), open)
    return opener(path, "rb")


def _tar_members(tar: tarfile.TarFile, stream: _BoundedStream) -> Iterator[_Member]:
    while (member := tar.next()) is not None:
        tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
        if member.size < 0:
            raise ValueError(f"a header declares {member.size:,} bytes")
        header_bytes = _LONGEST_HEADER - (stream.header_room or 0)
        stream.header_room, stream.member_end = None, member.offset_data + member.size + tarfile.BLOCKSIZE
        opener = partial(tar.extractfile, member) if member.isreg() else None
        yield _Member(member.name + "/." * member.isdir(), member.size + header_bytes, opener)
        # Global PAX records are applied anew to every later member, so they count towards its headers.
        records = tar.pax_headers.items()
        stream.header_room = _LONGEST_HEADER - sum(_RECORD_BYTES + len(k) + len(v) for k, v in records)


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
                    m.file_size + tarfile.BLOCKSIZE,
                    None if stat.S_ISLNK(m.external_attr >> 16) else partial(archive.open, m),
                )
                for m in listed
            )
    else:
        with _decompressed(path) as file:
            stream: Any = _BoundedStream(file)
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                yield _tar_members(tar, stream)


def _check_totals(path: Path, count: int, size: int) -> None:
    if count > MAX_MEMBERS:
        raise ValueError(f"it has more members than the limit of {MAX_MEMBERS:,}")
    if size > _ALWAYS_ALLOWED_BYTES and size > MAX_EXPANSION * path.stat().st_size:
        raise ValueError(
            f"it unpacks to over {size - 1:,} bytes, past the limit of {MAX_EXPANSION} times its size"
        )


def _extract(path: Path, folder: Path) -> None:
    total, room = 0, shutil.disk_usage(folder).free // 2
    with _members(path) as members:
        for count, member in enumerate(members, 1):
            _check_totals(path, count, total := total + member.size)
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
    """Unpacks an archive into the cache, once, and returns the folder."""
    entry = CacheEntry("archives", [path.resolve()], [path])
    try:
        with entry.locked():
            if not entry.path.is_dir():
                entry.make_room(0)
                entry.fill(partial(_extract, path))
    except (
        *(OSError, ValueError, EOFError, RuntimeError, IndexError),
        *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    ) as error:
        raise FileError(f"cannot unpack {path}: {error}") from None
    return entry.path
