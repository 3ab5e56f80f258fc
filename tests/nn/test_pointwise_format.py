"""The names in a saved `Pointwise` layer keep the meaning that the release with format 1 gave them."""

import re

import pytest

import dlcore as dl
from dlcore import nn
from dlcore.nn import functional as F
from dlcore.nn.pointwise import RULES
from dlcore.ops import symbolic
from tests.pytorch import assert_close, normal
from tests.released import programs
from tests.released.test_released import FIXTURES

# What that release wrote for the operations that its saved model does not use.
OTHER_STEPS = {
    "nearest_whole(x)": dl.round,
    "deviation(x)": dl.sqrt,
}


def saved_steps():
    model = dl.load(FIXTURES / "every_layer.safetensors")
    return {name: layer.function for name, layer in model.named_children() if isinstance(layer, nn.Pointwise)}


def test_the_same_functions_are_still_written_as_the_same_text():
    written = {name: symbolic.as_text(getattr(programs, f"_{name}"), RULES) for name in saved_steps()}
    assert len(written) == 3 and written == saved_steps()


def test_the_table_has_every_name_of_that_release():
    names = set(re.findall(r"(\w+)\(", " ".join([*saved_steps().values(), *OTHER_STEPS])))
    assert len(names) == 43 and names <= set(RULES)


@pytest.mark.parametrize("steps", OTHER_STEPS)
def test_the_other_names_keep_their_meaning(steps):
    layer, x = nn.Pointwise(F.relu), dl.tensor(abs(normal(9)) * 3)
    layer.function = steps
    assert_close(layer(x), OTHER_STEPS[steps](x))
