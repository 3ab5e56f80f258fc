"""Compiling takes linear time, and is left out while it would not pay. What runs unfused is still a step."""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.backends import memory
from dlcore.backends.memory import Lifetime, plan_arena
from dlcore.compiler import admission
from dlcore.compiler.admission import Admission
from dlcore.compiler.bind import Compiled
from dlcore.errors import DivergenceError, OutOfMemoryError
from dlcore.nn import functional as F
from dlcore.nn.tree import placement_of
from tests.pytorch import assert_close, assert_identical, cases, normal
from tests.train import test_gradient_graph, test_never_stale
from tests.train.runs import Pair, X, Y, built_in, everything, new_trainer, sgd, subclassed
from tests.train.test_never_stale import with_forward


class Unrolled(nn.Module):
    def __init__(self):
        self.input, self.hidden, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)

    def states(self, x):
        states = [dl.zeros(len(x), 4)]
        for t in range(x.shape[1]):
            states.append((self.input(x[:, t]) + self.hidden(states[-1])).tanh())
        return states

    def forward(self, x):
        return self.head(self.states(x)[-1])


class Decaying(Unrolled):
    """Each step reads a value that follows from the weights alone, through all the steps before."""

    def forward(self, x):
        total, gate = 0, self.hidden.bias
        for _ in range(x.shape[1]):
            gate = (gate * 0.9).tanh()
            total = total + x[:, 0] * gate
        return self.head(total)


class EveryStep(Unrolled):
    def forward(self, x):
        return [self.head(state) for state in self.states(x)]


def sequences(length):
    return normal(8, length, 4)


@pytest.fixture
def compiled(monkeypatch):
    """The number of operations in each program that has been compiled."""
    sizes, compile_program = [], Compiled.__init__

    def counting(self, program, *arguments):
        sizes.append(len(program.ops))
        compile_program(self, program, *arguments)

    monkeypatch.setattr(Compiled, "__init__", counting)
    return sizes


@pytest.fixture
def on_numpy(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")


@pytest.fixture
def unfused(monkeypatch):
    monkeypatch.setattr(Admission, "admits", lambda *_: False)


@pytest.fixture
def impatient(monkeypatch):
    """The same policy on a small scale."""
    limits = {"FREE_SIZE": 400, "CAPACITY": 1000, "RUNS_PER_COMPILATION": 3, "RUNS_PER_EVICTION": 6}
    for name, limit in limits.items():
        monkeypatch.setattr(admission, name, limit)


# Which programs are compiled


def test_many_lengths_stop_being_compiled(on_numpy, compiled):
    trainer = new_trainer(lambda lib: Unrolled())
    batches = [sequences(length) for length in range(40, 70)]
    for _ in range(2):
        compiled.clear()
        for x in batches:
            trainer.step(x, Y)
            trainer.model.predict(x)
    assert sum(compiled) < 1000  # Only the first step's, which made the optimizer's state.


def test_a_structure_that_never_repeats_stops_being_compiled(on_numpy, compiled):
    def by_the_bits_of_the_count(lib, self, x):
        y = self.a(x)
        for bit in range(24):
            y = y.tanh() if self.calls >> bit % 8 & 1 else y.sigmoid()
        return y

    trainer = new_trainer(with_forward(by_the_bits_of_the_count))
    for _ in range(2):
        compiled.clear()
        for _ in range(100):
            trainer.step(X, Y)
    assert not compiled


class StochasticDepth(nn.Module):
    """Each step makes the same calls, on another half of the layers."""

    def __init__(self):
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(16))
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        for place in self.rng.permutation(16)[:8]:
            x = x + self.blocks[int(place)](x)
        return x


def test_ever_other_layers_of_one_shape_stop_being_compiled(on_numpy, impatient, compiled):
    trainer = new_trainer(lambda lib: StochasticDepth())
    for _ in range(2):
        compiled.clear()
        for _ in range(20):
            trainer.step(X, Y)
    assert not compiled


def test_an_unfused_step_names_the_layer_that_overflowed_this_time(on_numpy, unfused):
    trainer = new_trainer(lambda lib: StochasticDepth())
    for _ in range(10):
        trainer.step(X, Y)
    trainer.model.rng = np.random.default_rng(1)
    first = np.random.default_rng(1).permutation(16)[0]
    with pytest.raises(DivergenceError, match=f"'blocks.{first}.1.running_var' would"):
        trainer.step(X * 1e20, Y)


def test_a_long_program_is_compiled_once_it_has_repeated(on_numpy, impatient, compiled):
    trainer, x, seen = new_trainer(lambda lib: Unrolled()), sequences(10), []
    for _ in range(6):
        compiled.clear()
        trainer.step(x, Y)
        seen.append(max(compiled, default=0) > 150)
    assert seen == [False, False, True, False, False, False]


