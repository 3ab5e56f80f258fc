"""Downloads well-known datasets into the cache."""

import gzip
import hashlib
import logging
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from dlcore.backends.cache import cache_root
from dlcore.errors import FileError

_SECONDS_TO_WAIT, _MAX_BYTES = 20, 2**28


class File(NamedTuple):
    name: str
    sha256: str
    unpacked_md5: str | None = None  # Browsers unpack what they fetch, and distributions pack it again.


class Publication(NamedTuple):
    mirrors: tuple[str, ...]
    files: tuple[File, ...]


_TRAIN_IMAGES, _TRAIN_LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"
_TEST_IMAGES, _TEST_LABELS = "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"
PUBLISHED = {
    "mnist": Publication(
        (
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ),
        (
            File(
                _TRAIN_IMAGES,
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
                "6bbc9ace898e44ae57da46a324031adb",
            ),
            File(
                _TRAIN_LABELS,
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
                "a25bea736e30d166cdddb491f175f624",
            ),
            File(
                _TEST_IMAGES,
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
                "2646ac647ad5339dbf082846283269ea",
            ),
            File(
                _TEST_LABELS,
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
                "27ae3e4e09519cfbb04c329615203637",
            ),
        ),
    ),
    "fashion-mnist": Publication(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        (
            File(
                _TRAIN_IMAGES,
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
                "f4a8712d7a061bf5bd6d2ca38dc4d50a",
            ),
            File(
                _TRAIN_LABELS,
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
                "9018921c3c673c538a1fc5bad174d6f9",
            ),
            File(
                _TEST_IMAGES,
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
                "8181f5470baa50b63fa0f6fddb340f0a",
            ),
            File(
                _TEST_LABELS,
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
                "15d484375f8d13e6eb1aabb0c3f46965",
            ),
        ),
    ),
    "cifar10": Publication(
        ("https://www.cs.toronto.edu/~kriz/",),
        (File("cifar-10-binary.tar.gz", "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),),
    ),
}


def fetch(name: str) -> Path:
    """Downloads a dataset unless it is cached, verifies its checksums, and returns its folder."""
    folder, (mirrors, files) = cache_root() / "datasets" / name, PUBLISHED[name]
    for file in files:
        if _is_in_place(folder, file):
            continue
        problems = ["the copy that is there fails its checksum"] if (folder / file.name).exists() else []
        if os.environ.get("DLCORE_OFFLINE", "0") not in ("", "0"):
            problems.append("DLCORE_OFFLINE is set")
        else:
            for mirror in mirrors:
                problems.append(_download(mirror, file, folder))
                if not problems[-1]:
                    break
        if problems[-1]:
            raise FileError(
                f"cannot download {file.name} for {name}: {'; '.join(problems)}. On another machine, "
                f"fetch {', '.join(file.name for file in files)} from {mirrors[0]}, and put "
                f"{'them' if len(files) > 1 else 'it'} in {folder}. DLCORE_CACHE_DIR moves that folder"
            )
    return folder


def _is_in_place(folder: Path, file: File) -> bool:
    path = folder / file.name
    try:
        if path.exists():
            with open(path, "rb") as packed:
                if hashlib.file_digest(packed, "sha256").hexdigest() == file.sha256:
                    return True
        with gzip.open(path) if path.exists() else open(path.with_suffix(""), "rb") as unpacked:
            return (
                hashlib.md5(unpacked.read(_MAX_BYTES), usedforsecurity=False).hexdigest() == file.unpacked_md5
            )
    except (OSError, EOFError, zlib.error):
        return False


def _download(mirror: str, file: File, folder: Path) -> str:
    """Downloads and verifies one file. Returns what went wrong, or "" on success."""
    import pooch
    import requests

    pooch.get_logger().setLevel(logging.WARNING)
    progress = _Progress(file.name)
    try:
        downloader = pooch.HTTPDownloader(progress, chunk_size=2**16, timeout=_SECONDS_TO_WAIT)
        pooch.retrieve(mirror + file.name, f"sha256:{file.sha256}", file.name, folder, downloader=downloader)
    except ValueError:
        return f"{mirror} sent a file that fails its checksum"
    except requests.HTTPError as error:
        return f"{mirror} answered {getattr(error.response, 'status_code', error)}"
    except requests.RequestException as error:
        return f"{mirror} did not deliver it ({type(error).__name__})"
    except OSError as error:
        return f"it cannot be written ({error})"
    finally:
        progress.close()
    return ""


class _Progress:
    """A progress bar for pooch, which also stops a download that grows too large."""

    def __init__(self, name: str) -> None:
        self.name, self.total, self._received = name, 0, 0
        self._bar: Any = None

    def update(self, count: int) -> None:
        from tqdm import tqdm

        if self._bar is None:
            self._bar = tqdm(
                total=self.total or None, desc=self.name, unit="B", unit_scale=True, mininterval=0.5
            )
        self._bar.update(min(count, self.total - self._bar.n) if self.total else count)
        self._received += count
        if self._received > _MAX_BYTES:
            raise ValueError(self.name)

    def reset(self) -> None:
        self._received = 0

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
