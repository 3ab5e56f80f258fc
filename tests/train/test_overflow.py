"""A step that would overflow a weight, optimizer state or a running statistic fails and changes nothing."""

from copy import deepcopy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.errors import DivergenceError
from dlcore.optim import bounds
from dlcore.train import update_check
from tests.pytorch import assert_identical, cases
from tests.train.runs import X, Y, built_in, everything, new_trainer, subclassed

OUTLIER = np.where(np.arange(X.size).reshape(X.shape) == 5, np.float32(1e20), X)


def steep_loss(output, target):
    return 1000 * nn.functional.cross_entropy(output, target)


def trainer_with(make_optimizer, build=built_in, **options):
    dl.manual_seed(0)
    model = build(dl)
    return dl.Trainer(model, steep_loss, make_optimizer(model.parameters()), **options)


def state_of(trainer):
    return everything(trainer) | {"steps": trainer._steps.done} | trainer._steps.training_totals.state()


def assert_fails_without_a_trace(trainer, message, x=X):
    before = state_of(trainer)
    with pytest.raises(DivergenceError, match=message) as caught:
        float(trainer.step(x, Y))
    assert_identical(state_of(trainer), before)
    return caught.value


class SignDescent(dl.optim.Optimizer):
    """Keeps state in every way that a `step` written for PyTorch does."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.calls, self.gain, self.norms = 0, 1.0, np.zeros(1)

    @dl.no_grad()
    def step(self):
        self.calls += 1
        self.norms += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in group["params"]:
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                state.setdefault("square", dl.zeros_like(param)).add_((self.gain * param.grad) ** 2)
                param -= group["lr"] * (param.grad * self.calls + dl.randn_like(param) * float(self.norms[0]))


class Inherited(dl.optim.SGD):
    def step(self):
        super().step()


OPTIMIZERS = {
    "SGD": lambda p: dl.optim.SGD(p, 1e-4),
    "momentum and average": lambda p: dl.optim.SGD(p, 1e-4, 0.9, ema_decay=0.9),
    "AdamW": lambda p: dl.optim.AdamW(p),
    "RMSprop": lambda p: dl.optim.RMSprop(p, momentum=0.5),
    "own step": lambda p: SignDescent(p, 1e-5),
    "inherited step": lambda p: Inherited(p, 1e-4, 0.9),
}


@pytest.mark.parametrize(**cases(OPTIMIZERS))
def test_a_weight_that_overflows(case, device):
    trainer, undisturbed = trainer_with(case), trainer_with(case)
    (group,) = trainer.optimizer.param_groups
    rate = group["lr"]
    for run in (trainer, undisturbed):
        dl.manual_seed(1)
        for _ in range(2):
            run.step(X, Y)
            if run is trainer:
                group["lr"] = 3e38
                assert_fails_without_a_trace(
                    trainer, r"'\d.(weight|bias)' would become NaN.* the optimizer's"
                )
                group["lr"] = rate
        run.step(X, Y)
    assert_identical(state_of(trainer), state_of(undisturbed))


@pytest.mark.parametrize(
    "options", [{}, {"micro_batch_size": 4, "clip_norm": 1e6}], ids=["whole", "in parts"]
)
def test_fit_stops_at_the_step_that_overflows(options, device):
    trainer, expected = (trainer_with(lambda p: dl.optim.SGD(p, 1e-4), **options) for _ in range(2))
    trainer.schedule = lambda progress: 1e42 if progress == 0.5 else 1
    with pytest.raises(DivergenceError, match=r"at step 3, '0.weight' would .* from the optimizer's update"):
        trainer.fit((np.tile(X, (4, 1)), np.tile(Y, 4)), epochs=1, batch_size=8, shuffle=False)
    for _ in range(2):
        expected.step(X, Y)
    assert_identical(everything(trainer), everything(expected))


def test_a_second_moment_that_overflows_under_finite_weights(device):
    trainer = trainer_with(dl.optim.Adam)
    trainer.step(X, Y)
    trainer.optimizer.param_groups[0]["weight_decay"] = 1e25
    assert_fails_without_a_trace(trainer, "the optimizer's 'exp_avg_sq' for '0.weight' would become")


def test_state_that_overflows_in_an_own_step(device):
    trainer = trainer_with(OPTIMIZERS["own step"])
    trainer.optimizer.gain = 1e25
    assert_fails_without_a_trace(trainer, r"at step 1, the optimizer's 'square' for '\d.\w+' would become")
    assert (trainer.optimizer.calls, trainer.optimizer.norms[0]) == (0, 0)


class OwnNorm(nn.Module):
    def __init__(self):
        self.register_buffer("running_var", dl.ones(4))

    def forward(self, x):
        self.running_var = 0.9 * self.running_var + 0.1 * (x * x).mean(0).detach()
        return x.clamp(-1, 1)


class FunctionalNorm(nn.Module):
    def __init__(self):
        self.register_buffer("mu", dl.zeros(4))
        self.register_buffer("spread", dl.ones(4))

    def forward(self, x):
        return nn.functional.batch_norm(x, self.mu, self.spread, training=True)


NORMS = {
    "built in": (lambda: nn.BatchNorm1d(4), "running_var", OPTIMIZERS["SGD"], {}),
    "in parts": (lambda: nn.BatchNorm1d(4), "running_var", OPTIMIZERS["SGD"], {"micro_batch_size": 4}),
    "own step": (lambda: nn.BatchNorm1d(4), "running_var", OPTIMIZERS["own step"], {}),
    "functional": (FunctionalNorm, "spread", OPTIMIZERS["SGD"], {}),
    "hand-written": (OwnNorm, "running_var", OPTIMIZERS["SGD"], {}),
}


@pytest.mark.parametrize(**cases(NORMS))
def test_a_running_variance_that_overflows(case, device):
    norm, name, optimizer, options = case
    trainer = trainer_with(optimizer, lambda lib: nn.Sequential(norm(), nn.Linear(4, 3)), **options)
    trainer.step(X, Y)
    message = rf"at step 2, '0.{name}' would become .* forward pass of layer '0'"
    assert assert_fails_without_a_trace(trainer, message, OUTLIER).layer_path == "0"
    assert np.isfinite(float(trainer.step(X, Y)))


def test_a_queued_step_still_names_the_tensor(monkeypatch, reference_device):
    """More tensors than one kernel compares, of which only a late one overflows."""
    monkeypatch.setattr(get_backend("numpy"), "is_asynchronous", True)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
    groups = [
        {"params": [p], "lr": 1e39 if key == "9.weight" else 0.1} for key, p in model.named_parameters()
    ]
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(groups))
    trainer.step(X, Y)
    with pytest.raises(
        DivergenceError, match=r"at step 1, '9.weight' would become NaN or infinite, although"
    ):
        float(trainer.step(X, Y))


@pytest.mark.parametrize("name", ["SGD", "own step"])
def test_buffers_may_hold_infinity(name, device):
    class Masked(nn.Linear):
        def forward(self, x):
            self.least = dl.minimum(self.least, dl.where(x[0] > 0, x[0], np.inf))
            self.mask = dl.where(dl.arange(3) == 5 - self.calls, -np.inf, 0.0)
            self.calls += 1
            return super().forward(x)

    model = Masked(4, 3)
    model.calls = 2
    model.register_buffer("least", dl.full((4,), np.inf))
    model.register_buffer("mask", dl.zeros(3))
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), OPTIMIZERS[name](model.parameters()))
    for _ in range(2):
        float(trainer.step(X, Y))
    assert model.mask.tolist() == [0, 0, -np.inf]
    assert model.least.tolist() == np.where(X[0] > 0, X[0], np.inf).tolist()


class Scale(nn.Module):
    """Its one weight's gradient is the input."""

    def __init__(self, weight):
        self.weight = nn.Parameter([weight])

    def forward(self, x):
        return (self.weight - self.weight.detach()) * x