def admits(policy, fingerprint, size, runs=1):
    return policy.admits(fingerprint, lambda: (size, runs * size))


def test_work_on_large_tensors_is_compiled_at_once():
    policy = Admission(lambda: None)
    assert all(admits(policy, n, 5000, runs=admission.RUNS_PER_EVICTION) for n in range(20))


def test_programs_that_do_not_all_fit_seldom_displace_each_other():
    evictions = []
    policy, size, rounds = Admission(lambda: evictions.append(None)), admission.CAPACITY // 10, 3000
    for _ in range(rounds):
        admitted = [admits(policy, n, size) for n in range(30)]
    assert sum(admitted) == 10
    assert 0 < len(evictions) <= 20 * rounds / admission.RUNS_PER_EVICTION


def test_the_counts_are_bounded():
    policy = Admission(lambda: None)
    for n in range(20_000):
        admits(policy, n, 1000)
    assert len(json.dumps(policy.state())) < 100_000


def test_a_fingerprint_is_the_same_in_every_process(on_numpy):
    script = """
import numpy as np, dlcore as dl
model = dl.models.cnn()
trainer = dl.Trainer(model, dl.nn.CrossEntropyLoss(), dl.optim.Adam(model.parameters()), augment="flip")
trainer.step(np.ones((2, 1, 28, 28)), [0, 1])
print(trainer._steps.jit.admissions["training"].state())
"""
    run = partial(subprocess.check_output, [sys.executable, "-c", script])
    assert run(env=os.environ | {"PYTHONHASHSEED": "1"}) == run(env=os.environ | {"PYTHONHASHSEED": "2"})


@pytest.mark.parametrize("stop", [5, 17])
def test_a_resume_compiles_the_same_steps(stop, device, impatient, tmp_path, monkeypatch):
    class Truncating(Unrolled):
        def forward(self, x):
            return super().forward(x[:, : 1 + dl.rand(1).mul(4).long().item()])

    class Stop(dl.callbacks.Callback):
        def on_step_end(self, trainer, loss):
            if trainer._steps.done == stop and not stopped:
                stopped.append(stop)
                raise TimeoutError

    def fit(**options):
        trainer = new_trainer(lambda lib: Truncating(), callbacks=[Stop()])
        trainer.fit((sequences(4), Y), epochs=8, batch_size=2, **options)
        return everything(trainer)

    decisions, stopped, decide = [], [], Admission.admits
    monkeypatch.setattr(Admission, "admits", lambda *args: decisions.append(decide(*args)) or decisions[-1])
    with pytest.raises(TimeoutError):
        fit(run_dir=tmp_path)
    resumed, half = fit(run_dir=tmp_path, resume=True), len(decisions)
    assert_identical(resumed, fit())
    assert decisions[:half] == decisions[half:] and len(set(decisions)) == 2


# Steps that run unfused


@pytest.mark.parametrize(**cases(test_never_stale.FORWARDS | test_gradient_graph.FORWARDS))
def test_an_unfused_step_is_pytorchs(case, on_numpy, unfused):
    pair = Pair(with_forward(case))
    for _ in range(4):
        pair.step()
        pair.evaluate()


@pytest.mark.parametrize("build", [built_in, subclassed])
@pytest.mark.parametrize("options", [{"clip_norm": 0.1}, {"micro_batch_size": 4}], ids=str)
def test_unfused_and_fused_training_agree(build, options, device, monkeypatch):
    def fit():
        trainer = new_trainer(build, metrics=[dl.metrics.TopK(2)], **options)
        trainer.model[3].p = 0.25
        history = trainer.fit((X, Y), epochs=3, validation=(X, Y))
        return trainer.model.state_dict() | {name: x for name, x in history[-1].items() if name != "seconds"}

    fused = fit()
    monkeypatch.setattr(Admission, "admits", lambda *_: False)
    for name, value in fit().items():
        assert_close(value, fused[name], name)


def test_an_unfused_step_with_an_optimizers_own_step(on_numpy, unfused):
    def wrapped(lib, params):
        optimizer = sgd(lib, params)
        optimizer.step = partial(type(optimizer).step, optimizer)
        return optimizer

    Pair(built_in, optimizer=wrapped).step(times=3)


def reads_a_value(lib, self, x):
    y = self.a(x)
    return self.b(x * (y.sum().item() != 1)) + y


