"""MNIST's format: two zero bytes, a type, a count of dimensions, their sizes, and big-endian data."""

import gzip
import struct
import zlib
from io import BufferedIOBase
from math import prod
from os import PathLike

import numpy as np

from dlcore.backends.host_memory import host_bytes_free
from dlcore.errors import FileError

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES, _ALWAYS_ALLOWED_BYTES = 2**20, 2**24


def read_idx(path: str | PathLike[str]) -> np.ndarray:
    """The array in an IDX file, in native byte order. The file may be gzipped, whatever its name."""
    with open(path, "rb") as file:
        try:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FileError(f"cannot read {path}: its gzip data is cut short or damaged ({error})") from None
        except ValueError as error:
            raise FileError(f"cannot read {path} as an IDX file: {error}") from None


def _parse(stream: BufferedIOBase) -> np.ndarray:
    magic = _read(stream, 4, "the header")
    if any(magic[:2]) or magic[2] not in _DTYPES:
        raise ValueError(f"it starts with {bytes(magic)!r}, not with two zero bytes and a known type")
    dtype, dimensions = np.dtype(_DTYPES[magic[2]]), magic[3]
    shape = struct.unpack(f">{dimensions}I", _read(stream, 4 * dimensions, "the list of sizes"))
    declared = f"the declared {dtype.name} array of shape {shape}"
    size = prod(shape) * dtype.itemsize
    if size > _ALWAYS_ALLOWED_BYTES and size > host_bytes_free() // 2:
        raise ValueError(
            f"it is cut short or too large: {declared} needs {size:,} bytes, over half of the free memory"
        )
    data = _read(stream, size, declared)
    if stream.read(1):  # Reading to the end also makes gzip verify its checksum.
        raise ValueError(f"it has more data after {declared}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read(stream: BufferedIOBase, count: int, purpose: str) -> bytearray:
    """Grows as bytes arrive, so that a false size in a header allocates nothing."""
    data = bytearray()
    while len(data) < count:
        chunk = stream.read(min(count - len(data), _CHUNK_BYTES))
        if not chunk:
            raise ValueError(f"it is cut short: {purpose} needs {count:,} bytes, and {len(data):,} are there")
        data += chunk
    return data
