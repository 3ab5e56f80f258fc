"""Times each layer of PyTorch's training step by itself: eager kernels, channels-last, in a CUDA graph."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from bench.case import LEARNING_RATE, Job
from bench.contenders.pytorch import build_model, capture
from bench.worker import best_seconds


def _seconds(work: Callable[[], object], repeats: int, device: str) -> float:
    def repeated() -> None:
        for _ in range(repeats):
            work()

    if device != "cuda":  # in a rehearsal
        return best_seconds(repeated, lambda: None) / repeats
    return best_seconds(capture(repeated)[0].replay, torch.cuda.synchronize) / repeats


def layer_times(job: Job, repeats: int) -> dict[str, float]:
    """Returns the seconds of each leaf module's forward and backward passes, by its path.

    The loss and the update are under the empty path, where dlcore has them too.
    """
    case, model = job.case, build_model(job, torch.channels_last)
    images, labels = (torch.from_numpy(array).to(case.device) for array in case.batches()[0])
    is_mixed = case.precision == "bfloat16"
    autocast = partial(torch.autocast, case.device, torch.bfloat16, is_mixed, cache_enabled=False)

    def forward_and_backward(layer: Callable, x: torch.Tensor, parameters: list) -> Callable[[], object]:
        """Returns the work to time, or the forward pass alone where nothing has a gradient."""
        leaves = [leaf for leaf in (x, *parameters) if leaf.requires_grad]
        forward = autocast()(partial(layer, x))
        gradient = torch.ones_like(forward())
        return (lambda: torch.autograd.grad(forward(), leaves, gradient)) if leaves else forward

    calls = []

    def note_call(path: str, layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        calls.append((path, layer, inputs[0].detach().requires_grad_(inputs[0].requires_grad)))

    layers = {path: layer for path, layer in model.named_modules() if not list(layer.children())}
    hooks = [layer.register_forward_pre_hook(partial(note_call, path)) for path, layer in layers.items()]
    with autocast():
        images = images.to(torch.bfloat16 if is_mixed else torch.float32, memory_format=torch.channels_last)
        logits = model(images).detach().requires_grad_()
    for hook in hooks:
        hook.remove()

    work = [(path, forward_and_backward(layer, x, list(layer.parameters()))) for path, layer, x in calls]
    work.append(
        ("", forward_and_backward(partial(torch.nn.functional.cross_entropy, target=labels), logits, []))
    )
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True, capturable=images.is_cuda)
    seconds: dict[str, float] = defaultdict(float)
    for path, function in [*work, ("", optimizer.step)]:
        seconds[path] += _seconds(function, repeats, case.device)
    return dict(seconds)
