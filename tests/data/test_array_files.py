"""NPY and NPZ files, and CIFAR's batches."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib import format as npy

import dlcore as dl
from dlcore.errors import Error, FileError
from tests.data.files import IMAGES, LABELS, idx_bytes, write_split


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_with_two_parts(tmp_path, save):
    save(tmp_path / "a.npz", x_train=IMAGES, y_train=LABELS, test_images=IMAGES[:4], test_labels=LABELS[:4])
    train, test = dl.data.load(tmp_path / "a.npz")
    np.testing.assert_array_equal(train.arrays()[0], IMAGES[:, None], strict=True)
    assert train.classes == ["0", "1", "2"] and test.targets.tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize("place", ["memory", "files"])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8")])
def test_two_files_in_any_layout(tmp_path, keep_in, place, form):
    keep_in(place)
    x = np.random.default_rng(0).random((30, 5), np.float32)
    np.save(tmp_path / "x.npy", form(x))
    np.save(tmp_path / "y.npy", x.sum(1))
    train, test = dl.data.load(tmp_path / "x.npy")
    assert test is None and train.preparation.task == "regress"
    np.testing.assert_array_equal(train[7][0], x[7])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_objects_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([Trap()]), y=LABELS[:1])
    with pytest.raises(FileError, match="never unpickled"):
        dl.data.load(tmp_path / "a.npz")
    (tmp_path / "data_batch_1").touch()
    with pytest.raises(FileError, match="pickles, which are never loaded"):
        dl.data.load(tmp_path)


def test_a_false_size_allocates_nothing(tmp_path):
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**7)})
    (tmp_path / "x.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    for name in ("x.npy", "a.npz"):
        with pytest.raises(FileError, match="it is cut short: it declares"):
            dl.data.load(tmp_path / name)


def write_cifar(folder):
    records = np.random.default_rng(0).integers(10, size=(6, 2, 3073), dtype=np.uint8)
    names = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
    for name, batch in zip(names, records, strict=True):
        batch.tofile(folder / name)
    return records


def test_cifar(tmp_path):
    records = write_cifar(tmp_path)
    train, test = dl.data.load(tmp_path)
    assert (len(train), len(test), train.classes[3]) == (10, 2, "cat")
    image, label = train[3]
    assert label == records[1, 1, 0] and image[2, 5, 7] == records[1, 1, 1 + 2048 + 5 * 32 + 7]
    (tmp_path / "test_batch.bin").write_bytes(b"\0" * 3000)
    with pytest.raises(FileError, match=r"records of 3,073 bytes in .*test_batch.bin, got 3,000"):
        dl.data.load(tmp_path)


def _packed(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


SOUND = {
    "a.npz": _packed(np.savez, x=IMAGES[:3, :2, :2], y=LABELS[:3]),
    "x.npy": _packed(np.save, IMAGES[:, :2, :2]),
    "train-images-idx3-ubyte": idx_bytes(IMAGES[:, :1, :1]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SOUND)
@settings(max_examples=120)
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), max_size=3))
def test_any_damage_gives_data_or_a_message(tmp_path, name, edits):
    content, is_idx = SOUND[name], "idx" in name
    for share, length, piece in edits:
        start = int(share * len(content))
        content = content[:start] + piece + content[start + length :]
    write_split(tmp_path, "train") if is_idx else np.save(tmp_path / "y.npy", LABELS)
    (tmp_path / name).write_bytes(content)
    try:
        train, _ = dl.data.load(tmp_path if is_idx else tmp_path / name)
    except Error as error:
        assert edits and tmp_path.name in str(error)
    else:
        assert len(train) == len(train.targets) > 0
