"""An archive gives its folder's data, and writes nowhere else."""

import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

import dlcore as dl
from dlcore.data import archives
from dlcore.errors import FileError
from tests.data.files import write_photos

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_of_a_folder(tmp_path, kind):
    folder = write_photos(tmp_path / "photos")
    train, _ = dl.data.load(shutil.make_archive(tmp_path / "packed", kind, tmp_path, "photos"))
    assert train.classes == ["a", "b", "c"]
    np.testing.assert_array_equal(train.arrays()[0], dl.data.image_folder(folder).arrays()[0])


def tar_of(path, name, **fields):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    with tarfile.open(path / "a.tar", "w") as archive:
        archive.addfile(member, io.BytesIO())
    return path / "a.tar"


def zip_of(path, name, content=b""):
    with zipfile.ZipFile(path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return path / "a.zip"


@pytest.mark.parametrize("pack", [tar_of, zip_of])
@pytest.mark.parametrize("name", ["../../../../../stray", "a/../../stray", "..\\stray", "{}/stray"])
def test_no_member_leaves_the_folder(tmp_path, pack, name):
    with pytest.raises(FileError, match="lies outside its folder"):
        dl.data.load(pack(tmp_path, name.format(tmp_path)))
    assert not list(tmp_path.rglob("*stray"))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_and_devices_are_refused(tmp_path, kind):
    with pytest.raises(FileError, match="is a link or a device"):
        dl.data.load(tar_of(tmp_path, "a", type=kind, linkname=str(tmp_path)))


def test_limits(tmp_path, cache, monkeypatch):
    with pytest.raises(FileError, match="deeper than the limit of 32"):
        dl.data.load(zip_of(tmp_path, "a/" * 40 + "b"))
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(FileError, match="past the limit of 200 times its size"):
        dl.data.load(zip_of(tmp_path, "zeros", bytes(4 << 20)))
    monkeypatch.setattr(archives, "MOST_MEMBERS", 0)
    with pytest.raises(FileError, match="more members than the limit"):
        dl.data.load(tar_of(tmp_path, "a"))
    assert not [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_a_download_that_was_cut_short(tmp_path):
    write_photos(tmp_path / "photos")
    packed = tmp_path / shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, "photos")
    packed.write_bytes(packed.read_bytes()[:3000])
    with pytest.raises(FileError, match="cannot unpack"):
        dl.data.load(packed)
