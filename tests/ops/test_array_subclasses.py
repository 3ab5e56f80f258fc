"""Masked arrays are refused wherever data comes in, and other subclasses of `ndarray` count as plain ones."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.nn import functional as F
from dlcore.nn.utils.rnn import pad_sequence
from dlcore.utils.data import DataLoader
from tests.pytorch import assert_identical, normal

X = normal(4, 4)


def model():
    dl.manual_seed(0)
    return nn.Linear(4, 4)


def trainer():
    layer = model()
    return dl.Trainer(layer, nn.MSELoss(), dl.optim.SGD(layer.parameters(), lr=0.1))


def rows(x):
    return [np.asarray(row).reshape(4) if isinstance(row, np.matrix) else row for row in x]


def assigned(x):
    target = dl.zeros(4, 4)
    target[:] = x
    return target


def loaded(x):
    layer = model()
    layer.load_state_dict({"weight": x}, strict=False)
    return layer.weight


def fitted(data):
    fitter = trainer()
    fitter.fit(data, epochs=1)
    return fitter.model.weight


DOORS = {
    "tensor": dl.tensor,
    "tensor of rows": lambda x: dl.tensor(rows(x)),
    "as_tensor": dl.as_tensor,
    "from_numpy": dl.from_numpy,
    "from_dlpack": dl.from_dlpack,
    "Parameter": nn.Parameter,
    "operand": lambda x: dl.tensor(X) * x,
    "function": dl.sum,
    "functional": F.relu,
    "copy_": lambda x: dl.zeros(4, 4).copy_(x),
    "assignment": assigned,
    "mask": lambda x: dl.tensor(X)[x > 0],
    "pad_sequence": lambda x: pad_sequence([x, x[:3]]),
    "DataLoader": lambda x: next(iter(DataLoader(rows(x), 4))),
    "module": lambda x: model()(x),
    "module by keyword": lambda x: model()(input=x),
    "loss": lambda x: nn.MSELoss()(dl.zeros(4, 4), x),
    "load_state_dict": loaded,
    "predict": lambda x: model().predict(x),
    "predict in batches": lambda x: model().predict(x, batch_size=3),
    "step": lambda x: trainer().step(x, X),
    "step's target": lambda x: trainer().step(X, x),
    "evaluate": lambda x: trainer().evaluate((x, X))["loss"],
    "fit": lambda x: fitted((x, X)),
    "fit on samples": lambda x: fitted(list(zip(rows(x), X, strict=True))),
}


@pytest.mark.parametrize("door", DOORS)
def test_masked_values_are_refused(door):
    with pytest.raises(UsageError, match=r"masked array.*\.filled\(value\)"):
        DOORS[door](np.ma.masked_array(X, np.eye(4, dtype=bool)))


def test_the_masked_constant_is_refused():
    for data in (np.ma.masked, [[1.0, np.ma.masked]]):
        with pytest.raises(UsageError, match="masked array"):
            dl.tensor(data)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("kind", [np.matrix, np.ma.masked_invalid])
@pytest.mark.parametrize("door", DOORS)
def test_a_subclass_that_hides_nothing_is_a_plain_array(door, kind):
    assert_identical(np.asarray(DOORS[door](kind(X))), np.asarray(DOORS[door](X)))


def test_standardize_refuses_masked_statistics():
    with pytest.raises(dl.Error, match="mask"):
        dl.nn.Standardize(np.ma.array([1.0, 2.0], mask=[0, 1]), [1.0, 1.0])
