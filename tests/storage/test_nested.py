import json
import math

import numpy as np

import dlcore as dl
from dlcore.storage import container, nested
from tests.pytorch import assert_identical


def test_nested_state_comes_back_as_it_was_through_strict_json(tmp_path):
    state = {
        "plain": [1, 0.1, "text", None, True, 2**70],
        "not finite": (math.inf, -math.inf, math.nan),
        "keys": {1: "number", (2, 3): "tuple", "$array": "reserved"},
        "a.b": np.arange(6).reshape(2, 3).T,
        "a": {"b": np.zeros(0, np.float32), "scalar": np.float32(0.1)},
    }
    arrays, encoded = nested.flatten(state | {"tensor": dl.tensor([1.5], device="numpy")})
    container.write(tmp_path / "state", arrays, json.loads(json.dumps(encoded, allow_nan=False)))
    loaded = nested.unflatten(*container.read(tmp_path / "state"))
    assert loaded.pop("tensor").tolist() == [1.5]
    assert_identical(loaded, state)
    assert (type(loaded["not finite"]), type(loaded["a"]["scalar"])) == (tuple, np.float32)
