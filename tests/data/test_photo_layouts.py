"""Photos as people lay them out give the real classes and pixels, or a message with the cause."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dlcore.data import DataWarning, image_folder, load, read_image, read_inputs
from dlcore.errors import FileError, UsageError
from tests.cli.files import write_rows
from tests.data.files import write_image, write_photos
from tests.tools import require_module

pytestmark = pytest.mark.filterwarnings("ignore::dlcore.data.DataWarning")


def write_flat(folder, names):
    for number, name in enumerate(names):
        write_image(folder / name, np.full((4, 4), number, np.uint8))


@pytest.mark.parametrize(
    ("train", "test", "unlabelled"),
    [
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("训练集", "测试集", None),
        ("train", "eval", "test1"),
        ("data/Training Set", "data/dev", "data/samples"),
        ("train/images", "val/images", "test"),
        ("train_2024", "test_2024", None),
    ],
)
def test_splits_are_not_classes(tmp_path, train, test, unlabelled):
    write_photos(tmp_path / train, "ab", count=3)
    write_photos(tmp_path / test, "ab", count=1)
    if unlabelled:
        write_flat(tmp_path / unlabelled, ["1.png"])
    parts = load(tmp_path)
    assert [(len(part), part.classes) for part in parts] == [(6, ["a", "b"]), (2, ["a", "b"])]
    assert not unlabelled or any(note.startswith("Left out") for note in parts[0].notes)


@pytest.mark.parametrize(
    ("folders", "classes"),
    [(("Lernen", "Prüfen"), "ab"), (("2023/2023", "2024/2024"), "ab")],
)
def test_siblings_with_the_same_folders_are_never_classes(tmp_path, folders, classes):
    for folder in folders:
        write_photos(tmp_path / folder, classes, count=1)
    with pytest.raises(FileError, match=r"each hold the folders .* train/CLASS and test/CLASS"):
        load(tmp_path)


@pytest.mark.parametrize("other", ["test1", "test", "val"])
def test_flat_splits_are_refused_by_their_layout(tmp_path, other):
    write_flat(tmp_path / "train", ["cat.0.png", "dog.0.png"])
    write_flat(tmp_path / other, ["1.png"])
    write_rows(tmp_path / "sampleSubmission.csv", ["id", "label"], [[1, 0]])
    with pytest.raises(FileError, match=r"train, but found none.*'cat.0.png'.*--labels"):
        load(tmp_path)


def test_a_train_may_be_a_class_and_a_class_may_have_a_folder(tmp_path):
    assert load(write_photos(tmp_path / "1", ["bus", "car", "train"]))[0].classes == ["bus", "car", "train"]
    assert load(write_photos(tmp_path / "2", ["a/images", "b/images"]))[0].classes == ["a", "b"]


@pytest.mark.parametrize(
    ("folder", "header", "spelling"),
    [
        ("images", ["filename", "label"], "{}.png"),
        ("images", ["id", "breed"], "{}"),
        (".", ["path", "class"], "C:\\photos\\{}.PNG"),
        ("train", ["image", "label"], "train/{}.png"),
        ("images", None, "{}.png"),
    ],
)
def test_a_table_of_labels_beside_the_photos(tmp_path, folder, header, spelling):
    write_flat(tmp_path / folder, [f"p{n}.png" for n in range(7)])
    rows = [[spelling.format(f"p{n}"), "ab"[n % 2]] for n in (5, 4, 3, 2, 1, 0, 9)]
    write_rows(tmp_path / "labels.csv", header or rows.pop(0), rows)
    data, test = load(tmp_path)
    assert (data.classes, test) == (["a", "b"], None)
    assert [(x[0, 0, 0], y) for x, y in data] == [(n, n % 2) for n in range(5, -1, -1)]
    assert "1 row" in "".join(data.notes) and "1 photo with no row" in data.notes[-1]


def test_labels_elsewhere_with_a_target_and_a_group(tmp_path):
    write_flat(tmp_path / "images", [f"{n}.png" for n in range(8)])
    rows = [[7 - n, f"{n}.png", n + 0.5, "xyzw"[n // 2]] for n in range(8)]
    write_rows(table := tmp_path / "meta.csv", ["", "file", "age", "farm"], rows)
    with pytest.raises(FileError, match="give the target"):
        load(tmp_path / "images", labels=table)
    data, _ = load(tmp_path / "images", labels=table, target="age", group="farm")
    assert [y - x[0, 0, 0] for x, y in data] == [0.5] * 8 and len(set(data.groups)) == 4
    write_rows(table, ["file", "label"], [["1.png", "a"], ["2.png", "a"], ["1.png", "b"]])
    with pytest.raises(FileError, match="one target on line 2 and another on line 4"):
        load(tmp_path / "images", labels=table)


def test_each_split_has_its_own_table_and_its_own_photos(tmp_path):
    write_flat(tmp_path / "train", ["1.png", "2.png"])
    write_flat(tmp_path / "test", ["2.png", "1.png"])
    for split in ("train", "test"):
        write_rows(tmp_path / f"{split}.csv", ["id", "label"], [[1, "a"], [2, "b"]])
    assert [[x[0, 0, 0] for x, _ in part] for part in load(tmp_path)] == [[0, 1], [1, 0]]
    write_rows(tmp_path / "test.csv", ["id"], [[1], [2]])
    assert load(tmp_path)[1] is None


@pytest.mark.parametrize(
    ("folders", "reason"),
    [
        ("plant/train/a,plant/train/b,plant/valid/a,plant/valid/b,test/test", "Give .*plant as the data"),
        ("PetImages/Cat,PetImages/Dog,samples", "Give .*PetImages as the data"),
        ("images/a,images/b,test", "Give .*images as the data"),
        ("sick,well,cells/sick,cells/well", "Give .*cells as the data"),
        ("images,masks", "what is stored"),
        *(
            (pair, "a training part and a test part")
            for pair in (
                *("train-jpg,test-jpg", "train_v2,test_v2", "train (1),test (1)", "DogsTrain,DogsTest"),
                *("trainval,test", "trainA,testA", "train_cats,test_cats", "train,test,other"),
            )
        ),
    ],
)
def test_wrappers_and_parts_are_refused_as_classes(tmp_path, folders, reason):
    for folder in folders.split(","):
        write_flat(tmp_path / folder, ["0.png"])
    with pytest.raises(FileError, match=reason):
        load(tmp_path)


@pytest.mark.parametrize(
    "folders",
    [
        "bus,crash test,train",
        "cat/100APPLE,cat/101APPLE,dog/100APPLE,dog/101APPLE",
        "cat/train,cat/test,dog/train,dog/test",
        "cat,dog/husky,dog/pug",
    ],
)
def test_classes_that_resemble_other_layouts(tmp_path, folders):
    data, _ = load(write_photos(tmp_path, folders.split(","), count=1))
    assert data.classes == sorted({folder.split("/")[0] for folder in folders.split(",")})


@pytest.mark.parametrize(
    ("folders", "column", "classes"),
    [
        (("images_part_1", "images_part_2"), "dx", "xy"),
        (("images", "masks"), "label", "xy"),
        (("monday", "tuesday"), "label", "xy"),
        (("flowers/a", "flowers/b"), "photographer", "ab"),
        (("a", "b", "a", "b"), "label", "ab"),
    ],
)
def test_a_table_or_the_folders_give_the_classes(tmp_path, folders, column, classes):
    for n in range(4):
        write_flat(tmp_path / folders[n * len(folders) // 4], [f"p{n}.png"])
    write_rows(tmp_path / "meta.csv", ["filename", column], [[f"p{n}.png", "xy"[n % 2]] for n in range(4)])
    assert load(tmp_path)[0].classes == list(classes)


@pytest.mark.parametrize(
    "header",
    ["file,class_id,split", "file,category_id,location", "file,class_id", "No,image,label", "n,id,y"],
)
def test_the_columns_of_a_table_of_many_numbered_classes(tmp_path, header):
    write_flat(tmp_path / "images", [f"{n + 1}.png" for n in range(44)])
    names, rows = header.split(","), []
    for row, n in enumerate(reversed(range(44))):
        cells = dict.fromkeys(("file", "image", "id"), n + 1) | dict.fromkeys(("No", "n"), row + 1)
        rows.append([(cells | {"split": "train", "location": n % 5}).get(name, n % 22) for name in names])
    write_rows(tmp_path / "labels.csv", names, rows)
    data, _ = load(tmp_path, **({"target": "y", "task": "classify"} if "y" in names else {}))
    assert len(data.classes) == 22 and all(x[0, 0, 0] % 22 == y for x, y in data)


def test_a_given_table_labels_the_photos_of_its_own_part(tmp_path):
    for split in ("train", "test"):
        write_flat(tmp_path / "root" / split, ["0.png", "1.png"])
    for name in ("root/labels.csv", "test_labels.csv", "answers.csv"):
        write_rows(tmp_path / name, ["id", "label"], [[0, "a"], [1, "b"]])
    data, _ = load(tmp_path / "root", labels=tmp_path / "test_labels.csv")
    assert data.names == [str(tmp_path / "root/test" / name) for name in ("0.png", "1.png")]
    with pytest.raises(FileError, match="give its folder too"):
        load(tmp_path / "root", labels=tmp_path / "answers.csv")


def test_a_table_beside_some_pictures_is_still_a_table(tmp_path):
    write_flat(tmp_path / "plots", ["1.png", "2.png"])
    write_rows(tmp_path / "data.csv", ["rooms", "y"], [[n % 3, n] for n in range(9)])
    assert load(tmp_path, target="y")[0].preparation.kind == "table"


def test_the_ways_to_resize(tmp_path):
    pixels = np.full((8, 32), 100, np.uint8)
    pixels[:, :8] = 200
    path = write_image(tmp_path / "a/0.png", pixels)
    crop, pad, stretch = (read_image(path, 8, resize=way)[0] for way in ("crop", "pad", "stretch"))
    assert (
        (crop == 100).all()
        and (stretch[:, 0] == 200).all()
        and pad[:, 0].tolist() == [0] * 3 + [200] * 2 + [0] * 3
    )
    data = image_folder(tmp_path, 8, resize="pad")
    np.testing.assert_array_equal(read_image(path, like=data)[0], pad)
    with pytest.raises(UsageError, match="the resize 'pad' that like brings"):
        image_folder(tmp_path, resize="crop", like=data)


def write_deep_colour_png(path, pixels):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


RAMP = np.arange(1024, dtype=np.uint16).reshape(32, 32)
DEEP = {
    "10 bits.tif": lambda path, x: write_image(path, x),
    "10 bits.png": lambda path, x: write_image(path, x),
    "thermal.tif": lambda path, x: write_image(path, x + 29_000),
    "float.tif": lambda path, x: write_image(path, x.astype(np.float32) / 1023 - 0.5),
    "colour.png": lambda path, x: write_deep_colour_png(path, np.dstack([x] * 3)),
    "colour.tif": lambda path, x: require_module("tifffile").imwrite(path, np.dstack([x] * 3)),
    "alpha.tif": lambda path, x: require_module("tifffile").imwrite(
        path, np.dstack([x, x, x, np.full_like(x, 1023)]), photometric="rgb"
    ),
    "packed.tif": lambda path, x: require_module("tifffile").imwrite(
        path, np.dstack([x] * 3), compression="zlib"
    ),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_images_keep_the_range_of_the_training_data(tmp_path, name):
    (tmp_path / "photos/a").mkdir(parents=True)
    DEEP[name](tmp_path / "photos/a" / name, RAMP)
    data = image_folder(tmp_path / "photos")
    np.testing.assert_allclose(data[0][0][1], RAMP / 1023 * 255, atol=0.501)
    DEEP[name](tmp_path / name, RAMP // 2)  # A dark image stays dark.
    np.testing.assert_allclose(read_image(tmp_path / name, like=data)[1], RAMP // 2 / 1023 * 255, atol=0.501)


def test_a_hot_pixel_does_not_take_the_range(tmp_path):
    write_image(tmp_path / "a/0.tif", np.where(RAMP == 500, 65535, RAMP).astype(np.uint16))
    assert len(np.unique(image_folder(tmp_path)[0][0])) == 256


def test_no_data_pixels_do_not_take_the_range(tmp_path):
    write_image(tmp_path / "a/0.tif", RAMP.astype(np.float32))
    write_image(tmp_path / "a/1.tif", np.where(RAMP < 64, np.float32(-9999), RAMP))
    assert image_folder(tmp_path).preparation.pixel_range == pytest.approx((0, 1023), abs=1)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_deep_colours_in_planes_are_refused(tmp_path, compression):
    (tmp_path / "a").mkdir()
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": compression}
    require_module("tifffile").imwrite(tmp_path / "a/0.tif", np.stack([RAMP] * 3), **options)
    with pytest.raises(FileError, match="separate planes"):
        image_folder(tmp_path)


def test_images_far_outside_the_training_range_are_named(tmp_path):
    write_image(tmp_path / "photos/a/usual.tif", RAMP)
    write_image(tmp_path / "bright.tif", RAMP * 64)
    data = image_folder(tmp_path / "photos")
    with pytest.warns(DataWarning, match=r"1 image, far outside the training range.*'bright.tif'"):
        read_inputs(tmp_path, like=data)


def test_heic(tmp_path):
    heif = require_module("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 48), (204, 51, 0))).save(tmp_path / "a.HEIC")
    np.testing.assert_allclose(read_image(tmp_path / "a.HEIC").mean((1, 2)), [204, 51, 0], atol=4)
