import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from dlcore.data import read_idx
from dlcore.errors import FileError
from tests.data.files import IMAGES, TYPE_CODES, idx_bytes, write_idx

GOOD = idx_bytes(IMAGES)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("dtype", TYPE_CODES)
def test_reads_every_type_in_native_order(tmp_path, dtype, suffix):
    array = (np.arange(24).reshape(2, 3, 4) * 37.5 - 300).astype(np.int64).astype(dtype)
    got = read_idx(write_idx(tmp_path / f"array{suffix}", array))
    np.testing.assert_array_equal(got, array, strict=True)
    assert got.flags.writeable


def test_reads_bytes_written_out_by_hand(tmp_path):
    (tmp_path / "a").write_bytes(bytes.fromhex("00000b02 00000001 00000002 0102 fffe"))
    assert read_idx(tmp_path / "a").tolist() == [[258, -2]]


@pytest.mark.parametrize("shape", [(), (0,), (0, 28, 28)])
def test_reads_scalars_and_empty_arrays(tmp_path, shape):
    assert read_idx(write_idx(tmp_path / "a", np.ones(shape, np.uint8))).shape == shape


@pytest.mark.parametrize(
    ("name", "content"), [("a.gz", GOOD), ("a", gzip.compress(GOOD))], ids=["plain", "gzip"]
)
def test_compression_is_told_by_content(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    np.testing.assert_array_equal(read_idx(tmp_path / name), IMAGES)


DAMAGED = {
    "empty": (b"", "cut short: the header"),
    "web page": (b"<html>Not found</html>", "starts with b'<htm'"),
    "unknown type": (b"\0\0\x07\x01" + GOOD[4:], "a known type"),
    "short sizes": (GOOD[:9], "cut short: the list of sizes"),
    "short data": (GOOD[:-1], "needs 5,040 bytes, and 5,039 are there"),
    "extra data": (GOOD + b"\0", "more data after"),
    "short gzip": (gzip.compress(GOOD)[:-20], "gzip data is cut short or damaged"),
    "gzip checksum": (gzip.compress(GOOD)[:-8] + bytes(8), "gzip data is cut short or damaged"),
    "200 dimensions": (b"\0\0\x08\xc8" + bytes(800), "dimension"),
    "huge sizes": (struct.pack(">xxBB3I", 0x0E, 3, *[2**32 - 1] * 3) + bytes(10), "cut short"),
    "huge sizes, gzipped": (gzip.compress(struct.pack(">xxBB2I", 8, 2, 2**20, 2**12)), "cut short"),
    "gzip bomb": (gzip.compress(GOOD + bytes(2**25)), "more data after"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_damage_is_named_without_using_much_memory(tmp_path, case):
    content, message = DAMAGED[case]
    (tmp_path / "bad").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match=f"cannot read .*bad.*{message}"):
            read_idx(tmp_path / "bad")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
