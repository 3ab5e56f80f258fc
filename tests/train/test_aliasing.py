"""Aliases behave as in PyTorch inside a traced `forward`, and across replayed steps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dlcore as dl
from dlcore.ops import views
from tests.pytorch import as_tensor, assert_close, assert_identical, cases, normal
from tests.train.runs import Pair, X, Y, built_in, everything, new_trainer, subclassed
from tests.train.test_never_stale import with_forward

pytestmark = pytest.mark.usefixtures("device")


def write_to_views(lib, self, x):
    y = self.a(x)
    column = y[:, 0]
    y[2:] += self.b(x)[2:]
    y.T[1].mul_(0.5)
    lib.nn.functional.relu(y.view(-1)[::3], inplace=True)
    return (y + column.unsqueeze(1)).T.T


def count_in_a_buffer(lib, self, x):
    y = self.a(x)
    if self.training:
        self.memory[y.sum(0).argmax()] += 1
        self.memory[1:].mul_(0.5)
    return y + self.memory


def prune_through_data(lib, self, x):
    if self.training:
        self.a.weight.data[self.a.bias.argmin()].mul_(0.5)
    return self.a(x)


def assign_data(lib, self, x):
    if self.training:
        self.a.weight.data = self.a.weight.data * 0.9
        self.b.weight.data = (self.b.weight.data.T * 0.9).T
    return self.a(x) + self.b(x)


def write_after_assigning_data(lib, self, x):
    y = self.a(x)
    if self.training:
        before, mean = self.memory.data, y.detach().mean(0)
        self.memory.data = mean
        mean += before
    return y + self.memory


def write_after_assigning_a_buffer(lib, self, x):
    y = self.a(x)
    if self.training:
        self.memory = mean = y.detach().mean(0) + self.memory
        mean *= 0.5
    return y + self.memory


def keep_a_view_in_a_buffer(lib, self, x):
    y = self.a(x) + self.memory + getattr(self, "output", 0)
    if self.training:
        self.memory, self.output = y.detach()[-1], y.detach()
    return y


def detach_a_buffer(lib, self, x):
    y = self.a(x)
    if self.training:
        self.memory = self.memory.detach()
        self.memory += y.mean(0)
    return y + self.memory


def swap_weights(lib, self, x):
    if self.training:
        self.a.weight.data, self.b.weight.data = self.b.weight.data, self.a.weight.data
    return self.a(x) - self.b(x)


def tie_weights(lib, self, x):
    self.b.weight.data = self.a.weight.data
    return self.a(x) * self.b(x)


def keep_a_view_of_a_weight(lib, self, x):
    if not hasattr(self, "kept"):
        self.kept = [self.a.weight.detach().T]
    return self.a(x) + x @ self.kept[0]


def carry_a_view(lib, self, x):
    y = self.a(x) + getattr(self, "last", 0)
    if self.training:
        self.last = y[-1].detach()
        y.data.mul_(0.5)
    return y


def normalize_a_part(lib, self, x):
    variance = lib.ones(2, dtype=x.dtype)
    y = self.a(x)
    part = lib.nn.functional.batch_norm(y[:, :2].clone(), self.memory[1:], variance, training=self.training)
    return y + part[:, :1]


FORWARDS = {
    forward.__name__: forward
    for forward in (
        write_to_views,
        count_in_a_buffer,
        prune_through_data,
        assign_data,
        write_after_assigning_data,
        write_after_assigning_a_buffer,
        keep_a_view_in_a_buffer,
        detach_a_buffer,
        swap_weights,
        tie_weights,
        keep_a_view_of_a_weight,
        carry_a_view,
        normalize_a_part,
    )
}


@pytest.mark.parametrize(**cases(FORWARDS))
def test_aliases_in_forward(case):
    pair = Pair(with_forward(case))
    for _ in range(4):
        pair.step()
        pair.evaluate()


@pytest.mark.parametrize("name", sorted(FORWARDS.keys() - {"swap_weights", "carry_a_view"}))
def test_a_step_with_a_bad_label_writes_through_no_alias(name):
    trainer = new_trainer(with_forward(FORWARDS[name]))
    trainer.step(X, Y)
    before = everything(trainer)
    with pytest.raises(dl.Error, match="got label 3"):
        float(trainer.step(X, Y + 1))
    assert_identical(everything(trainer), before)


@pytest.mark.parametrize(**cases(FORWARDS))
def test_an_exception_in_a_step_undoes_its_writes(case):
    pair = Pair(with_forward(case))
    for _ in range(2):
        loss, pair.ours.loss = pair.ours.loss, lambda output, target: 1 / 0
        with pytest.raises(ZeroDivisionError):
            pair.ours.step(X, Y)
        vars(pair.ours.model).pop("kept", None)
        pair.ours.loss = loss
        pair.step()


def test_a_write_that_a_buffer_would_miss_raises():
    def forward(lib, self, x):
        y = self.a(x)
        self.memory = y.detach()[-1]
        return y.add_(1)

    with pytest.raises(dl.errors.UsageError, match="cannot tell"):
        new_trainer(with_forward(forward)).step(X, Y)


@pytest.mark.parametrize("kept", [lambda loss: loss, lambda loss: loss.detach()])
def test_a_buffer_can_hold_the_loss(kept):
    trainer = new_trainer()
    trainer.model.register_buffer("last", dl.tensor(0.0))

    def loss(output, target):
        trainer.model.last = kept(result := dl.nn.functional.cross_entropy(output, target))
        return result

    trainer.loss = loss
    for _ in range(3):
        assert float(trainer.step(X, Y)) == float(trainer.model.last)


def tie(lib, run):
    run.model[1].bias.data = run.model[1].weight.data


def tie_to_a_part(lib, run):
    run.model[4].weight.data = run.model[0].weight.data.T[1:]


def flatten_parameters(lib, run):
    parameters = list(run.model.parameters())
    run.flat = lib.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, part in zip(parameters, run.flat.split([p.numel() for p in parameters]), strict=True):
        parameter.data = part.view_as(parameter)


@pytest.mark.parametrize("build", [built_in, subclassed])
@pytest.mark.parametrize("change", [tie, tie_to_a_part, flatten_parameters])
def test_parameters_that_share_memory_train_as_in_pytorch(change, build):
    pair = Pair(build)
    pair.step()
    pair.change(change)
    for _ in range(2):
        pair.step(times=2)
        pair.evaluate()


@pytest.mark.parametrize("build", [built_in, subclassed])
def test_aliases_and_replays_see_each_others_writes(build):
    pair = Pair(build)
    pair.step(times=2)
    pair.change(lambda lib, run: setattr(run, "row", run.model[4].weight.data[1]))
    for _ in range(2):
        pair.step(times=2)
        pair.evaluate()
        assert_close(pair.ours.row, pair.theirs.row)
        pair.change(lambda lib, run: run.row.copy_(as_tensor(lib, normal(4))))
        pair.evaluate()


def test_predict_follows_the_training_of_a_model_that_it_has_views_of():
    trainer, small = new_trainer(), dl.nn.Linear(4, 2, bias=False)
    small.weight.data = trainer.model[0].weight.data[:2]
    for _ in range(4):
        assert_close(small.predict(X), X @ trainer.model[0].weight.numpy()[:2].T)
        trainer.step(X, Y)


def test_steps_do_not_read_a_view_of_a_constant_again(monkeypatch):
    trainer = new_trainer(with_forward(lambda lib, self, x: self.a(x) + self.table))
    trainer.model.register_buffer("table", dl.zeros(3, 8).T)
    trainer.model.load_state_dict(trainer.model.state_dict())
    trainer.step(X, Y)
    monkeypatch.delattr(views.PermuteView, "read")
    trainer.step(X, Y)


def test_threads_predict_with_one_view_of_a_weight():
    trainer = new_trainer(with_forward(lambda lib, self, x: x @ self.turned))
    trainer.model.turned = trainer.model.a.weight.T
    trainer.step(X, Y)
    expected = X @ trainer.model.a.weight.numpy().T
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(trainer.model.predict, [X] * 40):
            assert_close(found, expected)


def test_an_overflow_in_shared_memory_fails_the_step():
    source = dl.full((2, 1), 3e38)
    model = dl.nn.Linear(1, 1, bias=False)
    model.weight = dl.nn.Parameter(source[1:])
    trainer = dl.Trainer(model, lambda output, _: -output.sum(), dl.optim.SGD(model.parameters(), lr=1e38))
    with pytest.raises(dl.errors.DivergenceError):
        float(trainer.step([[1.0]], [0]))
    assert np.isfinite(source.numpy()).all()


@pytest.mark.parametrize(**cases(FORWARDS))
def test_looking_at_a_model_writes_through_no_alias(case):
    pair = Pair(with_forward(case))
    dl.gradient_flow(pair.ours.model, dl.nn.CrossEntropyLoss(), X, Y)
    dl.summary(pair.ours.model, (4,))
    pair.step(times=2)
