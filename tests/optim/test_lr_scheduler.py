"""Every class in `optim.lr_scheduler` against its namesake in PyTorch."""

import inspect
from copy import deepcopy
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore.errors import UsageError
from dlcore.optim import lr_scheduler
from tests.pytorch import torch

# PyTorch warns of `step(epoch)`, and of a scheduler that steps before its optimizer.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES = [
    name
    for name, kind in vars(lr_scheduler).items()
    if isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler)
    if kind is not lr_scheduler.LRScheduler
]
MOST_ACTIONS = 30


class Decay:
    """A callable object, whose attributes are part of `LambdaLR`'s state."""

    def __init__(self):
        self.calls = 0

    def __call__(self, epoch):
        self.calls += 1
        return 1 / (epoch + self.calls)


def one_or_each(values):
    return values | st.lists(values, min_size=2, max_size=2)


def among(*values):
    return st.sampled_from(values)


# By argument name. A new scheduler is tested as soon as all its arguments have an entry here.
ARGUMENTS = {
    "lr_lambda": one_or_each(among(lambda epoch: min(1, epoch / 3), lambda epoch: 0.9**epoch, Decay())),
    "step_size": st.integers(1, 4),
    "gamma": among(0.1, 0.5, 0.9, 1.1),
    "milestones": st.lists(st.integers(0, 8), max_size=4),
    "T_max": st.integers(1, 9) | among(2.5, 4.0),
    "eta_min": among(0.0, 0.001),
    "max_lr": one_or_each(among(0.05, 1.0)),
    "total_steps": among(None, 37, 41),
    "epochs": among(6, 8),
    "steps_per_epoch": among(7, 9),
    "pct_start": among(0.0, 0.1, 0.3, 0.7),
    "anneal_strategy": among("cos", "linear"),
    "cycle_momentum": st.booleans(),
    "base_momentum": one_or_each(among(0.5, 0.8)),
    "max_momentum": one_or_each(among(0.85, 0.9)),
    "div_factor": among(2, 25.0),
    "final_div_factor": among(3, 1e4),
    "three_phase": st.booleans(),
    "mode": among("min", "max"),
    "factor": among(0.1, 0.5),
    "patience": st.integers(0, 2),
    "threshold": among(0, 1e-4, 0.3),
    "threshold_mode": among("rel", "abs"),
    "cooldown": st.integers(0, 2),
    "min_lr": one_or_each(among(0, 0.02, 0.2)),
    "eps": among(1e-8, 0.02),
}


def parameters(lib, name):
    return inspect.signature(getattr(lib.optim.lr_scheduler, name)).parameters


def schedulers(name):
    drawn = {key: ARGUMENTS[key] for key in parameters(dl, name) if key not in ("optimizer", "last_epoch")}
    return st.tuples(st.just(name), st.fixed_dictionaries(drawn))


ANY_SCHEDULER = st.one_of(*map(schedulers, NAMES))
WHICH, SCORES = st.integers(0, 2), among(-2.0, -1.0, 0.0, 1.0, 1.2, 2.0, 3.0, float("nan"))
ACTIONS = {
    "step": st.tuples(WHICH, SCORES),
    "step_all": st.tuples(SCORES),
    "jump": st.tuples(WHICH, SCORES, st.integers(0, 5)),
    "scale_rate": st.tuples(st.integers(0, 1), among(0.1, 0.5, 2)),
    "add": st.tuples(ANY_SCHEDULER),
    "reload": st.just(()),
    "resume_by_last_epoch": st.just(()),
}
STORIES = st.lists(
    among(*ACTIONS, *["step", "step_all"] * 4).flatmap(lambda name: st.tuples(st.just(name), ACTIONS[name])),
    min_size=10,
    max_size=MOST_ACTIONS,
)