FAILURES = {
    "a bad label": (built_in, X, Y + 1, 0.1),
    "a bad sample": (built_in, np.where(X[3, 2] == X, np.inf, X), Y, 0.1),
    "a bad sample before a read": (with_forward(reads_a_value), np.where(X[3, 2] == X, np.nan, X), Y, 0.1),
    "a bad gradient": (with_forward(lambda lib, self, x: (self.a(x) * 0).sqrt()), X, Y, 0.1),
    "a statistic that overflows": (built_in, X * 1e20, Y, 0.1),
    "an update that overflows": (with_forward(lambda lib, self, x: self.a(x)), X * 100, Y, 1e38),
}


@pytest.mark.parametrize(**cases(FAILURES))
def test_an_unfused_step_fails_as_a_fused_one_does(case, device, monkeypatch):
    build, x, y, rate = case

    def failure():
        trainer = new_trainer(build)
        trainer.optimizer.param_groups[0]["lr"] = rate
        before = everything(trainer)
        with pytest.raises(dl.Error) as caught:
            trainer.step(x, y).item()
        assert_identical(everything(trainer), before)
        return type(caught.value), str(caught.value), caught.value.layer_path

    fused = failure()
    monkeypatch.setattr(Admission, "admits", lambda *_: False)
    assert failure() == fused
    assert fused[0] is DivergenceError or y is not Y


def test_what_an_unfused_step_keeps_is_no_view_of_the_batch(device, unfused):
    model, x = nn.Identity(), X.copy()
    model.forward = lambda x: setattr(model, "last", x.detach()) or x
    model.predict(x)
    x[:] = 0
    assert_identical(model.last.numpy(), X)


def test_an_unfused_run_that_would_not_fit_is_refused(on_numpy, unfused, monkeypatch):
    model, x = nn.Sequential(*(nn.ReLU() for _ in range(8))), np.ones((2**12, 2**10), np.float32)
    backend = type(placement_of(model)[0])
    monkeypatch.setattr(backend, "bytes_free", lambda _: 3 * x.nbytes)
    model.predict(x, len(x))
    monkeypatch.setattr(backend, "bytes_free", lambda _: x.nbytes)
    with pytest.raises(OutOfMemoryError, match="would fit"):
        model.predict(x, len(x))


# The cost of compiling


def python_calls(work):
    """Counts each call of a function, and each item that a generator yields."""
    calls = count()
    sys.setprofile(lambda frame, event, argument: event.endswith("call") and next(calls))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


def train(model, x):
    def loss(output, target):
        return sum(F.cross_entropy(part, target) for part in (output if type(output) is list else [output]))

    dl.Trainer(model, loss, sgd(dl, model.parameters())).step(x, Y)


GROWING = {
    "an unrolled loop": lambda n: train(Unrolled(), sequences(n)),
    "a loss at each step": lambda n: train(EveryStep(), sequences(n // 2)),
    "a recurrence on the weights": lambda n: Decaying().predict(sequences(n)),
    "many layers": lambda n: nn.Sequential(*(nn.Linear(4, 4) for _ in range(n))).predict(X),
}


@pytest.mark.parametrize(**cases(GROWING))
def test_compiling_takes_linear_time(case, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "cpu")
    monkeypatch.setattr(Admission, "admits", lambda *_: True)
    monkeypatch.setattr(memory, "_RANGES_SEARCHED", 2**10)
    case(40), case(160)  # Kernels and rules are cached.
    assert python_calls(partial(case, 160)) < 4.4 * python_calls(partial(case, 40))


def test_a_recurrence_on_the_weights_follows_them(device):
    model, x = Decaying(), sequences(40)
    for _ in range(2):
        assert_close(model.predict(x), model(x))
        nn.init.uniform_(model.hidden.bias, 1, 2)


lifetimes = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40), st.integers(0, 12)), max_size=120)


@pytest.mark.parametrize("is_bounded", [False, True])
@given(lifetimes)
def test_each_buffer_takes_the_lowest_gap_or_at_least_a_free_one(is_bounded, monkeypatch, listed):
    if is_bounded:
        monkeypatch.setattr(memory, "_RANGES_SEARCHED", 0)
        monkeypatch.setattr(memory, "_FEWEST_RANGES", 1)
    lives = [Lifetime(size, first, first + length) for size, first, length in sorted(listed, reverse=True)]
    offsets, arena_bytes = plan_arena(dict(enumerate(lives)), 1)
    taken = np.zeros((60, arena_bytes + 9), bool)
    for place, (size, first, last) in enumerate(lives):
        rows, offset = taken[first : last + 1], offsets[place]
        assert offset + size <= arena_bytes and not rows[:, offset : offset + size].any()
        assert is_bounded or all(rows[:, lower : lower + size].any() for lower in range(offset))
        rows[:, offset : offset + size] = True
