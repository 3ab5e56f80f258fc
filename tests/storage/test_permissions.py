"""An atomic write treats an existing file's permissions as `open` does."""

import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import dlcore as dl
from dlcore.atomic import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX's")
IS_ROOT = os.name == "posix" and os.geteuid() == 0
needs_root = pytest.mark.skipif(not IS_ROOT, reason="only root can give a file to another user")
USER, GROUP = 54321, 54322


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def path():
    """An existing file, in a folder that any user can write to."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        Path(folder, "file").write_bytes(b"old")
        yield Path(folder, "file")


@contextmanager
def as_ordinary_user():
    user = os.geteuid()
    os.seteuid(user or USER)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755], ids=oct)
def test_saving_keeps_the_mode(path, mode):
    path.chmod(mode)
    os.utime(path, (0, 0))
    dl.save(dl.nn.ReLU(), path)
    assert mode_of(path) == mode and path.stat().st_mtime > 0
    assert isinstance(dl.load(path, "numpy"), dl.nn.ReLU)


def test_a_new_file_gets_the_mode_that_open_gives(path):
    write_atomically(path.with_name("new"), b"new")
    assert mode_of(path.with_name("new")) == mode_of(path)


def test_the_temporary_file_is_private_from_its_creation(path, monkeypatch):
    def watched_open(name, flags, mode=0o777):
        descriptor = real_open(name, flags, mode)
        if flags & os.O_CREAT:
            modes.append(mode_of(Path(name)))
        return descriptor

    real_open, modes = os.open, []
    path.chmod(0o640)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", watched_open)
        write_atomically(path, b"new")
    assert modes == [0o600]


def test_a_read_only_file_is_refused(path):
    path.chmod(0o444)
    with as_ordinary_user(), pytest.raises(PermissionError, match="file"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


@needs_root
def test_the_owner_and_the_group_are_kept(path):
    os.chown(path, USER, GROUP)
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (USER, GROUP)


@needs_root
def test_a_group_that_cannot_be_kept_passes_its_access_to_no_other(path):
    os.chown(path, USER, GROUP)
    path.chmod(0o660)
    with as_ordinary_user():
        write_atomically(path, b"new")
    assert path.stat().st_gid != GROUP and mode_of(path) == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(tmp_path / "pipe", b"new")
        assert reader.read() == b"new"
