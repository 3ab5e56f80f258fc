"""`predict` in batches gives what one call gives, or refuses."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from tests.pytorch import assert_close, cases, normal


class Ending(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layer, self.ending = nn.Linear(3, 4), ending

    def forward(self, x):
        return self.ending(self.layer(x))


BY_SAMPLE = {
    "plain": lambda y: y,
    "squeezed": lambda y: y[:, :1].squeeze(),
    "rows of each sample": lambda y: y.reshape(-1, 2),
    "flat": lambda y: y.flatten(),
    "integers": lambda y: y.reshape(-1, 2).argmax(1),
    "a pair": lambda y: (y, y.sum(1)),
}
OTHERWISE = {
    "transposed": lambda y: y.transpose(0, 1),
    "concatenated": lambda y: dl.cat([y, -y]),
    "stacked": lambda y: dl.stack([y, -y]),
    "layers first": lambda y: y[None],
    "time-major rows": lambda y: y.transpose(0, 1).reshape(-1, 1),
    "pairwise": lambda y: y @ y.transpose(0, 1),
    "a mean": lambda y: y.mean(0),
    "a constant beside it": lambda y: (y, dl.ones(4, 3)),
}
SIZES = [(8, 4), (10, 4), (9, 4), (6, 2), (3, 1)]


@pytest.mark.parametrize(**cases(BY_SAMPLE))
def test_outputs_that_follow_the_samples_are_joined(case, device):
    model = Ending(case)
    for total, batch_size in SIZES if device == "numpy" else SIZES[:2]:
        found, expected = (model.predict(normal(total, 3), size) for size in (batch_size, total))
        assert_close(*(np.column_stack(x) if isinstance(x, tuple) else x for x in (found, expected)))


@pytest.mark.parametrize(**cases(OTHERWISE))
def test_others_are_refused_with_the_way_out(case, device):
    model = Ending(case)
    for total, batch_size in SIZES if device == "numpy" else SIZES[:2]:
        with pytest.raises(UsageError, match=f"dimension 0.*batch_size={total}"):
            model.predict(normal(total, 3), batch_size)


def test_the_check_leaves_a_models_state_alone(device):
    class Counting(Ending):
        def forward(self, x):
            self.samples += len(x)
            return super().forward(x)

    model = Counting(BY_SAMPLE["flat"])
    model.samples = 0
    model.predict(normal(8, 3), 4)
    assert model.samples == 8


def test_a_model_that_takes_one_batch_size_still_predicts(device):
    def ending(y):
        assert len(y) == 4
        return y.sum(1)

    assert Ending(ending).predict(normal(8, 3), 4).shape == (8,)
