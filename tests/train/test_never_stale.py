"""Whatever a user changes between steps takes effect in `step`, `evaluate` and `predict`."""

from dataclasses import dataclass

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.pytorch import as_tensor, assert_close, assert_identical, cases, normal, torch, twins
from tests.train.runs import Pair, X, Y, built_in, everything, new_trainer, sgd, subclassed

pytestmark = pytest.mark.usefixtures("device")
both_kinds = pytest.mark.parametrize("build", [built_in, subclassed])


def setting(name, value):
    return lambda lib, run: run.optimizer.param_groups[0].update({name: value})


def load_weights(lib, run):
    run.model.load_state_dict(
        {k: as_tensor(lib, np.asarray(v) * 2) for k, v in run.model.state_dict().items()}
    )


def edit_weights(lib, run):
    with lib.no_grad():
        run.model[0].weight[1] = 0.5
        run.model[1].running_var *= 3
    run.model[4].weight.data.clamp_(-0.2, 0.2)
    run.model[4].bias.data = as_tensor(lib, normal(3))


def replace_head(lib, run):
    run.model[4] = twins(lambda lib: lib.nn.Linear(4, 3))[lib is torch]
    run.optimizer.add_param_group({"params": run.model[4].parameters(), "lr": 0.3})


def replace_parameter(lib, run):
    run.model[4].bias = lib.nn.Parameter(as_tensor(lib, normal(3)))
    run.optimizer.param_groups[0]["params"][-1] = run.model[4].bias


def replace_model(lib, run):
    run.model = twins(built_in)[lib is torch]
    run.optimizer = sgd(lib, run.model.parameters())


def zero_momentum(lib, run):
    for state in run.optimizer.state.values():
        state["momentum_buffer"].zero_()


def replace_momentum(lib, run):
    run.optimizer.state[run.model[4].bias]["momentum_buffer"] = as_tensor(lib, normal(3))


def load_optimizer(lib, run):
    saved = run.optimizer.state_dict()
    for state in saved["state"].values():
        state["momentum_buffer"] = -state["momentum_buffer"]
    saved["param_groups"][0]["lr"] = 0.05
    run.optimizer.load_state_dict(saved)


def step_by_hand(lib, run):
    run.optimizer.zero_grad()
    run.loss(run.model(as_tensor(lib, X)), as_tensor(lib, Y)).backward()
    run.optimizer.step()


def use_unhashable_loss(lib, run):
    @dataclass
    class Scaled:
        scale: float

        def __call__(self, output, target):
            return lib.nn.functional.cross_entropy(output, target) * self.scale

    run.loss = Scaled(2.0)


CHANGES = {
    "rate": setting("lr", 0.01),
    "decay": setting("weight_decay", 0.5),
    "momentum off": setting("momentum", 0),
    "nesterov": setting("nesterov", True),
    "requires_grad": lambda lib, run: run.model[0].weight.requires_grad_(False),
    "loaded weights": load_weights,
    "edited weights": edit_weights,
    "batch norm settings": lambda lib, run: [
        setattr(run.model[1], name, 0.5) for name in ("eps", "momentum")
    ],
    "evaluation mode": lambda lib, run: run.model.eval(),
    "replaced activation": lambda lib, run: run.model.__setitem__(2, lib.nn.Identity()),
    "replaced forward": lambda lib, run: setattr(run.model[2], "forward", lambda x: x),
    "appended layer": lambda lib, run: run.model.append(lib.nn.Tanh()),
    "replaced head": replace_head,
    "replaced parameter": replace_parameter,
    "replaced model": replace_model,
    "replaced loss": lambda lib, run: setattr(run, "loss", lib.nn.CrossEntropyLoss(label_smoothing=0.3)),
    "loss settings": lambda lib, run: setattr(run.loss, "ignore_index", 1),
    "unhashable loss": use_unhashable_loss,
    "replaced optimizer": lambda lib, run: setattr(run, "optimizer", sgd(lib, run.model.parameters())),
    "cleared optimizer state": lambda lib, run: run.optimizer.state.clear(),
    "zeroed momentum": zero_momentum,
    "replaced momentum": replace_momentum,
    "loaded optimizer": load_optimizer,
    "a step by hand": step_by_hand,
    "clip_norm": lambda lib, run: setattr(run, "clip_norm", 0.1),
    "both clips": lambda lib, run: vars(run).update(clip_norm=0.1, clip_value=0.03),
}


@both_kinds
@pytest.mark.parametrize(**cases(CHANGES))
def test_a_change_between_steps(case, build):
    pair = Pair(build)
    for _ in range(3):
        pair.step()
        pair.evaluate()
    pair.change(case)
    for _ in range(2):
        pair.evaluate()
        pair.step()


