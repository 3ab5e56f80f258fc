"""3 x 3 convolution in float32: Winograd's transforms round a stack of matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd, isqrt
from typing import Any, NamedTuple

from dlcore.backends.cuda.kernel import Kernel, load_kernel
from dlcore.backends.cuda.lowering.gemm import Algorithm, Chunk, Workspace, chunks, transposed
from dlcore.backends.cuda.lowering.lines import BLOCKS_TO_FILL
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.printing import function_source
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.target import Matrix
from dlcore.backends.memory import ceil_div
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.graph import Op, Primitive, Spec, Value
from dlcore.ir.windows import ConvShape
from dlcore.ir.winograd import transforms

_KERNEL_SIZE, _TILE_SIDES = 3, (2, 4)
_FEWEST_CHANNELS = 16  # With fewer, the transforms cost more than the products that they save.
# A block of cuBLAS makes about this square of a result. A long sum is cut up so that there are enough blocks.
_RESULTS_IN_A_BLOCK, _FEWEST_TERMS = 64, 128


class _Tiles(NamedTuple):
    size: int
    number: int
    step: int
    pad: int


class WinogradTiles(NamedTuple):
    """Cuts a convolution's output into squares of this `side`."""

    conv: ConvShape
    side: int

    @staticmethod
    def of(conv: ConvShape) -> "WinogradTiles":
        return min((WinogradTiles(conv, side) for side in _TILE_SIDES), key=lambda t: t.tiles * t.planes)

    @property
    def tiles(self) -> int:
        """The number of tiles in one image."""
        return ceil_div(self.conv.rows.out, self.side) * ceil_div(self.conv.columns.out, self.side)

    @property
    def planes(self) -> int:
        return (self.side + _KERNEL_SIZE - 1) ** 2

    @property
    def per_image(self) -> int:
        """The elements that hold either side's planes, so that all passes cut the batch alike."""
        return self.planes * self.tiles * max(self.conv.in_channels, self.conv.out_channels)

    def matrix(self, chunk: Chunk, channels: int, parts: int = 1) -> Matrix:
        return Matrix(channels, chunk.images * self.tiles * channels // parts)

    def transform(self, plan: Plan, name: str, chunk: Chunk, images: Value, planes: Slot) -> None:
        """Plans one of `Transforms`, from images to planes or back."""
        rows, columns = (
            _Tiles(size, ceil_div(axis.out, self.side), self.side, axis.pad if name == "inputs" else 0)
            for axis, size in zip((self.conv.rows, self.conv.columns), images.shape[2:], strict=True)
        )
        kernel = _kernel("join_tiles" if name == "outputs" else "cut_tiles", self.side, name)
        count = chunk.images * self.tiles * images.shape[1]
        sizes = {"rows": rows, "columns": columns, "channels": images.shape[1], "count": count}
        plan.launch(kernel, count, images=images, planes=planes, first_image=chunk.first_image, **sizes)


@cache
def _kernel(function: str, side: int, name: str) -> Kernel:
    formula = getattr(transforms(side, _KERNEL_SIZE), name)
    sides = {"FROM": isqrt(len(formula.input_dtypes)), "TO": isqrt(len(formula.results))}
    return load_kernel("winograd.cu", function, FLOAT32, function_source("transform", formula), **sides)


def _backwards(conv: ConvShape) -> ConvShape:
    """Returns the convolution that takes the output's gradient to the input's."""
    rows, columns = (
        axis._replace(size=axis.out, out=axis.size, pad=_KERNEL_SIZE - 1 - axis.pad)
        for axis in (conv.rows, conv.columns)
    )
    return ConvShape(conv.batch, conv.out_channels, conv.in_channels, 1, rows, columns)


@dataclass(frozen=True)
class SpreadFilters(Primitive):
    """Transforms weights into planes. As an operation of its own, inference runs it once."""

    side: int
    is_turned: bool

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(((self.side + _KERNEL_SIZE - 1) ** 2, *inputs[0].shape[:2]), FLOAT32)]


@schedule.register
def _spread(how: SpreadFilters, plan: Plan, op: Op) -> None:
    (weights,), (planes,) = op.inputs, op.outputs
    _, filters, channels = planes.shape
    sizes = {"channels": channels, "count": filters * channels, "is_turned": how.is_turned}
    plan.task(
        _kernel("spread_filters", how.side, "filters"),
        sizes["count"],
        weights=weights,
        planes=planes,
        **sizes,
    )


