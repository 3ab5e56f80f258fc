"""Datasets by name, from a server on loopback."""

import gzip
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import dlcore as dl
from dlcore.data import downloads
from dlcore.errors import FileError
from tests.data.files import IMAGES, LABELS, write_idx


@pytest.fixture
def site(tmp_path, cache, monkeypatch):
    """Publishes "mnist" on two mirrors, of which the first is empty."""
    requests, files = [], []
    for file, array in zip(downloads.PUBLISHED["mnist"].files, [IMAGES, LABELS] * 2, strict=True):
        packed = write_idx(tmp_path / "second" / file.name, array).read_bytes()
        sums = hashlib.sha256(packed).hexdigest(), hashlib.md5(gzip.decompress(packed)).hexdigest()
        files.append(downloads.File(file.name, *sums))

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *outcome):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        mirrors = tuple(f"http://127.0.0.1:{server.server_port}/{name}/" for name in ("first", "second"))
        monkeypatch.setitem(downloads.PUBLISHED, "mnist", downloads.Publication(mirrors, tuple(files)))
        monkeypatch.setenv("DLCORE_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield SimpleNamespace(
            requests=requests, served=tmp_path / "second", kept=cache / "datasets" / "mnist"
        )
        server.shutdown()


def test_a_dataset_is_downloaded_once_with_a_bar(site, capsys):
    for _ in range(2):
        train, test = dl.data.load("mnist")
        assert (train.arrays()[0][:, 0] == IMAGES).all() and len(test) == 30
        assert len(site.requests) == 8
    assert "100%" in capsys.readouterr().err


def test_a_damaged_copy_is_replaced(site):
    dl.data.load("mnist")
    (site.kept / "train-labels-idx1-ubyte.gz").write_bytes(b"cut")
    assert dl.data.load("mnist")[0].targets.tolist() == LABELS.tolist()


def test_a_file_that_fails_its_checksum_is_not_kept(site):
    write_idx(site.served / "train-images-idx3-ubyte.gz", IMAGES[::-1])
    with pytest.raises(
        FileError, match=r"first/ answered 404; .*second/ sent a file that fails its checksum"
    ):
        dl.data.load("mnist")
    assert not list(site.kept.iterdir())


def test_offline_the_message_says_where_to_put_the_files(site, monkeypatch):
    monkeypatch.setenv("DLCORE_OFFLINE", "1")
    with pytest.raises(FileError) as refusal:
        dl.data.load("mnist")
    assert f"put them in {site.kept}" in str(refusal.value)
    site.kept.mkdir(parents=True)
    for path in site.served.iterdir():  # As a browser leaves them.
        (site.kept / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    assert len(dl.data.load("mnist")[0]) == 30 and not site.requests