def scale_trainer(model, optimizer):
    return dl.Trainer(model, lambda output, _: output.sum(), optimizer)


def push(trainer, grad):
    float(trainer.step(np.float32([grad]), np.float32([0])))


def test_a_finite_result_near_the_limit_is_no_alarm(device):
    model = Scale(0.0)
    trainer = scale_trainer(model, dl.optim.SGD(model.parameters(), 1e38))
    for grad in (-3, 1, -1.4):
        push(trainer, grad)
    with pytest.raises(DivergenceError, match="at step 4, 'weight' would become"):
        push(trainer, -0.01)
    assert model.weight.item() == pytest.approx(3.4e38)


def _load_huge_momentum(trainer):
    saved = trainer.optimizer.state_dict()
    saved["state"][0]["momentum_buffer"] = np.float32([-3e38])
    trainer.optimizer.load_state_dict(saved)


def _step_by_hand(trainer):
    trainer.model.weight.grad = dl.tensor([-1e38])
    trainer.optimizer.step()


def _write_in_forward(trainer):
    def forward(x):
        with dl.no_grad():
            model.weight.fill_(3e38)
        return Scale.forward(model, x)

    model = trainer.model
    model.forward = forward


def _set_weight(trainer):
    trainer.model.weight.data = np.float32([3e38])


