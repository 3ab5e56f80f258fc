"""PyTorch at its best: fused AdamW, inference mode, and data already on the device in the right layout."""

import os
from typing import Any

import torch

from bench.case import LEARNING_RATE, Job
from bench.processes import ROOT


def _compiled(function: Any, mode: str | None) -> Any:
    if mode is None:
        return function
    from torch._inductor import config

    config.freezing = True  # Without gradients, it folds batch norm into the weights and packs them once.
    return torch.compile(function, mode=mode)


def prepare(
    job: Job, channels_last: bool = False, compile_mode: str | None = None, distributed: bool = False
) -> tuple[Any, list[Any]]:
    # With one cache, code that was generated for AVX2 gets reused for AVX-512, and corrupts the heap.
    cache = ROOT / "build" / f"inductor-{torch.backends.cpu.get_cpu_capability()}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    torch.set_num_threads(job.threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # Both sides compute in true float32.
    case = job.case
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = case.workload.build(torch.nn)
    model.load_state_dict({key: torch.from_numpy(array) for key, array in job.weights().items()})
    model.to(case.device, memory_format=layout)
    job.set_dropout(model)
    batches = [
        (torch.from_numpy(x).to(case.device, memory_format=layout), torch.from_numpy(y).to(case.device))
        for x, y in case.batches()
    ]

    if case.task == "predict":
        return torch.inference_mode()(_compiled(model.eval(), compile_mode)), [(x,) for x, _ in batches]

    if distributed:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
        batches = [(x.chunk(count)[rank], y.chunk(count)[rank]) for x, y in batches]
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    loss_of = _compiled(lambda x, y: torch.nn.functional.cross_entropy(model(x), y), compile_mode)

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, batches
