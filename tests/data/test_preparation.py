"""A model remembers how its data was prepared, and is never given data that was prepared otherwise."""

import copy
import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.data import Preparation, image_folder, read_inputs, read_table
from dlcore.data.preparation import Column
from dlcore.errors import FileError, UsageError
from dlcore.storage import container, read_preparation
from tests.data.files import write_photos, write_table

pytestmark = pytest.mark.filterwarnings("ignore::dlcore.data.DataWarning")


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")


def table(path, rows=range(40)):
    lines = [
        f"{'' if row % 7 == 0 else row**2 / 8},{'rare' if row == 5 else 'xyz'[row % 3]},{'ab'[row % 2]}\n"
        for row in rows
    ]
    return write_table(path, "size,colour,label\n" + "".join(lines))


def model_for(data):
    dl.manual_seed(0)
    width = int(np.prod(data[0][0].shape))
    return nn.Sequential(nn.Standardize(), nn.Flatten(), nn.Linear(width, len(data.classes)))


def trainer_for(model, **options):
    return dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), lr=0.01), **options)


def fitted(data, **options):
    trainer = trainer_for(model_for(data))
    trainer.fit(data, epochs=1, **options)
    return trainer


def test_a_saved_model_predicts_from_raw_rows(tmp_path, device):
    data = read_table(table(tmp_path / "t.csv"), "label")
    model = fitted(data).model
    dl.save(model, tmp_path / "m.safetensors")
    loaded = dl.load(tmp_path / "m.safetensors")
    assert loaded.preparation == data.preparation == read_preparation(tmp_path / "m.safetensors")
    new = read_inputs(
        write_table(tmp_path / "new.csv", "COLOUR;note;Size\ny;hello;0,125\nx;;\n"), like=loaded
    )
    np.testing.assert_allclose(loaded.predict(new), model.predict(data)[[1, 0]], rtol=1e-5)
    assert new.names == [f"{tmp_path / 'new.csv'} line {line}" for line in (2, 3)]
    assert dl.load(tmp_path / "m.safetensors", into=model_for(data)).preparation == data.preparation


@pytest.mark.parametrize("seed", range(4))
def test_only_the_training_part_is_fitted(tmp_path, seed):
    data = read_table(table(tmp_path / "t.csv"), "label")
    kept, held = data.split(0.5, seed)
    rows = [int(name.split()[-1]) - 2 for name in kept.names]
    size, colour = kept.preparation.columns
    assert size.fill == np.median([row**2 / 8 for row in rows if row % 7])
    assert ("rare" in colour.categories) == (5 in rows)
    assert held.preparation == kept.preparation
    assert held[0][0].shape == data[0][0].shape
    assert held.split(0.5)[0].preparation == kept.preparation

    inside, outside = trainer_for(model_for(data), seed=seed), trainer_for(model_for(data), seed=seed)
    inside.fit(data, epochs=2, validation=0.5)
    outside.fit(kept, epochs=2, validation=held)
    assert inside.model.preparation == kept.preparation != data.preparation
    np.testing.assert_equal(inside.model.state_dict(), outside.model.state_dict())
    np.testing.assert_array_equal(inside.model.predict(data)[rows], inside.model.predict(kept.arrays()[0]))
    assert inside.evaluate(data.split(0.5, seed)[1]) == outside.evaluate(held)


def test_a_test_part_follows_a_later_validation_split(tmp_path):
    train, test = read_table(table(tmp_path / "t.csv"), "label").split(0.25)
    trainer = fitted(train, validation=0.4)
    assert trainer.model.preparation != test.preparation
    again = read_table(
        table(tmp_path / "u.csv", [int(n.split()[-1]) - 2 for n in test.names]), like=trainer.model
    )
    assert trainer.evaluate(test) == trainer.evaluate(again)


def test_a_table_that_was_read_on_its_own_is_refused(tmp_path):
    trainer = fitted(read_table(table(tmp_path / "t.csv"), "label"))
    other, before = read_table(table(tmp_path / "u.csv", range(20)), "label"), trainer.model.state_dict()
    for use in (trainer.evaluate, trainer.model.predict, lambda data: trainer.fit(data, epochs=1)):
        with pytest.raises(UsageError, match=r"'size' has other fill values.*like=model"):
            use(other)
    np.testing.assert_equal(trainer.model.state_dict(), before)


