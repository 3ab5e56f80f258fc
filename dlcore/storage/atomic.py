"""Replacing a file in one step."""

import os
from pathlib import Path

_TEMPORARY = ".dlcore-{}.tmp"


def remove_leftovers(folder: Path) -> None:
    """Removes what killed writers left. Call it only where nobody else is writing."""
    for path in folder.glob(_TEMPORARY.format("*")):
        path.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever this is interrupted, by an error, a kill or a power cut, `path` holds the old or the new."""
    target = path.resolve()  # Writes through a link, as `open` would.
    temporary = target.with_name(_TEMPORARY.format(os.urandom(8).hex()))
    try:
        with open(temporary, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # The name that the caller knows.
    finally:
        if os.path.exists(temporary):
            temporary.unlink()
    if os.name == "posix":  # The new name is part of the folder, which Windows cannot open.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
