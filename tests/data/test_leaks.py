"""With random labels, remembering the training part gains nothing on the held-out part."""

import numpy as np
import pytest
from PIL import Image

import dlcore as dl
from dlcore import nn
from dlcore.data import Dataset, load, read_table
from dlcore.data.groups import seen_in_training
from dlcore.errors import UsageError
from tests.cli.files import write_rows

pytestmark = pytest.mark.filterwarnings("ignore::dlcore.data.DataWarning")

PEOPLE, VISITS = 200, 6
ROWS = PEOPLE * VISITS
_rng = np.random.default_rng(0)
PERSON = _rng.permutation(np.repeat(np.arange(PEOPLE), VISITS))
LABEL = _rng.choice(["ill", "well"], PEOPLE)[PERSON]
NOISE = _rng.standard_normal((4, ROWS)).round(4)
TRAITS = _rng.standard_normal((4, PEOPLE)).round(4)[:, PERSON]
CODES = _rng.integers(4, size=(8, PEOPLE))[:, PERSON]
SCRAMBLED = _rng.permutation(10**5)


def text(prefix, numbers):
    return [f"{prefix}{number}" for number in numbers]


def numbered(prefix, columns):
    return {f"{prefix}{place}": column for place, column in enumerate(columns)}


def table(path, columns, y=LABEL, /, **options):
    write_rows(path, [*columns, "y"], zip(*columns.values(), y, strict=True))
    return read_table(path, "y", **options)


def inputs(data):
    return [column.name for column in data.preparation.columns]


def shared_people(data, people=PERSON):
    kept, held = ({people[int(name.split()[-1]) - 2] for name in part.names} for part in data.split(0.2, 0))
    assert len(held) / len(set(people)) > 0.1 and kept
    return kept & held


