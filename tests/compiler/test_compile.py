"""`dl.compile` gives the results and the side effects of the function that it is given."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.compiler.admission import Admission
from dlcore.compiler.bind import Compiled
from dlcore.errors import GradientError, UsageError
from dlcore.nn import functional as F
from dlcore.ops import autograd
from tests.pytorch import as_tensor, assert_close, assert_identical, assert_same_state, normal, torch, twins
from tests.train.runs import X, Y


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")


@pytest.fixture
def compilations(monkeypatch):
    made, compile_program = [], Compiled.__init__
    monkeypatch.setattr(Compiled, "__init__", lambda *args: made.append(1) or compile_program(*args))
    return made


def network(lib):
    layers = lib.nn.Linear(4, 6, bias=False), lib.nn.BatchNorm1d(6), lib.nn.Tanh(), lib.nn.Linear(6, 3)
    return lib.nn.Sequential(*layers)


def training_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


class Loop:
    """The things that a hand-written loop does, each as a method that returns what it has looked at."""

    def __init__(self, lib, model):
        self.lib, self.model, self.calls = lib, model, 0
        self.body = lib.optim.SGD(model[:2].parameters(), 0.1, momentum=0.9)
        self.head = lib.optim.Adam(model[2:].parameters(), 0.01)
        self.scheduler = lib.optim.lr_scheduler.ExponentialLR(self.head, 0.9)
        self.average, self.alias = model[3].weight.detach().clone(), model[0].weight.detach()[1]

    def learn(self, x, y):
        self.calls += 1
        self.loss = self.lib.nn.functional.cross_entropy(self.model(x), y) * (1 + self.calls % 3)
        self.loss.backward()
        return self.loss

    def step_both(self, x, y):
        self.body.step()
        self.head.step()

    def step_head(self, x, y):
        self.head.step()
        self.scheduler.step()

    def zero_all(self, x, y):
        self.model.zero_grad()

    def zero_body(self, x, y):
        self.body.zero_grad()

    def zero_in_place(self, x, y):
        self.head.zero_grad(set_to_none=False)

    def clip(self, x, y):
        return self.lib.nn.utils.clip_grad_norm_(list(self.model.parameters()), 0.5)

    def read_loss(self, x, y):
        return np.float64(self.loss.item())

    def read_grad(self, x, y):
        grad = self.model[3].bias.grad
        return None if grad is None else grad.clone()

    def read_alias(self, x, y):
        return self.alias * 2

    def read_momentum(self, x, y):
        state = self.body.state.get(self.model[0].weight)
        return state["momentum_buffer"].clone() if state else None

    def follow_weights(self, x, y):
        self.average.mul_(0.5).add_(self.model[3].weight.detach(), alpha=0.5)
        return self.average.clone()

    def shrink(self, x, y):
        self.model[3].weight.data.mul_(0.9)

    def toggle_frozen(self, x, y):
        self.model[1].bias.grad = None
        self.model[1].bias.requires_grad_(not self.model[1].bias.requires_grad)

    def forget_momentum(self, x, y):
        self.body.state.pop(self.model[0].weight, None)

    def drop_a_parameter(self, x, y):
        if self.calls == 4:
            del self.head.param_groups[0]["params"][1:]

    def scale_hook(self, x, y):
        if self.calls == 3:
            self.model[3].bias.register_hook(lambda grad: grad * self.calls)

    def evaluate(self, x, y):
        with self.lib.no_grad():
            output = self.model.eval()(x)
        self.model.train()
        return output


ACTIONS = [name for name in vars(Loop) if not name.startswith("_")]


def check_loop(seed, dtype=np.float32, tolerance=2e-5):
    """The usual step, with random actions put in. Each call may leave one out."""
    random = Random(seed)
    actions = random.choice([["zero_all", "learn", "step_both"], ["learn", "step_both", "zero_all"]])
    for _ in range(random.randrange(5)):
        action = random.choice(ACTIONS)
        actions.insert(
            random.randint(actions.index("learn") + 1 if action == "read_loss" else 0, len(actions)), action
        )

    def step(loop, x, y, skipped):
        return [getattr(loop, name)(x, y) for name in actions if name != skipped]

    ours, theirs = twins(network)
    loops, compiled = (Loop(dl, ours.to(dtype=dtype)), Loop(torch, theirs)), dl.compile(step)
    for call in range(6):
        x, skipped = normal(8, 4, seed=call), random.choice([None, None, None, "zero_all", "step_both"])
        found = compiled(loops[0], dl.tensor(x, dtype), dl.tensor(Y), skipped)
        expected = step(loops[1], as_tensor(torch, x), torch.tensor(Y), skipped)
        found += [*(p.grad for p in ours.parameters()), *ours.state_dict().values()]
        expected += [*(p.grad for p in theirs.parameters()), *theirs.state_dict().values()]
        for place, (got, wanted) in enumerate(zip(found, expected, strict=True)):
            what = f"result {place} of call {call}, without {skipped}, of {actions}"
            assert (got is None) == (wanted is None), what
            if wanted is not None:
                assert_close(got, wanted, what, tolerance, floor=1.0)


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
class TestRandomLoops:
    @pytest.mark.parametrize("first", range(0, 60, 20))
    def test_in_float64(self, reference, first):
        for seed in range(first, first + 20):
            check_loop(seed, np.float64, 1e-9)

    def test_on_each_device(self, device):
        check_loop(5)


def test_a_steady_step_skips_its_backward_pass_and_compiles_nothing(reference, compilations, monkeypatch):
    model = network(dl)
    optimizer = dl.optim.AdamW(model.parameters())
    step = dl.compile(training_step(model, optimizer))
    for _ in range(2):
        step(X, dl.tensor(Y))
    compilations.clear()
    monkeypatch.setattr(autograd, "run_backward", None)
    monkeypatch.setattr(optimizer, "record_update", None)
    optimizer.param_groups[0]["lr"] = 0.5
    before = model.state_dict()["3.bias"]
    step(X, dl.tensor(Y))
    assert not compilations and abs(model.state_dict()["3.bias"] - before).max() > 0.1


def gan(lib):
    generator = lib.nn.Sequential(
        lib.nn.Linear(3, 16), lib.nn.BatchNorm1d(16), lib.nn.ReLU(), lib.nn.Linear(16, 16)
    )
    layers = lib.nn.Conv2d(1, 4, 3, padding=1), lib.nn.LeakyReLU(0.2), lib.nn.AvgPool2d(2), lib.nn.Flatten()
    return lib.nn.ModuleList([generator, lib.nn.Sequential(*layers, lib.nn.Linear(16, 1))])


def gan_step(lib, generator, critic):
    by_generator, by_critic = (lib.optim.SGD(m.parameters(), 0.05, momentum=0.5) for m in (generator, critic))

    def step(real, noise, share):
        fake = generator(noise).view(real.shape)
        mixed = (share * real + (1 - share) * fake.detach()).requires_grad_()
        (slopes,) = lib.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = ((slopes.square().sum((1, 2, 3)).sqrt() - 1) ** 2).mean()
        critic_loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty
        by_critic.zero_grad()
        critic_loss.backward()
        by_critic.step()
        generator_loss = -critic(fake).mean()
        by_generator.zero_grad()
        generator_loss.backward()
        by_generator.step()
        return {"critic": critic_loss.detach(), "generator": generator_loss.detach()}

    return step


def gan_batch(lib, seed):
    arrays = normal(6, 1, 4, 4, seed=seed), normal(6, 3, seed=seed), abs(normal(6, 1, 1, 1, seed=seed)) / 3
    return [as_tensor(lib, array) for array in arrays]


def test_a_gan_with_a_gradient_penalty(device):
    ours, theirs = twins(gan)
    step, expected_step = dl.compile(gan_step(dl, *ours)), gan_step(torch, *theirs)
    for seed in range(6):
        found, expected = step(*gan_batch(dl, seed)), expected_step(*gan_batch(torch, seed))
        for name in expected:
            assert_close(found[name], expected[name], name, floor=1.0)
    for key, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], value, key, floor=1.0)


def test_draws_are_those_of_eager_code(reference):
    def noisy(x):
        return F.dropout(x, 0.5) + dl.randn(4) + dl.rand(1)

    runs = []
    for function in (noisy, dl.compile(noisy)):
        dl.manual_seed(3)
        runs.append(np.array([function(dl.ones(4)).numpy() for _ in range(3)]))
    assert_close(*runs)


def test_anything_goes_in_and_out(device):
    @dl.compile
    def function(batch, *, scale=1):
        """Its docstring."""
        total = batch["x"][0] * scale + batch["x"][1]
        return {"total": total, "rest": [batch["name"], total.sum().item(), (total.numpy(), None)]}

    for scale in (2, 3):
        result = function({"x": (dl.ones(2), np.arange(2.0)), "name": "a"}, scale=scale)
        assert result["total"].tolist() == result["rest"][2][0].tolist() == [scale, scale + 1]
        assert result["rest"][:2] == ["a", 2 * scale + 1]
    assert function.__doc__ == "Its docstring."


def test_a_compiled_module_trains_in_an_eager_loop(device):
    ours, theirs = twins(network)
    compiled = dl.compile(ours)
    for lib, model in ((dl, compiled), (torch, theirs)):
        optimizer = lib.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            lib.nn.functional.cross_entropy(model(as_tensor(lib, X)), lib.tensor(Y)).backward()
            optimizer.step()
    assert_same_state(ours, theirs)
    assert_close(compiled.eval()(X), theirs.eval()(as_tensor(torch, X)))
    assert not ours.training


def test_only_the_compiled_module_is_compiled(reference, monkeypatch, tmp_path):
    model, programs = network(dl).eval(), []
    compiled = dl.compile(model)
    monkeypatch.setattr(dl.context.context, "on_program", lambda *_: programs.append(1))
    compiled(X)
    assert len(programs) == 1
    expected = model(X).numpy()
    assert len(programs) == 1 + len(model)
    dl.save(compiled, tmp_path / "model.safetensors")
    for other in (
        copy.deepcopy(compiled),
        pickle.loads(pickle.dumps(compiled)),
        dl.load(tmp_path / "model.safetensors"),
    ):
        assert_close(other.predict(X), expected)


def test_a_write_keeps_its_history_and_the_value_that_a_gradient_needs(reference):
    def function(hidden, state, w):
        hidden.mul_(w)
        result = (state * w).sum()
        state.add_(1)
        return result

    grads = []
    for run in (function, dl.compile(function)):
        w, state = dl.tensor([2.0, 3.0], requires_grad=True), dl.ones(2)
        hidden = w * 5
        (run(hidden, state, w) + hidden.sum()).backward()
        grads.append((w.grad.tolist(), state.tolist()))
    assert grads == [([21, 31], [2, 2])] * 2


@pytest.mark.parametrize("calls_before", [0, 3])
def test_a_bad_label_raises_and_changes_nothing(device, calls_before):
    model = network(dl)
    step = dl.compile(training_step(model, dl.optim.Adam(model.parameters())))
    for _ in range(calls_before):
        step(X, dl.tensor(Y))
    before = model.state_dict()
    with pytest.raises(UsageError, match="got label 9"):
        step(X, dl.tensor(np.where(Y == 1, 9, Y)))
    assert_identical(model.state_dict(), before)
    assert all(p.grad is None for p in model.parameters()) and float(step(X, dl.tensor(Y))) > 0


def test_what_came_before_an_exception_has_happened(reference):
    total, kept, norm = dl.zeros(2), [], nn.BatchNorm1d(2)

    @dl.compile
    def function():
        kept.append(total.add_(1) * 3)
        (norm.weight * 5).sum().backward()
        norm.running_mean = norm.running_mean + 7
        raise KeyError

    with pytest.raises(KeyError):
        function()
    assert (total.tolist(), kept[0].tolist()) == ([1, 1], [3, 3])
    assert (norm.weight.grad.tolist(), norm.running_mean.tolist()) == ([5, 5], [7, 7])


def test_a_second_backward_is_refused_after_a_skipped_one(reference):
    model = network(dl)
    step = dl.compile(training_step(model, dl.optim.SGD(model.parameters(), 0.1)))
    for _ in range(3):
        loss = step(X, dl.tensor(Y))
    with pytest.raises(GradientError, match="already run"):
        loss.backward()


@pytest.mark.parametrize("build", [network, lambda lib: lib.nn.Linear(4, 3)])
def test_predict_and_a_trainer_inside_see_what_came_before(reference, build):
    def story(wrap):
        dl.manual_seed(0)
        model = build(dl)
        step = training_step(model, dl.optim.SGD(model.parameters(), 0.1, momentum=0.5))
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), 0.1))
        function = wrap(
            lambda: (step(X, dl.tensor(Y)), model.predict(X), trainer.step(X, Y), model.predict(X))[1::2]
        )
        return np.array([[*function(), model.predict(X)] for _ in range(4)])

    assert_close(story(dl.compile), story(lambda function: function))


def test_what_is_read_before_a_trainers_step_has_the_old_weights(reference):
    model, x = nn.Linear(1, 1, bias=False), np.ones((1, 1), np.float32)
    nn.init.ones_(model.weight)
    trainer = dl.Trainer(model, nn.MSELoss(), dl.optim.SGD(model.parameters(), 0.25))
    function = dl.compile(lambda: (model.weight.detach() * 1, trainer.step(x, 0 * x))[0])
    assert [function().item() for _ in range(4)] == [1, 0.5, 0.25, 0.125]


def test_shapes_that_keep_changing_stop_being_compiled(reference, compilations):
    @dl.compile
    def unrolled(x, length):
        for _ in range(length):
            x = (x * 0.5).tanh()
        return x

    x = dl.ones(3)
    for length in range(100, 160):
        unrolled(x, length)
    compilations.clear()
    for length in range(160, 170):
        assert_close(unrolled(x, length), unrolled.__wrapped__(x, length), floor=1e-30)
    assert len(compilations) <= 2  # the two operations, for eager code


def test_models_that_keep_changing_stop_being_compiled(reference, compilations):
    step = dl.compile(lambda model, optimizer: training_step(model, optimizer)(X, dl.tensor(Y)))

    def train_another():
        model = network(dl)
        optimizer = dl.optim.Adam(model.parameters())
        assert float(step(model, optimizer)) > float(step(model, optimizer))

    for _ in range(10):
        train_another()
    compilations.clear()
    train_another()
    assert not compilations


@pytest.mark.parametrize("is_admitted", [True, False])
def test_a_check_that_fails_when_a_value_is_read_changes_nothing(reference, monkeypatch, is_admitted):
    monkeypatch.setattr(Admission, "admits", lambda *_: is_admitted)
    model = network(dl)
    before = model.state_dict()
    with pytest.raises(UsageError, match="got label 9"):
        dl.compile(lambda: F.cross_entropy(model(X), dl.full((8,), 9)).item())()
    assert_identical(model.state_dict(), before)


def test_a_parameter_that_is_frozen_after_the_forward_pass_gets_no_gradient(reference):
    model = network(dl)

    def step(is_frozen):
        model.zero_grad()
        loss = model.requires_grad_()(X).sum()
        model[3].bias.requires_grad_(not is_frozen)
        loss.backward()
        return loss

    for run in (step, dl.compile(step)):
        for is_frozen in (False, False, True):
            run(is_frozen)
            assert (model[3].bias.grad is None) == is_frozen


def test_another_thread_reads_the_loss_during_the_call(reference):
    def story(wrap, pool):
        dl.manual_seed(0)
        model = network(dl)
        step = training_step(model, dl.optim.Adam(model.parameters()))
        function = wrap(lambda: pool.submit(step(X, dl.tensor(Y)).item).result())
        return np.array([function() for _ in range(4)])

    with ThreadPoolExecutor(1) as pool:
        assert_close(story(dl.compile, pool), story(lambda function: function, pool))


def test_a_reader_in_another_thread_sees_whole_steps(reference):
    model = network(dl)
    step = dl.compile(training_step(model, dl.optim.SGD(model.parameters(), 0.1)))
    step(X, dl.tensor(Y))
    states = [model.state_dict()]
    seen, is_done = [], threading.Event()

    def read():
        while not is_done.is_set():
            seen.append(model.state_dict())
        seen.append(model.state_dict())

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for _ in range(40):
            step(X, dl.tensor(Y))
            states.append(model.state_dict())
    finally:
        is_done.set()
        reader.join()
    for state in seen:
        assert_identical(state, states[state["1.num_batches_tracked"] - 1])
    assert_identical(seen[-1], states[-1])
