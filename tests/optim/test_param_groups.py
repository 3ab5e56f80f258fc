"""A parameter group keeps its user's own keys, and refuses PyTorch's settings that dlcore lacks."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.optim.optimizer import Recipe
from tests.pytorch import torch
from tests.train.runs import X, Y

NAMES = ["SGD", "Adam", "AdamW", "RMSprop"]
OWN = {"lr_scale": 0.5, "name": "head", "layers": (1, 2), "weight_decay_end": 0.4, "frozen": None}


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")


def weight():
    param = nn.Parameter([1.0])
    param.grad = dl.ones(1)
    return param


def own_keys(optimizer):
    return [
        {key: value for key, value in group.items() if key not in ("params", *optimizer.defaults)}
        for group in optimizer.param_groups
    ]


@pytest.mark.parametrize("name", NAMES)
def test_own_keys_are_kept_saved_and_loaded(name):
    kind = getattr(dl.optim, name)
    optimizer = kind([{"params": [weight()], **OWN}])
    optimizer.add_param_group({"params": [weight()], "lr_scale": 2})
    optimizer.param_groups[1]["later"] = [3]
    optimizer.step()
    other = kind([{"params": [weight()], "stale": 1}, {"params": [weight()]}])
    other.load_state_dict(optimizer.state_dict())
    assert own_keys(other) == own_keys(optimizer) == [OWN, {"lr_scale": 2, "later": [3]}]
    assert other.param_groups[1]["later"] is not optimizer.param_groups[1]["later"]


def test_own_keys_go_through_a_checkpoint(tmp_path):
    class CountAndStop(dl.callbacks.Callback):
        def on_step_end(self, trainer, loss):
            (group,) = trainer.optimizer.param_groups
            group["steps"] = group.get("steps", 0) + 1

        def on_epoch_end(self, trainer, metrics):
            raise KeyboardInterrupt

    for _ in range(3):
        dl.manual_seed(0)
        model = nn.Linear(4, 3)
        more = {"mask": dl.ones(3), "table": np.arange(2.0), "scale": np.float32(2)}
        optimizer = dl.optim.SGD([{"params": model.parameters(), **OWN, **more}])
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, callbacks=[CountAndStop()])
        with pytest.raises(KeyboardInterrupt):
            trainer.fit((X, Y), epochs=5, run_dir=tmp_path, resume=True)
    (found,) = own_keys(optimizer)
    assert isinstance(found["mask"], dl.Tensor)
    assert (found.pop("mask").tolist(), found.pop("table").tolist()) == ([1, 1, 1], [0, 1])
    assert found == OWN | {"scale": 2, "steps": 3}


def test_a_recipe_follows_an_own_key_that_changes():
    def update(param, grad, step, lr):
        return [param - lr * grad]

    class Scaled(dl.optim.Optimizer):
        def recipe(self, group, lr):
            return Recipe(update, (), [lr * group.get("lr_scale", 1)])

    param = weight()
    optimizer = Scaled([param], {"lr": 1.0})
    for entries in ({}, {"lr_scale": 0.5, "table": np.ones(2)}, {"lr_scale": 0.25, "table": np.ones(2)}):
        optimizer.param_groups[0].update(entries)
        optimizer.step()
    assert param.item() == 1 - 1.75


@pytest.mark.parametrize(
    ("key", "meant"),
    [("weight_deacy", "weight_decay"), ("LR", "lr"), ("beta", "betas"), ("learningrate", "lr")],
)
def test_a_near_miss_is_refused(key, meant):
    with pytest.raises(UsageError, match=f"to be '{meant}', .* got '{key}'"):
        dl.optim.Adam([{"params": [weight()], key: 0.1}])


def their_optimizer(name):
    return getattr(torch.optim, name)([torch.ones(1)])


LACKING = [
    (name, key, not default)
    for name in NAMES
    for key, default in their_optimizer(name).defaults.items()
    if key not in getattr(dl.optim, name)([dl.ones(1, device="numpy")]).defaults
]


@pytest.mark.parametrize(("name", "key", "value"), LACKING)
def test_a_setting_that_only_pytorch_has_is_never_ignored(name, key, value):
    kind, param, refusal = getattr(dl.optim, name), weight(), f"expected {key} to be {not value}"
    with pytest.raises(UsageError, match=refusal):
        kind([{"params": [param], key: value}])

    optimizer, saved = kind([{"params": [param], key: not value}]), their_optimizer(name).state_dict()
    saved["param_groups"][0] |= {key: value, "lr": 0.5}
    if key in ("foreach", "fused", "capturable") or (name, key) == ("AdamW", "decoupled_weight_decay"):
        optimizer.load_state_dict(saved)  # In PyTorch too, the results do not depend on the saved value.
        assert key not in optimizer.param_groups[0]
    else:
        with pytest.raises(UsageError, match=refusal):
            optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0]["lr"] != 0.5

    optimizer.step()
    before, optimizer.param_groups[0][key] = param.item(), value
    with pytest.raises(UsageError, match=refusal):
        optimizer.step()
    assert param.item() == before
