"""PyTorch at its best: fused AdamW, inference mode, and data already on the device in the right layout."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.case import LEARNING_RATE, PIXEL_DEVIATION, PIXEL_MEAN, Epoch, Job
from bench.processes import ROOT

type Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_STEPS_BEFORE_CAPTURE = 3


def _compiled(function: Any, mode: str | None) -> Any:
    if mode is None:
        return function
    from torch._inductor import config

    config.freezing = True  # Without gradients, it folds batch norm into the weights and packs them once.
    # Its GPU kernels are tuned anew, since what it kept may have been timed while the GPU was busy.
    config.autotune_local_cache = False
    return torch.compile(function, mode=mode, dynamic=False)


def build_model(job: Job, layout: torch.memory_format) -> torch.nn.Module:
    # With one cache, code that was generated for AVX2 gets reused for AVX-512, and corrupts the heap.
    cache = ROOT / "build" / f"inductor-{torch.backends.cpu.get_cpu_capability()}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    torch.set_num_threads(job.threads)
    torch.backends.cudnn.benchmark = True
    if job.case.precision != "default":
        allowed = job.case.precision != "float32"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed
    model = job.case.workload.build(torch.nn)
    model.load_state_dict({key: torch.from_numpy(array) for key, array in job.weights().items()})
    job.set_dropout(model)
    return model.to(job.case.device, memory_format=layout)


def _step(job: Job, model: torch.nn.Module, compile_mode: str | None, capturable: bool = False) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True, capturable=capturable)

    def plain_loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(x), y)

    def mixed_loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):  # Graphs allow no cache.
            return plain_loss(x, y)

    loss_of = _compiled(mixed_loss if job.case.precision == "bfloat16" else plain_loss, compile_mode)

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if compile_mode == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def prepare(
    job: Job, channels_last: bool = False, compile_mode: str | None = None, distributed: bool = False
) -> tuple[Any, list[Any]]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    case, model = job.case, build_model(job, layout)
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
    return _step(job, model, compile_mode), batches


def capture(work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Captures `work` by the recipe in PyTorch's manual. Returns the graph, and `work`'s result in it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_STEPS_BEFORE_CAPTURE):
            work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def _as_graph(step: Step, x: torch.Tensor, y: torch.Tensor) -> Step:
    """The whole step as one CUDA graph."""
    x, y = x.clone(), y.clone()
    graph, loss = capture(lambda: step(x, y))

    def replay(new_x: torch.Tensor, new_y: torch.Tensor) -> torch.Tensor:
        x.copy_(new_x)
        y.copy_(new_y)
        graph.replay()
        return loss

    replay.keeps_alive = step  # A graph does not hold on to the weights that it writes.
    return replay


def prepare_epochs(
    job: Job,
    pixels: np.ndarray,
    labels: np.ndarray,
    channels_last: bool = False,
    compile_mode: str | None = None,
    as_graph: bool = False,
) -> Callable[[int], list[Epoch]]:
    """The images are standardised beforehand, and shuffled in one go, so that a batch is only a view."""
    case, layout = job.case, torch.channels_last if channels_last else torch.contiguous_format
    images, targets = (torch.from_numpy(array).to(case.device) for array in (pixels, labels))
    images = (images.float() - PIXEL_MEAN) / PIXEL_DEVIATION
    images = images.bfloat16() if case.precision == "bfloat16" else images
    images = images.permute(0, 2, 3, 1).contiguous() if channels_last else images

    def batches() -> list[tuple[torch.Tensor, torch.Tensor]]:
        order = torch.randperm(len(images), device=case.device)
        x = images[order].permute(0, 3, 1, 2) if channels_last else images[order]
        return list(zip(x.split(case.batch), targets[order].split(case.batch), strict=True))

    step = _step(job, build_model(job, layout), compile_mode, capturable=as_graph)
    step = _as_graph(step, *batches()[0]) if as_graph else step

    def epoch() -> Epoch:
        began = time.perf_counter()
        for x, y in batches():
            loss = step(x, y)
        last_loss = float(loss)  # It waits for the GPU.
        return Epoch(time.perf_counter() - began, last_loss)

    return lambda count: [epoch() for _ in range(count)]


def gpu_bytes(work: Callable[[], object]) -> int:
    """The most that `work` adds on the GPU, with what autotuning tries out."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
