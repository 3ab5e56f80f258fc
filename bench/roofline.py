"""A roofline model of a training step: what its layers must move and compute, whatever the algorithms.

It works from PyTorch's shapes, and knows nothing of dlcore's plans. Its times are estimates. The rules:

- Each pass of a convolution or a linear layer reads two operands, writes the third, and does the direct
  algorithm's multiply-adds. The first layer has no input gradient.
- The layers between two of those make one pass forward and one back. Batch norm adds one on the way back,
  since its sums must be known first. Statistics, masks, pooling indices, biases and residuals are free.
- The gradients are read once to be checked. AdamW then reads four arrays and writes three.
- A pass takes the longer of its bytes' time and its arithmetic's. Launches are free, and there is no cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch

from bench.workloads import Workload

_FLOAT_BYTES = 4
_UPDATE_PASSES = 1 + 4 + 3


class Card(NamedTuple):
    """Assumed sustained rates, a second."""

    nbytes: float
    flops: dict[str, float]


CARDS = {
    "H100": Card(2.8e12, {"bfloat16": 650e12, "tf32": 330e12, "float32": 43e12}),
    "RTX 4090": Card(0.9e12, {"bfloat16": 155e12, "tf32": 80e12, "float32": 48e12}),
}


class _Pass(NamedTuple):
    nbytes: int
    flops: int = 0


@dataclass
class _Stage:
    """A convolution or a linear layer, with the layers up to the next one."""

    layer: torch.nn.Module
    input: torch.Size
    output: torch.Size
    result: torch.Size | None = None  # of the layers that follow, if any do
    has_batch_norm: bool = False


def _stages(model: torch.nn.Module, batch: torch.Tensor) -> list[_Stage]:
    stages: list[_Stage] = []

    def note(layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            stages.append(_Stage(layer, inputs[0].shape, output.shape))
        elif stages and not isinstance(layer, torch.nn.Identity):
            stages[-1].result = output.shape
            stages[-1].has_batch_norm |= isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)

    for module in model.modules():
        if not list(module.children()):
            module.register_forward_hook(note)
    model(batch)
    return stages


def _chain_elements(stage: _Stage) -> int:
    if stage.result is None:
        return 0
    before, after = prod(stage.output), prod(stage.result)
    if stage.has_batch_norm:
        return (before + after) + (2 * (before + after) + before)
    return (before + after) + (2 * after + before)


def _passes(workload: Workload, precision: str) -> Iterator[_Pass]:
    with torch.device("meta"):
        model = workload.build(torch.nn)
        stages = _stages(model, torch.empty(workload.gpu_batch, *workload.input_shape))
    itemsize = 2 if precision == "bfloat16" else _FLOAT_BYTES
    for stage in stages:
        weight = stage.layer.weight
        operands = prod(stage.input) + weight.numel() + prod(stage.output)
        gemm = _Pass(operands * itemsize, 2 * prod(stage.output) * prod(weight.shape[1:]))
        yield from [gemm] * (2 if stage is stages[0] else 3)
        yield _Pass(_chain_elements(stage) * itemsize)
    yield _Pass(_UPDATE_PASSES * _FLOAT_BYTES * sum(parameter.numel() for parameter in model.parameters()))


def least_bytes(workload: Workload, precision: str) -> int:
    return sum(each.nbytes for each in _passes(workload, precision))


def least_seconds(workload: Workload, precision: str, card: Card) -> float:
    passes = _passes(workload, precision)
    return sum(max(each.nbytes / card.nbytes, each.flops / card.flops[precision]) for each in passes)
