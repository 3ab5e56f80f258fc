"""PyTorch at its best: fused AdamW, inference mode, and data already on the device in the right layout."""

from typing import Any

import torch

from bench.case import LEARNING_RATE, Job


def prepare(job: Job, channels_last: bool = False, compile_mode: str | None = None) -> tuple[Any, list[Any]]:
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

    def compiled(function: Any) -> Any:
        return torch.compile(function, mode=compile_mode) if compile_mode else function

    if case.task == "predict":
        if compile_mode:
            from torch._inductor import config

            config.freezing = True  # Folds batch norm into the weights, and packs them once.
        return torch.inference_mode()(compiled(model.eval())), [(x,) for x, _ in batches]

    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    loss_of = compiled(lambda x, y: torch.nn.functional.cross_entropy(model(x), y))

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, batches
