"""Convolution as a matrix product with gathered patches. For a 1 x 1 filter, the image is its patches."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.lowering.gemm import Algorithm, Chunk, Workspace, chunks, lanes_for, transposed
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.target import Matrix
from dlcore.ir import primitives as p
from dlcore.ir.graph import Op, Value
from dlcore.ir.windows import ConvDim, ConvShape


class Im2col(Algorithm):
    """Convolves as im2col followed by a GEMM. It handles any shape, so it is the fallback."""


def is_pointwise(conv: ConvShape) -> bool:
    return all(
        axis == ConvDim(axis.size, axis.size, 1, 1, 0, axis.dilation) for axis in (conv.rows, conv.columns)
    )


def _per_image(conv: ConvShape) -> int:
    return (
        conv.rows.out * conv.columns.out * conv.rows.kernel_size * conv.columns.kernel_size * conv.in_channels
    )


class _GroupMatrices(NamedTuple):
    """Describes a chunk as three matrices for each group: (pixels, k), (filters, k) and (pixels, filters)."""

    pixels: int
    k: int
    filters: int
    patches: Matrix
    weights: Matrix
    outputs: Matrix

    @staticmethod
    def of(conv: ConvShape, chunk: Chunk) -> "_GroupMatrices":
        k, filters = prod(conv.weight[1:]), conv.out_channels // conv.groups
        return _GroupMatrices(
            chunk.images * conv.rows.out * conv.columns.out,
            k,
            filters,
            Matrix(conv.groups * k, k),
            Matrix(k, filters * k),
            Matrix(conv.out_channels, filters, chunk.first_image * prod(conv.output[1:])),
        )


def _launch(
    plan: Plan, function: str, size: int, conv: ConvShape, chunk: Chunk, images: Value, patches: Slot
) -> None:
    group_channels = conv.in_channels // conv.groups
    lanes = lanes_for(group_channels, images.dtype)
    plan.launch(
        load_kernel("conv.cu", function, images.dtype, LANES=lanes),
        chunk.images * size // lanes,
        images=images,
        patches=patches,
        first_image=chunk.first_image,
        rows=conv.rows,
        columns=conv.columns,
        groups=conv.groups,
        group_channels=group_channels,
    )


def _patches(how: Im2col, plan: Plan, x: Value) -> Iterator[tuple[Chunk, Value | Slot]]:
    conv = how.op.conv
    if is_pointwise(conv):
        yield Chunk(0, conv.batch), x
        return
    parts = chunks(conv, _per_image(conv))
    workspace = Workspace(plan, (x.root, conv), parts, Slot(parts[0].images * _per_image(conv), x.dtype))
    for chunk in parts:
        if not workspace.is_filled:
            _launch(plan, "gather_patches", _per_image(conv), conv, chunk, x, workspace.slot)
        yield chunk, workspace.slot


def _forward(how: Im2col, plan: Plan, x: Value, weight: Value, y: Value) -> None:
    for chunk, patches in _patches(how, plan, x):
        m = _GroupMatrices.of(how.op.conv, chunk)
        sizes = how.op.conv.groups, m.pixels, m.k, m.filters
        plan.gemm(how.gemm(*sizes, m.patches, transposed(m.weights), m.outputs), patches, weight, y)


def _input_grad(how: Im2col, plan: Plan, grad: Value, weight: Value, x_grad: Value) -> None:
    conv = how.op.conv
    parts = [Chunk(0, conv.batch)] if is_pointwise(conv) else chunks(conv, _per_image(conv))
    size = parts[0].images * _per_image(conv)
    patches = plan.slot(x_grad) if is_pointwise(conv) else Slot(size, x_grad.dtype)
    for chunk in parts:
        m = _GroupMatrices.of(conv, chunk)
        sizes = conv.groups, m.pixels, m.filters, m.k
        plan.gemm(how.gemm(*sizes, m.outputs, m.weights, m.patches), grad, weight, patches)
        if not is_pointwise(conv):
            _launch(plan, "sum_patches", prod(conv.input[1:]), conv, chunk, x_grad, patches)


def _weight_grad(how: Im2col, plan: Plan, x: Value, grad: Value, weight_grad: Value) -> None:
    for chunk, patches in _patches(how, plan, x):
        m = _GroupMatrices.of(how.op.conv, chunk)
        sizes = how.op.conv.groups, m.filters, m.pixels, m.k
        gemm = how.gemm(*sizes, transposed(m.outputs), m.patches, m.weights, accumulate=chunk.first_image > 0)
        plan.gemm(gemm, grad, patches, weight_grad)


@schedule.register
def _by_patches(how: Im2col, plan: Plan, op: Op) -> None:
    passes = {p.Conv: _forward, p.ConvInputGrad: _input_grad, p.ConvWeightGrad: _weight_grad}
    passes[type(how.op)](how, plan, *op.inputs, *op.outputs)
