"""Gradient accumulation: a batch in parts gives the update of the whole."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.train.micro_batches import divide
from tests.pytorch import assert_close, assert_identical, cases, normal, torch

X, LABELS = normal(22, 5), np.array([-100] * 8 + [0, 1, 2, 2, 2, 0, 1] * 2)
LOSSES = {
    "mean": lambda nn, tensor: nn.CrossEntropyLoss(),
    "class weights": lambda nn, tensor: nn.CrossEntropyLoss(tensor([0.2, 1.0, 5.0])),
    "sum": lambda nn, tensor: nn.CrossEntropyLoss(reduction="sum"),
}


def network(nn, *middle):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def trainer_for(model, loss=None, **options):
    return dl.Trainer(model, loss or nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), 0.1), **options)


def twin(model, *middle):
    other = network(torch.nn, *middle)
    other.load_state_dict({key: torch.tensor(value) for key, value in model.state_dict().items()})
    return other, torch.optim.SGD(other.parameters(), 0.1)


@pytest.mark.parametrize(**cases(LOSSES))
def test_uneven_parts_give_pytorchs_step_on_the_whole_batch(case, device):
    model = network(nn)
    other, optimizer = twin(model)
    trainer = trainer_for(model, case(nn, dl.tensor), micro_batch_size=8, clip_norm=0.3)
    for _ in range(3):
        optimizer.zero_grad()
        expected = case(torch.nn, torch.tensor)(other(torch.tensor(X)), torch.tensor(LABELS))
        expected.backward()
        torch.nn.utils.clip_grad_norm_(other.parameters(), 0.3)
        optimizer.step()
        assert float(trainer.step(X, LABELS)) == pytest.approx(expected.item(), rel=2e-5)
    for key, value in model.state_dict().items():
        assert_close(value, other.state_dict()[key], key)


def test_batch_norm_sees_each_part_as_in_a_pytorch_loop(device):
    model, labels = network(nn, nn.BatchNorm1d(8)), abs(LABELS) % 3
    other, optimizer = twin(model, torch.nn.BatchNorm1d(8))
    trainer_for(model, micro_batch_size=11).step(X, labels)
    for x, y in zip(torch.tensor(X).chunk(2), torch.tensor(labels).chunk(2), strict=True):
        (torch.nn.functional.cross_entropy(other(x), y) / 2).backward()
    optimizer.step()
    for key, value in model.state_dict().items():
        assert_close(value, other.state_dict()[key], key)


def test_each_part_has_its_own_dropout_mask(device):
    outputs = []

    def loss(output, target):
        outputs.append(output.detach())
        return output.mean()

    model = nn.Sequential(nn.Linear(5, 64), nn.Dropout(0.5))
    trainer_for(model, loss, micro_batch_size=2).step(np.ones((4, 5)), np.zeros(4))
    first, second = (output.numpy() == 0 for output in outputs)
    assert 0.3 < (first != second).mean() < 0.7


def test_a_bad_label_in_the_last_part_changes_nothing(device):
    model = network(nn, nn.BatchNorm1d(8))
    before = model.state_dict()
    with pytest.raises(UsageError, match="got label 7"):
        float(trainer_for(model, micro_batch_size=8).step(X, np.array([0] * 21 + [7])))
    for key, value in model.state_dict().items():
        assert_identical(value, before[key])


def test_memory_follows_the_part_and_not_the_batch():
    def working_bytes(samples, micro_batch_size):
        layers = [layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Tanh())]
        trainer = trainer_for(
            nn.Sequential(nn.Linear(5, 256), *layers), device="cpu", micro_batch_size=micro_batch_size
        )
        trainer.step(normal(samples, 5), np.zeros(samples, int))
        (plan,) = trainer._steps.jit.cache._plans.values()
        return plan.compiled.working_bytes

    assert working_bytes(4096, 256) < 1.2 * working_bytes(768, 256) < working_bytes(4096, None) / 3


@pytest.mark.parametrize(("samples", "micro", "ranks"), [(10, 4, 3), (2, None, 3), (7, 2, 2), (9, 100, 2)])
def test_every_sample_has_one_place(samples, micro, ranks):
    counted = []
    for rank in range(ranks):
        micro_batch_plan = divide(samples, micro, rank, ranks)
        parts = micro_batch_plan.cut([micro_batch_plan.own(np.arange(samples))])
        counted += [sample for (part,), share in parts for sample in part[: share.samples]]
    assert sorted(counted) == list(range(samples))