def test_a_loss_that_was_built_earlier_or_changes_within():
    pair = Pair(built_in)
    others = {lib: lib.nn.CrossEntropyLoss(as_tensor(lib, np.array([1.0, 2, 3]))) for lib in (dl, torch)}
    for change in (
        lambda lib, run: setattr(run, "loss", others[lib]),
        lambda lib, run: run.loss.weight.__setitem__(0, 9.0),
        use_unhashable_loss,
        lambda lib, run: setattr(run.loss, "scale", 0.5),
    ):
        pair.step(times=2)
        pair.change(change)
    pair.step()


@both_kinds
def test_batch_shapes_and_types_alternate(build):
    pair = Pair(build)
    for x, y in [(X, Y), (X[:5], Y[:5]), (X.astype(float), Y.astype(np.int16)), (X[::-1], Y)] * 2:
        assert_close(pair.ours.step(x, y), pair.theirs.step(x, y.astype(int)))


@both_kinds
def test_the_model_moves_to_another_device_and_back(build, device):
    pair = Pair(build)
    for place in [("numpy", np.float64), (device, np.float32), ("numpy",), (device,)]:
        pair.step(times=2)
        pair.evaluate()
        pair.ours.model.to(*place)
    pair.step()


def test_a_replayed_step_takes_the_new_rate():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    trainer = dl.Trainer(model, lambda output, _: output.sum(), dl.optim.SGD(model.parameters(), lr=0.1))
    trainer.step([[1.0]], [0])
    trainer.optimizer.param_groups[0]["lr"] = 0.01
    trainer.step([[1.0]], [0])
    assert model.weight.item() == pytest.approx(-0.11)


@both_kinds
def test_dropout_advances_and_takes_a_new_probability(build):
    trainer = new_trainer(build)
    trainer.optimizer.param_groups[0]["lr"] = 0
    counts = []
    for p in (0.0, 0.5, 1.0):
        trainer.model[3].p = p
        counts.append(len({float(trainer.step(X, Y)) for _ in range(4)}))
    assert counts == [1, 4, 1]
    only_bias = nn.CrossEntropyLoss()(trainer.model[4].bias.expand(8, 3), Y)
    assert_close(trainer.step(X, Y), only_bias)


@both_kinds
def test_the_backward_pass_takes_a_new_dropout_probability_too(build):
    trainers = [new_trainer(build) for _ in range(2)]
    trainers[1].optimizer = dl.optim.SGD(trainers[1].model.parameters(), lr=0.1)
    for p in (0.25, 0.5):
        # A new optimizer gets a new program, which cannot hold the old probability.
        trainers[0].optimizer = dl.optim.SGD(trainers[0].model.parameters(), lr=0.1)
        for trainer in trainers:
            trainer.model[3].p = p
            trainer.step(X, Y)
    assert_identical(*(trainer.model.state_dict() for trainer in trainers))


@both_kinds
def test_freezing_stops_weights_and_statistics_and_unfreezing_restarts_them(build):
    trainer = new_trainer(build)

    def changed_by_steps():
        before = trainer.model.state_dict()
        for _ in range(3):
            trainer.step(X, Y)
        return {key for key, value in trainer.model.state_dict().items() if (value != before[key]).any()}

    every_key = changed_by_steps()
    trainer.model[:2].freeze()
    assert changed_by_steps() == {"4.weight", "4.bias"}
    trainer.model.unfreeze()
    assert changed_by_steps() == every_key == set(trainer.model.state_dict())


def test_a_layer_unfrozen_late_counts_its_own_adam_steps():
    pair = Pair(built_in, optimizer=lambda lib, params: lib.optim.AdamW(params, 0.01))
    for trains in (False, True):
        pair.change(lambda lib, run, trains=trains: run.model[0].requires_grad_(trains))
        pair.step(times=3)
    assert pair.ours.optimizer.state[pair.ours.model[0].weight]["step"].item() == 3


