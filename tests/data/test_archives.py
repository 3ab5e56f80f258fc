"""An archive gives its folder's data, and writes nowhere else."""

import gzip
import io
import shutil
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest

import dlcore as dl
from dlcore.data import archives
from dlcore.errors import FileError
from tests.data.files import write_photos

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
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
    monkeypatch.setattr(archives, "MAX_MEMBERS", 0)
    with pytest.raises(FileError, match="more members than the limit"):
        dl.data.load(tar_of(tmp_path, "a"))
    assert not [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_a_download_that_was_cut_short(tmp_path):
    write_photos(tmp_path / "photos")
    packed = tmp_path / shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, "photos")
    packed.write_bytes(packed.read_bytes()[:3000])
    with pytest.raises(FileError, match="cannot unpack"):
        dl.data.load(packed)


HUGE = 16 << 20


def header(kind=tarfile.REGTYPE, size=0, patches=()):
    """One raw header block. `patches` are (position, bytes) to write over it."""
    member = tarfile.TarInfo("a")
    member.type, member.size = kind, size
    block = bytearray(member.tobuf(tarfile.GNU_FORMAT))
    for position, content in (*patches, (148, b" " * 8)):
        block[position : position + len(content)] = content
    block[148:155] = b"%06o\0" % sum(block)
    return bytes(block)


def with_data(kind, content):
    return header(kind, len(content)) + content + bytes(-len(content) % 512)


def pax(records, kind=tarfile.XHDTYPE):
    lines = [f" {key}={value}\n" for key, value in records.items()]
    return with_data(kind, "".join(f"{len(line) + 8:08}{line}" for line in lines).encode())


def old_sparse_map():
    extension = (b"%011o\0" % 1 * 42 + b"\1").ljust(512, b"\0")
    return header(tarfile.GNUTYPE_SPARSE, patches=[(482, b"\1")]) + extension * (HUGE // 512)


def new_sparse_map():
    version = pax({"GNU.sparse.major": 1, "GNU.sparse.minor": 0})
    return version + with_data(tarfile.REGTYPE, b"%d\n" % (HUGE // 8) + b"999\n" * (HUGE // 4))


OVERSIZED_HEADERS = {
    "PAX": lambda: pax({"comment": "a" * HUGE}) + header(),
    "global PAX": lambda: pax({"comment": "a" * HUGE}, tarfile.XGLTYPE) + header(),
    "long name": lambda: with_data(tarfile.GNUTYPE_LONGNAME, b"a" * HUGE) + header(),
    "long link": lambda: with_data(tarfile.GNUTYPE_LONGLINK, b"a" * HUGE) + header(),
    "after a small header": lambda: pax({"a": 1}) + pax({"comment": "a" * HUGE}) + header(),
    "in a later member": lambda: header() + pax({"comment": "a" * HUGE}) + header(),
    "negative size": lambda: header(tarfile.GNUTYPE_LONGNAME, -1024) + bytes(HUGE),
    "chain": lambda: with_data(tarfile.GNUTYPE_LONGNAME, b"a" * 60_000) * 280 + header(),
    "growing global records": lambda: b"".join(
        pax({f"{n}.{key}": "" for key in range(200)}, tarfile.XGLTYPE) + header(tarfile.DIRTYPE)
        for n in range(100)
    ),
    "old sparse map": old_sparse_map,
    "new sparse map": new_sparse_map,
}


def refusal_and_peak_memory(path, content):
    (path / "a.tgz").write_bytes(gzip.compress(content + bytes(1024), 1))
    archives.unpacked(tar_of(path, "imports what is needed"))
    tracemalloc.start()
    try:
        with pytest.raises(FileError) as caught:
            archives.unpacked(path / "a.tgz")
        return str(caught.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", OVERSIZED_HEADERS)
def test_oversized_headers_are_refused_unread(tmp_path, kind):
    message, peak = refusal_and_peak_memory(tmp_path, OVERSIZED_HEADERS[kind]())
    assert "headers are longer than the limit" in message or kind == "negative size"
    assert peak < HUGE // 8


def test_many_long_headers_count_as_content_and_are_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", HUGE // 2)
    monkeypatch.setattr(archives, "MAX_EXPANSION", 10)
    member = with_data(tarfile.GNUTYPE_LONGNAME, b"a" * 60_000) + header(tarfile.DIRTYPE)
    message, peak = refusal_and_peak_memory(tmp_path, member * 280)
    assert "times its size" in message and peak < HUGE // 8


def test_data_beyond_a_members_declared_size_is_not_skipped_over(tmp_path):
    message, _ = refusal_and_peak_memory(tmp_path, with_data(tarfile.GNUTYPE_SPARSE, bytes(HUGE)))
    assert "does not have the size that its header declares" in message


@pytest.mark.parametrize("style", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_and_large_files_still_unpack(tmp_path, style):
    names, content = [f"{'é' * 100}/{'b' * 200}{n}" for n in range(100)], bytes(range(256)) * 400
    with tarfile.open(tmp_path / "a.tar", "w:gz", format=style, pax_headers={"comment": "a"}) as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    folder = archives.unpacked(tmp_path / "a.tar")
    assert all((folder / name).read_bytes() == content for name in names)
