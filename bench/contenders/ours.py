"""dlcore, through its public interface."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

import dlcore as dl
from bench.case import LEARNING_RATE, PIXEL_DEVIATION, PIXEL_MEAN, Epoch, Job
from dlcore import nn
from dlcore.context import context


class UsersModel(nn.Module):
    """A `forward` that dlcore knows nothing about, and so has to run on every step."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: dl.Tensor) -> dl.Tensor:
        return self.layers(x)


def build_model(job: Job, device: str, subclass: bool) -> nn.Module:
    os.environ["DLCORE_DEVICE"] = device
    dl.set_num_threads(job.threads)
    case = job.case
    is_built_in = case.network in dl.models.BY_NAME and not subclass
    model: nn.Module = dl.models.BY_NAME[case.network]() if is_built_in else case.workload.build(nn)
    model.load_state_dict(job.weights())
    job.set_dropout(model)
    return UsersModel(model) if subclass else model


def build_trainer(job: Job, model: nn.Module) -> dl.Trainer:
    precision = {} if job.case.precision == "default" else {"precision": job.case.precision}
    optimizer = dl.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    return dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, **precision)


def prepare(job: Job, device: str, subclass: bool, compiled_loop: bool = False) -> tuple[Any, list[Any]]:
    case, model = job.case, build_model(job, device, subclass)
    if case.task == "predict":
        return model.predict, [(x, case.batch) for x, _ in case.batches()]

    criterion, optimizer = nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    if case.task == "step" and not compiled_loop:
        return dl.Trainer(model, criterion, optimizer).step, case.batches()

    def eager_step(x: dl.Tensor, y: dl.Tensor) -> dl.Tensor:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = dl.compile(eager_step) if compiled_loop else eager_step
    return step, [(dl.tensor(x), dl.tensor(y)) for x, y in case.batches()]


def prepare_epochs(
    job: Job, pixels: np.ndarray, labels: np.ndarray, device: str, subclass: bool
) -> Callable[[int], list[Epoch]]:
    layers = build_model(job, device, subclass)
    model = nn.Sequential(nn.Standardize(PIXEL_MEAN, PIXEL_DEVIATION), layers)
    trainer = build_trainer(job, model)

    def epochs(count: int) -> list[Epoch]:
        """The history's seconds leave out the upload, as the peer's do, and end once the GPU has finished."""
        with context.using(is_quiet=True):
            history = trainer.fit((pixels, labels), epochs=count, batch_size=job.case.batch)
        return [Epoch(row["seconds"], row["loss"]) for row in history[-count:]]

    return epochs


def gpu_bytes(work: Callable[[], object]) -> int:
    """The most that is held on the GPU by the end of `work`."""
    import cupy

    work()
    return cupy.get_default_memory_pool().total_bytes()