@pytest.mark.parametrize(
    ("change", "decay"),
    [(_load_huge_momentum, 0), (_step_by_hand, 0), (_write_in_forward, 1), (_set_weight, 1)],
)
def test_values_that_came_from_elsewhere_are_not_taken_on_trust(change, decay, device):
    model = Scale(1.0)
    optimizer = dl.optim.SGD(model.parameters(), 3, 0.9, weight_decay=decay)
    trainer = scale_trainer(model, optimizer)
    push(trainer, 1)
    change(trainer)
    with pytest.raises(DivergenceError, match="at step 2, 'weight' would become"):
        push(trainer, 1)


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


RATES = st.sampled_from([0.0, 1e-3, 0.5, 0.9, 0.999])
PENALTIES = st.just(0) | powers(-5, 20)
COMMON = {
    "lr": powers(-5, 25),
    "weight_decay": PENALTIES,
    "l1": PENALTIES,
    "l2": PENALTIES,
    "ema_decay": RATES,
}
EPS = st.just(0) | powers(-25, 0)
SETTINGS = {
    "SGD": {"momentum": RATES | powers(0, 10)},
    "Adam": {"betas": st.tuples(RATES, RATES), "eps": EPS},
    "AdamW": {"betas": st.tuples(RATES, RATES), "eps": EPS},
    "RMSprop": {"alpha": RATES | st.just(1), "eps": EPS, "momentum": RATES, "centered": st.booleans()},
}
GRADS = st.lists(st.sampled_from([0, 1e-22, -1, 1e8, 1.8e19, -1.8e19]), min_size=4, max_size=12)


@pytest.mark.parametrize("name", SETTINGS)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(data=st.data(), weight=powers(-3, 38), grads=GRADS)
def test_a_step_fails_exactly_when_the_unchecked_update_overflows(name, data, weight, grads):
    """The oracle is a hand-written loop, which writes the infinity as PyTorch does."""
    model = Scale(weight).to("numpy")
    options = data.draw(st.fixed_dictionaries(SETTINGS[name], optional=COMMON))
    trainer = scale_trainer(model, getattr(dl.optim, name)(model.parameters(), **options))
    twin, by_hand = deepcopy((model.weight, trainer.optimizer))
    for grad in grads:
        twin.grad = dl.tensor([float(grad)], device="numpy")
        by_hand.step()
        state = {key: abs(value.item()) for key, value in by_hand.state[twin].items() if key != "step"}
        if not np.isfinite([twin.item(), *state.values()]).all():
            with pytest.raises(DivergenceError, match="would become NaN or infinite"):
                push(trainer, grad)
            return
        push(trainer, grad)
        assert model.weight.item() == twin.item()
        for limit in trainer._steps.update_check._bounds or ():
            assert max(abs(twin.item()), state.pop("average", 0)) <= limit.weight
            assert max(state.pop("exp_avg_sq", 0), state.pop("square_avg", 0)) <= limit.second
            assert max(state.values(), default=0) <= limit.first


USUAL = {
    "SGD": lambda p: dl.optim.SGD(p, 0.1, 0.9, weight_decay=5e-4, nesterov=True),
    "Adam": lambda p: dl.optim.Adam(p, weight_decay=1e-4, l1=1e-5),
    "AdamW": lambda p: dl.optim.AdamW(p, 1e-2, ema_decay=0.99),
    "RMSprop": lambda p: dl.optim.RMSprop(p, weight_decay=1e-4, momentum=0.9),
}


@pytest.mark.parametrize(**cases(USUAL))
@pytest.mark.parametrize("build", [built_in, subclassed])
def test_usual_settings_need_no_second_pass_over_the_weights(case, build, monkeypatch, reference_device):
    trainer, measurements = new_trainer(build), []
    trainer.optimizer = case(trainer.model.parameters())
    monkeypatch.setattr(
        update_check, "measure_bounds", lambda *given: measurements.append(1) or bounds.measure_bounds(*given)
    )
    trainer.fit((X, Y), epochs=30, validation=(X, Y))
    cache = trainer._steps.jit.cache._plans.values()
    checked = {write.name.tensor for plan in cache for write in plan.debug_info.state}
    assert checked == {"1.running_mean", "1.running_var"}
    assert len(measurements) == 1
