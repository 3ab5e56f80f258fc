"""dlcore, through its public interface."""

import os
from typing import Any

import dlcore as dl
from bench.case import LEARNING_RATE, Job
from dlcore import nn


class UsersModel(nn.Module):
    """A `forward` that dlcore knows nothing about, and so has to run on every step."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: dl.Tensor) -> dl.Tensor:
        return self.layers(x)


def prepare(job: Job, device: str, subclass: bool) -> tuple[Any, list[Any]]:
    os.environ["DLCORE_DEVICE"] = device
    dl.set_num_threads(job.threads)
    case = job.case
    is_built_in = case.network in dl.models.BY_NAME and not subclass
    model: nn.Module = dl.models.BY_NAME[case.network]() if is_built_in else case.workload.build(nn)
    model.load_state_dict(job.weights())
    job.set_dropout(model)
    if subclass:
        model = UsersModel(model)
    if case.task == "predict":
        return model.predict, [(x, case.batch) for x, _ in case.batches()]

    criterion, optimizer = nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    if case.task == "step":
        return dl.Trainer(model, criterion, optimizer).step, case.batches()

    def eager_step(x: dl.Tensor, y: dl.Tensor) -> dl.Tensor:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return eager_step, [(dl.tensor(x), dl.tensor(y)) for x, y in case.batches()]
