"""A replay gives what calling the model gives, whatever has been patched, copied or named by the user."""

import copy
import functools
import gc
import weakref

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.compiler.jit import Jit
from dlcore.nn import functional as F
from dlcore.nn.guards import is_built_in
from tests.pytorch import assert_close, assert_identical, cases, normal, torch
from tests.train.runs import X, Y, built_in, everything, new_trainer, subclassed

pytestmark = pytest.mark.usefixtures("reference_device")


def called(model, x=X):
    with dl.no_grad():
        return model(dl.tensor(x))


def scaled(function, factors):
    """A patch that passes for dlcore's own, and whose result depends on more than its arguments."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * factors[0])


PATCHES = {
    "forward": (nn.Tanh, "forward"),
    "a container's forward": (nn.Sequential, "forward"),
    "__call__": (nn.Linear, "__call__"),
    "every __call__": (nn.Module, "__call__"),
    "a function": (F, "linear"),
    "a tensor's method": (dl.Tensor, "flatten"),
}


@pytest.mark.parametrize(**cases(PATCHES))
def test_code_that_is_patched_after_a_replay(case, monkeypatch):
    trainer = new_trainer(lambda lib: nn.Sequential(nn.Flatten(), *built_in(lib)).eval())
    model, factors = trainer.model, [2.0]

    def check():
        for _ in range(2):
            assert_close(model.predict(X), called(model))
            assert_close(trainer.evaluate((X, Y))["loss"], trainer.loss(called(model), Y))
        for _ in range(3):
            expected = trainer.loss(called(model), Y)
            assert_close(trainer.step(X, Y), expected)

    check()
    with monkeypatch.context() as patch:
        patch.setattr(*case, scaled(getattr(*case), factors))
        check()
        factors[0] = 0.5
        check()
    check()


def test_one_built_in_forward_in_place_of_another(monkeypatch):
    model = nn.Sequential(nn.ReLU())
    model.predict(X)
    monkeypatch.setattr(nn.ReLU, "forward", nn.Tanh.forward)
    assert_close(model.predict(X), np.tanh(X))


def test_edits_that_go_round_setattr():
    model, x = nn.Sequential(nn.LeakyReLU(0.5), nn.MaxPool2d(2)), normal(1, 1, 4, 4)
    model[1].kernel_size = [2, 2]
    for edit in (
        lambda: vars(model[0]).update(negative_slope=-3.0),
        lambda: model[1].kernel_size.__setitem__(0, 1),
        lambda: vars(model).update({"0": nn.Tanh()}),
    ):
        model.predict(x)
        edit()
        assert_close(model.predict(x), called(model, x))


@pytest.mark.parametrize("build", [built_in, subclassed])
def test_a_shallow_copy_with_a_new_head(build):
    model = build(dl).eval()
    model.predict(X)
    other = copy.copy(model)
    other[4] = nn.Linear(4, 3)
    for _ in range(2):
        for each in (model, other):
            assert_close(each.predict(X), called(each))


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_built_in_layers_are_recorded_once(name, monkeypatch):
    trainer, x = new_trainer(lambda lib: dl.models.BY_NAME[name]()), normal(2, 1, 28, 28)
    assert is_built_in(trainer.model)

    def work():
        trainer.model.predict(x)
        trainer.step(x, Y[:2])

    work(), work()
    monkeypatch.setattr(Jit, "run", None)
    work()


def test_guards_do_not_keep_a_model_alive():
    model = built_in(dl)
    model.predict(X)
    gc.disable()
    try:
        alive = weakref.ref(model), weakref.ref(model[0].weight)
        del model
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def names_that_pytorch_leaves_free():
    ours = {*dir(nn.Sequential), "_frozen", "_runner", "_device", "_state", "_training", "_preparation"}
    theirs = dir(torch.nn.Sequential())
    return sorted(
        name for name in ours.difference(theirs) if not name.startswith(("_dlcore_", "__", "_Ordered"))
    )


@pytest.mark.parametrize("name", names_that_pytorch_leaves_free())
def test_an_attribute_of_the_users_may_have_any_free_name(name, tmp_path):
    plain, named = new_trainer(subclassed), new_trainer(subclassed)
    for module in named.model.modules():
        setattr(module, name, "the user's")
    for trainer in (plain, named):
        trainer.model.to("numpy")
        trainer.fit((X, Y), epochs=2, run_dir=tmp_path / str(id(trainer)))
        dl.save(trainer.model, tmp_path / "model")
        dl.load(tmp_path / "model", into=trainer.model)
        with pytest.raises(dl.Error, match="Linear"):
            trainer.model(X[:, :2])
    assert_identical(everything(named), everything(plain))
    assert_identical(*(nn.Module.predict(trainer.model, X) for trainer in (named, plain)))
    assert repr(named.model) == repr(plain.model)
    assert dl.summary(named.model, (4,)) == dl.summary(plain.model, (4,))
    assert all(getattr(module, name) == "the user's" for module in named.model.modules())


@pytest.mark.parametrize("batch_first", [False, True])
def test_predict_gives_an_lstms_nested_outputs(batch_first):
    model, x = nn.LSTM(4, 3, batch_first=batch_first), normal(5, 2, 4)
    output, (h, c) = called(model, x)
    for _ in range(2):
        found, (found_h, found_c) = model.predict(x)
        for ours, expected in ((found, output), (found_h, h), (found_c, c)):
            assert_close(ours, expected)


@pytest.mark.parametrize("batch_size", [3, 4, 8])
def test_predict_joins_outputs_in_any_containers(batch_size):
    model = nn.Identity()
    model.forward = lambda x: {"a": x, "b": [None, (x * 2,)]}
    found = model.predict(X, batch_size)
    assert list(found) == ["a", "b"] and found["b"][0] is None
    assert_identical((found["a"], found["b"][1][0]), (X, X * 2))


@pytest.mark.parametrize(("output", "message"), [(None, "at least one tensor"), ((1.0,), "got float")])
def test_predict_refuses_what_is_no_tensor(output, message):
    model = nn.Identity()
    model.forward = lambda x: output
    with pytest.raises(dl.Error, match=message):
        model.predict(X)


def test_predict_follows_a_layer_that_changes_its_class():
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    model.predict(X), model.predict(X)
    model[1].__class__ = nn.Sigmoid
    assert_close(model.predict(X), called(model))