class Script:
    """One optimizer with two groups and its schedulers, in either library."""

    def __init__(self, lib, optimizer_name):
        self.lib, self.optimizer_name, self.recipes, self.schedulers = lib, optimizer_name, [], []
        self.optimizer = self.new_optimizer()

    def new_optimizer(self):
        groups = [{"params": [self.lib.zeros(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.3)]
        return getattr(self.lib.optim, self.optimizer_name)(groups)

    def new_scheduler(self, name, arguments, **more):
        return getattr(self.lib.optim.lr_scheduler, name)(self.optimizer, **deepcopy(arguments), **more)

    def add(self, recipe):
        self.recipes.append(recipe)
        self.schedulers.append(self.new_scheduler(*recipe))

    def jump(self, which, score, epoch):
        scheduler = self.schedulers[which % len(self.schedulers)]
        takes_score = "metrics" in inspect.signature(scheduler.step).parameters
        scheduler.step(*[score] * takes_score, epoch)

    def step(self, which, score):
        self.jump(which, score, None)

    def step_all(self, score):
        for which in range(len(self.schedulers)):
            self.step(which, score)

    def scale_rate(self, group, factor):
        self.optimizer.param_groups[group]["lr"] *= factor

    def state(self):
        return deepcopy((self.optimizer.state_dict(), [each.state_dict() for each in self.schedulers]))

    def reload(self, state=None):
        optimizer_state, scheduler_states = state or self.state()
        self.optimizer = self.new_optimizer()
        self.schedulers = [self.new_scheduler(*recipe) for recipe in self.recipes]
        self.optimizer.load_state_dict(optimizer_state)
        for scheduler, saved in zip(self.schedulers, scheduler_states, strict=True):
            scheduler.load_state_dict(saved)

    def resume_by_last_epoch(self):
        for which, (name, arguments) in enumerate(self.recipes):
            if "last_epoch" in parameters(dl, name):
                last = self.schedulers[which].last_epoch - 1
                self.schedulers[which] = self.new_scheduler(name, arguments, last_epoch=last)


def assert_same(ours, theirs, path=""):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{path}/{key}")
    elif isinstance(theirs, list | tuple):
        assert_same(dict(enumerate(ours)), dict(enumerate(theirs)), path)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-9, abs=1e-15), path
    else:
        assert ours == theirs, path


def observed(script):
    """Leaves out the settings in which the two libraries' optimizers differ."""
    groups = [
        {key: value for key, value in group.items() if key.endswith(("lr", "momentum", "betas"))}
        for group in script.optimizer.param_groups
    ]
    return groups, [(each.get_last_lr(), each.state_dict()) for each in script.schedulers]


def has_valid_settings(script):
    """A cosine whose rate was cut below `eta_min` can turn negative, which dlcore's optimizers refuse."""
    return all(group["lr"] >= 0 for group in script.optimizer.param_groups)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(data=st.data(), optimizer=among("SGD", "Adam"), story=STORIES, from_pytorch=st.booleans())
def test_any_sequence_of_calls_gives_pytorchs_rates_and_state(name, data, optimizer, story, from_pytorch):
    ours, theirs = Script(dl, optimizer), Script(torch, optimizer)
    for action, arguments in [("add", [data.draw(schedulers(name))]), *story]:
        if action == "reload" and not has_valid_settings(theirs):
            continue
        getattr(ours, action)(*([theirs.state()] if action == "reload" and from_pytorch else arguments))
        getattr(theirs, action)(*arguments)
        assert_same(observed(ours), observed(theirs), action)


@pytest.mark.parametrize("name", [*NAMES, "LRScheduler"])
def test_the_signature_is_pytorchs(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in parameters(lib, name).values()] for lib in (dl, torch)
    )
    assert ours == theirs


def sgd(lib=dl):
    return lib.optim.SGD([lib.zeros(1, requires_grad=True)], lr=0.1)


def test_a_cosine_after_a_warm_up_starts_from_the_full_rate():
    optimizer, rates = sgd(), []
    warm_up = lr_scheduler.LambdaLR(optimizer, lambda epoch: min(1, epoch / 3))
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for epoch in range(5):
        (warm_up if epoch < 3 else cosine).step()
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates[2:] == pytest.approx([0.1, 0.0905, 0.0655], abs=1e-4)


@pytest.mark.parametrize("base", ["LRScheduler", "_LRScheduler"])
def test_a_subclass_written_for_pytorch(base):
    def story(lib):
        class Noam(getattr(lib.optim.lr_scheduler, base)):
            def __init__(self, optimizer, warm_up, last_epoch=-1):
                self.warm_up = warm_up
                super().__init__(optimizer, last_epoch)

            def get_lr(self):
                assert self._get_lr_called_within_step
                factor = min(self._step_count**-0.5, (self.last_epoch + 1) / self.warm_up)
                return [rate * factor for rate in self.base_lrs]

        scheduler = Noam(sgd(lib), 4)
        for epoch in range(8):
            if epoch == 5:
                scheduler = Noam(scheduler.optimizer, 4, last_epoch=epoch - 1)
            scheduler.step()
            yield scheduler.optimizer.param_groups[0]["lr"], scheduler.state_dict()

    assert_same(list(story(dl)), list(story(torch)))


def step_after_adding_a_group(make):
    scheduler = make(sgd())
    scheduler.optimizer.add_param_group({"params": [dl.zeros(1, requires_grad=True)]})
    scheduler.step()


MISTAKES = {
    "no 'initial_lr'": lambda: lr_scheduler.StepLR(sgd(), 2, last_epoch=3),
    "a dlcore optimizer": lambda: lr_scheduler.StepLR(sgd(torch), 2),
    "one for each of the 1 parameter groups": lambda: lr_scheduler.OneCycleLR(sgd(), [1, 2], 10),
    "lr_lambda to be a function": lambda: lr_scheduler.LambdaLR(sgd(), 0.5),
    "at most 10, got 11": lambda: lr_scheduler.OneCycleLR(sgd(), 1, 10).step(11),
    "anneal_strategy": lambda: lr_scheduler.OneCycleLR(sgd(), 1, 10, anneal_strategy="exp"),
    "after adding a group": lambda: step_after_adding_a_group(partial(lr_scheduler.LambdaLR, lr_lambda=abs)),
    "without 'max_lr'": lambda: step_after_adding_a_group(lambda o: lr_scheduler.OneCycleLR(o, 1, 10)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(UsageError, match=message):
        MISTAKES[message]()