def test_other_classes_and_sizes_are_refused(tmp_path):
    train = image_folder(write_photos(tmp_path / "train"))
    fewer = write_photos(tmp_path / "fewer", "ac")
    trainer = trainer_for(model_for(train))
    with pytest.raises(UsageError, match=r"classes are 'a', 'c', not 'a', 'b', 'c'.*like=train"):
        trainer.fit(train, epochs=1, validation=image_folder(fewer))
    assert trainer.model.preparation is None
    trainer.fit(train, epochs=1)
    with pytest.raises(UsageError, match="other targets than the model"):
        trainer.evaluate(image_folder(fewer))
    with pytest.raises(UsageError, match=r"its images are \(3, 8, 8\)"):
        trainer.model.predict(image_folder(fewer, 8))
    assert trainer.model.predict(image_folder(fewer)).shape == (8, 3)
    assert image_folder(fewer, like=trainer.model).targets.tolist() == [0] * 4 + [2] * 4


def test_a_new_head_learns_new_classes(tmp_path):
    dl.save(fitted(image_folder(write_photos(tmp_path / "old"))).model, tmp_path / "m.safetensors")
    model, new = (
        copy.deepcopy(dl.load(tmp_path / "m.safetensors")),
        write_photos(tmp_path / "new", "xyz", side=20),
    )
    with pytest.raises(FileError, match="class 'x', 'y', 'z', which the training data lacks"):
        image_folder(new, like=model)
    data = image_folder(new, like=model.preparation.inputs_only())
    with pytest.raises(UsageError, match="replace the model's last layer"):
        trainer_for(model).fit(data, epochs=1)
    model[-1] = nn.Linear(3 * 12 * 12, 3)
    assert image_folder(new, like=model).preparation == data.preparation
    trainer_for(model).fit(data, epochs=1)
    assert model.preparation.classes == ("x", "y", "z")


def test_pretrained_weights_bring_the_geometry_and_the_folder_its_classes(tmp_path):
    like = Preparation(
        "image", (3, 10, 10), "classify", classes=("a", "zebra"), interpolation="bicubic", crop=0.95
    )
    data = image_folder(write_photos(tmp_path), like=like)
    assert data.preparation == dataclasses.replace(like, classes=("a", "b", "c"))
    train, test = dl.data.load("fashion-mini", like=like)
    assert (test[0][0].shape, train.classes[train[0][1]], train[0][1]) == ((3, 28, 28), "Ankle boot", 9)
    np.testing.assert_array_equal(train[0][0][2], dl.data.load("fashion-mini")[0][0][0][0])


def test_a_checkpoint_brings_the_preparation(tmp_path):
    data = read_table(table(tmp_path / "t.csv"), "label")
    first = fitted(data, validation=0.5, run_dir=tmp_path / "run")
    (tmp_path / "run/model.safetensors").unlink()
    second = fitted(data, validation=0.5, run_dir=tmp_path / "run", resume=True)
    assert second.model.preparation == first.model.preparation != data.preparation
    assert dl.load(tmp_path / "run/model.safetensors").preparation == first.model.preparation


def test_a_layer_may_be_called_preparation(tmp_path):
    data = read_table(table(tmp_path / "t.csv"), "label")
    model = nn.Sequential()
    model.preparation = layer = model_for(data)
    trainer_for(model).fit(data, epochs=1)
    assert model.preparation is layer


def test_a_malformed_preparation_is_a_file_error(tmp_path):
    path, model = tmp_path / "m.safetensors", nn.Linear(2, 2)
    model.preparation = Preparation("image", (3, 8, 8))
    dl.save(model, path)
    arrays, description = container.read(path)
    description["preparation"]["input_shape"] = [3, 10**6, 10**6]
    container.write(path, arrays, description)
    with pytest.raises(FileError, match=r"preparation of the data is malformed.*sides up to 4096"):
        dl.load(path)


VALID = Preparation(
    "table", (3,), "classify", "y", ("a", "b"), (Column("n", fill=1.5), Column("c", "category", ("u", None)))
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.data(), JSON)
def test_any_field_with_any_value_is_accepted_or_refused_cleanly(data, value):
    fields = json.loads(json.dumps(VALID.to_json()))
    assert Preparation.from_json(fields) == VALID
    part = data.draw(st.sampled_from([fields, *fields["columns"]]))
    part[data.draw(st.sampled_from([*part, "other"]))] = value
    try:
        found = Preparation.from_json(fields)
    except UsageError:
        return
    assert hash(Preparation.from_json(json.loads(json.dumps(found.to_json(), allow_nan=False)))) == hash(
        found
    )
