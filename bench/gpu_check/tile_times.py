"""Times candidate tiles on the workloads' convolutions, beside cuDNN, and checks each result against it.

python3 -m bench.gpu_check.tile_times

It prints a line for each pass of each layer: microseconds by `Tile`, the fastest first.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import cupy
import torch

from bench.contenders.pytorch import capture
from dlcore.backends import get_backend
from dlcore.backends.cuda.lowering.algorithms import algorithm_for
from dlcore.backends.cuda.lowering.implicit_gemm import problem_of
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.planner import plan_program
from dlcore.backends.cuda.lowering.tiles import Problem, Tile
from dlcore.backends.cuda.runtime.device import Device
from dlcore.backends.cuda.runtime.gpu import cupy_kernel
from dlcore.ir.dtypes import BFLOAT16
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvDim, ConvShape

_REPEATS = 8
_MOST_ERROR = 6e-3  # Both sides round to bfloat16.


def _layer(
    batch: int, channels: int, filters: int, size: int, kernel_size: int, stride: int = 1
) -> ConvShape:
    axis = ConvDim(size, (size - 1) // stride + 1, kernel_size, stride, kernel_size // 2, 1)
    return ConvShape(batch, channels, filters, 1, axis, axis)


_LAYERS = [
    _layer(*sizes)
    for sizes in (
        *((256, 64, 64, 56, 3), (256, 128, 128, 28, 3), (256, 256, 256, 14, 3), (256, 512, 512, 7, 3)),
        *((256, 3, 64, 224, 7, 2), (256, 64, 128, 56, 3, 2), (256, 256, 512, 14, 3, 2)),
        *((256, 64, 128, 56, 1, 2), (512, 3, 64, 32, 3), (512, 64, 128, 32, 3), (512, 256, 512, 8, 3)),
        *((512, 512, 512, 4, 3), (128, 1, 32, 28, 3), (128, 32, 32, 28, 3), (128, 32, 64, 14, 3)),
        *((128, 64, 64, 14, 3), (128, 1, 6, 28, 5), (128, 6, 16, 10, 5)),
    )
]


def _candidates(problem: Problem) -> list[Tile]:
    n = next((n for n in (16, 32, 64) if problem.n <= n), 128)
    # Each is the rows, the warps along M and N, and the stages.
    if not problem.is_aligned:
        by_mma = by_wgmma = [(64, 4, 1, 2), (128, 8, 1, 2), (128, 4, 1, 2)]
    else:
        by_mma = [(128, 4, 1, 3), (256, 8, 1, 2), *[(128, 2, 2, 3), (128, 4, 2, 3)] * (n >= 64)]
        by_wgmma = [(64, 4, 1, 4), (128, 4, 1, 2), (128, 4, 1, 3), (128, 8, 1, 3), (256, 8, 1, 2)]
    tiles = [Tile(m, n, *rest) for m, *rest in by_mma]
    tiles += [Tile(m, n, *rest, wgmma=True) for m, *rest in by_wgmma]
    if problem.is_aligned and n >= 64:
        deep = [(256, n), (128, 256)] if problem.n >= 256 else [(256, n)]
        tiles += [Tile(*shape, 8, 1, 4, wgmma=True, in_flight=1) for shape in deep]
    return tiles


class _Trial(NamedTuple):
    tile: Tile
    plan: Plan
    operands: list[Slot]
    result: Slot


def _trials(op: Any, capability: tuple[int, int]) -> Iterator[_Trial]:
    for tile in _candidates(problem_of(op)):
        if capability == (9, 0) or not tile.wgmma:
            inputs = [Value(Spec(shape, BFLOAT16)) for shape in op.operand_shapes]
            result = replace(algorithm_for(op, "bfloat16"), tile=tile)(*inputs)
            plan = plan_program(Program(inputs, [], [result]))
            yield _Trial(tile, plan, list(map(plan.slot, inputs)), plan.slot(result))


def _microseconds(replay: Callable[[], object], synchronize: Callable[[], None]) -> float:
    times = []
    for _ in range(4):
        synchronize()
        began = time.perf_counter()
        replay()
        synchronize()
        times.append(time.perf_counter() - began)
    return sorted(times)[1] / _REPEATS * 1e6


def _by_cudnn(op: Any) -> tuple[list[torch.Tensor], torch.Tensor, float]:
    """Returns random operands and their result, flat and channels-last, and the microseconds."""
    conv = op.conv
    x, weight, grad = (
        torch.randn(shape, device="cuda").bfloat16().contiguous(memory_format=torch.channels_last)
        for shape in (conv.input, conv.weight, conv.output)
    )
    geometry = [conv.rows.stride] * 2, [conv.rows.pad] * 2, [1, 1]

    def backward(wanted: int) -> torch.Tensor:
        mask = [k == wanted for k in range(3)]
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, False, [0, 0], 1, mask)[
            wanted
        ]

    work, operands = {
        Conv: (lambda: torch.conv2d(x, weight, None, *geometry), (x, weight)),
        ConvInputGrad: (lambda: backward(0), (grad, weight)),
        ConvWeightGrad: (lambda: backward(1), (x, grad)),
    }[type(op)]
    *flat, result = (array.permute(0, 2, 3, 1).reshape(-1) for array in (*operands, work()))
    graph = capture(lambda: [work() for _ in range(_REPEATS)])[0]
    return flat, result.float(), _microseconds(graph.replay, torch.cuda.synchronize)


def _run(trial: _Trial, operands: list[torch.Tensor], device: Device) -> tuple[torch.Tensor, float]:
    with device.current():
        given = (cupy.from_dlpack(x.view(torch.int16)).view("uint16") for x in operands)
        arrays = dict(zip(trial.operands, given, strict=True))
        for slot in set().union(*(step.writes for step in trial.plan.steps)):
            arrays[slot] = device.allocate(slot.size, slot.dtype)
            device.scramble(arrays[slot])

        def launch() -> None:
            for step in trial.plan.steps:
                device.launch(step.kernel, step.extent, [arrays.get(x, x) for x in step.arguments])

        launch()
        graph = device.capture([launch] * _REPEATS)
        microseconds = _microseconds(lambda: device.replay(graph), device.synchronize)
        result = torch.from_dlpack(arrays[trial.result])
    return result.view(torch.bfloat16) if trial.result.dtype == BFLOAT16 else result, microseconds


def main() -> None:
    torch.backends.cudnn.benchmark = True
    device = get_backend("cuda").device
    ops = [kind(conv) for conv in _LAYERS for kind in (Conv, ConvInputGrad, ConvWeightGrad)]
    ops = [op for op in ops if op.conv.in_channels > 3 or not isinstance(op, ConvInputGrad)]
    trials = {op: list(_trials(op, device.capability())) for op in ops}
    kernels = {trial.plan.steps[0].kernel for group in trials.values() for trial in group}
    with ThreadPoolExecutor(initializer=cupy.cuda.Device(device.index).use) as pool:
        list(pool.map(lambda kernel: cupy_kernel(kernel).compile(), kernels))

    for op, group in trials.items():
        operands, expected, peer = _by_cudnn(op)
        timed = []
        for trial in group:
            result, microseconds = _run(trial, operands, device)
            is_right = (result - expected).norm() < _MOST_ERROR * expected.norm()
            name = str(tuple(map(int, trial.tile)))
            timed.append((microseconds, name + " WRONG" * (not is_right)))
        conv = op.conv
        window = f"kernel size {conv.rows.kernel_size}, stride {conv.rows.stride}"
        layer = f"{conv.input} to {conv.out_channels}, {window}"
        figures = "; ".join(f"{name}: {microseconds:.0f}" for microseconds, name in sorted(timed))
        print(f"{type(op).__name__} {layer}. cuDNN: {peer:.0f}; {figures}", flush=True)


if __name__ == "__main__":
    main()