ARRANGEMENTS = {
    "text ID": {"patient_id": text("P", PERSON), "x": NOISE[0]},
    "whole ID": {"PatientID": PERSON, "x": NOISE[0]},
    "float ID": {"subject": PERSON + 1000.0, "x": NOISE[0]},
    "ID too long for a float": {"user_id": 10**18 + PERSON, "x": NOISE[0]},
    "innocent text": {"ref": text("r", PERSON), "x": NOISE[0]},
    "innocent whole number": {"batch": SCRAMBLED[PERSON], "x": NOISE[0]},
    "innocent count": {"n": PERSON, "x": NOISE[0]},
    "innocent float": {"weight": TRAITS[0], "x": NOISE[0]},
    "leading zeros": {"file": [f"{n:05}" for n in PERSON], "x": NOISE[0]},
    "date of birth": {"born": np.datetime64("1950-01-01") + SCRAMBLED[PERSON] // 5, "x": NOISE[0]},
    "ID over two texts": {"ward": text("w", PERSON // 14), "bed": text("b", PERSON % 14), "x": NOISE[0]},
    "ID over two numbers": {"site": PERSON // 100, "n": PERSON % 100, "x": NOISE[0]},
    "ID over three columns": {
        "a": text("a", PERSON // 36),
        "b": PERSON // 6 % 6,
        "c": PERSON % 6,
        "x": NOISE[0],
    },
    "traits and no ID": numbered("t", TRAITS) | numbered("x", NOISE),
    "categories and a visit": numbered("c", (text("v", c) for c in CODES)) | {"visit": SCRAMBLED[:ROWS] % 6},
    "copies": numbered("t", TRAITS),
    "copies of categories": numbered("c", (text("v", c) for c in CODES)),
    "copies with row IDs": {"id": range(ROWS)} | numbered("t", TRAITS),
    "copies with a time stamp": {"at": 1_700_000_000 + SCRAMBLED[:ROWS]} | numbered("t", TRAITS),
    "copies with jitter": numbered("t", TRAITS + 0.003 * NOISE),
}


@pytest.mark.parametrize("task", ["classify", "regress"])
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_no_person_is_on_both_sides(tmp_path, name, task):
    y = LABEL if task == "classify" else np.random.default_rng(1).lognormal(size=PEOPLE)[PERSON]
    assert not shared_people(table(tmp_path / "t.csv", ARRANGEMENTS[name], y))


@pytest.mark.parametrize("name", ["text ID", "whole ID", "float ID", "innocent text", "leading zeros"])
def test_a_repeating_id_is_no_input_even_if_labels_vary_a_little(tmp_path, name):
    data = table(tmp_path / "t.csv", ARRANGEMENTS[name], np.where(NOISE[1] > 1.4, "ill", LABEL))
    assert inputs(data) == ["x"] and not shared_people(data)


@pytest.mark.parametrize("options", [{"ignore": ["patient_id"]}, {"columns": ["x"]}])
def test_an_id_that_is_left_out_still_groups(tmp_path, options):
    assert not shared_people(table(tmp_path / "t.csv", ARRANGEMENTS["text ID"], **options))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("people", "visits"), [(30, 30), (25, 4), (30, 2)])
def test_an_id_over_two_columns_is_found_in_a_small_table(tmp_path, people, visits, seed):
    person = np.repeat(np.arange(people), visits)
    columns = {"a": text("a", person // 5), "b": person % 5, "x": NOISE[0, : len(person)]}
    y = np.random.default_rng(seed).choice(["ill", "well"], people)[person]
    assert not shared_people(table(tmp_path / "t.csv", columns, y), person)


def test_a_group_can_be_named(tmp_path):
    columns, y = {"town": text("t", PERSON % 12), "x": NOISE[0]}, NOISE[1]
    assert shared_people(table(tmp_path / "t.csv", columns, y), PERSON % 12)
    data = table(tmp_path / "t.csv", columns, y, group="town")
    assert inputs(data) == ["x"] and not shared_people(data, PERSON % 12)
    with pytest.raises(UsageError, match="at least two groups"):
        table(tmp_path / "t.csv", columns | {"town": ["Aix"] * ROWS}, y, group="town").split(0.2)


def test_ids_that_link_all_rows_still_give_a_split(tmp_path):
    data = table(
        tmp_path / "t.csv", {"user_id": PERSON, "film_id": SCRAMBLED[:ROWS] % 50, "x": NOISE[0]}, NOISE[1]
    )
    assert not shared_people(data) and "'film_id' may be on both sides" in data.notes[-1]


REAL_INPUTS = {
    "a town that decides": ({"town": text("t", PERSON % 40)}, np.array(list("aabab") * 8)[PERSON % 40]),
    "a product's effect": ({"product_id": PERSON % 40}, TRAITS[0][PERSON % 40] + NOISE[1]),
    "any category's effect": ({"c": text("c", PERSON % 30)}, TRAITS[0][PERSON % 30] + 0.6 * NOISE[1]),
    "an age": ({"age": 20 + PERSON % 60}, np.where(PERSON % 60 > 30, "old", "young")),
    "a sum": ({"a": PERSON % 10, "b": PERSON // 20}, PERSON % 10 + PERSON // 20 + 0.5),
    "an index": ({"uv index": PERSON % 30}, NOISE[1]),
}


@pytest.mark.parametrize("name", REAL_INPUTS)
def test_a_real_input_with_repeats_stays_and_groups_nothing(tmp_path, name):
    columns, y = REAL_INPUTS[name]
    data = table(tmp_path / "t.csv", columns | {"x": NOISE[0]}, y)
    assert inputs(data) == [*columns, "x"] and len(set(data.groups)) == ROWS


@pytest.mark.parametrize("width", [2, 3])
def test_rows_that_repeat_by_nature_are_no_copies(tmp_path, width):
    codes = np.random.default_rng(0).integers(4, size=(width, 600))
    data = table(tmp_path / "t.csv", numbered("c", (text("v", c) for c in codes)), codes[0] + codes[1] > 3)
    kept, held = data.split(0.2)
    assert len(held) == 120 and not seen_in_training(kept, held).any()


@pytest.mark.parametrize(
    ("name", "cells", "y"),
    [
        ("alive", np.where(NOISE[1] > 0, "yes", "no"), (NOISE[1] > 0) * 1),
        ("code", np.where(NOISE[2] > 1.5, "", (PERSON % 3 * 7).astype(str)), text("c", PERSON % 3)),
        ("amount", NOISE[1], NOISE[1]),
        ("log y", NOISE[1], np.exp(NOISE[1])),
    ],
    ids=["names", "codes with gaps", "the same numbers", "a logarithm"],
)
def test_the_target_under_other_names_is_left_out(tmp_path, name, cells, y):
    data = table(tmp_path / "t.csv", {name: cells, "x": NOISE[0]}, y)
    assert inputs(data) == ["x"] and any("is the target under other names" in note for note in data.notes)
    assert inputs(table(tmp_path / "t.csv", {name: cells}, y, columns=[name])) == [name]


def test_a_datasets_own_groups_hold_in_every_split():
    data = Dataset(PERSON[:, None], (LABEL == "ill") * 1, ["well", "ill"], groups=text("P", PERSON))
    rest, test = data.split(0.2, 0)
    parts = [set(part.inputs[:, 0]) for part in (*rest.split(0.25, 0), test)]
    assert sum(map(len, parts)) == PEOPLE and len(test) == 0.2 * ROWS
    assert test.targets.mean() == pytest.approx(data.targets.mean(), abs=0.03)


def test_groups_of_unequal_sizes_keep_the_classes_in_proportion():
    groups = np.repeat(np.arange(300), np.where(np.arange(300) % 2, 1, np.arange(300) % 9 + 1))
    data = Dataset(groups, groups % 2, "ab", groups=groups)
    for seed in range(5):
        np.testing.assert_allclose(
            np.bincount(data.split(0.2, seed)[1].targets), np.bincount(groups % 2) / 5, atol=6
        )


def test_classes_of_one_repeated_photo_are_split_with_a_warning(tmp_path):
    for number in range(10):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        picture(number % 2, 6).save(folder / f"{number}.png")
    with pytest.warns(dl.data.DataWarning, match="a score says nothing"):
        assert dl.data.image_folder(tmp_path).split(0.2)[1].targets.tolist() == [0, 1]


def test_a_trainers_validation_part_keeps_to_the_groups(tmp_path, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    data = table(tmp_path / "t.csv", ARRANGEMENTS["ID over two texts"])
    dl.manual_seed(0)
    model = nn.Sequential(nn.Linear(len(data[0][0]), 128), nn.ReLU(), nn.Linear(128, 2))
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.Adam(model.parameters(), 0.02))
    last = trainer.fit(data, epochs=15, validation=0.2)[-1]
    assert last["accuracy"] > 0.95 and last["val_accuracy"] < 0.7


@pytest.mark.parametrize("shape", [(4,), (200,), (1, 5, 5)])
def test_copies_in_arrays_stay_together(tmp_path, shape):
    x = np.random.default_rng(0).random((PEOPLE, *shape), np.float32)[PERSON]
    np.savez(tmp_path / "a.npz", x=x, y=LABEL)
    kept, held = ({x.tobytes() for x, _ in part} for part in load(tmp_path / "a.npz")[0].split(0.2))
    assert not kept & held


def picture(seed, grain):
    specks = np.random.default_rng(seed).integers(256, size=(grain, grain, 3), dtype=np.uint8)
    return Image.fromarray(specks).resize((48, 48), Image.Resampling.BICUBIC)


COPIES = {
    "renamed": lambda image, path: image.save(f"{path}.png"),
    "JPEG": lambda image, path: image.save(f"{path}.jpg", quality=60),
    "smaller": lambda image, path: image.resize((30, 30)).save(f"{path}.png"),
    "larger JPEG": lambda image, path: image.resize((100, 100)).save(f"{path}.jpg"),
}


@pytest.mark.parametrize("grain", [6, 48])
def test_copies_of_a_photo_stay_together(tmp_path, grain):
    for number in range(40):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        picture(number, grain).save(folder / f"{number}-.png")
        for name, save in COPIES.items():
            save(picture(number, grain), folder / f"{number}-{name}")
    data = dl.data.image_folder(tmp_path, 32)
    originals = [name.replace("\\", "/").rpartition("/")[2].split("-")[0] for name in data.names]
    assert len(set(data.groups)) == len(set(zip(data.groups, originals, strict=True))) == 40


@pytest.mark.parametrize("each", [4, 60])
def test_photos_that_only_look_alike_are_no_copies(tmp_path, each):
    rng = np.random.default_rng(0)
    for number in range(2 * each):
        pixels = rng.integers(100, 120, size=(32, 32), dtype=np.uint8)
        pixels[:, :8] = 255 * (number % 2)
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    assert len(set(dl.data.image_folder(tmp_path).groups)) == 2 * each
