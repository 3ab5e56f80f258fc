"""The bytes that a training step must move, worked out from PyTorch's shapes and not from our plans.

Only the choice of each convolution's algorithm is ours. The rules:

- Each pass of a convolution or a linear layer reads two operands and writes the third. The first layer has
  no input gradient. What an algorithm lays out for cuBLAS is written once and read once in each pass.
- The layers between two of those make one pass forward and one back. Batch norm adds one each way, since its
  sums must be known first. Masks, pooling indices, biases and residual sums are free.
- The gradients are read once to be checked. AdamW then reads four arrays and writes three.
"""

from dataclasses import dataclass
from math import prod

import torch

from bench.workloads import Workload

_FLOAT_BYTES = 4
_UPDATE_PASSES = 1 + 4 + 3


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


def _laid_out(stage: _Stage, precision: str) -> int:
    """The elements that one pass's algorithm makes for cuBLAS."""
    layer = stage.layer
    if isinstance(layer, torch.nn.Linear):
        return 0
    return prod(stage.output) // layer.out_channels * prod(layer.kernel_size) * layer.in_channels


def _product_elements(stage: _Stage, precision: str) -> int:
    operands = prod(stage.input) + stage.layer.weight.numel() + prod(stage.output)
    return operands + 2 * _laid_out(stage, precision)


def _chain_elements(stage: _Stage) -> int:
    if stage.result is None:
        return 0
    before, after = prod(stage.output), prod(stage.result)
    if stage.has_batch_norm:
        return (2 * before + after) + (2 * (before + after) + before)
    return (before + after) + (2 * after + before)


def least_bytes(workload: Workload, precision: str) -> int:
    with torch.device("meta"):
        model = workload.build(torch.nn)
        stages = _stages(model, torch.empty(workload.gpu_batch, *workload.input_shape))
    products = [_product_elements(stage, precision) for stage in stages]
    activations = 3 * sum(products) - products[0] + sum(map(_chain_elements, stages))
    update = _UPDATE_PASSES * sum(parameter.numel() for parameter in model.parameters())
    return activations * (2 if precision == "bfloat16" else _FLOAT_BYTES) + update * _FLOAT_BYTES