def with_forward(forward):
    """A model with two layers, a counter and a buffer, whose `forward(lib, self, x)` is given."""

    def build(lib):
        class Net(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b, self.calls = lib.nn.Linear(4, 3), lib.nn.Linear(4, 3), 0
                self.register_buffer("memory", lib.zeros(3))

            def forward(self, x):
                self.calls += self.training
                return forward(lib, self, x)

        return Net()

    return build


def add_to_buffer(lib, self, x):
    y = self.a(x)
    if self.training:
        self.memory += y.detach().mean(0)
    return y + self.memory


def rebind_buffer(lib, self, x):
    y, previous = self.a(x), self.memory
    if self.training:
        self.memory = previous + y.detach().mean(0)
        self.memory = self.memory * 0.5
    return y * previous + self.memory


def read_after_a_write(lib, self, x):
    y = add_to_buffer(lib, self, x)
    return y + self.b(x) * self.memory.sum().item()


def clip_own_weights(lib, self, x):
    with lib.no_grad():
        self.a.weight.clamp_(-0.3, 0.3)
    return self.a(x)


def carry_an_activation(lib, self, x):
    y = self.a(x) + getattr(self, "last", 0)
    if self.training:
        self.last = y.detach() * 0.5
    return y


FORWARDS = {
    "a branch that some steps skip": lambda lib, self, x: self.a(x) if self.calls % 3 else self.b(x),
    "a counter as a factor": lambda lib, self, x: self.a(x) * (1 / (1 + self.calls)),
    "a new tensor": lambda lib, self, x: self.a(x) * lib.tensor([1, self.calls, 2], dtype=x.dtype),
    "a branch on a value": lambda lib, self, x: self.a(x) if self.a(x).sum() > -3 else self.b(x),
    "a buffer changed in place": add_to_buffer,
    "a buffer rebound": rebind_buffer,
    "a value read after a write": read_after_a_write,
    "weights edited": clip_own_weights,
    "an activation carried over": carry_an_activation,
}


@pytest.mark.parametrize(**cases(FORWARDS))
def test_python_in_forward_runs_once_a_step(case):
    pair = Pair(with_forward(case))
    for _ in range(5):
        pair.step()
        pair.evaluate()
    assert pair.ours.model.calls == 5


def test_kept_activations_and_retained_gradients():
    def keeping(lib, self, x):
        hidden = self.a(x)
        vars(self).setdefault("kept", []).append(hidden)
        if self.calls % 2:
            hidden.retain_grad()
        return hidden * 2

    pair = Pair(with_forward(keeping))
    pair.step(times=4)
    for step, (ours, theirs) in enumerate(zip(pair.ours.model.kept, pair.theirs.model.kept, strict=True)):
        assert_close(ours, theirs)
        if step % 2 == 0:
            assert_close(ours.grad, theirs.grad)


def test_gradients_reach_a_leaf_on_another_device():
    scale = dl.tensor([1.0, 1.0, 1.0], device="numpy", requires_grad=True)
    trainer = new_trainer(with_forward(lambda lib, self, x: self.a(x) + scale.to(x.device)))
    trainer.loss = lambda output, _: output.sum()
    for _ in range(3):
        trainer.step(X, Y)
    assert scale.grad.tolist() == [3 * len(X)] * 3


def test_a_buffer_that_takes_a_history_drops_it_with_the_step():
    def without_detach(lib, self, x):
        self.memory += self.a(x).mean(0)
        return self.b(x) + self.memory

    trainer = new_trainer(with_forward(without_detach))
    before = trainer.model.a.bias.numpy()
    for _ in range(3):
        trainer.step(X, Y)
    assert not trainer.model.memory.requires_grad
    assert (trainer.model.a.bias.numpy() != before).all()


def test_predict_returns_a_buffer_that_it_has_updated():
    model = with_forward(lambda lib, self, x: self.memory.add_(1))(dl)
    assert [model.predict(X).tolist() for _ in range(2)] == [[1, 1, 1], [2, 2, 2]]


@both_kinds
def test_kept_results_keep_their_values(build):
    trainer = new_trainer(build)
    results = []
    for _ in range(3):
        kept = trainer.step(X, Y), trainer.model.predict(X), trainer.model[4].weight.detach().clone()
        results += [(value, np.array(value)) for value in kept]
    trainer.step(X, Y)
    for kept, copy in results:
        assert_identical(np.asarray(kept), copy)


def test_an_optimizer_written_for_pytorch_works_in_the_trainer():
    def averaging(lib, params):
        class Averaging(lib.optim.Optimizer):
            @lib.no_grad()
            def step(self):
                for group in self.param_groups:
                    for param in group["params"]:
                        state = self.state[param]
                        state["count"] = state.get("count", 0) + 1
                        state["sum"] = param.grad + state.get("sum", 0)
                        param.add_(state["sum"], alpha=-group["lr"] / state["count"])

        return Averaging(params, {"lr": 0.1})

    pair = Pair(built_in, optimizer=averaging)
    pair.step(times=3)
    before = everything(pair.ours)
    with pytest.raises(dl.Error, match="got label 3"):
        pair.ours.step(X, Y + 1)
    assert_identical(everything(pair.ours), before)
    pair.ours.optimizer.load_state_dict(before["optimizer"])
    pair.ours.schedule = lambda progress: 0.5
    pair.ours.fit((X, Y), epochs=1, shuffle=False)
    pair.theirs.optimizer.param_groups[0]["lr"] = 0.05
    pair.theirs.step(X, Y)
    pair.evaluate()
    assert pair.ours.optimizer.param_groups[0]["lr"] == 0.1
