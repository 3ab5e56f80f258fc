import errno
import json
import os
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file

import dlcore as dl
from dlcore import nn
from dlcore.errors import FileError, UsageError
from dlcore.storage import container


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    dl.save(nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.25)), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_flipped_bit_anywhere_is_noticed(path):
    good = path.read_bytes()
    for place in range(len(good)):
        path.write_bytes(good[:place] + bytes([good[place] ^ (1 << place % 5)]) + good[place + 1 :])
        with pytest.raises(FileError, match=r"model\.safetensors"):
            dl.load(path)


@pytest.mark.parametrize("length", [0, 4, 100, -1])
def test_a_truncated_file_is_called_damaged(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(FileError, match="damaged"):
        dl.load(path)


def test_an_oversized_header_is_called_damaged(path):
    path.write_bytes(struct.pack("<Q", 2**60) + path.read_bytes()[8:])
    with pytest.raises(FileError, match="damaged"):
        dl.load(path)


def test_a_newer_format_is_refused(path):
    save_file({}, path, {"dlcore": json.dumps({"format": 99})})
    with pytest.raises(FileError, match=r"has format 99.*needs a newer dlcore"):
        dl.load(path)


def test_a_type_that_numpy_lacks_is_named(path):
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    with pytest.raises(FileError, match=r"'w' .* F8_E4M3"):
        dl.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "os.system"}, "no layer 'os.system'"),
        ({"settings": {"colour": 1}}, "Linear has no argument 'colour'"),
        ({"parameters": {"forward": "0.weight"}}, "would replace Linear.forward"),
        ({"parameters": {"weight": "absent"}}, "malformed"),
        ({"children": {"itself": 0}}, "malformed"),
        ({"buffers": 7}, "malformed"),
    ],
)
def test_a_false_description_is_refused(path, change, message):
    arrays, description = container.read(path)
    description["modules"][0] |= change
    container.write(path, arrays, description)
    with pytest.raises(FileError, match=message):
        dl.load(path)


def test_claimed_sizes_allocate_nothing(path):
    arrays, description = container.read(path)
    description["modules"][0]["settings"] |= {"in_features": 2**30, "out_features": 2**30}
    container.write(path, arrays, description)
    assert dl.load(path)[0].weight.shape == (2, 3)


def test_a_tree_that_sharing_makes_vast_is_refused(path):
    arrays, description = container.read(path)
    modules = description["modules"]
    for last in range(2, 60):
        modules.append(modules[last] | {"children": {"a": last, "b": last}})
    container.write(path, arrays, description)
    with pytest.raises(FileError, match="more than 100,000 modules"):
        dl.load(path)


def test_a_save_that_fails_halfway_leaves_the_earlier_file_alone(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*model\.safetensors"):
        dl.save(nn.Linear(1, 1), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_wrong_paths_and_arguments_are_named(path):
    with pytest.raises(FileNotFoundError, match=r"absent.*file"):
        dl.save(nn.ReLU(), path.parent / "absent" / "file")
    with pytest.raises(FileNotFoundError, match="absent"):
        dl.load(path.parent / "absent")
    with pytest.raises(UsageError, match=r"expected model to be a dlcore\.nn\.Module"):
        dl.save({"weight": np.ones(1)}, path)
    with pytest.raises(UsageError, match="expected into to be an instance"):
        dl.load(path, into=nn.Linear)
