"""Replacing a file in one step."""

import os
import shutil
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

_TEMPORARY = ".dlcore-{}.tmp"


def remove_leftovers(folder: Path) -> None:
    """Removes what killed writers left. Call it only where nobody else is writing."""
    for path in folder.glob(_TEMPORARY.format("*")):
        path.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file such that after an error, a kill or a power cut it holds the old or the new content.

    As with `open(path, "wb")`, an existing file keeps its permissions, and a read-only one is refused.
    """
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced by a file.
            path.write_bytes(content)
        else:
            _replace(path.resolve(), content)  # Writes through a link.
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # The name that the caller knows.


def _status_if_present(target: Path) -> os.stat_result | None:
    """Opens the file for writing, since a rename alone would ignore that it is read-only."""
    try:
        os.close(os.open(target, os.O_WRONLY))
    except FileNotFoundError:
        return None
    return target.stat()


def _copy_permissions(target: Path, old: os.stat_result, temporary: Path) -> None:
    """Gives `temporary` the group, mode, access control list and owner of `target`, where that is allowed."""
    with suppress(OSError):
        os.chown(temporary, -1, old.st_gid)
    if temporary.stat().st_gid == old.st_gid:
        shutil.copystat(target, temporary)
    else:  # The group's bits now apply to other users, who get only what both group and others had.
        common = old.st_mode & (old.st_mode >> 3) & stat.S_IRWXO
        temporary.chmod(old.st_mode & stat.S_IRWXU | common << 3 | common)
    with suppress(OSError):
        os.chown(temporary, old.st_uid, -1)


def _replace(target: Path, content: bytes) -> None:
    old = _status_if_present(target)
    mode = 0o666 if old is None else old.st_mode & stat.S_IRWXU  # Private until it has the target's group.
    temporary = target.with_name(_TEMPORARY.format(os.urandom(8).hex()))
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
            if old is not None and os.name == "posix":
                with suppress(PermissionError):  # File systems without modes, such as FAT, refuse this.
                    _copy_permissions(target, old, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        if os.path.exists(temporary):
            temporary.unlink()
    if os.name == "posix":  # The new name is part of the folder, which Windows cannot open.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
