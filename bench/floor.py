"""The bytes that a training step must move, worked out from PyTorch's shapes and not from our plans.

Only the choice of each convolution's algorithm is ours. The rules:

- Each pass of a convolution or a linear layer reads two operands and writes the third. The first layer has
  no input gradient. What an algorithm lays out for cuBLAS is written once and read once in each pass, but
  the weights' gradient finds the input as the forward pass laid it out.
- The layers between two of those make one pass forward and one back. Batch norm adds one each way, since its
  sums must be known first. Masks, pooling indices, biases and residual sums are free.
- The gradients are read once to be checked. AdamW then reads four arrays and writes three.
"""

from dataclasses import dataclass
from math import prod

import torch

from bench.workloads import Workload
from dlcore.backends.cuda.algorithms import algorithm_for
from dlcore.backends.cuda.rules.direct import Directly
from dlcore.backends.cuda.rules.implicit_gemm import ByImplicitGemm
from dlcore.backends.cuda.rules.patches import is_pointwise
from dlcore.backends.cuda.rules.winograd import ByWinograd
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvShape, Slide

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


def _laid_out(stage: _Stage, kind: type, precision: str) -> tuple[int, int]:
    """The elements that one pass's algorithm makes for cuBLAS: from the layer's input, and otherwise."""
    layer = stage.layer
    if isinstance(layer, torch.nn.Linear):
        return 0, 0
    axes = stage.input[2:], stage.output[2:], layer.kernel_size, layer.stride, layer.padding, layer.dilation
    sizes = stage.input[0], layer.in_channels, layer.out_channels, layer.groups
    conv = ConvShape(*sizes, *map(Slide, *axes))
    algorithm = algorithm_for(kind(conv), precision)
    if isinstance(algorithm, ByWinograd):
        planes, tiles = algorithm.tiling.planes, conv.batch * algorithm.tiling.tiles
        return planes * tiles * conv.in_channels, planes * (tiles + conv.in_channels) * conv.out_channels
    if isinstance(algorithm, Directly | ByImplicitGemm) or is_pointwise(conv):
        return 0, 0
    return prod(stage.output) // layer.out_channels * prod(layer.kernel_size) * layer.in_channels, 0


def _product_elements(stage: _Stage, kind: type, precision: str) -> int:
    operands = prod(stage.input) + stage.layer.weight.numel() + prod(stage.output)
    from_input, others = _laid_out(stage, kind, precision)
    is_made_already = kind is ConvWeightGrad and _laid_out(stage, Conv, precision)[0]
    return operands + 2 * (from_input + others) - (from_input + prod(stage.input) if is_made_already else 0)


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
    passes = [(stage, kind) for stage in stages for kind in (Conv, ConvWeightGrad)]
    passes += [(stage, ConvInputGrad) for stage in stages[1:]]
    activations = sum(_product_elements(*each, precision) for each in passes) + sum(
        map(_chain_elements, stages)
    )
    update = _UPDATE_PASSES * sum(parameter.numel() for parameter in model.parameters())
    return activations * (2 if precision == "bfloat16" else _FLOAT_BYTES) + update * _FLOAT_BYTES
