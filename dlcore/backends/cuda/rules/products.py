"""Matrix products, and convolution as a product with gathered patches."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from dlcore.backends.cuda.device import Gemm, Matrix
from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.plan import Plan, Slot
from dlcore.backends.cuda.rules.pointwise import fill_with_zeros
from dlcore.backends.cuda.rules.registry import schedule
from dlcore.errors import DeviceError
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.graph import MAX_ELEMENTS, Op, Value
from dlcore.ir.windows import ConvShape

# The batch is taken in chunks whose patches fit in this many floats (256 MiB), or one image at a time.
PATCH_ELEMENTS = 64 << 20


def _sums_nothing(plan: Plan, op: Op) -> bool:
    """Plans zeros if an input is empty, which cuBLAS does not promise to handle."""
    if all(x.size for x in op.inputs):
        return False
    fill_with_zeros(plan, op.outputs[0])
    return True


def _dense(x: Value, transposed: bool = False) -> Matrix:
    return Matrix(x.shape[-1], x.shape[-2] * x.shape[-1], transposed=transposed)


@schedule.register
def _matmul(primitive: p.MatMul, plan: Plan, op: Op) -> None:
    if _sums_nothing(plan, op):
        return
    (a, b), (c,) = op.inputs, op.outputs
    *stack, rows, columns = c.shape
    depth = a.shape[-2 if primitive.transpose_a else -1]
    matrices = _dense(a, primitive.transpose_a), _dense(b, primitive.transpose_b), _dense(c)
    plan.gemm(Gemm(prod(stack), rows, depth, columns, *matrices), a, b, c)


def _transposed(matrix: Matrix) -> Matrix:
    return matrix._replace(transposed=True)


class _Chunk(NamedTuple):
    """Some images of a convolution, seen as three matrices for each group.

    Patches are (pixels, depth), filters are (filters, depth) and outputs are (pixels, filters).
    """

    conv: ConvShape
    first_image: int
    images: int
    workspace: Slot

    @property
    def pixels(self) -> int:
        return self.images * self.conv.rows.out * self.conv.columns.out

    @property
    def depth(self) -> int:
        return prod(self.conv.weight[1:])

    @property
    def filters(self) -> int:
        return self.conv.out_channels // self.conv.groups

    @property
    def patch_matrix(self) -> Matrix:
        return Matrix(self.conv.groups * self.depth, self.depth)

    @property
    def filter_matrix(self) -> Matrix:
        return Matrix(self.depth, self.filters * self.depth)

    @property
    def output_matrix(self) -> Matrix:
        return Matrix(self.conv.out_channels, self.filters, self.first_image * prod(self.conv.output[1:]))

    def gather_patches(self, plan: Plan, images: Value) -> None:
        self._launch(plan, "gather_patches", self.pixels * self.conv.groups * self.depth, images)

    def sum_patches(self, plan: Plan, images: Value) -> None:
        self._launch(plan, "sum_patches", self.images * prod(self.conv.input[1:]), images)

    def _launch(self, plan: Plan, function: str, threads: int, images: Value) -> None:
        plan.launch(
            load_kernel("conv.cu", function),
            threads,
            images=images,
            patches=self.workspace,
            first_image=self.first_image,
            rows=self.conv.rows,
            columns=self.conv.columns,
            groups=self.conv.groups,
            group_channels=self.conv.in_channels // self.conv.groups,
        )


def _chunks(conv: ConvShape) -> Iterator[_Chunk]:
    per_image = conv.rows.out * conv.columns.out * conv.rows.taps * conv.columns.taps * conv.in_channels
    if per_image > MAX_ELEMENTS:
        raise DeviceError(
            f"on a GPU, the patches of one image of shape {conv.input[1:]} have {per_image:,} elements, "
            f"and the limit is {MAX_ELEMENTS:,}: use smaller images"
        )
    images = min(conv.batch, max(1, PATCH_ELEMENTS // per_image))
    workspace = Slot(images * per_image, FLOAT32)
    for first in range(0, conv.batch, images):
        yield _Chunk(conv, first, min(images, conv.batch - first), workspace)


@schedule.register
def _conv(primitive: p.Conv, plan: Plan, op: Op) -> None:
    if _sums_nothing(plan, op):
        return
    (x, weight), (y,) = op.inputs, op.outputs
    for chunk in _chunks(primitive.conv):
        sizes = primitive.conv.groups, chunk.pixels, chunk.depth, chunk.filters
        gemm = Gemm(*sizes, chunk.patch_matrix, _transposed(chunk.filter_matrix), chunk.output_matrix)
        chunk.gather_patches(plan, x)
        plan.gemm(gemm, chunk.workspace, weight, y)


@schedule.register
def _conv_input_grad(primitive: p.ConvInputGrad, plan: Plan, op: Op) -> None:
    if _sums_nothing(plan, op):
        return
    (grad, weight), (x_grad,) = op.inputs, op.outputs
    for chunk in _chunks(primitive.conv):
        sizes = primitive.conv.groups, chunk.pixels, chunk.filters, chunk.depth
        gemm = Gemm(*sizes, chunk.output_matrix, chunk.filter_matrix, chunk.patch_matrix)
        plan.gemm(gemm, grad, weight, chunk.workspace)
        chunk.sum_patches(plan, x_grad)


@schedule.register
def _conv_weight_grad(primitive: p.ConvWeightGrad, plan: Plan, op: Op) -> None:
    if _sums_nothing(plan, op):
        return
    (x, grad), (weight_grad,) = op.inputs, op.outputs
    for chunk in _chunks(primitive.conv):
        sizes = primitive.conv.groups, chunk.filters, chunk.pixels, chunk.depth
        matrices = _transposed(chunk.output_matrix), chunk.patch_matrix, chunk.filter_matrix
        chunk.gather_patches(plan, x)
        plan.gemm(
            Gemm(*sizes, *matrices, accumulate=chunk.first_image > 0), grad, chunk.workspace, weight_grad
        )
