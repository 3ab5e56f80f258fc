"""Photos and their folders."""

import struct
import tracemalloc
import zlib
from functools import partial
from threading import current_thread

import numpy as np
import pytest
import torch
from PIL import Image

import dlcore as dl
from dlcore import nn
from dlcore.data import DataWarning, image_folder, photos, read_image
from dlcore.errors import FileError
from tests.data.files import write_image, write_photos
from tests.pytorch import assert_identical

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, -1)])
def test_a_photo_is_upright(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_image(tmp_path / "a.png", np.rot90(PIXELS, turns), exif=exif)
    np.testing.assert_array_equal(read_image(path), PIXELS.transpose(2, 0, 1), strict=True)


def test_what_is_transparent_is_white(tmp_path):
    alpha = np.zeros((6, 8, 1), np.uint8)
    alpha[0] = 255
    found = read_image(write_image(tmp_path / "a.png", np.dstack([PIXELS, alpha])))
    assert (found[:, 1:] == 255).all() and (PIXELS[0] == found[:, 0].T).all()


def test_sixteen_bits_are_scaled(tmp_path):
    path = write_image(tmp_path / "a.png", np.array([[0, 256, 32768, 65535]], np.uint16))
    assert read_image(path)[:, 0].tolist() == [[0, 1, 128, 255]] * 3


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("CMYK", "a.jpg"),
        ("P", "a.gif"),
        ("RGB", "a.webp"),
        ("RGB", "a.bmp"),
        ("RGB", "a.tif"),
        ("RGB", "a.JPG"),
    ],
)
def test_formats_and_modes(tmp_path, mode, name):
    Image.new("RGB", (9, 7), (204, 51, 0)).convert(mode).save(tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name).mean((1, 2)), [204, 51, 0], atol=3)


def test_a_resize_is_antialiased_as_in_pytorch(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(96, 144, 3), dtype=np.uint8)
    whole = torch.from_numpy(noise).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(whole, (16, 24), mode="bilinear", antialias=True)[
        0, :, :, 4:20
    ]
    np.testing.assert_allclose(read_image(write_image(tmp_path / "a.png", noise), 16), expected, atol=1)


@pytest.mark.parametrize("side", [12_000, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    content = bytearray(write_image(tmp_path / "a.png", PIXELS).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match="more pixels than the limit of 134,217,728"):
            read_image(tmp_path / "a.png")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error")
def test_system_entries_are_skipped(tmp_path):
    clean = image_folder(write_photos(tmp_path))
    write_photos(tmp_path, [".ipynb_checkpoints", "__MACOSX"])
    for name in (".DS_Store", "a/._0.jpg", "a/Thumbs.db", "b/desktop.ini"):
        (tmp_path / name).write_bytes(b"\0\1")
    (tmp_path / "c/3.png").rename(tmp_path / "c/3.PNG")
    found = image_folder(tmp_path)
    assert found.classes == ["a", "b", "c"]
    np.testing.assert_array_equal(found.arrays()[0], clean.arrays()[0])


@pytest.mark.parametrize("place", ["memory", "cache", "files"])
def test_unreadable_photos_are_named_and_counted_before_training(tmp_path, keep_in, place):
    keep_in(place)
    folder = write_photos(tmp_path / "photos")
    (folder / "a/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (folder / "b/0.png").write_bytes((folder / "b/0.png").read_bytes()[:200])
    with pytest.warns(DataWarning, match=r"2 images cannot be read.*phone.HEIC.*0.png"):
        data = image_folder(folder)
    assert data.targets.tolist() == [0] * 4 + [1] * 3 + [2] * 4
    np.testing.assert_array_equal(data[4][0], read_image(folder / "b/1.png"))


def test_a_class_keeps_its_label_in_every_part(tmp_path):
    write_photos(tmp_path / "train", "abc")
    write_photos(tmp_path / "val", "ac")
    assert set(dl.data.load(tmp_path)[1].targets) == {0, 2}
    write_photos(tmp_path / "val", "d")
    with pytest.raises(FileError, match="the class 'd', which the training data lacks"):
        dl.data.load(tmp_path)


def test_numbered_classes_are_in_the_order_of_their_values(tmp_path):
    names = list(map(str, range(11)))
    assert image_folder(write_photos(tmp_path, names, count=1)).classes == names


def test_mixed_sizes_become_one(tmp_path):
    write_photos(tmp_path, "a", side=20)
    write_image(tmp_path / "b/wide.jpg", np.zeros((30, 300), np.uint8))
    assert image_folder(tmp_path).arrays()[0].shape == (5, 3, 64, 64)
    assert image_folder(tmp_path, (8, 12)).arrays()[0].shape == (5, 3, 8, 12)


@pytest.fixture
def decoded(monkeypatch):
    files, decode = [], photos.decode
    monkeypatch.setattr(photos, "decode", lambda file, *how: files.append(file) or decode(file, *how))
    return files


def test_training_is_the_same_wherever_the_pixels_are_kept(tmp_path, keep_in, decoded):
    def trained(place):
        keep_in(place)
        decoded.clear()
        dl.manual_seed(0)
        model = nn.Sequential(nn.Standardize(), nn.Flatten(), nn.Linear(432, 3))
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), 0.01))
        trainer.fit(image_folder(folder), epochs=3, batch_size=5, validation=0.25)
        return model.state_dict(), len(decoded)

    folder = write_photos(tmp_path / "photos")
    outcomes = [trained(place) for place in ("memory", "files", "cache", "cache")]
    for weights, _ in outcomes[1:]:
        assert_identical(weights, outcomes[0][0])
    in_memory, from_files, into_cache, from_cache = (count for _, count in outcomes)
    assert (in_memory, into_cache, from_cache) == (12, 12, 0) and from_files > 36


def test_the_cache_follows_a_changed_photo(tmp_path, keep_in):
    keep_in("cache")
    folder = write_photos(tmp_path / "photos")
    image_folder(folder)
    write_image(folder / "a/0.png", np.full((12, 12, 3), 7, np.uint8))
    assert (image_folder(folder)[0][0] == 7).all()


def test_photos_that_are_not_kept_are_read_ahead_on_other_threads(tmp_path, keep_in, monkeypatch):
    keep_in("files")
    data, readers, decode = image_folder(write_photos(tmp_path / "photos", count=10)), [], photos.decode
    monkeypatch.setattr(photos, "decode", lambda *how: readers.append(current_thread()) or decode(*how))
    model = nn.Sequential(nn.Standardize(100, 50), nn.Flatten(), nn.Linear(432, 3))
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), 0.01))
    for work in (partial(trainer.fit, epochs=1), trainer.evaluate, model.predict):
        readers.clear()
        work(data, batch_size=2)
        assert len(readers) >= 30 and readers.count(current_thread()) <= 4