class WinogradConv(Algorithm):
    """Convolves 3 x 3 filters by Winograd's transforms. Tensor cores round too coarsely for it."""

    @staticmethod
    def suits(op: Any, precision: str) -> bool:
        conv = op.conv
        return (
            precision == "float32"
            and conv.groups == 1
            and min(conv.in_channels, conv.out_channels) >= _FEWEST_CHANNELS
            and all(
                (axis.kernel_size, axis.stride, axis.dilation) == (_KERNEL_SIZE, 1, 1)
                for axis in (conv.rows, conv.columns)
            )
        )

    @property
    def is_backwards(self) -> bool:
        return isinstance(self.op, p.ConvInputGrad)

    @property
    def tiling(self) -> WinogradTiles:
        return WinogradTiles.of(_backwards(self.op.conv) if self.is_backwards else self.op.conv)

    def applied(self, a: Value, b: Value) -> Value:
        takes_weights = not isinstance(self.op, p.ConvWeightGrad)
        return self(a, SpreadFilters(self.tiling.side, self.is_backwards)(b) if takes_weights else b)


def _planes_for(tiling: WinogradTiles, channels: int) -> Slot:
    images = chunks(tiling.conv, tiling.per_image)[0].images
    return Slot(images * tiling.planes * tiling.tiles * channels, FLOAT32)


def _input_planes(plan: Plan, tiling: WinogradTiles, x: Value) -> Iterator[tuple[Chunk, Slot]]:
    parts = chunks(tiling.conv, tiling.per_image)
    workspace = Workspace(plan, (x.root, tiling), parts, _planes_for(tiling, x.shape[1]))
    for chunk in parts:
        if not workspace.is_filled:
            tiling.transform(plan, "inputs", chunk, x, workspace.slot)
        yield chunk, workspace.slot


def _convolve(how: WinogradConv, plan: Plan, x: Value, filters: Value, y: Value) -> None:
    tiling, channels, outputs = how.tiling, x.shape[1], y.shape[1]
    products, weights = _planes_for(tiling, outputs), Matrix(filters.shape[2], channels * outputs)
    weights = weights if how.is_backwards else transposed(weights)
    for chunk, planes in _input_planes(plan, tiling, x):
        matrices = tiling.matrix(chunk, channels), weights, tiling.matrix(chunk, outputs)
        gemm = how.gemm(tiling.planes, chunk.images * tiling.tiles, channels, outputs, *matrices)
        plan.gemm(gemm, planes, filters, products)
        tiling.transform(plan, "outputs", chunk, y, products)


def _parts_of_sum(tiling: WinogradTiles) -> int:
    """Returns the number of equal parts that each chunk's sum over tiles is cut into."""
    conv = tiling.conv
    terms = gcd(*(chunk.images * tiling.tiles for chunk in chunks(conv, tiling.per_image)))
    blocks = tiling.planes * ceil_div(conv.in_channels * conv.out_channels, _RESULTS_IN_A_BLOCK**2)
    most = max(1, min(BLOCKS_TO_FILL // blocks, terms // _FEWEST_TERMS))
    return max(parts for parts in range(1, most + 1) if terms % parts == 0)


def _weight_grad(how: WinogradConv, plan: Plan, x: Value, grad: Value, weight_grad: Value) -> None:
    tiling, (outputs, channels) = how.tiling, weight_grad.shape[:2]
    parts, count = _parts_of_sum(tiling), outputs * channels
    grads, sums = _planes_for(tiling, outputs), Slot(tiling.planes * parts * count, FLOAT32)
    for chunk, planes in _input_planes(plan, tiling, x):
        tiling.transform(plan, "output_grads", chunk, grad, grads)
        sizes = tiling.planes * parts, outputs, chunk.images * tiling.tiles // parts, channels
        factors = transposed(tiling.matrix(chunk, outputs, parts)), tiling.matrix(chunk, channels, parts)
        gemm = how.gemm(*sizes, *factors, Matrix(channels, count), accumulate=chunk.first_image > 0)
        plan.gemm(gemm, grads, planes, sums)
    kernel = _kernel("collect_filters", tiling.side, "filter_grads")
    plan.launch(kernel, count, planes=sums, channels=channels, count=count, parts=parts, weights=weight_grad)


@schedule.register
def _winograd(how: WinogradConv, plan: Plan, op: Op) -> None:
    compute = _weight_grad if isinstance(how.op, p.ConvWeightGrad) else _convolve
    compute(how, plan, *op.inputs, *op.outputs)
